"""Checkpoints that keep in one matrix what the model quantizes as several layers."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import qexport
from tests.support.exports import by_modelopt, calibrate, logits, rule, served, trained_weights
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_tensors
from tests.support.shrink import shrunk

FUSED = "model.layers.0.attention.query_key_value"


def packed(model):
    return qexport.export_for_rollout(model, layout="compressed-tensors")


def test_the_codes_are_each_layers_own_in_the_checkpoints_order(tmp_path):
    """The model has its gate last, and the checkpoint first."""
    model = qexport.quantize(shrunk("hrm_text"), "fp8_block_ue8m0")
    trained = trained_weights(model)

    (file,) = packed(model).save(tmp_path).glob("*.safetensors")

    layer, saved = "model.L_module.layers.0", load_file(file)
    scales = saved[f"{layer}.attn.gqkv_proj.weight_scale"].float().repeat_interleave(128, 0)
    names = (f"{layer}.self_attn.{it}_proj.weight" for it in ("gate", "q", "k", "v"))
    expected = torch.cat([trained[name] for name in names]).float()
    assert torch.equal(saved[f"{layer}.attn.gqkv_proj.weight"].float() * scales, expected)


@pytest.mark.parametrize("recipe", ["int4_w4a16", "fp8_channel", "fp8_block_ue8m0"])
def test_an_update_is_verified_and_shows_no_mismatch(recipe, tmp_path):
    model = qexport.quantize(shrunk("param2moe", torch.float32), recipe)
    export = packed(model)
    engine, before = served(export, tmp_path), logits(model)
    model.model.layers[0].self_attn.k_proj.weight.data *= -2
    qexport.recalibrate(model)

    export.send(engine)

    assert f"{FUSED}.weight" in export.plan.schemes
    assert export.verify(engine).ok
    assert (logits(engine.model) - logits(model)).norm() < 0.1 * (before - logits(model)).norm()
    assert not qexport.find_mismatch(model, export, engine, [[5, 6]], max_tokens=1).suspects


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("fp8", {}, "each have a scale"),
        ("nvfp4_w4a16", {}, "each have a scale"),
        ("fp8_block", {"num_key_value_heads": 1}, "meet inside a block of 128 rows"),
    ],
)
def test_a_scale_that_would_span_two_layers_is_refused(recipe, settings, cause):
    model = qexport.quantize(shrunk("param2moe", **settings), recipe, calibration=calibrate)
    with pytest.raises(qexport.UnsupportedError, match=f"{FUSED} cannot be packed.*{cause}"):
        packed(model)


def test_shards_give_the_bytes_of_one_process():
    model = qexport.quantize(shrunk("param2moe"), "fp8_channel")
    expected = dict(packed(model))

    def work():
        for module in (*model.model.layers, model):
            fully_shard(module)
        assert_same_tensors(dict(packed(model)), expected)

    run_ranks(2, work)


def test_layers_that_are_quantized_differently_are_refused():
    only_q = rule("*q_proj.weight_quantizer", num_bits=(4, 3), axis=0)
    with pytest.raises(qexport.UnsupportedError, match="not quantized alike"):
        packed(by_modelopt(shrunk("param2moe"), [only_q]))
