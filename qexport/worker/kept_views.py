"""The views that a loader gets, kept from one update to the next while their buffer stays."""

import operator
import weakref
from dataclasses import dataclass, field

from torch import Tensor

from qexport.worker.checker import CheckedLayout

_DTYPE, _REQUIRES_GRAD = operator.attrgetter("dtype"), operator.attrgetter("requires_grad")


@dataclass
class _Views:
    """`twins` are the same views once more. No loader sees them."""

    storage: weakref.ref[object]
    address: int
    named: list[tuple[str, Tensor]] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)
    twins: list[Tensor] = field(default_factory=list)

    def are_intact(self) -> bool:
        """A loader may have transposed one in place, pointed it elsewhere or set an attribute."""
        views = self.views
        return (
            bool(views)
            and not any(map(vars, views))
            and not any(map(_REQUIRES_GRAD, views))
            and all(map(operator.is_, map(_DTYPE, views), map(_DTYPE, self.twins)))
            and all(map(Tensor.is_set_to, views, self.twins))
        )


class KeptViews:
    """Keeps a layout's views once it has come twice in the same host buffer.

    A view keeps its buffer alive. So none is kept of a GPU's, which goes back after each update,
    nor of a buffer that is new each time.
    """

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[CheckedLayout, _Views] = weakref.WeakKeyDictionary()

    def of(self, layout: CheckedLayout, data: Tensor) -> list[tuple[str, Tensor]]:
        """Each tensor's name and view, in a list of the caller's own."""
        data, maker = data.detach(), layout.view_maker
        if data.storage_offset() % 8:  # torch cannot view such bytes as a wider dtype
            data = data.clone()
        if not data.is_cpu:
            self._kept.pop(layout, None)
            return maker.named(data)
        storage, kept = data.untyped_storage(), self._kept.get(layout)
        if kept is None or kept.storage() is not storage or kept.address != data.data_ptr():
            self._kept[layout] = _Views(weakref.ref(storage), data.data_ptr())
            return maker.named(data)
        if not kept.are_intact():
            kept.views, kept.twins = maker.views(data), kept.twins or maker.views(data)
            kept.named = list(zip(maker.names, kept.views, strict=True))
        return kept.named.copy()

    def clear(self) -> None:
        self._kept.clear()
