"""Requests to an engine's server, within a deadline and without leaking its key."""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

import httpx

from qexport.engines import hosts
from qexport.engines.credentials import Credentials, parse_url
from qexport.engines.http_pool import HttpPool
from qexport.errors import TransferError, printable
from qexport.transport.broadcast import local_address
from qexport.transport.deadline import Deadline

_LONGEST_QUOTE = 2000


class RefusedError(TransferError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """An engine's HTTP server. Any thread may use it. `name` is its URL, without any secret.

    Attributes:
        guard: Called before each request, which it may forbid by raising.
    """

    guard: Callable[[], None] | None = None

    def __init__(self, url: object, api_key: str | None, deadline: Deadline) -> None:
        parsed = parse_url(url)
        self.name = name_of(parsed)
        self.host = parsed.host
        self.deadline = deadline
        proxy = hosts.proxy_for(httpx.URL(self.name))
        self._credentials = Credentials(parsed, api_key, proxy)
        self._pool = HttpPool(self._credentials)

    def within(self, seconds: float) -> "Server":
        """The same server under a deadline of its own, for requests outside an update."""
        other = copy.copy(self)
        other.deadline, other.guard = Deadline(seconds), None
        return other

    def get(self, route: str, **query: Any) -> Any:
        return self._request("GET", route, query, None)

    def post(self, route: str, body: Any = None, **query: Any) -> Any:
        return self._request("POST", route, query, {} if body is None else body)

    def gauge(self, name: str, label: str = "") -> float | None:
        """The sum of a Prometheus gauge's series that have `label`, or `None` if there are none."""
        try:
            text = str(self.get("/metrics"))
        except RefusedError:
            return None
        series = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", text, re.MULTILINE)
        values = [float(value) for labels, value in series if label in labels]
        return sum(values) if values else None

    def own_address(self) -> str:
        """This host's address, as the server's host sees it."""
        return local_address(self.host)

    def is_on_this_host(self) -> bool:
        return hosts.is_this_host(self.host)

    def close(self) -> None:
        """Requests that other threads are waiting for fail at once."""
        self._pool.close()

    def _request(self, method: str, route: str, query: dict[str, Any], body: Any) -> Any:
        if self.guard is not None:
            self.guard()
        deadline = self.deadline.frozen(route)
        request = httpx.Request(method, self.name + route, params=query, json=body)
        status, data = self._pool.exchange(request, route, deadline)
        try:
            content = json.loads(data)
        except (ValueError, RecursionError):
            content = data.decode(errors="replace")
        if status // 100 == 2 and not (
            isinstance(content, dict) and content.get("success") is False
        ):
            return content
        message = printable(self._credentials.redact(_message(content)), _LONGEST_QUOTE)
        del data, content  # some tracebacks show variables
        hint = self._credentials.advice if status in (401, 403) else ""
        message = message.rstrip(".\n")
        raise RefusedError(f"{route} was refused with status {status}: {message}.{hint}", status)


def name_of(url: object) -> str:
    """What messages call the server at `url`, and what tells one server from another."""
    bare = parse_url(url).copy_with(userinfo=b"", query=None, fragment=None)
    return str(bare).rstrip("/").removesuffix("/v1")


def _message(content: Any) -> str:
    while isinstance(content, dict):
        key = next((key for key in ("error", "message", "detail") if content.get(key)), None)
        if key is None:
            break
        content = content[key]
    return str(content)
