"""HTTP connections on which a deadline bounds the whole request.

httpx's timeouts start again with every read, and its client logs each URL. So this uses httpcore,
the layer below, which takes sockets that know the deadline.
"""

import collections
import contextlib
import functools
import importlib
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import httpcore
import httpx

from qexport.engines import hosts
from qexport.engines.credentials import Credentials
from qexport.errors import InputError, TransferError, printable
from qexport.transport.deadline import Deadline, in_background

# vLLM spends about 100 bytes on a sampled token, so one prompt's samples may have ten million.
LARGEST_REPLY = 1 << 30
# Below uvicorn's 5 s, or a request could meet a connection that the server is closing.
_KEEP_ALIVE = 2.0
_TLS_RECORD = 1 << 14
_FAILURES = [httpcore.NetworkError, httpcore.ProtocolError, httpcore.ProxyError, OSError]
with contextlib.suppress(ImportError):  # httpcore lets it through, as when a proxy hangs up
    _FAILURES.append(importlib.import_module("socksio").SOCKSError)

_redact: ContextVar[Callable[[str], str] | None] = ContextVar("redact", default=None)


def _redact_record(record: logging.LogRecord) -> bool:
    """httpcore logs a reply's headers, and a redirect's repeat the query."""
    if redact := _redact.get():
        record.msg, record.args = redact(record.getMessage()), None
    return True


for _name in ("httpcore.http11", "httpcore.socks"):
    logging.getLogger(_name).addFilter(_redact_record)


