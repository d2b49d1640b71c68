"""`adapter_only=True` into real vLLM. Expected log-probs are those of peft's forward pass."""

import contextlib
import copy
import subprocess

import pytest
import torch

import qexport
from tests.support.adapters import EXPERTS, stepped, with_lora
from tests.support.engines import held_vllm, interpreter, serve_vllm
from tests.support.engines.cases import distance, needs, needs_release, trainer_logprobs
from tests.support.engines.processes import vllm_release
from tests.support.engines.servers import PROMPT
from tests.support.exports import quantized
from tests.support.models import tiny, tokens
from tests.support.shrink import shrunk

pytestmark = needs("vllm")

CT = "compressed-tensors"
LORA = {"enable_lora": True, "env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}}

STAND_IN = {"worker_extension_cls": "lora_experts.LoraExperts"}


def adapter_of(model, **options):
    return qexport.export_for_rollout(model, adapter_only=True, **options)


def trainer(**options):
    return with_lora(quantized("int4_w4a16"), **options)


def assert_answers_as(model, server, name="qexport"):
    """bf16 kernels differ by about 0.01, and the adapter moves a log-prob by about 0.2."""
    found = server.logprobs(model=name)
    assert distance(found, trainer_logprobs(model)) < 0.03
    with model.disable_adapter():
        assert distance(found, trainer_logprobs(model)) > 0.1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = adapter_of(trainer(), layout=CT).base.save(tmp_path_factory.mktemp("base"))
    with serve_vllm(base, **LORA, served_model_name="base") as server:
        yield server


@pytest.fixture
def connection(server):
    with qexport.connect("vllm", server.url) as connection:
        yield connection


def test_every_step_is_served_under_one_name(server, connection):
    model = trainer(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 20})
    export, base = adapter_of(model, layout=CT), server.logprobs()
    for step in range(1, 6):
        stepped(model, step)
        if step == 3:
            assert not export.verify(connection).ok
        report = export.send(connection, delta=step > 3)
        assert server.version == str(report.version)
        assert_answers_as(model, server)
    assert server.logprobs() == base
    assert [it["id"] for it in server.get("/v1/models")["data"]] == ["base", "qexport"]
    report = export.verify(connection)
    assert report.ok
    assert report.unchecked is None
    assert {check.method for layer in report.layers for check in layer.engine} <= {
        "tensor",
        "kernel",
    }


def test_sample_answers_from_the_adapter_and_no_cached_prefix_is_stale(connection):
    model, prompts = trainer(), tokens(1, 200)
    export = adapter_of(model)
    for step in (1, 2):
        stepped(model, step)
        export.send(connection)
        for _ in range(2):
            assert qexport.find_mismatch(model, export, connection, prompts, max_tokens=8).kl < 3e-3


def test_vllm_loads_the_saved_adapter_and_ours_outlives_the_eviction(server, connection, tmp_path):
    sent, saved = trainer(), stepped(trainer(rank_pattern={"up_proj": 8}), 7)
    adapter_of(sent).send(connection)
    body = {"lora_name": "saved", "lora_path": str(adapter_of(saved).save(tmp_path))}
    server.post("/v1/load_lora_adapter", body)
    try:
        assert_answers_as(saved, server, "saved")  # it takes the only slot
        export = adapter_of(stepped(sent, 8), layout=CT)
        export.send(connection)
        assert export.verify(connection).ok
        assert_answers_as(sent, server)
    finally:
        server.post("/v1/unload_lora_adapter", {"lora_name": "saved"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trainer(r=24), "rank of 24.*--max-lora-rank 32"),
        (lambda: with_lora(qexport.quantize(tiny(seed=1), "int4_w4a16")), "not the trainer's"),
        (lambda: with_lora(quantized("nvfp4_w4a16")), "not the trainer's"),
        (lambda: with_lora(tiny(num_hidden_layers=1)), "num_hidden_layers"),
    ],
    ids=["rank", "weights", "format", "config"],
)
def test_a_refusal_leaves_the_last_adapter(make, message, server, connection):
    model = trainer()
    version = adapter_of(model).send(connection).version
    with pytest.raises(qexport.UnsupportedError, match=message):
        adapter_of(make()).send(connection)
    assert server.version == str(version)
    assert_answers_as(model, server)


def test_a_layer_that_vllm_would_pass_over_is_refused(connection):
    needs_release(0, 35)
    export = adapter_of(trainer(targets=["embed_tokens", "q_proj"]))
    with pytest.raises(qexport.UnsupportedError, match=r"embed_tokens.*lora-embedding-modules"):
        export.send(connection)


def test_an_update_that_breaks_off_leaves_the_last_adapter(server, connection):
    model, broken = trainer(), stepped(trainer(), 3)
    adapter_of(model).send(connection)
    broken.get_base_model().model.layers[1].mlp.down_proj.lora_B["default"].weight.data += torch.inf
    with pytest.raises(qexport.BadValueError):
        adapter_of(broken).send(connection, bucket_size=4096)
    assert not server.paused
    assert_answers_as(model, server)


