"""`adapter_only=True` into real vLLM. Expected log-probs are those of peft's forward pass."""

import pytest
import torch

import qexport
from tests.support.adapters import stepped, with_lora
from tests.support.engines import serve_vllm
from tests.support.engines.cases import distance, needs, trainer_logprobs
from tests.support.exports import quantized
from tests.support.models import tiny, tokens

pytestmark = needs("vllm")

CT = "compressed-tensors"
LORA = {"enable_lora": True, "env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}}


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
    qexport.export_for_rollout(merged, layout=CT).send(connection)
    assert_answers_as(merged, server, "base")
    assert_answers_as(merged, server)
    with pytest.raises(qexport.UnsupportedError, match="not the trainer's"):
        export.send(connection)
    export.base.send(connection)
    export.send(connection)
    assert_answers_as(model, server)
