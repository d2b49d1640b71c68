"""Packed updates into a real SGLang server, in a layout that ends it without the plugin."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

import qexport
from qexport import TransferError, UnsupportedError
from qexport.engines.sglang import unaided
from tests.support.doctor import finding
from tests.support.engines import serve_sglang
from tests.support.engines.cases import SMALL_BUCKETS, changed, distance, needs, trainer_logprobs
from tests.support.engines.proxy import Proxy
from tests.support.exports import quantized

pytestmark = needs("sglang")

LOAD = "update_weights_from_tensor"


def send(model, server, url=None, version=None, **options):
    export = qexport.export_for_rollout(model, layout="modelopt")
    with qexport.connect("sglang", url or server.url, api_key=server.key, **options) as sender:
        return export.send(sender, bucket_size=SMALL_BUCKETS, version=version)


def without_the_plugin(folder, model):
    """What such a server does with a send, and with one that qexport fails to refuse."""
    with serve_sglang(folder, plugin=False) as server, Proxy(server.url) as proxy:
        cold = server.logprobs()
        with pytest.raises(UnsupportedError) as refusal:
            send(model, server, proxy.url)
        after = server.logprobs()
        with mock.patch.object(unaided, "check", return_value=[]), ThreadPoolExecutor(1) as pool:
            pool.submit(send, model, server)
            try:
                server.wait_until(lambda: "Scheduler hit an exception" in server.log(), timeout=60)
                log = server.log()
            finally:
                server.stop()
    return SimpleNamespace(cold=cold, refusal=refusal, stages=proxy.stages, after=after, log=log)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    models, folders = {"A": quantized("fp8", "qwen3")}, {}
    models["B"] = changed(models["A"])
    for name, model in models.items():
        export = qexport.export_for_rollout(model, layout="modelopt")
        folders[name] = export.save(tmp_path_factory.mktemp(name))
    bare = without_the_plugin(folders["B"], models["A"])
    with serve_sglang(folders["A"]) as server:
        cold = {"A": server.logprobs(), "B": bare.cold}
        yield SimpleNamespace(**locals())


@pytest.fixture
def server(pair):
    """Holding A as version 1."""
    send(pair.models["A"], pair.server, version=1)
    return pair.server


def test_cold_loads_follow_the_trainer(pair):
    apart = distance(*pair.cold.values())
    for name, model in pair.models.items():
        assert distance(pair.cold[name], trainer_logprobs(model)) < apart / 5


@pytest.mark.parametrize("transport", ["auto", "broadcast", "directory", "http"])
def test_each_route_equals_cold_loads(transport, server, pair, tmp_path):
    directory = tmp_path if transport == "directory" else None
    for name in "BA":
        report = send(pair.models[name], server, transport=transport, directory=directory)
        assert (server.logprobs(), report.notes) == (pair.cold[name], ())


@pytest.mark.parametrize(
    ("stage", "fault", "written"),
    [
        ("begin_weight_update", "lose_reply", False),
        (f"{LOAD} 2", "lose_reply", True),
        ("end_weight_update", "refuse", True),
    ],
)
def test_a_failed_update_is_reported_truly_and_mended(stage, fault, written, server, pair):
    with Proxy(server.url) as proxy:
        proxy.at(stage, getattr(proxy, fault))
        with pytest.raises(TransferError, match="left paused" if written else "untouched"):
            send(pair.models["B"], server, proxy.url)
    assert server.version == ("incomplete after 1" if written else "1")
    if not written:
        assert server.logprobs() == pair.cold["A"]
    send(pair.models["B"], server)
    assert server.logprobs() == pair.cold["B"]


def test_running_requests_finish_on_the_old_weights(server, pair):
    expected = server.generate([5, 6, 7], 50)
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(server.generate, [5, 6, 7], 50)
        server.wait_until(lambda: server.get("/v1/loads")["loads"][0].get("num_running_reqs"))
        send(pair.models["B"], server)
        assert request.result()[0] == expected[0]


@pytest.mark.parametrize(
    ("transport", "stage"),
    [
        ("auto", "begin_weight_update"),
        ("auto", LOAD),
        ("broadcast", "update_weights_from_distributed"),
    ],
)
def test_only_the_target_model_is_selected(transport, stage, server, pair):
    bodies = []
    with Proxy(server.url) as proxy:
        proxy.at(stage, lambda request: bodies.append(request.body) or request.forward())
        send(pair.models["B"], server, proxy.url, transport=transport)
    assert json.loads(bodies[0])["selector"] == "target"


def test_released_memory_is_refused_before_pausing(server, pair):
    server.post("/release_memory_occupation", {"tags": ["weights"]})
    with pytest.raises(UnsupportedError, match=r"released .* /resume_memory_occupation"):
        send(pair.models["B"], server)
    server.post("/resume_memory_occupation", {"tags": ["weights"]})
    send(pair.models["B"], server)
    assert server.logprobs() == pair.cold["B"]


def test_without_the_plugin_it_is_refused_and_would_end_the_server(pair):
    pair.bare.refusal.match(r"would end the server\. It lacks qexport's plugin.*pip install")
    assert set(pair.bare.stages) == {"model_info", "server_info", "weights_checker"}
    assert pair.bare.after == pair.bare.cold
    assert "has no attribute 'weight_loader'" in pair.bare.log


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["tp_size", "pp_size", "dp_size"])
def test_two_workers(parallelism, pair, tmp_path):
    options = {"directory": tmp_path} if parallelism == "dp_size" else {}
    pair.server.stop()  # these come last
    with serve_sglang(pair.folders["A"], **{parallelism: 2}) as server:
        cold = server.logprobs()
        send(pair.models["B"], server, **options)
        assert distance(server.logprobs(), pair.cold["B"]) < distance(cold, pair.cold["B"]) / 5
        send(pair.models["A"], server, **options)
        assert server.logprobs() == cold


def test_doctor_only_reads(server, pair, monkeypatch):
    with Proxy(server.url) as proxy:
        options = {"url": proxy.url, "engine": "sglang"}
        monkeypatch.setenv("QEXPORT_API_KEY", "wrong")
        refused = finding("engine.contact", **options)
        assert (refused.status, "QEXPORT_API_KEY" in refused.detail) == ("failed", True)
        monkeypatch.setenv("QEXPORT_API_KEY", server.key)
        found = finding("engine.contact", **options)
        assert (found.status, "version 1. Its workers run" in found.detail) == ("passed", True)
        assert finding("engine.nccl", **options, device="cpu").status == "not run"
        assert finding("engine.transport", **options).status == "not run"
    assert set(proxy.stages) == {"model_info", "server_info", "weights_checker"}
    assert (server.logprobs(), server.version) == (pair.cold["A"], "1")
