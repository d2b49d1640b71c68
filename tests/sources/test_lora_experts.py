"""LoRA on stacked experts and routers, merged. Expected values are the forward pass's."""

import copy

import modelopt.torch.opt as mto
import peft
import pytest
import torch

import qexport
from tests.support.adapters import EXPERTS, stepped, with_lora
from tests.support.exports import by_modelopt, calibrate, logits, served
from tests.support.models import tokens, train
from tests.support.numbers import same_bits
from tests.support.shrink import shrunk

BF16, FP32 = torch.bfloat16, torch.float32


def mixture(order, dtype=BF16, recipe="int4_w4a16", family="qwen3_moe", **options):
    model = shrunk(family).to(dtype)
    if order == "after":
        qexport.quantize(model, recipe, calibration=calibrate)
    model = with_lora(model, **options)
    return qexport.quantize(model, recipe, calibration=calibrate) if order == "before" else model


@torch.no_grad()
def multiplied_by(model):
    """The first layer's experts and router, as they are during a pass."""
    mlp, seen, hooks = model.get_base_model().model.layers[0].mlp, {}, []

    def note_experts(experts, args):
        for attr, names in (("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])):
            quantizers = getattr(experts, f"{attr}_weight_quantizers", None)
            for e, matrix in enumerate(getattr(experts, attr)):
                pieces = (quantizers[e](matrix) if quantizers else matrix).chunk(len(names))
                seen.update({f"experts.{e}.{n}_proj": it for n, it in zip(names, pieces)})  # noqa: B905

    hooks.append(mlp.experts.get_base_layer().register_forward_pre_hook(note_experts))
    router = mlp.gate.get_base_layer()
    hooks.append(router.register_forward_pre_hook(lambda it, _: seen.update(gate=it.weight)))
    model(input_ids=tokens())
    for hook in hooks:
        hook.remove()
    return {f"model.layers.0.mlp.{name}.weight": it for name, it in seen.items()}


def assert_merged(model, export):
    expected, tensors = multiplied_by(model), dict(export)
    assert len(expected) == 13
    with model.disable_adapter():
        base = multiplied_by(model)
    for name, weight in expected.items():
        assert not same_bits(weight, base[name]), name
        assert torch.equal(tensors[name], weight), name


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("order", ["unquantized", "before", "after"])
def test_all_linear_on_a_mixture_is_merged_as_trained(order, dtype, tmp_path):
    model = mixture(order, dtype)
    export = qexport.export_for_rollout(model)
    engine, plan = served(export, tmp_path), export.plan
    assert_merged(train(model), export)
    assert export.plan.fingerprint == plan.fingerprint
    export.send(engine)
    assert export.verify(engine).ok
    if dtype == FP32:
        torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-4, rtol=0)


def test_two_active_adapters_on_experts():
    model = mixture("unquantized")
    model.add_adapter("other", peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear"))
    model.base_model.set_adapter(["default", "other"])
    assert_merged(stepped(model, 1), qexport.export_for_rollout(model))


def test_it_packs_where_the_quantizers_see_the_sum(tmp_path):
    after = mixture("after", targets=["gate_proj", "up_proj"])
    with pytest.raises(qexport.UnsupportedError, match="no packed form"):
        qexport.export_for_rollout(after, layout="compressed-tensors")
    model = mixture("before", FP32)
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    engine = served(export, tmp_path)
    qexport.recalibrate(train(model, lr=0.02))
    assert export.send(engine).clipped == 0
    assert export.verify(engine).ok
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text", "mixtral"])
def test_other_stacks(family, tmp_path):
    model = mixture("unquantized", FP32, family=family, target_parameters=EXPERTS)
    engine = served(qexport.export_for_rollout(model), tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "order", "layout"),
    [
        ("gpt_oss", "before", "mxfp4"),
        ("gpt_oss", "after", "folded"),
        ("llama4_text", "after", "folded"),
    ],
)
def test_a_stack_under_one_quantizer(family, order, layout, tmp_path):
    options = {"targets": [], "target_parameters": EXPERTS}
    model = mixture(order, FP32, "mxfp4_experts", family, **options)
    names = [name for name, _ in model.named_parameters()]
    export = qexport.export_for_rollout(model, layout=layout)
    engine, before = served(export, tmp_path), logits(model)
    assert (logits(train(model, lr=0.02)) - before).abs().max() > 0.01
    assert [name for name, _ in model.named_parameters()] == names
    export.send(engine)
    assert export.plan.schemes
    assert export.verify(engine).ok
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-3, rtol=0)


def test_folding_keeps_the_outputs():
    model = mixture("before")
    expected = logits(model)
    with qexport.folded(model):
        assert torch.equal(logits(model), expected)
    assert torch.equal(logits(qexport.fold_weights(model)), expected)


def test_experts_that_modelopt_alone_quantized_go_on_quantizing_the_sum():
    qexport.register_backend()  # as `quantize` of any other model does, or a `LocalEngine`
    model = with_lora(
        by_modelopt(shrunk("qwen3_moe").float(), "INT8_WEIGHT_ONLY_CFG"),
        [],
        target_parameters=EXPERTS,
    )
    merged = copy.deepcopy(model).merge_and_unload()
    torch.testing.assert_close(logits(model), logits(merged), atol=1e-4, rtol=0)
    with pytest.raises(qexport.UnsupportedError, match=r"Q\(W \+ BA\).*qexport.quantize"):
        qexport.export_for_rollout(model, adapter_only=True)


def gradients(model):
    model.train()(input_ids=tokens(), labels=tokens(), use_cache=False).loss.backward()
    return {name: it.grad for name, it in model.named_parameters() if it.requires_grad}


@pytest.mark.parametrize(
    ("family", "recipe"), [("qwen3_moe", "int4_w4a16"), ("gpt_oss", "mxfp4_experts")]
)
def test_lora_after_quantize_survives_a_copy_a_restore_and_recomputation(family, recipe, tmp_path):
    base = qexport.quantize(shrunk(family).float(), recipe)
    mto.save(base, tmp_path / "base.pth")
    restored = mto.restore(shrunk(family).float(), tmp_path / "base.pth")
    plain = qexport.fold_weights(copy.deepcopy(base))  # peft's own sum, on weights that are Q(W)
    plain, model, restored = (
        with_lora(it, [], target_parameters=EXPERTS) for it in (plain, base, restored)
    )
    recomputed = copy.deepcopy(model)
    recomputed.gradient_checkpointing_enable({"use_reentrant": False})
    expected = gradients(plain)
    for each in (model, restored, recomputed):
        torch.testing.assert_close(gradients(each), expected, atol=1e-6, rtol=1e-3)
    # A recomputation ends by raising, inside the experts.
    assert torch.equal(logits(recomputed.eval()), logits(model.eval()))
