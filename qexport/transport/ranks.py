"""The ranks that hold a model, in step: all of them return, or all of them raise."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qexport.transport.process_group import PeerBytes

T = TypeVar("T")


class Ranks(ABC):
    """`collective` gives the ranks for one call, whose waits have that call's timeout.

    Attributes:
        rank: This process's rank in the group.
        global_ranks: Of each rank in the group. Errors name these.
        device: Where the bytes that travel between ranks must be, if any do.
    """

    rank: int
    global_ranks: list[int]
    device: torch.device | None

    @property
    def size(self) -> int:
        return len(self.global_ranks)

    def name(self, ranks: Sequence[int]) -> str:
        shown = ", ".join(str(self.global_ranks[rank]) for rank in ranks[:8])
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return f"{'ranks' if len(ranks) > 1 else 'rank'} {shown}{more}"

    @abstractmethod
    def collective(self, what: str, timeout: float) -> AbstractContextManager["Ranks"]:
        """One call that every rank makes. An error that leaves the block is raised on all ranks."""

    @abstractmethod
    def iterate(
        self, what: str, timeout: float, start: Callable[["Ranks"], Iterator[T]]
    ) -> Iterator[T]:
        """The iterator that `start` makes, within one `collective`."""

    @abstractmethod
    def barrier(self, label: str, value: Any = None) -> list[Any]:
        """Wait for every rank to come here. Returns each one's `value`, which is small JSON."""

    @abstractmethod
    def all_gather_json(self, label: str, value: Any) -> list[tuple[list[int], Any]]:
        """Large JSON from every rank: each distinct value once, with the ranks that gave it."""

    @abstractmethod
    def all_reduce(self, label: str, values: Tensor, operation: Any = dist.ReduceOp.MAX) -> Tensor:
        """`values` may be overwritten."""

    @abstractmethod
    def exchange(
        self, label: str, sends: Sequence[PeerBytes], receives: Sequence[PeerBytes]
    ) -> None:
        """Point-to-point sends and receives, as one batch. Ranks that have none call it too."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Have every other rank raise, without waiting for any. Only the first call counts."""

    @abstractmethod
    def share_notes(self, note: str | None, writers: Sequence[int]) -> dict[int, str]:
        """After `fail`: the `note` of each other rank in `writers` that gives one in time."""


class SingleRank(Ranks):
    """A process that holds the whole model. It waits for nobody."""

    def __init__(self) -> None:
        self.rank, self.device = 0, None
        in_a_job = dist.is_available() and dist.is_initialized()
        self.global_ranks = [dist.get_rank() if in_a_job else 0]

    def collective(self, what: str, timeout: float) -> AbstractContextManager["Ranks"]:
        return contextlib.nullcontext(self)

    def iterate(
        self, what: str, timeout: float, start: Callable[["Ranks"], Iterator[T]]
    ) -> Iterator[T]:
        return start(self)  # at once, so that a refusal comes from the call that caused it

    def barrier(self, label: str, value: Any = None) -> list[Any]:
        return [value]

    def all_gather_json(self, label: str, value: Any) -> list[tuple[list[int], Any]]:
        return [([0], value)]

    def all_reduce(self, label: str, values: Tensor, operation: Any = dist.ReduceOp.MAX) -> Tensor:
        return values

    def exchange(
        self, label: str, sends: Sequence[PeerBytes], receives: Sequence[PeerBytes]
    ) -> None:
        assert not sends
        assert not receives

    def fail(self, error: BaseException) -> None:
        """There is no other rank to tell."""

    def share_notes(self, note: str | None, writers: Sequence[int]) -> dict[int, str]:
        return {}
