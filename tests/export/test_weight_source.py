import itertools

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import qexport
from tests.support.engines.cases import changed, needs_release
from tests.support.engines.processes import on_test_bed, run_program
from tests.support.engines.servers import serve_vllm
from tests.support.exports import quantized, trained_weights
from tests.support.models import train
from tests.support.numbers import same_bits
from tests.support.ranks import run_ranks


def assert_is_the_checkpoint(source, pairs, folder):
    """What an engine reads from a saved export, in the order that the metadata declares."""
    saved = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    declared = [(each.name, each.dtype, each.shape) for each in source.metadata]
    assert [(name, tensor.dtype, tensor.shape) for name, tensor in pairs] == declared
    assert {name for name, _ in pairs} == saved.keys()
    assert all(same_bits(tensor, saved[name]) for name, tensor in pairs)


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("int4_w4a16", "folded"), ("int4_w4a16", "compressed-tensors"), ("fp8", "modelopt")],
)
def test_it_yields_what_it_declares(tmp_path, recipe, layout):
    export = qexport.export_for_rollout(quantized(recipe, "qwen3_moe"), layout=layout)
    source = export.as_weight_source()
    assert source.metadata is source.metadata
    for pairs in (source.iter_full(), source.iter_local(), source):
        assert_is_the_checkpoint(source, list(pairs), export.save(tmp_path))


def test_each_pass_reads_the_trainer_afresh():
    model = quantized("int4_w4a16")
    source = qexport.export_for_rollout(model).as_weight_source()
    before, after = dict(source.iter_full()), dict(train(model) and source.iter_full())
    for name, weight in trained_weights(model).items():
        assert torch.equal(after[name], weight)
        assert not torch.equal(before[name], weight)


def test_what_the_engine_could_not_serve_is_refused():
    model = quantized("fp8")
    with pytest.raises(qexport.UnsupportedError, match=r"cannot apply .*Use a packed layout"):
        qexport.export_for_rollout(model).as_weight_source()
    source = qexport.export_for_rollout(model, layout="compressed-tensors").as_weight_source()
    model.model.layers[1].mlp.down_proj.weight_quantizer.disable()
    model.model.layers[1].mlp.down_proj.input_quantizer.disable()
    with pytest.raises(qexport.UnsupportedError, match="has changed since"):
        next(source.iter_full())


def test_ranks_that_stop_at_the_last_tensor_can_go_on(tmp_path):
    model = quantized("int4_w4a16")
    folder = qexport.export_for_rollout(model, layout="compressed-tensors").save(tmp_path)

    def work():
        export = qexport.export_for_rollout(fully_shard(model), layout="compressed-tensors")
        source = export.as_weight_source()
        for _ in range(2):
            pairs = list(itertools.islice(source.iter_full(), len(source.metadata)))
            assert_is_the_checkpoint(source, pairs, folder)

    run_ranks(2, work)


@pytest.mark.engine
@pytest.mark.skipif(not on_test_bed("vllm"), reason="gloo stands in for NCCL on a CPU only")
def test_vllms_trainer_engine_updates_a_server(tmp_path):
    needs_release(0, 35)
    old = quantized("int4_w4a16")
    first, second = (
        qexport.export_for_rollout(model, layout="compressed-tensors").save(tmp_path / name)
        for name, model in (("first", old), ("second", changed(old)))
    )
    options = {"program": "vllm_over_gloo", "weight_transfer_config": {"backend": "nccl"}}
    with serve_vllm(first, no_enable_prefix_caching=True, **options) as server:
        cold = server.logprobs()
        found = run_program("vllm", "weight_source", second, server.url)
        assert found == {"is one": True, "modes": [True, True], "grouped": True}
        assert server.logprobs() != cold
        server.post("/shutdown_weight_transfer_engine")
        run_program("vllm", "weight_source", first, server.url)
        assert server.logprobs() == cold
