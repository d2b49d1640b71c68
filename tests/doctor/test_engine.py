"""The checks of an engine, with faults and on a GPU: real handlers behind vLLM's routes.

`tests/engines/` runs them against the real vLLM and SGLang, on a CPU.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import qexport
from qexport.doctor import transports
from qexport.doctor.findings import DoctorOptions
from qexport.engines import hosts
from qexport.worker import diagnosis
from tests.support.doctor import finding
from tests.support.engines.workers import Workers, send
from tests.support.ports import free_port

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@contextlib.contextmanager
def serving(workers, change=lambda reply: None, **routes):
    config = {"weight_transfer_config": {"backend": "qexport"}, "parallel_config": {}}
    answers = {
        "server_info": {"vllm_config": config},
        "version": {"version": "0.35.0"},
        "weight_info": {"weight_version": "7"},
        "is_sleeping": {"is_sleeping": False},
        "get_world_size": {"world_size": len(getattr(workers, "handlers", [0]))},
        **routes,
    }

    class Routes(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(answers[self.path.partition("?")[0].strip("/")])

        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            replies = workers.collective_rpc(call["method"], call["args"])
            for reply in replies:
                change(reply)
            self.answer({"results": replies})

        def answer(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Routes) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def told(**changes):
    return lambda reply: reply.get("environment", {}).update(changes)


def on_gpu(index):
    """The worker that the checks of the transports have started, or will use."""
    return transports._peer(torch.device("cuda", index), DoctorOptions().timeout)


def test_a_worker_tells_no_secret(monkeypatch):
    for name in ("HF_TOKEN", "QEXPORT_API_KEY", "NCCL_PLUGIN_AUTH_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    found = diagnosis.environment(torch.device("cpu"))
    assert (found["settings"]["NCCL_ALGO"], "hunter2" in json.dumps(found)) == ("Ring", False)


@pytest.mark.parametrize("transport", ["shared-memory", "broadcast", "directory"])
def test_probes_in_the_middle_of_a_trainers_update(transport, tmp_path):
    def probe_before_each_bucket(message):
        if message["op"] == "load":
            options = {"transport": transport, "directory": str(tmp_path), "device": "cpu"}
            found.append(finding("engine.transport", url, **options).status)

    workers, found = Workers(0, 0, tamper=probe_before_each_bucket), []
    with (
        serving(workers) as url,
        qexport.connect("vllm", workers, transport="broadcast", device="cpu") as sender,
    ):
        send(sender)
    assert found == ["passed"] * 3
    for model in workers.models:
        assert (model.values(), model.events) == ([[1.0], [2.0], [3.0]], ["open", "seal"])


@pytest.mark.parametrize(
    ("fault", "cause"), [({"hash": "xxh3:0"}, "damaged"), ({"nbytes": 1 << 40}, "at most")]
)
def test_a_probe_that_is_damaged_or_too_large(fault, cause):
    with serving(Workers(tamper=lambda it: (it.get("probe") or {}).update(fault))) as url:
        found = finding("engine.transport", url, transport="shared-memory", device="cpu")
    assert (found.status, cause in found.detail) == ("failed", True)


def test_a_transport_that_fails_before_one_that_works(monkeypatch, tmp_path):
    def other_folder(message):
        if message.get("transport") == "shared-memory":
            message["address"]["folder"] = f"{tmp_path}{message['address']['folder']}"

    monkeypatch.setattr("qexport.doctor.engine.ROOM", 0)
    with serving(Workers(tamper=other_folder)) as url:
        found = finding("engine.transport", url, device="cpu")
    assert found.status == "warning"
    assert "through broadcast (gloo). A faster transport failed. shared-memory" in found.detail


@pytest.mark.parametrize(
    ("options", "contact", "why"),
    [
        ({"change": lambda reply: reply.pop("probes", None)}, "warning", "older qexport"),
        ({"is_sleeping": {"is_sleeping": True}}, "passed", "paused"),
        (
            {"server_info": {"vllm_config": {"weight_transfer_config": {"backend": "nccl"}}}},
            "warning",
            "Without qexport's plugin",
        ),
    ],
)
def test_an_engine_that_takes_no_probe(options, contact, why):
    with serving(Workers(), **options) as url:
        assert finding("engine.contact", url).status == contact
        found = finding("engine.transport", url, device="cpu")
    assert (found.status, why in found.detail) == ("not run", True)


def test_another_release_of_qexport(monkeypatch):
    monkeypatch.setattr(diagnosis, "_versions", lambda: {"qexport": "0.2.0"})
    with serving(Workers(), told(versions={"qexport": "0.1.0"})) as url:
        found = finding("engine.contact", url)
    assert (found.status, "This is qexport 0.2.0" in found.detail) == ("warning", True)


def test_no_engine():
    found = finding("engine.contact", f"http://127.0.0.1:{free_port()}")
    assert (found.status, "Is it up?" in found.detail) == ("failed", True)


@pytest.mark.gpu
def test_an_engine_on_the_same_gpu():
    with serving(on_gpu(0)) as url:
        found = finding("engine.transport", url)
        assert found[:2] == ("passed", "Every worker read a probe through cuda-ipc.")
        assert finding("engine.nccl", url).status == "not run"
        found = finding("engine.nccl", url, transport="broadcast")
        assert (found.status, "another GPU" in found.remedy) == ("failed", True)


@pytest.mark.gpu
@two_gpus
def test_an_engine_on_another_gpu():
    with serving(on_gpu(1)) as url:
        assert finding("engine.nccl", url).status == "passed"
        found = finding("engine.transport", url, transport="broadcast")
    assert found[:2] == ("passed", "Every worker read a probe through broadcast (NCCL).")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("theirs", "near", "status", "remedy"),
    [
        ({"nccl": "2.1.0"}, True, "warning", "the same torch"),
        ({"nccl": "2.1.0"}, False, "failed", "the same torch"),
        ({"settings": {"NCCL_PROTO": "LL"}}, False, "failed", "with NCCL_PROTO=LL"),
        ({"settings": {"NCCL_CUMEM_ENABLE": "0"}}, True, "warning", "with NCCL_CUMEM_ENABLE=0"),
        ({"settings": {"NCCL_CUMEM_ENABLE": "0"}}, False, "passed", ""),
        ({"settings": {"NCCL_DEBUG": "INFO"}}, True, "passed", ""),
    ],
)
def test_nccl_that_differs(theirs, near, status, remedy, monkeypatch):
    monkeypatch.setattr(hosts, "is_this_host", lambda host: near)
    monkeypatch.setattr(hosts, "proxy_for", lambda url: None)
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    with serving(on_gpu(0), told(gpu="another", **theirs)) as url:
        found = finding("engine.nccl", url)
        assert (found.status, remedy in found.remedy) == (status, True)
        if remedy:
            assert "not tried" in finding("engine.transport", url, transport="broadcast").detail
