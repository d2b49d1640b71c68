"""`adapter_only=True`: an export of a LoRA adapter, and of the base under it."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.export.export import Export
from qexport.export.state import ExportState
from qexport.export.verification import Verification
from qexport.layouts import FOLDED
from qexport.planning.planner import bind_plan
from qexport.sources import lora
from qexport.sources.source import Source
from qexport.sources.transformers.adapter import read_adapter
from qexport.transport.ranks import Ranks
from qexport.wire.adapter import SEND_WHOLE, peft_config
from qexport.wire.sender import Sender

Read = Callable[[], Source]

_bind = functools.partial(bind_plan, layout=FOLDED, keep_attrs=False)


class AdapterExport(Export):
    """Args:
    read_whole: Reads the model for a whole export, which `export_whole` makes from such a function.
    """

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype | None,
        ranks: Ranks,
        timeout: float,
        read_whole: Read,
        export_whole: Callable[[Read], Export],
    ) -> None:
        def gather(source: Source) -> dict[str, Tensor]:
            return dict(Export(ExportState(ranks, lambda: source, _bind, "the base", timeout)))

        def read_base() -> Source:
            with lora.viewed("base"):
                return read_whole()

        self._base = functools.cache(lambda: export_whole(read_base))
        read = functools.partial(read_adapter, model, dtype, gather)
        super().__init__(ExportState(ranks, read, _bind, f"adapter_only, {dtype=}", timeout))

    @property
    def base(self) -> Export:
        return self._base()

    @property
    def config(self) -> dict[str, Any]:
        """peft's `adapter_config.json`."""
        return copy.deepcopy(peft_config(self.plan))

    def as_weight_source(self) -> NoReturn:
        raise UnsupportedError(
            "vLLM's WeightSource is for a model's own weights. Send an adapter with"
            f" qexport.connect and Export.send, or {SEND_WHOLE}."
        )

    def recalibrate(self, calibration: Any = None, *, tokenizer: Any = None) -> None:
        self.base.recalibrate(calibration, tokenizer=tokenizer)

    def verify(self, engine: Sender | None = None) -> Verification:
        """The adapter, and then the base. A base that cannot be compared is reported as that."""
        adapter = super().verify(engine)
        try:
            base = self.base.verify(engine)
        except UnsupportedError as error:
            return dataclasses.replace(adapter, unchecked=str(error))
        return dataclasses.replace(base, layers=(*adapter.layers, *base.layers))
