import contextlib
import json
import logging
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import qexport
from qexport import InputError, TransferError, UnsupportedError
from tests.support.engines.workers import Workers, send
from tests.support.ports import free_port

ENGINES = ["vllm", "sglang", "lmdeploy", "ms-swift"]


@contextlib.contextmanager
def answering(status, reply):
    """A server that gives `reply(request)` to everything."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply(self).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "vLLM"}, "Did you mean 'vllm'"),
        ({"engine": None}, "must be one of vllm, sglang"),
        ({"url": "127.0.0.1:8000"}, "with its scheme"),
        ({"url": "http://127.0.0.1:99999"}, "with its scheme"),
        ({"url": []}, "empty list"),
        ({"url": 8000}, "lacks collective_rpc"),
        ({"url": [Workers()] * 2}, "listed twice"),
        ({"in_flight": "drop"}, "wait, abort, keep"),
        ({"transport": "shared_memory"}, "Did you mean 'shared-memory'"),
        ({"transport": "directory"}, "go together"),
        ({"pause": "no"}, "True or False"),
        ({"timeout": float("inf")}, "finite"),
        ({"port": 70000}, "TCP port"),
        ({"device": "abacus"}, "abacus"),
        (
            {"api_key": "line\nbreak"},
            "^The API key must be a string of printable ASCII characters.$",
        ),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        qexport.connect(**{"engine": "vllm", "url": Workers(), **options})


@pytest.mark.parametrize("engine", ENGINES)
def test_a_server_that_is_down(engine):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(TransferError, match=f"Cannot connect to {url}: .*Is it up"):
        qexport.connect(engine, url)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("page", ["<html>", "{}", "[]"])
def test_a_server_that_is_something_else(engine, page):
    with (
        answering(200, lambda request: page) as url,
        pytest.raises(UnsupportedError, match=f"Cannot connect to {url}"),
    ):
        qexport.connect(engine, url)


def test_vllm_without_its_update_routes_or_with_another_backend():
    with (
        answering(404, lambda request: "{}") as url,
        pytest.raises(UnsupportedError, match="VLLM_SERVER_DEV_MODE=1"),
    ):
        qexport.connect("vllm", url)
    config = json.dumps({"vllm_config": {"weight_transfer_config": {"backend": "ipc"}}})
    with (
        answering(200, lambda request: config) as url,
        pytest.raises(UnsupportedError, match="backend 'ipc'"),
    ):
        qexport.connect("vllm", url)


def vllm_routes(version, backend, delay=0):
    def reply(request):
        if request.path == "/version":
            return json.dumps({"version": version})
        time.sleep(delay)
        return json.dumps({"vllm_config": {"weight_transfer_config": {"backend": backend}}})

    return reply


def test_a_vllm_that_is_too_old():
    with (
        answering(200, vllm_routes("0.23.1", "qexport")) as url,
        pytest.raises(UnsupportedError, match=r"is vLLM 0\.23\. .* take vLLM 0\.24 or later"),
    ):
        qexport.connect("vllm", url)


def test_vllms_system_report_may_outlast_the_timeout():
    with (
        answering(200, vllm_routes("0.35.0", "ipc", delay=3)) as url,
        pytest.raises(UnsupportedError, match="backend 'ipc'"),  # so the report was read
    ):
        qexport.connect("vllm", url, timeout=2)


def test_another_nccl_is_refused_before_the_pause(monkeypatch):
    monkeypatch.setattr("qexport.transport.process_group.nccl_version", lambda device: "2.28.9")
    monkeypatch.setattr("qexport.worker.handler.nccl_version", lambda device: "2.27.5")
    workers = Workers()
    with (
        qexport.connect("vllm", workers, transport="broadcast") as engine,
        pytest.raises(UnsupportedError, match=r'NCCL 2\.27\.5 and the trainer 2\.28\.9.*"cpu"'),
    ):
        send(engine)
    assert workers.models[0].events == []


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("way", ["argument", "environment", "url"])
def test_a_secret_reaches_the_server_and_no_log_or_error(engine, way, caplog, monkeypatch):
    secret, seen = "s3cr3t-value", []

    def echo(request):
        seen.append(request.headers["Authorization"])
        return json.dumps({"error": f"{secret} is wrong"})

    monkeypatch.setenv("QEXPORT_API_KEY", secret if way == "environment" else "")
    with answering(401, echo) as url, caplog.at_level(logging.DEBUG):
        url = url.replace("//", f"//user:{secret}@") if way == "url" else url
        with pytest.raises(TransferError, match=r"\*\*\* is wrong") as caught:
            qexport.connect(engine, url, api_key=secret if way == "argument" else None)
    assert seen == ["Basic dXNlcjpzM2NyM3QtdmFsdWU=" if way == "url" else f"Bearer {secret}"]
    assert secret not in f"{caplog.text} {caught.value} {caught.value.__cause__}"


def test_the_engines_side_imports_only_torch_and_small_libraries():
    code = (
        "import sys, qexport.worker.handler, qexport.engines.checks, qexport.wire.checkpoint;"
        "print(*{'modelopt', 'transformers', 'numba', 'megatron'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code], text=True).strip()
