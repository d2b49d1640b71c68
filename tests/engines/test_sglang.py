"""A real SGLang server without the plugin, and its loaders for the packed layouts."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import qexport
from qexport import TransferError, UnsupportedError
from qexport.engines import checks
from qexport.engines.sglang.routes import model_name
from qexport.formats.dtypes import dtype_named
from tests.support.engines import serve_sglang
from tests.support.engines.cases import changed, distance, needs, trainer_logprobs, watching
from tests.support.engines.processes import run_program
from tests.support.engines.proxy import REFUSAL, Proxy
from tests.support.exports import PACKED_LAYOUTS, quantized
from tests.support.models import smollm, tiny, tokens
from tests.support.sampling import assert_samples_as_asked

pytestmark = needs("sglang")

BUCKET_SIZE = 8 << 20
LOAD = "update_weights_from_tensor"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    a = qexport.quantize(smollm(layers=2), "int4_w4a16")
    models = {"A": a, "B": changed(a)}
    exports = {name: qexport.export_for_rollout(model) for name, model in models.items()}
    folders = {name: it.save(tmp_path_factory.mktemp(name)) for name, it in exports.items()}
    with serve_sglang(folders["B"]) as other:
        cold = {"B": other.logprobs()}
        prompt = tokens(1, 40)[0].tolist()
        continued = other.generate(prompt, 1)[:2]
        with qexport.connect("sglang", other.url, api_key=other.key) as sender:
            qexport.export_for_rollout(a).send(sender)
        through_plugin = other.logprobs()
    with serve_sglang(folders["A"], plugin=False) as server:
        cold["A"] = server.logprobs()

        def connect(url=server.url, **options):
            return qexport.connect("sglang", url, api_key=server.key, **options)

        def send(name, sender, **options):
            export = qexport.export_for_rollout(models[name])  # one that has counted no versions
            return export.send(sender, bucket_size=BUCKET_SIZE, **options)

        yield SimpleNamespace(**locals())


@pytest.fixture
def server(pair):
    """Holding A as version 1."""
    with pair.connect() as sender:
        pair.send("A", sender, version=1)
    return pair.server


def test_cold_loads_follow_the_trainer(pair):
    for name, model in pair.models.items():
        assert (
            distance(pair.cold[name], trainer_logprobs(model)) < distance(*pair.cold.values()) / 10
        )


def test_the_plugin_passes_a_folded_update_on(pair):
    assert pair.through_plugin == pair.cold["A"]


def test_sampling_settings(server, pair):
    with pair.connect() as sender:
        assert_samples_as_asked(sender, pair.models["A"], tolerance=0.2)
        with pytest.raises(UnsupportedError, match="repetition_penalty passes over the prompt"):
            qexport.sample(sender, [[5]], repetition_penalty=1.1)


@pytest.mark.parametrize("transport", ["auto", "broadcast", "directory", "http"])
def test_each_route_equals_cold_loads(transport, server, pair, tmp_path):
    directory = tmp_path if transport == "directory" else None
    with pair.connect(transport=transport, directory=directory) as sender:
        for version, name in enumerate("BA", 2):
            pair.send(name, sender)
            assert (server.logprobs(), server.version) == (pair.cold[name], str(version))
        assert sender.transports == {server.url: transport.replace("auto", "shared-memory")}
        assert len(list(tmp_path.glob("*/*/config.json"))) == (transport == "directory")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stage", "fault", "written"),
    [
        ("pause_generation", "lose_reply", False),
        ("begin_weight_update", "lose_reply", False),
        ("update_weight_version", "lose_reply", False),
        (f"{LOAD} 2", "refuse", True),
        (f"{LOAD} 2", "lose_reply", True),
        ("end_weight_update", "refuse", True),
        ("flush_cache", "refuse", False),
        ("update_weight_version 2", "refuse", True),
    ],
)
def test_a_failed_request(stage, fault, written, server, pair):
    with Proxy(server.url) as proxy, watching(server) as seen:
        with pair.connect(proxy.url) as sender:
            proxy.at(stage, getattr(proxy, fault))
            with pytest.raises(TransferError, match="left paused" if written else "old version"):
                pair.send("B", sender)
        switches = [it for it in proxy.stages if it.endswith("_generation")]
        assert switches[-1] == ("pause_generation" if written else "continue_generation")
        assert server.version == ("incomplete after 1" if written else "1")
        with pair.connect(proxy.url) as sender:
            if written:  # another trainer, whose early failure must not resume the mix
                proxy.at("begin_weight_update", proxy.refuse)
                with pytest.raises(TransferError, match=f"{REFUSAL}.*stays paused"):
                    pair.send("B", sender)
            pair.send("B", sender)
    assert server.logprobs() == pair.cold["B"]
    assert all(each in pair.cold.values() for each in seen)


def test_the_prefix_cache_is_flushed(server, pair):
    server.generate(pair.prompt, 1)
    with pair.connect() as sender:
        pair.send("B", sender)
    assert server.generate(pair.prompt, 1)[:2] == pair.continued


@pytest.mark.parametrize("in_flight", ["wait", "abort", "keep"])
def test_requests_in_flight(in_flight, server, pair):
    prompt = [5, 6, 7]
    with pair.connect(in_flight=in_flight) as sender, ThreadPoolExecutor(1) as pool:
        request = pool.submit(server.generate, prompt, 200)
        server.wait_until(lambda: server.get("/v1/loads")["loads"][0].get("num_running_reqs"))
        pair.send("B", sender)
        generated, logprobs, reason = request.result()
    assert reason == ("abort" if in_flight == "abort" else "length")
    if in_flight != "abort":
        old, new = (trainer_logprobs(pair.models[name], prompt + generated)[-20:] for name in "AB")
        assert (distance(logprobs[-20:], new) < distance(logprobs[-20:], old)) == (
            in_flight == "keep"
        )


def test_what_it_cannot_serve_is_refused_before_pausing(server, pair):
    cases = [
        (
            quantized("fp8"),
            {},
            r"cannot apply .*input_quantizer.*packed layout, or keep_attrs=False",
        ),
        (quantized("fp8_channel"), {"layout": "modelopt"}, "no FP8_PER_CHANNEL_PER_TOKEN"),
        (pair.models["A"], {"layout": "compressed-tensors"}, "quantization method is None"),
        (tiny(), {}, "hidden_size is 576 in the engine|head_dim is 64 in the engine"),
        (tiny("qwen2"), {}, "model_type is 'llama' in the engine"),
    ]
    with Proxy(server.url) as proxy, pair.connect(proxy.url) as sender:
        for model, options, cause in cases:
            with pytest.raises(UnsupportedError, match=cause):
                qexport.export_for_rollout(model, **options).send(sender)
        assert set(proxy.stages) == {"model_info", "server_info", "weights_checker"}


def test_the_key_comes_from_the_environment_and_reaches_no_log(server, pair, monkeypatch, caplog):
    with (
        pytest.raises(TransferError, match="QEXPORT_API_KEY"),
        qexport.connect("sglang", server.url, api_key="wrong") as sender,
    ):
        pair.send("B", sender)
    monkeypatch.setenv("QEXPORT_API_KEY", server.key)
    with caplog.at_level(logging.DEBUG), qexport.connect("sglang", server.url) as sender:
        pair.send("B", sender)
    assert "send_request_headers" in caplog.text
    assert server.key not in caplog.text + repr(sender)


def test_segments_are_private_and_do_not_pile_up(server, pair):
    def segments():
        mapped = (Path(it.path) for it in psutil.Process().memory_maps())
        return sorted(it for it in mapped if it.match("/dev/shm/qexport-*/*") and it.exists())

    def descriptors():
        return sum(psutil.Process(pid).num_fds() for pid in server.members())

    with pair.connect() as sender:
        pair.send("B", sender)
        first, before = segments(), descriptors()
        for _ in range(5):
            pair.send("B", sender)
        assert (segments(), descriptors() <= before + 1) == (first, True)
        assert {path.stat().st_mode & 0o777 for path in first} == {0o600}
    assert first
    assert not any(path.exists() for path in first)


def test_its_loaders_expect_the_tensors_of_the_packed_layouts(tmp_path):
    plans = {}
    for recipe, layouts in PACKED_LAYOUTS.items():
        for layout in layouts if recipe != "nvfp4_experts" else ():
            model = quantized(recipe, num_key_value_heads=4)
            export = qexport.export_for_rollout(model, layout=layout)
            plans[str(export.save(tmp_path / f"{recipe}-{layout}"))] = export.plan
    found = run_program("sglang", "sglang_loaders", *plans)
    for folder, plan in plans.items():
        if isinstance(found[folder], str):  # SGLang's own refusal, which qexport must foresee
            with pytest.raises(UnsupportedError):
                checks.check_layout(plan, "SGLang")
            continue
        checks.check_layout(plan, "SGLang")
        sent = {
            model_name(plan, spec.name).rpartition(".")[2]: [
                math.prod(spec.shape),
                dtype_named(spec.dtype).itemsize,
            ]
            for spec in plan.tensors
            if spec.name.startswith("model.layers.0.mlp.down_proj.")
        }
        if folder.endswith("w4a16-modelopt"):
            del found[folder]["input_scale"]  # a placeholder that SGLang never reads
        assert sent == found[folder], folder
