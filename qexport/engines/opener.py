"""Opens the routes to a connection's replicas, the first ones and those added later alike."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import httpx

from qexport.engines.base import EngineRoutes, Settings
from qexport.engines.http import name_of
from qexport.engines.outgoing import Transports
from qexport.engines.replica import Replica
from qexport.errors import InputError
from qexport.transport.deadline import Deadline

OpenRoutes = Callable[[object, Settings, Transports, Deadline], EngineRoutes]

_OBJECTS: WeakKeyDictionary[EngineRoutes, object] = WeakKeyDictionary()  # engines without a URL


@dataclass(frozen=True)
class Opener:
    kind: OpenRoutes
    settings: Settings
    transports: Transports
    timeout: float

    def open(self, location: object, others: Sequence[EngineRoutes]) -> EngineRoutes:
        """With a fixed port, it takes the first from there on that none of the `others` has."""
        settings = self.settings
        if settings.port:
            taken = {each.settings.port for each in others}
            port = next(each for each in itertools.count(settings.port) if each not in taken)
            if port >= 1 << 16:
                raise InputError(f"No port is left from {settings.port} on. Pass a lower `port`.")
            settings = dataclasses.replace(settings, port=port)
        routes = self.kind(location, settings, self.transports, Deadline(self.timeout))
        if not isinstance(location, str | httpx.URL):
            _OBJECTS[routes] = location
        return routes

    def require_new(self, location: object, replicas: Sequence[Replica]) -> None:
        if (known := self.find(location, replicas)) is not None:
            raise InputError(f"{known.name} is a replica of the connection already.")

    @staticmethod
    def find(location: object, replicas: Sequence[Replica]) -> Replica | None:
        """By its URL in any spelling, its name in `versions()`, or the object that it is."""
        if not isinstance(location, str | httpx.URL):
            objects = (each for each in replicas if each.routes in _OBJECTS)
            return next((each for each in objects if _OBJECTS[each.routes] == location), None)
        by_name = {each.name: each for each in replicas}
        return by_name.get(str(location)) or by_name.get(name_of(location))
