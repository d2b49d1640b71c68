"""The trainer's group with an SGLang server's workers."""

import contextlib

import torch

from qexport.engines.base import Settings
from qexport.engines.group import WeightUpdateGroup
from qexport.engines.http import RefusedError, Server
from qexport.engines.sglang.leftovers import GroupRecord
from qexport.transport.base import Address


class SGLangGroup(WeightUpdateGroup):
    """Attributes:
    is_tried: A broadcast has gone through it.
    """

    def __init__(self, server: Server, settings: Settings) -> None:
        super().__init__(settings, server.deadline, server.own_address, self._init, self._destroy)
        self._engine, self._record = server, GroupRecord(server.name)
        self._joined: object = None
        self._mark: dict[str, str] = {}
        self.is_tried = False

    def keep_joined(
        self,
        workers: int,
        device: torch.device,
        started: str,
        kept: list[str] | None,
        mark: dict[str, str],
    ) -> None:
        """Args:
        started: Tells a restarted server, which has forgotten the group, from the old one.
        kept: The groups that the workers have, if the plugin tells.
        mark: For the plugin, in the request.
        """
        if (
            self.is_open
            and (started, device) == self._joined
            and (kept is None or self.name in kept)
        ):
            return
        self._joined, self._mark, self.is_tried = (started, device), mark, False
        self._record.sweep(self._destroy)
        self.join(workers, device)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._record.abandon()

    def _init(self, rendezvous: Address) -> None:
        self._record.add(rendezvous["group_name"])
        self._engine.post("/init_weights_update_group", rendezvous | self._mark)

    def _destroy(self, name: str) -> None:
        with contextlib.suppress(RefusedError):  # it has no such group
            self._engine.post("/destroy_weights_update_group", {"group_name": name})
        self._record.remove(name)
