"""Staged updates and deltas for a vLLM that has qexport's plugin."""

import logging
from typing import Any

from qexport.engines.outgoing import Transports
from qexport.engines.replica import EngineRoutes, Settings
from qexport.engines.staging_connection import StagingEngine
from qexport.engines.vllm import client
from qexport.errors import QExportError
from qexport.transport.deadline import Deadline
from qexport.wire.sender import Held

log = logging.getLogger(__name__)


def open_engine(
    target: Any, settings: Settings, transports: Transports, deadline: Deadline
) -> EngineRoutes:
    return client.open_engine(target, settings, transports, deadline, StagingPlugin)


class StagingPlugin(client.Plugin, StagingEngine):
    """Speaks the protocol of `qexport.worker.staging_handler` too."""

    def held(self) -> Held:
        copies = {Held(*reply["held"]) for reply in self._workers if reply.get("held")}
        return copies.pop() if len(copies) == 1 else Held(None)

    def start(self, version: int) -> None:
        if self.staged:
            self._update += 1
            self._ask("stage", version=version, hashed=self.hashed)
        else:
            super().start(version)

    def verify(self, expected: str | None) -> None:
        self._ask("verify", hash=expected)

    def finish(self) -> None:
        super().finish()
        if self.staged:
            self._ask("keep")

    def cancel(self, maybe_written: bool) -> bool:
        if self.staged and maybe_written:
            try:
                self._ask("undo")
                self._ask("restore")
            except QExportError as error:
                log.warning("%s could not go back to its last version: %s", self.name, error)
            else:
                return True
        return super().cancel(maybe_written)
