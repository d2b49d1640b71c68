"""Every server is on 127.0.0.1."""

import contextlib
import importlib.util
import itertools
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import qexport
from qexport import TransferError
from qexport.engines import hosts, http_pool
from qexport.engines.http import Server
from qexport.transport.deadline import Deadline
from tests.support.ports import free_port
from tests.support.raw_http import reply, serving


def client(url, seconds=60):
    return contextlib.closing(Server(url, None, Deadline(seconds)))


def sockets_to(url):
    port = int(url.rpartition(":")[2])
    return [it for it in psutil.Process().net_connections() if it.raddr and it.raddr.port == port]


def dripping(start, drop=b"x"):
    """For 30 s, with each byte well within the timeout."""

    def answer(request):
        yield start
        for _ in range(600):
            time.sleep(0.05)
            yield drop
        request.close_connection = True

    return answer


@pytest.mark.parametrize(
    "answer",
    [
        dripping(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"),
        dripping(b"HTTP/1.1 200 OK\r\nX-Slow: "),
        dripping(b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ],
    ids=["body", "headers", "continue"],
)
def test_a_timeout_bounds_a_reply_that_drips_in(answer):
    with serving(answer) as url:
        with pytest.raises(TransferError, match=r"No answer to /\w+ within 0\.3 s"):
            qexport.connect("vllm", url, timeout=0.3)
        assert sockets_to(url) == []


def test_a_timeout_bounds_a_request_that_is_read_slowly():
    finished = threading.Event()

    def answer(request):
        for _ in range(600):
            if not request.rfile.read(1 << 15) or finished.wait(0.05):
                break
        request.close_connection = True
        yield reply("1")

    with serving(answer) as url, client(url) as server:
        with pytest.raises(TransferError, match="No answer"):
            server.within(0.5).post("/update", "x" * (1 << 24))
        finished.set()


def test_a_timeout_bounds_the_look_up_of_a_name(monkeypatch):
    finished = threading.Event()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **more: finished.wait(30) and [])
    with client("http://engine.invalid", 0.2) as server:
        with pytest.raises(TransferError, match="No answer"):
            server.get("/health")
        finished.set()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
def test_https(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=engine -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    def answer(request):
        if request.path == "/slow":
            yield from dripping(b"HTTP/1.1 200 OK\r\nX-Slow: ")(request)
        yield reply(request.rfile.read(int(request.headers["Content-Length"])).decode())

    with serving(answer, tls=tls) as url:
        with client(url) as server, pytest.raises(TransferError, match="CERTIFICATE_VERIFY"):
            server.get("/")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with client(url) as server:
            assert server.post("/echo", list(range(20_000))) == list(range(20_000))
            with pytest.raises(TransferError, match="No answer"):
                server.within(0.3).get("/slow")


@pytest.mark.parametrize("status", [400, 500, 501])
def test_a_connection_is_not_used_again_after_an_error(status):
    """uvicorn closes it a moment after a route has raised, whatever status its handler chose."""

    def answer(request):
        yield reply("7", status if request.path == "/fail" else 200)
        if request.path == "/fail":
            request.rfile.read(1)  # the next request, or the end
            request.close_connection = True

    with serving(answer) as url, client(url) as server:
        with pytest.raises(TransferError, match=f"status {status}"):
            server.get("/fail")
        assert server.get("/next") == 7


def test_a_connection_is_kept_until_its_server_restarts():
    seen = []

    def answer(request):
        seen.append(request.connection)
        yield reply(str(len(set(seen))))

    port = free_port()
    with contextlib.ExitStack() as stack:
        with serving(answer, port) as url:
            server = stack.enter_context(client(url))
            assert 1 in [server.get("/") for _ in range(3)][1:]
            seen[-1].shutdown(socket.SHUT_RDWR)
        seen.clear()
        with serving(answer, port):
            assert server.get("/") == 1


def test_samples_in_flight_hold_up_no_request_and_end_with_the_connection():
    arrived = threading.Semaphore(0)

    def answer(request):
        if request.path == "/generate":
            arrived.release()
            request.rfile.read(1)  # until the client leaves
            request.close_connection = True
        else:
            yield reply("1")

    with serving(answer) as url, ThreadPoolExecutor(256) as pool:
        with client(url) as server:
            samples = [pool.submit(server.within(600).get, "/generate") for _ in range(256)]
            assert all(arrived.acquire(timeout=60) for _ in samples)
            assert server.get("/pause") == 1
        assert all(isinstance(it.exception(60), TransferError) for it in samples)
        assert sockets_to(url) == []


def test_the_largest_reply(monkeypatch):
    monkeypatch.setattr(http_pool, "LARGEST_REPLY", 100_000)

    def answer(request):
        if request.path == "/endless":
            yield b"HTTP/1.1 200 OK\r\n\r\n"
            yield from itertools.repeat(b"x" * 4096)
        yield reply("x" * int(request.path[1:]))

    with serving(answer) as url, client(url) as server:
        assert len(server.get("/100000")) == 100_000
        for route in ("/100001", "/endless"):
            with pytest.raises(TransferError, match="larger than 100,000 bytes"):
                server.get(route)


def test_a_socks_proxy_that_hangs_up(monkeypatch):
    """As `ssh -D` does when the engine is down."""
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor(1) as pool:
        place = f"127.0.0.1:{proxy.getsockname()[1]}"
        monkeypatch.setattr(hosts, "proxy_for", lambda url: f"socks5h://{place}")
        with client(f"http://{place}") as server:
            asking = pool.submit(server.get, "/health")
            if not importlib.util.find_spec("socksio"):
                assert "Install httpx[socks]" in str(asking.exception(60))
                return
            proxy.settimeout(60)
            with proxy.accept()[0] as taken:
                taken.recv(99)
            assert isinstance(asking.exception(60), TransferError)


def test_a_gateways_cookie_is_sent_back():
    def answer(request):
        yield reply(str(request.headers["Cookie"]), headers="Set-Cookie: route=b; Path=/\r\n")

    with serving(answer) as url, client(url) as server:
        assert [server.get("/"), server.get("/")] == ["None", "route=b"]
