"""`recalibrate` by its kept plan. Expected values are those of ModelOpt's own max calibration."""

import copy
import gc
import io
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from modelopt.torch.quantization.model_calib import max_calibrate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import qexport
from qexport.errors import BadValueError, UnsupportedError
from tests.support.cuda import simulator
from tests.support.exports import quantized
from tests.support.megatron import to_megatron
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import amax_of, weight_only

BF16 = torch.bfloat16
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
SMALL = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def redraw(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        size = torch.rand((), generator=generator) * 0.1
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * size)
    return model


def weight_amax(model):
    return {
        name.replace("_fsdp_wrapped_module.", ""): it.to("cpu", torch.float32, copy=True)
        for name, it in model.named_buffers(remove_duplicate=False)
        if "weight_quantizer" in name and name.endswith("._amax")
    }


def in_blocks(model, name):
    return model.get_submodule(name.removesuffix("._amax")).is_static_block_quant


def by_modelopt(model):
    """Each weight's amax, and for a per-tensor one the largest among fused layers."""
    model = copy.deepcopy(model).cpu()
    for name, module in model.named_modules():
        if "weight_quantizer" in name and hasattr(module, "_amax"):
            module.reset_amax()
    max_calibrate(model, distributed_sync=False)
    found = weight_amax(model)
    whole = [it for it in found if not found[it].ndim and not in_blocks(model, it)]
    for group in FUSED:
        for first in [name for name in whole if f".{group[0]}.w" in name]:
            names = [first.replace(group[0], each) for each in group]
            found |= dict.fromkeys(names, max(found[each] for each in names))
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert found
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def assert_recalibrates(model):
    expected = by_modelopt(model)
    assert_same(weight_amax(qexport.recalibrate(model)), expected)


@pytest.mark.parametrize(
    ("recipe", "family", "dtype"),
    [
        ("fp8", "llama", torch.float16),
        ("fp8_channel", "llama", torch.float32),
        ("fp8_block", "qwen3_moe", BF16),
        ("int4_w4a16", "qwen3_moe", BF16),
        ("nvfp4_w4a16", "qwen3_moe", BF16),
    ],
)
def test_every_step_gets_the_amax_of_its_weights(recipe, family, dtype):
    model = quantized(recipe, family, dtype)
    for step in range(2):
        assert_recalibrates(redraw(model, step))
        model._apply(torch.clone)  # every tensor moves


def test_widths_that_no_kernel_takes_are_measured_beside_the_rest():
    model = quantized("fp8_channel", intermediate_size=72)
    for step in range(2):
        assert_recalibrates(redraw(model, step))


CHANGES = {
    "cast": lambda model: model.float(),
    "strides": lambda model: setattr(
        up(model).weight, "data", up(model).weight.data.T.contiguous().T
    ),
    "layer": lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
    "untied amax": lambda model: vars(up(model).weight_quantizer).update(
        _buffers={"_amax": up(model).weight_quantizer._amax.clone()}
    ),
}


def up(model):
    return model.model.layers[0].mlp.up_proj


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_planned_again(change):
    model = quantized("fp8")
    gate = model.model.layers[0].mlp.gate_proj.weight_quantizer
    gate._buffers["_amax"] = up(model).weight_quantizer._amax
    CHANGES[change](qexport.recalibrate(model))
    assert_recalibrates(redraw(model))


def test_a_quantizer_that_was_switched_off_keeps_its_amax():
    model = qexport.recalibrate(quantized("fp8_channel"))
    quantizer = up(model).weight_quantizer
    before = quantizer.amax.clone()
    quantizer.disable()
    qexport.recalibrate(redraw(model))
    assert torch.equal(quantizer._amax, before)


def test_inputs_of_fused_layers_are_shared_at_every_step_and_versions_count():
    model = qexport.recalibrate(quantized("fp8"))
    mlp = model.model.layers[0].mlp
    mlp.up_proj.input_quantizer._amax.fill_(100)
    version = mlp.down_proj.weight_quantizer._amax._version
    qexport.recalibrate(model)
    assert mlp.gate_proj.input_quantizer.amax == 100
    assert mlp.down_proj.input_quantizer.amax < 100
    assert mlp.down_proj.weight_quantizer._amax._version > version


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("recipe", ["fp8", "fp8_block_ue8m0"])
def test_a_bad_weight_changes_no_amax(recipe, bad):
    model = qexport.recalibrate(quantized(recipe))
    before = amax_of(model)
    up(redraw(model)).weight.data[3, 5] = bad
    with pytest.raises(BadValueError, match=r"^model\.layers\.0\.mlp\.up_proj\.weight_quantizer:"):
        qexport.recalibrate(model)
    assert_same(amax_of(model), before)


def test_a_freed_weight_is_refused():
    model = quantized("fp8")
    weight = up(model).weight
    weight.data = weight.data.repeat(2, 1)[len(weight) :]
    qexport.recalibrate(model)
    weight.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match=r"up_proj\.weight has no storage"):
        qexport.recalibrate(model)


