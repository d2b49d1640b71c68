"""FSDP2 and Megatron ranks over NCCL, against ModelOpt's quantizers and a model on one GPU."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qexport
from tests.support.megatron import shard, to_megatron
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import LAYOUTS, assert_same_exports, exports
from tests.support.sweeps import slow, slow_but

pytestmark = pytest.mark.gpu


def train_and_export_with_fsdp(recipe):
    def quantized():
        model = tiny(num_hidden_layers=1).cuda()
        return qexport.quantize(model, recipe, calibration=[tokens().cuda()])

    model, whole, mesh = quantized(), quantized(), init_device_mesh("cuda", (2,))
    before = whole.model.layers[0].mlp.up_proj.weight.clone()
    fully_shard(model.model.layers[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    ids = tokens(seed=mesh.get_rank()).cuda()
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    qexport.recalibrate(model)

    for name, parameter in model.named_parameters():
        whole.get_parameter(name).data.copy_(parameter.full_tensor())
    qexport.recalibrate(whole)
    layer = whole.model.layers[0].mlp.up_proj
    assert not torch.equal(layer.weight, before)
    expected = exports(whole, LAYOUTS[recipe][:1])
    folded = expected["folded"][0]["model.layers.0.mlp.up_proj.weight"]
    assert torch.equal(folded, layer.weight_quantizer(layer.weight))
    assert_same_exports(model, expected)


@pytest.mark.parametrize("recipe", ["nvfp4", *slow("fp8", "int4_w4a16", "mxfp4")])
def test_fsdp_ranks_export_after_a_step_what_one_gpu_does(recipe):
    run_ranks(2, partial(train_and_export_with_fsdp, recipe), backend="nccl")


def export_with_megatron(family, recipe, sizes):
    model = tiny(family, num_hidden_layers=sizes.get("pp", 1))
    (chunk,) = to_megatron(model, **sizes)
    qexport.quantize([chunk.cuda()], recipe)
    export = qexport.export_for_rollout([chunk], hf_config=model.config)
    tensors, checked = dict(export), 0
    for name, layer in chunk.named_modules():
        if getattr(getattr(layer, "weight_quantizer", None), "is_enabled", False):
            trained = layer.weight_quantizer(layer.weight)
            assert trained.device == torch.device("cuda", torch.distributed.get_rank())
            assert not torch.equal(trained, layer.weight)
            exported = shard(chunk, f"{name}.weight", tensors, model.config)
            assert torch.equal(exported, trained), name  # but for the sign of a zero
            checked += 1
    assert checked >= 4
    assert export.verify().ok


MEGATRON = [
    ("llama", "nvfp4_w4a16", {"tp": 2}),
    ("qwen3_moe", "int4_w4a16", {"ep": 2}),
    ("llama", "int4_w4a16", {"pp": 2}),
]


@pytest.mark.parametrize(("family", "recipe", "sizes"), slow_but(MEGATRON, *MEGATRON[:2]), ids=str)
def test_megatron_ranks_export_what_their_quantizers_give(family, recipe, sizes):
    run_ranks(2, partial(export_with_megatron, family, recipe, sizes), backend="nccl")
