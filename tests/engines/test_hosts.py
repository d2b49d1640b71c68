"""Names and routes are made up here, and the only traffic goes to a server on 127.0.0.1."""

import http.server
import os
import socket
import threading

import httpx
import pytest

from qexport.engines import hosts
from qexport.engines.http import Server
from qexport.transport.deadline import Deadline

NAMES = {"trainer": "10.1.0.5", "debian": "127.0.1.1", "engine.cluster": "10.1.0.6"}


@pytest.fixture(autouse=True)
def network(monkeypatch):
    """This host is `trainer`."""
    resolve = socket.getaddrinfo

    def made_up(host, port, *args, **options):
        return resolve(NAMES.get(host, host), port, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", made_up)
    monkeypatch.setattr(hosts, "local_address", lambda peer: NAMES["trainer"])
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("host", ["trainer", "10.1.0.5", "debian", "127.0.0.1", "0.0.0.0", "[::1]"])
def test_this_host_by_any_of_its_names(host, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:3128")
    assert Server(f"http://{host}:8000", None, Deadline(1)).is_on_this_host()
    assert hosts.proxy_for(httpx.URL(f"http://{host}:8000")) is None


@pytest.mark.parametrize("host", ["engine.cluster", "10.1.0.6", "unknown"])
def test_other_hosts(host):
    assert not Server(f"http://{host}:8000", None, Deadline(1)).is_on_this_host()


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "10.1.0.6", False),
        ("localhost, 10.0.0.0/8", "10.1.0.6", True),
        ("10.1.0.9/24", "10.1.0.6", True),
        ("10.2.0.0/16,fd00::/8", "10.1.0.6", False),
        ("10.2.0.0/16,fd00::/8", "[fd00::6]", True),
        ("10.1.0.6", "10.1.0.6", True),
        ("10.1.0.6:8000", "10.1.0.6", True),
        ("10.1.0.6:9000", "10.1.0.6", False),
        (".cluster", "engine.cluster", True),
        ("http://engine.cluster", "engine.cluster", True),
        ("other.cluster,10.0.0.0/99", "engine.cluster", False),
        ("localhost,*", "engine.cluster", True),
    ],
)
def test_no_proxy(no_proxy, host, direct, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    proxy = hosts.proxy_for(httpx.URL(f"http://{host}:8000"))
    assert proxy == (None if direct else "http://127.0.0.1:3128")


def test_requests_take_the_way_that_was_chosen(monkeypatch):
    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as echo:
        threading.Thread(target=echo.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{echo.server_port}"
        monkeypatch.setattr(hosts, "is_this_host", lambda host: False)
        monkeypatch.setenv("http_proxy", url)
        try:
            # A proxy is asked for the whole URL, and a server for the path.
            for ranges, asked in (("fd00::/8", f"{url}/health"), ("127.0.0.0/8", "/health")):
                monkeypatch.setenv("no_proxy", ranges)
                assert Server(url, None, Deadline(30)).get("/health") == asked
        finally:
            echo.shutdown()