def test_a_copy_has_its_own_plan_and_a_plan_keeps_nothing_alive():
    model = qexport.recalibrate(quantized("int4_w4a16"))
    before = amax_of(model)
    assert_recalibrates(redraw(copy.deepcopy(model)))
    assert_same(amax_of(model), before)
    torch.save(vars(model)["_qexport_amax_plan"], file := io.BytesIO())
    assert b"qexport" not in file.getvalue()

    weight, root = weakref.ref(up(model).weight), weakref.ref(model)
    up(model).weight = nn.Parameter(up(model).weight.detach().clone())
    gc.collect()
    assert weight() is None
    del model
    gc.collect()
    assert root() is None


def test_lora_is_added_up_afresh_beside_the_planned_layers():
    model = peft.get_peft_model(
        tiny(), peft.LoraConfig(r=4, lora_alpha=4, target_modules=["o_proj"])
    )
    qexport.recalibrate(qexport.quantize(model, "fp8_channel"))
    qexport.recalibrate(redraw(model))
    attention = model.base_model.model.model.layers[0].self_attn
    adapted, plain = attention.o_proj, attention.q_proj
    merged = adapted.weight + (adapted.lora_B.default.weight @ adapted.lora_A.default.weight).to(
        BF16
    )
    for layer, weight in ((adapted, merged), (plain, plain.weight)):
        assert torch.equal(layer.weight_quantizer.amax, weight.abs().amax(1, keepdim=True))


@pytest.mark.parametrize("trainer", ["torch", pytest.param("megatron", marks=pytest.mark.slow)])
def test_tensor_parallel_ranks_get_the_amax_of_whole_rows(trainer):
    model = tiny()
    whole = model.model.layers[0].mlp.down_proj.weight.abs().amax(1, keepdim=True)

    def work():
        if trainer == "megatron":
            (split,) = to_megatron(model, tp=2)
            layer = split.decoder.layers[0].mlp.linear_fc2
        else:
            split, mesh = model, init_device_mesh("cpu", (2,))
            for each in model.model.layers:
                parallelize_module(each.mlp, mesh, {"down_proj": RowwiseParallel()})
            layer = model.model.layers[0].mlp.down_proj
        qexport.recalibrate(qexport.quantize(split, "fp8_channel"))
        layer.weight_quantizer._amax.zero_()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces:
            qexport.recalibrate(split)
        assert torch.equal(layer.weight_quantizer.amax, whole)
        assert reduces.call_count == 1

    run_ranks(2, work)


def fsdp1(model):
    policy = MixedPrecision(BF16, buffer_dtype=torch.float32)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), mixed_precision=policy)


def fsdp2(model, placement=None):
    mesh, policy = init_device_mesh("cpu", (3,)), MixedPrecisionPolicy(BF16)
    return fully_shard(model, mesh=mesh, mp_policy=policy, shard_placement_fn=placement)


def by_columns(model):
    return fsdp2(model, lambda it: Shard(it.ndim - 1) if it.shape[-1] % 3 == 0 else None)


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2, by_columns])
def test_shards_are_measured_in_place_and_reduced_once(wrap):
    """Three ranks split fp32 masters inside rows, blocks and experts."""
    cases = []
    for blocks in (None, {-1: 64}, {-1: 128, -2: 128}):
        model = tiny("qwen3_moe", torch.float32, num_hidden_layers=1, moe_intermediate_size=192)
        qexport.quantize(model, weight_only(num_bits=(4, 3), axis=None, block_sizes=blocks))
        rounded = copy.deepcopy(redraw(model)).bfloat16()
        cases.append((model, by_modelopt(rounded)))

    def work():
        for model, expected in cases:
            wrapped = qexport.recalibrate(wrap(model))
            for buffer in wrapped.buffers():
                buffer.fill_(7)
            with (
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
                mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
            ):
                qexport.recalibrate(wrapped)
            assert_same(weight_amax(wrapped), expected)
            assert (reduces.call_count, gathers.called) == (1, wrap is by_columns)
        if dist.get_rank() == 1:
            for parameter in wrapped.parameters():
                getattr(parameter, "_local_tensor", parameter).detach().fill_(torch.nan)
        with pytest.raises(BadValueError, match="NaN"):
            qexport.recalibrate(wrapped)
        assert_same(weight_amax(wrapped), expected)

    run_ranks(3, work)


def on_gpu(recipe, experts):
    model = tiny("qwen3_moe", num_experts=experts, **SMALL)
    return qexport.quantize(model, recipe, calibration=[tokens(1, 4) % 32]).cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", ["nothing", "weights", "some weights", "everything"])
def test_on_a_gpu_whatever_is_offloaded(offloaded):
    model = qexport.recalibrate(on_gpu("fp8", 2))
    redraw(model)
    expected = by_modelopt(model)
    if offloaded == "everything":
        model.to("cpu", non_blocking=True)
    elif offloaded != "nothing":
        for parameter in list(model.parameters())[:: 1 if offloaded == "weights" else 2]:
            parameter.data = parameter.data.to("cpu", non_blocking=True)
    assert_same(weight_amax(qexport.recalibrate(model)), expected)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("recipe", ["fp8", "int4_w4a16"])
def test_launches_and_waits_do_not_grow_with_the_experts(recipe):
    def cost(experts):
        model = redraw(qexport.recalibrate(on_gpu(recipe, experts)))
        before = simulator.totals()
        qexport.recalibrate(model)
        spent = simulator.totals() - before
        assert_same(weight_amax(model), by_modelopt(model))
        return spent["launch"], spent["sync"]

    few = cost(4)
    assert few == cost(64)
    assert few[1] == 1
