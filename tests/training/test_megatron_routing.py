"""Engines apply the routing probability after the down projection, and Megatron before it."""

import modelopt.torch.opt as mto
import pytest
import torch

import qexport
from tests.support.megatron import run, to_megatron
from tests.support.megatron_families import SHARDINGS, plain_model
from tests.support.megatron_served import IDS, assert_serves, by_modelopt, error, trained_logits
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import weight_only
from tests.support.sweeps import slow_but

FP8 = weight_only(num_bits=(4, 3), axis=None)
FP8["quant_cfg"].append({"quantizer_name": "*experts*input_quantizer", "cfg": {"num_bits": (4, 3)}})


@pytest.mark.parametrize(
    ("sizes", "family"),
    slow_but([(it, f) for it in SHARDINGS for f in ("qwen3_moe", "glm4_moe")], ({"ep": 2},)),
    ids=str,
)
def test_static_activation_scales_serve_the_trainers_logits(sizes, family):
    def work():
        chunks = qexport.quantize(plain_model(family, **sizes), FP8, calibration=[IDS])
        assert_serves([chunks[0].eval()])

    run_ranks(2 if sizes else 1, work)


@pytest.mark.parametrize("left_out", ["nothing", "experts.3"])
def test_the_amax_is_that_of_the_same_model_in_transformers(left_out):
    model = tiny("qwen3_moe", torch.float32, norm_topk_prob=True, num_hidden_layers=1)
    name = "model.layers.0.mlp.experts.0.down_proj.input_quantizer._amax"

    def scale(trainer):
        rules = [*FP8["quant_cfg"], {"quantizer_name": f"*{left_out}.*", "enable": False}]
        qexport.quantize(trainer, FP8 | {"quant_cfg": rules}, calibration=[IDS])
        first = float(dict(qexport.export_for_rollout(trainer))[name])
        qexport.recalibrate(trainer, calibration=[IDS[:1, :5]])
        return first, float(dict(qexport.export_for_rollout(trainer))[name])

    found = run_ranks(2, lambda: scale(to_megatron(model, ep=2)), timeout=40)[0]
    whole = (
        scale(model)
        if left_out == "nothing"
        else run_ranks(1, lambda: scale(to_megatron(model)))[0]
    )
    assert found == pytest.approx(whole, rel=1e-4)


def test_scales_from_modelopts_own_calibration_are_refused_until_measured_again():
    def work():
        chunks = by_modelopt(plain_model("qwen3_moe"), FP8)
        remedy = r"qexport.recalibrate\(model, calibration=data\)"
        for _ in range(2):
            with pytest.raises(qexport.UnsupportedError, match=remedy):
                qexport.export_for_rollout(chunks)
            qexport.recalibrate(chunks)
        assert qexport.export_for_rollout(chunks, keep_attrs=False).verify().ok
        assert_serves(qexport.recalibrate(chunks, calibration=[IDS]))

    run_ranks(1, work)


def test_the_order_changes_neither_outputs_nor_gradients():
    def outcome(chunks):
        logits = run(chunks, IDS, backward=True)
        return logits, {name: it.grad for name, it in chunks[0].named_parameters()}

    def work():
        chunks = qexport.quantize(plain_model("qwen3_moe"), FP8, calibration=[IDS])
        for name, quantizer in chunks[0].named_modules():
            if name.endswith("_quantizer") and hasattr(quantizer, "disable_quant"):
                quantizer.disable_quant()
            elif name.endswith("_quantizer"):
                [it.disable_quant() for it in quantizer]
        torch.testing.assert_close(outcome(chunks), outcome(plain_model("qwen3_moe")))

    run_ranks(1, work)


def test_a_restored_model_keeps_the_order():
    def work():
        chunks = qexport.quantize(plain_model("qwen3_moe"), FP8, calibration=[IDS])
        (fresh,) = plain_model("qwen3_moe")
        mto.restore_from_modelopt_state(fresh, mto.modelopt_state(chunks[0]))
        fresh.load_state_dict(chunks[0].state_dict())
        assert error(trained_logits([fresh]), trained_logits(chunks)) == 0
        assert_serves([fresh.eval()])

    run_ranks(1, work)