class HttpPool:
    """Each request has a connection to itself, so none ever waits for another."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._cookies = httpx.Cookies()  # a gateway may keep a client on one server with them
        self._lock = threading.Lock()
        self._idle: collections.deque[tuple[float, _HttpConnection]] = collections.deque()
        self._busy: set[_HttpConnection] = set()
        self._closed = False
        self._tls = functools.cache(httpx.create_ssl_context)

    def exchange(self, request: httpx.Request, what: str, deadline: Deadline) -> tuple[int, bytes]:
        """The reply's status and body. An error keeps no frame that has the credentials."""
        connection, status = self._take(request.url, what), 0
        token = _redact.set(self._credentials.redact)
        try:
            status, body = self._exchange(connection, request, what, deadline)
        except (httpcore.TimeoutException, TimeoutError):
            failure = deadline.expired(what)
        except (*_FAILURES, UnicodeError) as error:
            cause = printable(self._credentials.redact(str(error) or type(error).__name__), 500)
            failure = TransferError(f"{what} did not get through ({cause}). Is it up?")
        except (KeyboardInterrupt, TransferError) as error:
            raise error.with_traceback(None) from None
        else:
            return status, body
        finally:
            _redact.reset(token)
            # After a route raises, uvicorn answers with 500 or what the route's handler chose, and
            # then closes the connection unannounced.
            self._put_back(connection, reusable=status // 100 == 2)
        raise failure

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[1].http.close()
            for connection in self._busy:
                connection.interrupt()

    def _exchange(
        self, connection: "_HttpConnection", request: httpx.Request, what: str, deadline: Deadline
    ) -> tuple[int, bytes]:
        connection.deadline = deadline
        if self._cookies:
            self._cookies.set_cookie_header(request)
        headers = [*request.headers.raw, (b"User-Agent", b"qexport"), *self._credentials.headers()]
        url = _core_url(request.url, self._credentials.target(request.url))
        body = request.content if request.method == "POST" else None
        with connection.http.stream(request.method, url, headers=headers, content=body) as reply:
            if cookies := [it for it in reply.headers if it[0].lower() == b"set-cookie"]:
                self._cookies.extract_cookies(httpx.Response(200, headers=cookies, request=request))
            parts, size = [], 0
            for part in reply.iter_stream():
                parts.append(part)
                if (size := size + len(part)) > LARGEST_REPLY:
                    raise TransferError(
                        f"The reply to {what} is larger than {LARGEST_REPLY:,} bytes. Check the"
                        " URL, or ask for fewer samples of a prompt at a time."
                    )
            return reply.status, b"".join(parts)

    def _take(self, url: httpx.URL, what: str) -> "_HttpConnection":
        with self._lock:
            if self._closed:
                raise TransferError(f"{what} was not sent: the connection is closed.")
            while self._idle and self._idle[0][0] < time.monotonic():
                self._idle.popleft()[1].http.close()
            if self._idle:  # httpcore connects again if the server has closed it meanwhile
                connection = self._idle.pop()[1]
            else:
                connection = _HttpConnection(url, self._credentials.proxy, self._tls)
            self._busy.add(connection)
            return connection

    def _put_back(self, connection: "_HttpConnection", reusable: bool) -> None:
        with self._lock:
            self._busy.discard(connection)
            if reusable and not self._closed:
                self._idle.append((time.monotonic() + _KEEP_ALIVE, connection))
            else:
                connection.http.close()


class _HttpConnection(httpcore.NetworkBackend):
    """One connection at a time, and the deadline of the request that is on it."""

    def __init__(
        self, url: httpx.URL, proxy: httpx.URL | None, tls: Callable[[], ssl.SSLContext]
    ) -> None:
        self.deadline = Deadline(0)
        self.socket: socket.socket | None = None
        self._interrupted = False
        context = tls() if url.scheme == "https" else None
        options: dict[str, Any] = {"ssl_context": context, "network_backend": self}
        if proxy is None:
            self.http = httpcore.ConnectionPool(**options)
            return
        options["proxy_url"] = _core_url(proxy, b"/")
        if proxy.userinfo:
            options["proxy_auth"] = (proxy.username.encode(), proxy.password.encode())
        if proxy.scheme.startswith("http"):
            self.http = httpcore.HTTPProxy(**options)
        elif issubclass(httpcore.SOCKSProxy, httpcore.ConnectionPool):
            self.http = httpcore.SOCKSProxy(**options)
        else:
            del options
            raise InputError("The environment names a SOCKS proxy. Install httpx[socks] for it.")

    def seconds(self) -> float:
        if self._interrupted:
            raise httpcore.ReadError("the connection was closed")
        if (left := self.deadline.remaining()) <= 0:
            raise httpcore.TimeoutException
        return left

    def interrupt(self) -> None:
        """From another thread. Closing the socket would not end its wait."""
        self._interrupted = True
        if self.socket is not None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # not that of TLS

    def connect_tcp(self, host: str, port: int, *args: Any, **kwargs: Any) -> "_TimedStream":
        addresses = [host]
        if not hosts.is_address(host):  # a look-up takes no timeout, and each address would its own
            addresses = in_background(hosts.addresses_of, host).result(self.seconds())
        for address in addresses[:-1]:
            with contextlib.suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return self._connect(address, port, self.seconds() / 2)
        return self._connect(addresses[-1], port, self.seconds())

    def _connect(self, address: str, port: int, seconds: float) -> "_TimedStream":
        return _TimedStream(httpcore.SyncBackend().connect_tcp(address, port, seconds), self)


class _TimedStream(httpcore.NetworkStream):
    """Gives each read and write the time that is left, in place of its own timeout."""

    def __init__(self, stream: httpcore.NetworkStream, connection: _HttpConnection) -> None:
        self._stream, self._connection = stream, connection
        connection.socket = stream.get_extra_info("socket")

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, self._connection.seconds())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if isinstance(plain := self._stream.get_extra_info("socket"), ssl.SSLSocket):
            for start in range(0, len(buffer), _TLS_RECORD):  # each is one wait
                self._stream.write(buffer[start : start + _TLS_RECORD], self._connection.seconds())
        elif buffer:
            plain.settimeout(self._connection.seconds())
            with contextlib.suppress(ConnectionError):  # it may have refused early, with a reply
                plain.sendall(buffer)

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> "_TimedStream":
        stream = self._stream.start_tls(ssl_context, server_hostname, self._connection.seconds())
        return _TimedStream(stream, self._connection)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


def _core_url(url: httpx.URL, target: bytes) -> httpcore.URL:
    return httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=target)
