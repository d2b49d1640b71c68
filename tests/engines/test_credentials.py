"""Every server and proxy is on 127.0.0.1."""

import base64
import contextlib
import html
import json
import logging
import traceback
import urllib.parse

import pytest

import qexport
from qexport import InputError, QExportError, TransferError
from qexport.engines import hosts
from qexport.engines.http import Server, name_of
from qexport.transport.deadline import Deadline
from tests.support.raw_http import reply, serving

SECRET = 'hunter2/"<&>+ \\@:x'
QUOTED = urllib.parse.quote(SECRET, safe="")
SIGNS = ("hunter2", *(base64.b64encode(it).decode() for it in (b"me:hunter", b"hunter")))
WAYS = {
    "key": ("http://HOST", SECRET),
    "password": (f"http://me:{QUOTED}@HOST", None),
    "user": (f"http://{QUOTED}@HOST", None),
    "query": (f"http://HOST/?v=2&token={QUOTED}", None),
    "proxy": ("http://HOST", None),
}


def everything_shown(error):
    """Its whole chain, hidden or not, with the variables of every frame below the test's."""
    shown = []
    while error is not None:
        below = error.__traceback__ and error.__traceback__.tb_next
        found = traceback.TracebackException(type(error), error, below, capture_locals=True)
        shown += [repr(error), *found.format(chain=False)]
        error = error.__cause__ or error.__context__
    return "".join(shown)


def leaks(text):
    return [line for line in text.splitlines() if any(sign in line for sign in SIGNS)]


def echo(request):
    said = f"{request.path} {request.headers} {SECRET} {html.escape(SECRET)} {SECRET!r}"
    yield reply(json.dumps({"detail": [said]}), 401, f"Location: {request.path}\r\n")


def garble(request):
    yield f"{request.path} {request.headers['Authorization']}\r\n\r\n".encode()


@pytest.mark.parametrize("answer", [echo, garble])
@pytest.mark.parametrize("way", WAYS)
def test_no_spelling_of_a_secret_is_shown(way, answer, caplog, monkeypatch):
    with serving(answer) as own, caplog.at_level(logging.DEBUG):
        host = own.removeprefix("http://")
        if way == "proxy":
            monkeypatch.setattr(hosts, "proxy_for", lambda url: f"http://me:{QUOTED}@{host}")
        with pytest.raises(TransferError, match=f"Cannot connect to {own}:") as caught:
            qexport.connect("vllm", WAYS[way][0].replace("HOST", host), api_key=WAYS[way][1])
    assert leaks(everything_shown(caught.value) + caplog.text) == []


@pytest.mark.parametrize("answer", [echo, garble])
def test_a_later_request_shows_no_secret_in_its_frames(answer):
    with serving(answer) as url:
        server = Server(f"{url}?token={QUOTED}", SECRET, Deadline(60))
        with contextlib.closing(server), pytest.raises(TransferError) as caught:
            server.post("/pause")
    assert leaks(everything_shown(caught.value)) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda url: qexport.connect(url, "vllm"),
        lambda url: qexport.connect("vllm", url.replace("http", "ftp")),
        lambda url: qexport.connect("vllm", url.replace("@", "/x@")),
        lambda url: qexport.connect("vllm", url.replace("//", "")),
        lambda url: qexport.connect("vllm", url, timeout=0),
        lambda url: qexport.connect("vllm", {url}),
        lambda url: qexport.connect("vllm", url.encode()),
        lambda url: qexport.sample(url, [[1]]),
        lambda url: qexport.sample(url.replace("@", "x" * 200 + "@"), [[1]]),
    ],
)
def test_a_url_that_is_malformed_or_misplaced_is_not_quoted(call):
    with serving(echo) as own, pytest.raises(QExportError) as caught:
        call(own.replace("//", "//me:hunter2@") + "/?token=hunter2")
    error = caught.value
    assert leaks(f"{error!r} {error.__cause__!r}") == []


@pytest.mark.parametrize("password", ["123/hunter2", "/hunter2", "123?x", "123#x", "a@hunter2/x"])
def test_a_password_that_would_pass_for_a_port_or_a_host_is_refused(password):
    url = f"http://me:{password}@127.0.0.1/?token=a@hunter2"
    with pytest.raises(InputError, match="write / as %2F") as caught:
        name_of(url)
    shown = f"{caught.value} {InputError(url)} {InputError(url.partition('/?')[0])}"
    assert leaks(shown) == []
    assert "123" not in shown


def test_an_at_sign_elsewhere_is_kept():
    assert name_of("https://gateway/@me/engine") == "https://gateway/@me/engine"
    assert asked("/me%40x?user=me@x") == ["/me%40x/pause?user=me@x", None]


@pytest.mark.parametrize("password", ["hunter2/x", "123/hunter2"])
def test_a_malformed_proxy_is_not_quoted(password, monkeypatch):
    monkeypatch.setattr(hosts, "proxy_for", lambda url: f"http://me:{password}@127.0.0.1")
    with serving(echo) as url, pytest.raises(InputError, match="http_proxy") as caught:
        qexport.connect("vllm", url)
    assert leaks(everything_shown(caught.value)) == []


def asked(url_ending, api_key=None, user="", **query):
    def answer(request):
        yield reply(json.dumps([request.path, request.headers["Authorization"]]))

    with serving(answer) as url:
        server = Server(url.replace("//", f"//{user}") + url_ending, api_key, Deadline(60))
        with contextlib.closing(server):
            return server.get("/pause", **query)


def test_a_query_is_sent_with_every_request():
    assert asked("/v1?token=a%2Fb+c", "key") == ["/pause?token=a%2Fb+c", "Bearer key"]
    assert asked("/x/?mode=mine&flag", mode="wait") == ["/x/pause?mode=wait&flag", None]


def test_a_password_takes_the_keys_place_with_a_warning(caplog):
    assert asked("", user="me:p%40ss@") == ["/pause", "Basic bWU6cEBzcw=="]
    assert caplog.text == ""
    assert asked("", "key", "me:p%40ss@") == ["/pause", "Basic bWU6cEBzcw=="]
    assert "in place of the API key" in caplog.text


def test_a_refusal_is_short_text():
    said = "\x1b]0;title\x07\x9b2J\rstart" + "x" * 5_000_000 + "end"
    with (
        serving(lambda request: [reply(json.dumps({"error": said}), 500)]) as url,
        pytest.raises(TransferError, match=r"\\x1b]0;title\\x07\\x9b2J\\rstartx.*xend") as caught,
    ):
        qexport.connect("vllm", url)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 2200
