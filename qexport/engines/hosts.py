"""Whether a server is on this host, the proxy that leads to it, and its name in our files."""

import contextlib
import hashlib
import ipaddress
import os
import socket
import urllib.request
from pathlib import Path

import httpx

from qexport.transport.broadcast import local_address


def is_this_host(host: str) -> bool:
    """Whether a name or an address is one of this host's. Nothing is sent to it."""
    try:
        found = addresses_of(host)
    except (OSError, UnicodeError):
        return False
    return any(map(_is_own, found))


def addresses_of(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(each[4][0]) for each in found))


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def proxy_for(url: httpx.URL) -> str | None:
    """The environment's. httpx would take a range in `no_proxy` for a single address."""
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    entries = [each.strip().rpartition("://")[2] for each in proxies.get("no", "").split(",")]
    if not proxy or any(_exempts(entry, url) for entry in entries) or is_this_host(url.host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_own(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if parsed.is_loopback or parsed.is_unspecified:
        return True
    try:
        return local_address(address) == address
    except OSError:  # no route leads there
        return False


def _exempts(entry: str, url: httpx.URL) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)
    return bool(urllib.request.proxy_bypass_environment(url.netloc.decode(), {"no": entry}))  # type: ignore[attr-defined]


def server_key(url: str, *scope: object) -> str:
    """Hex digits that stand for a server in the names of this user's files, within `scope`.

    Containers may share a folder, and each mean another server by one URL.
    """
    parts = [*scope, os.getuid(), url.replace("://localhost:", "://127.0.0.1:")]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/self/ns/net").stat().st_ino)
    return hashlib.sha256(repr(parts).encode()).hexdigest()
