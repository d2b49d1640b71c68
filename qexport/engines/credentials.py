"""What proves a request's right to a server, and how it is kept out of errors and logs."""

import base64
import functools
import json
import logging
import re
import sys
import traceback
import urllib.parse
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import httpx

from qexport.errors import InputError

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

# Any other value of a query, such as the 2 of `v=2`, is hidden only beside its name.
_SHORTEST_TOKEN = 8
_MATCHED = 200  # characters of a secret. The rest of a longer one is taken to end at a space.
_NAMES_A_SECRET = re.compile("token|key|secret|pass|pwd|auth|sig|code", re.IGNORECASE)
_QUERY_START = re.compile(r"\?[\w.-]+=")
# An unescaped password such as 123/abc ends the authority early, and would pass for port and path.
_CUT_PASSWORD = re.compile(r"\w+://[^/?#:\[]*+:[^/?#]*+.*@")


class Credentials:
    """A URL's password and query, an API key, and a proxy's password. Its repr shows none.

    Attributes:
        advice: A sentence for a server that does not accept them.
    """

    def __init__(self, url: httpx.URL, api_key: str | None, proxy: str | None = None) -> None:
        self.proxy = None if proxy is None else _parse_proxy(proxy)
        self.advice = " Pass `api_key`, or set QEXPORT_API_KEY."
        self._authorization = f"Bearer {api_key}" if api_key else None
        if url.userinfo:
            self._authorization = f"Basic {_basic(url)}"
            self.advice = " The URL's user and password were sent. Without them, the API key is."
            if api_key:
                log.warning(
                    "The URL of %s has a user, whose password is sent in place of the API key: a"
                    " request has room for one. Leave out the one that the server does not need.",
                    url.netloc.decode(),
                )
        self._query = [pair for pair in url.query.decode().split("&") if pair]
        secrets = [api_key or "", *_secrets_in(url)]
        secrets += _secrets_in(self.proxy) if self.proxy else []
        longest_first = sorted(set(filter(None, secrets)), key=len, reverse=True)
        self._secrets = "|".join(map(_pattern, longest_first))

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Authorization", self._authorization.encode())] if self._authorization else []

    def target(self, url: httpx.URL) -> bytes:
        """The path and query to ask for. A route's own parameters win over the given URL's."""
        given = [pair for pair in self._query if pair.partition("=")[0] not in url.params]
        query = "&".join(filter(None, [url.query.decode(), *given])).encode()
        return url.raw_path.partition(b"?")[0] + (b"?" + query if query else b"")

    def redact(self, text: str) -> str:
        return re.sub(self._secrets, "***", text) if self._secrets else text


def without_locals(function: Callable[P, R]) -> Callable[P, R]:
    """For a call that takes a URL or a key: Rich and Sentry show a traceback's variables."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        seen = {id(sys.exception())}  # one that the caller is handling keeps its frames
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            each: BaseException | None = error
            while each is not None and id(each) not in seen:
                seen.add(id(each))
                traceback.clear_frames(each.__traceback__)
                each = each.__cause__ or each.__context__
            raise

    return call


def parse_url(url: object) -> httpx.URL:
    parsed = _parsed(url, ("http", "https"))
    if parsed is None:  # it is not quoted, since it may hold a password
        raise InputError(
            "`url` must look like http://127.0.0.1:8000, with its scheme and host. In a password,"
            " write / as %2F, ? as %3F and # as %23. In a path, write @ as %40."
        )
    return parsed


def _parse_proxy(url: str) -> httpx.URL:
    parsed = _parsed(url, ("http", "https", "socks5", "socks5h"))
    if parsed is None:
        raise InputError(
            "The environment's http_proxy, https_proxy or all_proxy must look like"
            " http://proxy:3128. Correct it, or list the engine's host in no_proxy."
        )
    return parsed


def _parsed(url: object, schemes: tuple[str, ...]) -> httpx.URL | None:
    if not isinstance(url, str | httpx.URL):
        return None
    if _CUT_PASSWORD.match(_QUERY_START.split(str(url))[0]):
        return None
    try:
        parsed = httpx.URL(url)
        usable = parsed.scheme in schemes and parsed.host and 0 < (parsed.port or 80) < 1 << 16
    except (httpx.InvalidURL, UnicodeError):
        return None
    return parsed if usable else None


def _basic(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def _secrets_in(url: httpx.URL) -> list[str]:
    found = []
    if url.userinfo:  # a user without a password is a token
        found += [_basic(url).rstrip("="), url.password or url.username]
    for pair in url.query.decode().split("&"):
        name, _, value = pair.partition("=")
        alone = len(value) >= _SHORTEST_TOKEN or _NAMES_A_SECRET.search(name)
        found += [value if alone else pair, urllib.parse.unquote_plus(value if alone else pair)]
    return found


def _pattern(secret: str) -> str:
    """Matches it however a server escapes it, and however often: for a URL, a page or JSON."""
    rest = r"\S*" if len(secret) > _MATCHED else ""
    return "".join(map(_spellings, secret[:_MATCHED])) + rest


def _spellings(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    forms = [
        "".join(f"%(?:25)*{byte:02x}" for byte in character.encode(errors="replace")),
        re.escape(json.dumps(character)[1:-1].lstrip("\\") or character),
        f"u{ord(character):04x}",
        r"&#?\w{1,8};",
        "[ +]" if character == " " else re.escape(character),
    ]
    return rf"\\{{0,16}}(?i:{'|'.join(forms)})"