def test_a_whole_update_takes_the_adapter_off(server, connection):
    model = trainer()
    export = adapter_of(model, layout=CT)
    export.send(connection)
    merged = qexport.quantize(stepped(with_lora(tiny()), 4), "int4_w4a16")
    whole = qexport.export_for_rollout(merged, layout=CT)
    if vllm_release() < (0, 25):  # its loader misses the layers that LoRA has wrapped
        with pytest.raises(qexport.UnsupportedError, match="without --enable-lora"):
            whole.send(connection)
        assert_answers_as(model, server)
        return
    whole.send(connection)
    assert_answers_as(merged, server, "base")
    assert_answers_as(merged, server)
    with pytest.raises(qexport.UnsupportedError, match="not the trainer's"):
        export.send(connection)
    export.base.send(connection)
    export.send(connection)
    assert_answers_as(model, server)


def needs_torchvision():
    if subprocess.run([interpreter("vllm"), "-c", "import torchvision"], check=False).returncode:
        pytest.skip("this vLLM lacks torchvision, which its multimodal models import")


@contextlib.contextmanager
def serving(export, folder, **options):
    with (
        serve_vllm(export.base.save(folder), **options) as server,
        qexport.connect("vllm", server.url) as connection,
    ):
        yield server, connection


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {}), ("qwen3_vl_moe", {"target_parameters": EXPERTS, "targets": ["q_proj"]})],
)
def test_all_linear_on_a_mixture(family, options, tmp_path):
    base = shrunk(family)
    if family == "qwen3_vl_moe":
        needs_torchvision()
        base.config.text_config.norm_topk_prob = True  # as in the maker's config, which vLLM reads
    model = with_lora(copy.deepcopy(base), **options)
    export = adapter_of(model)
    text_only = {"language_model_only": family == "qwen3_vl_moe"}
    with serving(export, tmp_path, **LORA, **STAND_IN, **text_only) as (server, connection):
        for step in (1, 2):
            stepped(model, step)
            assert not export.verify(connection).ok
            export.send(connection)
            assert_answers_as(model, server)
            report = export.verify(connection)  # it runs the base's experts, without the adapter
            assert report.ok, report
            assert report.unchecked is None
            assert_answers_as(model, server)
        for name, parameter in model.named_parameters():  # the experts' share shows in the outputs
            parameter.data *= "lora_" not in name or ".experts." not in name
        assert distance(server.logprobs(model="qexport"), trainer_logprobs(model)) > 0.03
        half = with_lora(base, [], target_parameters=EXPERTS[1:])
        with pytest.raises(qexport.UnsupportedError, match="all projections"):
            adapter_of(half).send(connection)


@pytest.mark.slow
def test_a_multimodal_model(tmp_path):
    needs_torchvision()
    model = with_lora(shrunk("gemma3"))
    export = adapter_of(model)
    with serving(export, tmp_path, **LORA, language_model_only=True) as (server, connection):
        export.send(connection)
        assert_answers_as(model, server)


@pytest.mark.slow
def test_two_workers_with_quantized_activations_and_a_name_from_the_start(tmp_path):
    model = with_lora(quantized("fp8"))
    export = adapter_of(model)
    named = {"enable_lora": True, "lora_modules": f"qexport={export.save(tmp_path / 'lora')}"}
    options = {**named, "tensor_parallel_size": 2}
    with serving(export, tmp_path / "base", **options) as (server, connection):
        export.base.send(connection)  # it takes the folder's adapter off too
        assert server.logprobs(model="qexport") == server.logprobs()
        stepped(model, 1)
        assert not any("Only the" in note for note in export.send(connection).notes)
        assert distance(server.logprobs(model="qexport"), trainer_logprobs(model)) < 0.06
        assert export.verify(connection).ok


@pytest.mark.slow
def test_an_llm_object(tmp_path):
    model = trainer()
    export = adapter_of(model, layout=CT)
    with (
        held_vllm(export.base.save(tmp_path), enable_lora=True) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        for step in (1, 2):
            stepped(model, step)
            export.send(connection)
            assert export.verify(connection).ok
            assert distance(engine.logprobs(PROMPT, "qexport"), trainer_logprobs(model)) < 0.03


@pytest.mark.slow
def test_a_server_that_cannot_name_the_adapter_is_refused(tmp_path):
    export = adapter_of(trainer())
    with serving(export, tmp_path, enable_lora=True) as (server, connection):
        with pytest.raises(qexport.UnsupportedError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
            export.send(connection)
        assert not server.paused


@pytest.mark.slow
def test_a_server_without_lora_is_refused(tmp_path):
    export = adapter_of(trainer())
    with serving(export, tmp_path) as (server, connection):
        with pytest.raises(qexport.UnsupportedError, match="without --enable-lora"):
            export.send(connection)
        assert not server.paused
