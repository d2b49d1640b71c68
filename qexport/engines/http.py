"""Requests to an engine's server, within a deadline and without leaking its key."""

import copy
import re
from typing import Any

import httpx

from qexport.engines import hosts
from qexport.errors import InputError, TransferError
from qexport.transport.broadcast import local_address
from qexport.transport.deadline import Deadline

_LONGEST_MESSAGE = 2000
_NEEDS_KEY = " Pass `api_key`, or set QEXPORT_API_KEY."
# Below uvicorn's 5 s, or a request could meet a connection that the server is closing.
_KEEP_ALIVE = 2.0


class RefusedError(TransferError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """An engine's HTTP server. `name` is its URL, without any password."""

    def __init__(self, url: object, api_key: str | None, deadline: Deadline) -> None:
        parsed = _parse(url)
        bare = parsed.copy_with(userinfo=b"", query=None, fragment=None)
        self.name = str(bare).rstrip("/").removesuffix("/v1")
        self.host = parsed.host
        self.deadline = deadline
        self._secrets = [each for each in (api_key, parsed.password) if each]
        self._client = httpx.Client(
            base_url=self.name,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            auth=(parsed.username, parsed.password) if parsed.userinfo else None,
            transport=httpx.HTTPTransport(
                limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE), proxy=hosts.proxy_for(bare)
            ),
        )

    def within(self, seconds: float) -> "Server":
        """The same server under a deadline of its own, for requests outside an update."""
        other = copy.copy(self)
        other.deadline = Deadline(seconds)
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
        self._client.close()

    def _request(self, method: str, route: str, query: dict[str, Any], body: Any) -> Any:
        seconds = self.deadline.left(route)
        try:
            reply = self._client.request(
                method, route, params=query, json=body, timeout=seconds, follow_redirects=False
            )
        except httpx.TimeoutException:
            raise self.deadline.expired(route) from None
        except httpx.HTTPError as error:
            cause = self._redact(str(error) or type(error).__name__)
            raise TransferError(f"{route} did not get through ({cause}). Is it up?") from None
        if reply.status_code == 500 and (stream := reply.extensions.get("network_stream")):
            stream.close()  # uvicorn is about to, unannounced, and would reset the next request
        try:
            content = reply.json()
        except ValueError:
            content = reply.text
        if not reply.is_success or (isinstance(content, dict) and content.get("success") is False):
            hint = _NEEDS_KEY if reply.status_code in (401, 403) else ""
            message = self._redact(_message(content))[:_LONGEST_MESSAGE].rstrip(".\n")
            raise RefusedError(
                f"{route} was refused with status {reply.status_code}: {message}.{hint}",
                reply.status_code,
            )
        return content

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _parse(url: object) -> httpx.URL:
    # The URL is not quoted in the error: it may hold a password.
    problem = InputError("`url` must look like http://127.0.0.1:8000, with its scheme and host.")
    try:
        parsed = httpx.URL(url) if isinstance(url, str | httpx.URL) else None
    except httpx.InvalidURL:
        raise problem from None
    if parsed is None or parsed.scheme not in ("http", "https") or not parsed.host:
        raise problem
    if not 0 < (parsed.port or 80) < 1 << 16:
        raise problem
    return parsed


def _message(content: Any) -> str:
    while isinstance(content, dict):
        key = next((key for key in ("error", "message", "detail") if content.get(key)), None)
        if key is None:
            break
        content = content[key]
    return str(content)
