"""The views that a loader gets, kept from one update to the next while their buffer stays."""

import operator
import weakref
from dataclasses import dataclass

from torch import Tensor

from qexport.wire.views import ViewMaker
from qexport.worker.checker import CheckedLayout

_DTYPE, _REQUIRES_GRAD = operator.attrgetter("dtype"), operator.attrgetter("requires_grad")


class ReusedViews:
    """Views of one buffer, which are made again only if a loader has changed one.

    It may have transposed one in place, pointed it elsewhere or set an attribute.
    """

    def __init__(self, maker: ViewMaker, data: Tensor) -> None:
        self._maker, self._data = maker, data
        self._named: list[tuple[str, Tensor]] = []
        self._views: list[Tensor] = []
        self._twins: list[Tensor] = []  # the same views once more, which no loader sees

    def named(self) -> list[tuple[str, Tensor]]:
        """In a list of the caller's own."""
        if not (self._views and self._are_intact()):
            self._named = self._maker.named(self._data)
            self._views = [view for _, view in self._named]
        return self._named.copy()

    def _are_intact(self) -> bool:
        views = self._views
        twins = self._twins = self._twins or self._maker.views(self._data)
        return (
            not any(map(vars, views))
            and not any(map(_REQUIRES_GRAD, views))
            and all(map(operator.is_, map(_DTYPE, views), map(_DTYPE, twins)))
            and all(map(Tensor.is_set_to, views, twins))
        )


@dataclass
class _Views:
    storage: weakref.ref[object]
    address: int
    views: ReusedViews | None = None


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
        kept.views = kept.views or ReusedViews(maker, data)
        return kept.views.named()

    def clear(self) -> None:
        self._kept.clear()
