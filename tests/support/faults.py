"""Faults to plant in the fused kernels."""

from qexport.export.tables import TablePass
from qexport.kernels import selfcheck, table


def spoil(monkeypatch, kind, *, self_check=True, when=lambda source, scales: True):
    """Make a kind of batch 10% wrong wherever it runs a fused kernel.

    Args:
        self_check: Whether the kernels check themselves anew, or are taken to have passed.
    """
    quantize = kind.quantize

    def wrong(self, slot, source, scheme, amax, out, scales=None, *, dtype=None):
        folded = out.dtype if scales is None else None
        if table.can_quantize(source.shape, scheme, dtype or source.dtype, folded) and when(
            source, scales
        ):
            source = source * 1.1
        quantize(self, slot, source, scheme, amax, out, scales, dtype=dtype)

    monkeypatch.setattr(kind, "quantize", wrong)
    without_tables(monkeypatch)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    if not self_check:
        monkeypatch.setattr(selfcheck, "agrees", lambda *arguments: True)


def without_tables(monkeypatch):
    """Give every part to a batch as a tensor, where a fault can be planted in its values."""
    monkeypatch.setattr(TablePass, "run", lambda self, _, route, __: range(len(route.tasks)))
