"""A kernel that skips a quantizer on one rank of a sharded trainer stops every rank."""

import contextlib
import functools
import os
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import qexport
from tests.sharded.test_deepspeed import start
from tests.support import fused, megatron
from tests.support.exports import trained_weights
from tests.support.fused import patched, refusal
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_serves_what_it_computes

BF16, ONE = torch.bfloat16, {"num_hidden_layers": 1}


def is_unit(module):
    return type(module).__name__.endswith(("DecoderLayer", "Block"))


def fsdp2(model, dtype=BF16):
    for module in [*filter(is_unit, reversed([*model.modules()])), model]:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def fsdp1(model, use_orig_params=False):
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=functools.partial(lambda_auto_wrap_policy, lambda_fn=is_unit),
        device_id=torch.device("cpu"),
        mixed_precision=MixedPrecision(BF16),
        use_orig_params=use_orig_params,
    )


def step(model):
    loss = model(input_ids=tokens(), labels=tokens()).loss
    if hasattr(model, "backward"):
        model.backward(loss)
        model.step()
    else:
        loss.backward()


def assert_all_ranks_stop(export, module, kernel, name, run):
    assert export.verify().forward_pass is None
    run()
    assert (export.verify().forward_pass, export.verify().passes.unseen) == ("training", 0)
    with patched(module, kernel) if dist.get_rank() == 1 else contextlib.nullcontext():
        run()
    refusal(lambda: dict(export), name)
    run()
    assert export.verify().ok


def check(wrap, family="llama"):
    model = tiny(family, tie_word_embeddings=True, **ONE).train()
    mlp = model.model.layers[0].mlp
    wrapped = qexport.quantize(wrap(model), "int4_w4a16")
    export, run = qexport.export_for_rollout(wrapped), lambda: step(wrapped)
    if family == "llama":
        assert_all_ranks_stop(export, mlp, fused.mlp, "mlp.down_proj.weight", run)
    else:
        assert_all_ranks_stop(export, mlp.experts, fused.experts, "experts.gate_up_proj", run)


def test_fsdp():
    def work():
        check(fsdp2)
        check(fsdp1)
        check(functools.partial(fsdp1, use_orig_params=True), "qwen3_moe")

    run_ranks(2, work)


def test_one_rank_does_not_leave_the_others_waiting_to_fold():
    def work():
        model = qexport.quantize(fsdp2(tiny(**ONE).train()), "int4_w4a16")
        mlp, alone = model.model.layers[0].mlp, dist.get_rank() == 1
        with patched(mlp, fused.mlp) if alone else contextlib.nullcontext():
            step(model)
        with mock.patch("qexport.training.fold.log") as log:
            qexport.fold_weights(model)
        assert ("folding changes" in str(log.warning.call_args)) == alone

    run_ranks(2, work)


def test_zero3(deepspeed):
    def work():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        check(functools.partial(start, deepspeed), "qwen3_moe")

    run_ranks(2, work)


def test_megatron():
    model = tiny(**ONE)

    def kernel(self, hidden, *args, **kwargs):
        F.linear(hidden, self.linear_fc1.weight)
        return type(self).forward(self, hidden, *args, **kwargs)

    def work():
        chunks = qexport.quantize(megatron.to_megatron(model, tp=2), "int4_w4a16")
        export = qexport.export_for_rollout(chunks, hf_config=model.config)
        run = functools.partial(megatron.train_step, chunks, tokens())
        mlp = chunks[0].decoder.layers[0].mlp
        assert_all_ranks_stop(export, mlp, kernel, "mlp.linear_fc1.weight", run)

    run_ranks(2, work)


@pytest.mark.parametrize("family", ["mamba", pytest.param("jamba", marks=pytest.mark.slow)])
def test_dt_proj_is_planned_as_it_trains_before_any_pass(family):
    sizes = (
        {"time_step_rank": 32}
        if family == "mamba"
        else {
            "mamba_dt_rank": 32,
            "num_experts": 2,
            "attn_layer_period": 3,
            "attn_layer_offset": 1,
            "num_hidden_layers": 3,
        }
    )
    model = tiny(family, torch.float32, **sizes)

    def work():
        qexport.quantize(fsdp2(model, None), "int4_w4a16")
        plan = (export := qexport.export_for_rollout(model)).plan
        assert not any("dt_proj" in name for name in plan.schemes)
        step(model.train())
        assert export.verify().ok
        assert export.plan == plan
        assert_serves_what_it_computes(model.eval())

    run_ranks(2, work)


def test_sharded_lora_is_merged_under_the_trainers_autocast():
    config = peft.LoraConfig(r=8, target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(dtype=torch.float32, **ONE), config)
    name = "model.layers.0.mlp.up_proj.weight"

    def work():
        export = qexport.export_for_rollout(qexport.quantize(fsdp2(model, None), "int8_w8a8"))
        before = dict(export)[name]
        with torch.autocast("cpu", BF16):
            step(model)
            expected = trained_weights(model)[f"base_model.model.{name}"]
        assert not torch.equal(before, expected)
        assert torch.equal(dict(export)[name], expected)
        qexport.fold_weights(model, keep_attrs=True)
        assert torch.equal(dict(export)[name], expected)

    run_ranks(2, work)
