import pytest
import torch

import qexport
from qexport.compat import modelopt as compat
from qexport.formats import Scheme, codec
from qexport.kernels import selfcheck
from qexport.sources import quantizer_settings, quantizers
from qexport.training import backend
from tests.support.exports import by_modelopt, quantized, rule
from tests.support.models import tiny, tokens
from tests.support.quantizers import modelopt_quantizer

NVFP4 = Scheme("nvfp4", (1, 16))
# Folded and packed, as qexport 0.1.0 gave them on ModelOpt 0.49 and Transformers 5.27.
FINGERPRINTS = {
    "fp8": ("a7239a38fac6", "3c9d0db197eb"),
    "fp8_channel": ("76fd2202cbc2", "c26546427d58"),
    "fp8_block": ("0744113bc565", "a8fcef0e870b"),
    "int8_w8a8": ("cbf393e2969e", "5b583d16a55d"),
    "int4_w4a16": ("e667551e63e8", "a1f65609c899"),
    "int4_awq": ("e667551e63e8", "a1f65609c899"),
    "nvfp4": ("7e2e81a026dd", "81a4a5c02c7a"),
    "nvfp4_w4a16": ("103d2cd4887f", "622472ca5626"),
    "nvfp4_experts": ("f2da70f3ccaf", "58decd6e8b3d"),
    "mxfp4": ("312a6448aa34", "4ea6cae5b692"),
    "mxfp8": ("e01256069259", "70d949f997f8"),
    "fp8_kv": ("f8186c3df32b", "1a87f05c67f7"),
}


@pytest.mark.parametrize("recipe", FINGERPRINTS)
def test_a_shipped_recipe_has_one_plan_on_every_release(recipe):
    model = tiny("qwen3_moe", num_hidden_layers=1)
    qexport.quantize(model, recipe, calibration=tokens(1, 1))  # which leaves two experts unreached
    layouts = ("folded", "compressed-tensors")
    plans = [qexport.export_for_rollout(model, layout=layout).plan for layout in layouts]
    assert tuple(plan.fingerprint[:12] for plan in plans) == FINGERPRINTS[recipe]


def test_checkpointed_experts_get_the_same_gradients_and_leave_torch_as_it_was():
    linear, models = (
        torch.nn.functional.linear,
        [quantized("int4_w4a16", "qwen3_moe") for _ in "ab"],
    )
    models[0].gradient_checkpointing_enable({"use_reentrant": False})
    for model in models:
        model.train()(tokens(), labels=tokens(), use_cache=False).loss.backward()
    assert torch.nn.functional.linear is linear
    for ours, plain in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(ours.grad, plain.grad)


def test_modelopts_own_per_token_amax_is_known_after_a_forward_pass():
    per_token = rule("*mlp*input_quantizer", num_bits=8, type="dynamic", block_sizes={-1: None})
    model = by_modelopt(tiny(), [per_token])
    (scheme,) = {it.scheme for it in qexport.export_for_rollout(model).plan.activations.values()}
    assert (scheme.format, scheme.granularity, scheme.dynamic) == ("int8", "row", True)


def test_a_plan_from_a_later_modelopt_gives_its_quantizers():
    blocks = {"-1": 16, "type": "dynamic", "scale_bits": [4, 3]}
    settings = {"num_bits": [2, 1], "block_sizes": blocks, "effective_bits": 4.5}
    assert (
        quantizers.activation_scheme(quantizer_settings.from_settings(settings)).format == "nvfp4"
    )


def test_a_trainer_that_drops_small_nvfp4_blocks_is_noticed(monkeypatch):
    def as_on_a_gpu_up_to_0_47(matrix, amax):
        blocks = codec.fold(matrix, NVFP4, amax).view(-1, 16)
        small = blocks.abs().amax(1, keepdim=True) / 6 < 1e-5
        return torch.where(small, blocks * 0, blocks).view(matrix.shape).to(matrix.dtype)

    monkeypatch.setattr(selfcheck, "_verdicts", {})
    with pytest.warns(UserWarning, match="folds differently from the trainer"):
        assert not selfcheck.agrees(
            torch.device("cpu"), NVFP4, torch.bfloat16, as_on_a_gpu_up_to_0_47
        )


@pytest.mark.parametrize("drops", [False, True])
def test_the_backend_stands_in_for_a_gpu_kernel_that_drops_blocks(drops, monkeypatch):
    monkeypatch.setattr(compat, "DROPS_SMALL_NVFP4_BLOCKS", drops)
    both = [modelopt_quantizer(scheme, torch.tensor(1.0)) for scheme in (NVFP4, Scheme("fp8"))]
    for quantizer in both:
        backend.install(quantizer, torch.device("cuda"), is_weight=True)
    assert [quantizer.backend for quantizer in both] == ["qexport" if drops else None, None]


def test_offloaded_weights_of_such_a_kernel_are_refused(monkeypatch):
    monkeypatch.setattr(compat, "DROPS_SMALL_NVFP4_BLOCKS", True)
    with pytest.raises(qexport.UnsupportedError, match=r"nvidia-modelopt>=0\.48"):
        quantizers.apply(modelopt_quantizer(NVFP4, torch.tensor(1.0)), torch.ones(4, 16))
