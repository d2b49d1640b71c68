"""Sharded LoRA. The expected values are those of the same model in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import qexport
from tests.support.adapters import with_lora
from tests.support.exports import logits, quantized
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_exports, assert_same_tensors, exports

ONE = {"num_hidden_layers": 1}


def fsdp2(model):
    for layer in model.get_base_model().model.layers:
        fully_shard(layer)
    return fully_shard(model)


def fsdp1(model):
    return FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))


@pytest.mark.parametrize(
    ("shard", "make"),
    [
        (fsdp2, lambda: quantized("int4_w4a16", dtype=torch.float32, **ONE)),
        (fsdp2, lambda: tiny("qwen3_moe", torch.float32, **ONE)),
        (fsdp1, lambda: quantized("int4_w4a16", dtype=torch.float32, **ONE)),
    ],
    ids=["fsdp2", "mixture", "fsdp1"],
)
def test_an_adapter_and_its_base(shard, make, tmp_path):
    model = with_lora(make(), r=2)
    alone = qexport.export_for_rollout(model, adapter_only=True)
    adapter, base, config = dict(alone), dict(alone.base), alone.plan.config
    expected = logits(model)

    def work():
        export = qexport.export_for_rollout(shard(model), adapter_only=True)
        assert_same_tensors(dict(export), adapter)
        assert_same_tensors(dict(export.base), base)
        assert export.plan.config == config
        folder = export.base.save(tmp_path)
        engine = qexport.LocalEngine(folder) if dist.get_rank() == 0 else None
        export.send(engine)
        report = export.verify(engine)
        assert report.ok
        assert report.unchecked is None
        if engine is not None:
            torch.testing.assert_close(logits(engine.model), expected, atol=1e-4, rtol=0)

    run_ranks(3, work)


@pytest.mark.parametrize("order", ["unquantized", "before", "after"])
def test_lora_on_experts_is_merged(order):
    model = tiny("qwen3_moe", **ONE)
    model = with_lora(qexport.quantize(model, "int4_w4a16") if order == "after" else model, r=2)
    if order == "before":
        qexport.quantize(model, "int4_w4a16")
    model.to(torch.bfloat16)
    if order != "unquantized":
        qexport.recalibrate(model)
    expected = exports(model, ("compressed-tensors",) if order == "before" else ())

    def work():
        fsdp2(model)
        if order != "unquantized":
            qexport.recalibrate(model)
        assert_same_exports(model, expected)

    run_ranks(2, work)
