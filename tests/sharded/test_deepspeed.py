"""DeepSpeed's ZeRO. Expected values are one process's, or the forward pass's."""

import os

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import qexport
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import (
    amax_of,
    assert_same_exports,
    assert_same_tensors,
    assert_serves_what_it_computes,
    exports,
    logits_of,
    with_recipe,
)

ONE, CT = {"num_hidden_layers": 1}, ("compressed-tensors",)


def settings(stage, **zero):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 1000,
            "reduce_bucket_size": 1 << 18,
            **zero,
        },
    }


def start(deepspeed, model, stage=3, **zero):
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings(stage, **zero))[0]


def step(engine):
    ids = tokens(seed=dist.get_rank())
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
    return engine


def run(ranks, work):
    def main():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        work()

    run_ranks(ranks, main)


def test_zero3_has_the_bytes_of_one_process(deepspeed, tmp_path):
    """Three ranks split weights inside rows. The head is tied, and the norms stay gathered."""
    model = with_recipe(tiny("qwen2", tie_word_embeddings=True, **ONE), "int4_w4a16")
    moe = tiny("qwen3_moe", **ONE)
    alone = with_recipe(tiny("qwen3_moe", **ONE), "fp8")
    expected = exports(model, CT), exports(alone, ("modelopt",))

    def work():
        early = qexport.export_for_rollout(model)
        engine = start(deepspeed, model)
        assert engine.module.lm_head.weight.shape == (0,)
        assert_same_exports(engine, expected[0])
        assert_same_tensors(dict(early), expected[0]["folded"][0])

        before = amax_of(engine)
        qexport.recalibrate(step(engine))
        assert not any(torch.equal(before[name], it) for name, it in amax_of(engine).items())
        assert_serves_what_it_computes(engine)
        saved = qexport.export_for_rollout(engine.module, keep_attrs=False).save(tmp_path / "out")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
        assert torch.equal(logits_of(loaded), logits_of(engine))
        with pytest.raises(qexport.UnsupportedError, match="cannot be folded in place"):
            qexport.fold_weights(engine)

        deepspeed.utils.set_z3_leaf_modules(moe, [type(moe.model.layers[0].mlp)])
        engine = with_recipe(start(deepspeed, moe), "fp8")
        assert_same_exports(engine, expected[1])
        assert torch.equal(logits_of(engine), logits_of(alone))

    run(3, work)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_other_ways_to_start(deepspeed, ranks):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)

    def work():
        assert_serves_what_it_computes(
            step(qexport.quantize(start(deepspeed, tiny(**ONE), stage=2), "int4_w4a16"))
        )
        adapted = peft.get_peft_model(tiny(**ONE), lora, autocast_adapter_dtype=False)
        engine = qexport.quantize(start(deepspeed, adapted), "int4_w4a16")
        assert_serves_what_it_computes(qexport.recalibrate(step(engine)))

        engine = start(deepspeed, tiny(**ONE), offload_param={"device": "cpu", "pin_memory": False})
        assert_serves_what_it_computes(qexport.quantize(engine, "int4_w4a16"))
        whole = dict(qexport.export_for_rollout(engine))
        alone = [dist.new_group([rank]) for rank in range(ranks)][dist.get_rank()]
        with deepspeed.zero.GatheredParameters(engine.parameters()):
            assert_same_tensors(dict(qexport.export_for_rollout(engine, group=alone)), whole)

        config = tiny(**ONE).config
        with deepspeed.zero.Init(config_dict_or_path=settings(3)):
            model = transformers.LlamaForCausalLM(config)
        with pytest.raises(qexport.UnsupportedError, match=r"before deepspeed\.initialize"):
            qexport.quantize(model, "fp8", calibration=[tokens()])
        engine = start(deepspeed, qexport.quantize(model, "int4_w4a16"))
        assert_serves_what_it_computes(step(engine))

    run(ranks, work)


def test_what_zero3_computes_with_other_values_is_refused(deepspeed):
    def work():
        engine = qexport.quantize(start(deepspeed, tiny(**ONE)), "int4_w4a16")
        expected = dict(qexport.export_for_rollout(engine))

        # These three need a GPU or a disk to start, so their marks are set by hand.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine._config.zero_config, "zero_quantized_weights", True)
            with pytest.raises(qexport.UnsupportedError, match="zero_quantized_weights"):
                qexport.export_for_rollout(engine)
        shard = engine.module.lm_head.weight.ds_tensor
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shard, "ds_quant_scale", None, raising=False)
            with pytest.raises(qexport.UnsupportedError, match="nontrainable_weights"):
                qexport.export_for_rollout(engine)
        shard.final_location = deepspeed.runtime.zero.offload_config.OffloadDeviceEnum.nvme
        with pytest.raises(qexport.UnsupportedError, match=r"on NVMe.*GatheredParameters"):
            qexport.export_for_rollout(engine)
        shard.final_location = None
        with deepspeed.zero.GatheredParameters(engine.parameters()):
            shard.final_location = "nvme"
            assert_same_tensors(dict(qexport.export_for_rollout(engine)), expected)
            shard.final_location = None

        model = tiny(dtype=torch.float32, **ONE)
        autocast = {"enabled": True, "dtype": "bfloat16"}
        config = settings(3) | {"bf16": {"enabled": False}, "torch_autocast": autocast}
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        with pytest.raises(qexport.UnsupportedError, match="torch_autocast"):
            qexport.export_for_rollout(engine)

    run(1, work)


def test_weights_that_something_else_has_emptied_never_replace_a_saved_export(tmp_path):
    model = tiny(**ONE)
    export = qexport.export_for_rollout(model)
    good = {path: path.read_bytes() for path in export.save(tmp_path / "out").rglob("*.*")}
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    with pytest.raises(qexport.UnsupportedError, match=r"embed_tokens.weight has the shape \[0\]"):
        export.save(tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == good
