"""Weights that a forward pass reads without their quantizers. Expected values are that pass's."""

import copy
import ctypes
import gc
import pickle
import random
import threading
import weakref
from unittest import mock

import modelopt.torch.opt as mto
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from modelopt.torch.quantization.nn import TensorQuantizer
from torch.overrides import _get_current_function_mode_stack as modes
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import qexport
from tests.support import fused
from tests.support.exports import (
    Recorder,
    by_modelopt,
    differences,
    logits,
    quantized,
    rule,
    served,
    snapshot,
)
from tests.support.fused import disable_as_told, patched, refusal
from tests.support.models import tiny, tokens, train

FP32, ONE = torch.float32, {"num_hidden_layers": 1}
EXPERTS, DOWN = "layers.0.mlp.experts.gate_up_proj", "layers.0.mlp.down_proj.weight"
INT8 = [rule("*layers*weight_quantizer", num_bits=8, axis=0), rule("*conv1d*"), rule("*router*")]
MAMBAS = {
    "mamba": {"time_step_rank": 32, "state_size": 16, **ONE},
    "jamba": {
        "mamba_dt_rank": 32,
        "num_experts": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
    },
}
NEMOTRON = {
    "layers_block_type": ["mamba", "attention"],
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 1,
    "chunk_size": 16,
}


def dense():
    return quantized("int4_w4a16", "llama", FP32, **ONE)


def mixture():
    return quantized("int4_w4a16", "qwen3_moe", FP32, **ONE)


def mlp_of(model):
    return model.model.layers[0].mlp


def export_of(model):
    return lambda: qexport.export_for_rollout(model)


def assert_served_exactly(model, folder):
    engine = served(qexport.export_for_rollout(model), folder)
    torch.testing.assert_close(logits(engine.model), logits(model.eval()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("source", ["qexport", "modelopt", "checkpoint"])
def test_a_kernel_patched_in_after_quantizing_is_refused(source, has_run, tmp_path):
    model = mixture() if source == "qexport" else by_modelopt(tiny("qwen3_moe", FP32, **ONE), INT8)
    if source == "checkpoint":
        mto.save(model, tmp_path / "saved.pth")
        model = mto.restore(tiny("qwen3_moe", FP32, **ONE), tmp_path / "saved.pth")
    with patched(mlp_of(model).experts, fused.experts):
        if has_run:
            train(model)
        assert "tests.support.fused.experts" in refusal(export_of(model), EXPERTS)
    assert_served_exactly(model, tmp_path / "out")


def test_disabling_the_quantizers_as_told_serves_what_the_kernel_computes(tmp_path):
    model = mixture()
    with patched(mlp_of(model).experts, fused.experts):
        disable_as_told(model, refusal(export_of(train(model)), EXPERTS))
        assert_served_exactly(model, tmp_path)
        assert len(qexport.export_for_rollout(model).plan.schemes) == 4  # the attention's


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_kernel_patched_in_after_some_sends_stops_the_next(where, has_run):
    model = mixture().train()
    export = qexport.export_for_rollout(model)
    for _ in range(2):
        train(model, steps=3)
        export.send(Recorder())
    patch = patched(mlp_of(model).experts, fused.experts)
    with (
        patch
        if where == "instance"
        else mock.patch.object(Qwen3MoeExperts, "forward", fused.experts)
    ):
        if has_run:
            train(model)
        sender = Recorder()
        for use in (lambda: export.send(sender), export.verify, lambda: dict(export)):
            refusal(use, EXPERTS)
        assert sender.calls == []
    assert export.send(Recorder()).version == 3


@pytest.mark.skipif(
    not hasattr(modeling_nemotron_h, "mamba2_split_conv1d_scan_combined"),
    reason="this Transformers looks for the kernel on a GPU only",
)
def test_a_kernel_that_is_there_only_for_one_pass_in_training_mode():
    """Its weight goes through the quantizer too, since this stand-in declines to compute."""
    model = qexport.quantize(tiny("nemotron_h", FP32, **NEMOTRON), "int4_w4a16").train()
    run = torch.no_grad()(lambda: model(input_ids=tokens(), use_cache=False))
    for _ in range(6):
        run()
    export, handed = qexport.export_for_rollout(model), []
    run()

    def kernel(*args, outproj_weight, **kwargs):
        handed.append(outproj_weight.detach().clone())

    with mock.patch.object(modeling_nemotron_h, "mamba2_split_conv1d_scan_combined", kernel):
        run()
    assert handed
    logits(model.eval())
    for _ in range(2):  # neither an evaluation nor a probe says anything of that kernel
        refusal(export.verify, "mixer.out_proj.weight")
        logits(model.eval())
    train(model.train())
    assert export.verify().ok


def test_a_kernel_behind_a_flag_is_seen_in_the_first_pass_after_a_send():
    model, flags = dense().train(), {"fused": False}

    def forward(self, hidden):
        return (fused.mlp if flags["fused"] else type(self).forward)(self, hidden)

    with patched(mlp_of(model), forward):
        export = qexport.export_for_rollout(train(model, steps=6))
        flags["fused"] = True
        train(model)
        flags["fused"] = False
        refusal(export.verify, DOWN)
        train(model)
        assert export.verify().ok


class Opaque(torch.autograd.Function):
    """As an extension in C++ does, it reads the weight with no call that torch could see."""

    @staticmethod
    def forward(ctx, hidden, weight):
        with torch._C.DisableTorchFunction():
            return F.linear(hidden, weight)


def cannot_run(hidden, weight):
    weight.contiguous()
    raise RuntimeError("no GPU")


def by_address(hidden, weight):
    """As Triton does."""
    values = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    return F.linear(hidden, torch.frombuffer(values, dtype=FP32).view(weight.shape))


READERS = {
    "transposed": lambda mlp, x: x @ mlp.down_proj.weight.T,
    "cast": lambda mlp, x: F.linear(x.double(), weight=mlp.down_proj.weight.double()).float(),
    "joined": lambda mlp, x: F.linear(x, torch.cat([mlp.down_proj.weight] * 2))[..., :128],
    "parameters": lambda mlp, x: F.linear(x, next(mlp.down_proj.parameters())),
    "both ways": lambda mlp, x: mlp.down_proj(x) + F.linear(x, mlp.down_proj.weight.data),
    "address": lambda mlp, x: by_address(x, mlp.down_proj.weight),
    "never compiled": lambda mlp, x: torch.compiler.disable(by_address)(x, mlp.down_proj.weight),
    "checkpointed": lambda mlp, x: checkpoint(
        lambda x: F.linear(x, mlp.down_proj.weight), x, use_reentrant=False
    ),
    "extension": lambda mlp, x: Opaque.apply(x, mlp.down_proj.weight),
}
LOOKERS = {
    "metadata": lambda w, x: (w.dtype, w.shape, w.device, w.size(0), w.stride(), w.grad, len(w)),
    "like it": lambda w, x: (x.to(w), x.type_as(w), w.new_zeros(3), torch.zeros_like(w)),
    "statistics": lambda w, x: (w.norm(), w.detach().float().abs().max().item()),
}


@pytest.mark.parametrize("read", READERS)
def test_every_way_to_read_a_weight_in_the_trainers_pass(read):
    model = dense().train()
    with patched(mlp_of(model), lambda mlp, x: READERS[read](mlp, mlp.up_proj(x))):
        model(input_ids=tokens())
    assert "same goes" not in refusal(export_of(model), DOWN)  # gate_proj was only idle


def test_a_kernel_that_fails_in_the_probe_is_still_found():
    model = dense()
    with patched(mlp_of(model), lambda mlp, x: cannot_run(x, mlp.down_proj.weight)):
        refusal(export_of(model), DOWN)


@pytest.mark.parametrize("look", LOOKERS)
def test_looking_at_a_weight_is_no_use_of_it(look):
    def forward(self, hidden):
        LOOKERS[look](self.down_proj.weight, hidden)
        return type(self).forward(self, hidden)

    model = dense().train()
    logged = []
    mlp_of(model).up_proj.register_forward_hook(lambda it, *_: logged.append(it.weight.clone()))
    with patched(mlp_of(model), forward):
        assert qexport.export_for_rollout(train(model)).verify().forward_pass == "training"
    assert len(logged) == 1  # the probe ran no hook


def test_a_hook_may_log_a_weight_but_not_compute_the_output_with_it():
    model, logged = dense().train(), []
    layer = mlp_of(model).down_proj
    first = layer.weight.detach().clone()

    def log(it, *_):
        logged.append(it.weight.detach().cpu().numpy().copy())
        logged.append(it.weight.norm(dim=1).tolist())
        logged.append((it.weight - first).norm().item())
        logged.append(F.mse_loss(it.weight_quantizer(it.weight), it.weight).item())

    with layer.register_forward_hook(log):
        export = qexport.export_for_rollout(train(model))
    assert (len(logged), export.verify().forward_pass) == (4, "training")
    with layer.register_forward_hook(lambda it, args, _: F.linear(args[0], it.weight - first)):
        train(model)
    refusal(export.verify, DOWN)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = dense().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    export = qexport.export_for_rollout(train(model))
    assert export.verify().forward_pass == "training"
    with patched(mlp_of(model), fused.mlp):
        train(model)
    refusal(export.verify, DOWN)


@pytest.mark.parametrize("lora_first", [False, True])
def test_lora(lora_first):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    if lora_first:
        model = qexport.quantize(peft.get_peft_model(tiny(dtype=FP32, **ONE), config), "int4_w4a16")
    else:
        model = peft.get_peft_model(dense(), config)
    export = qexport.export_for_rollout(train(model.train()))
    assert "A training pass took 7 of 7" in str(export.verify())
    with patched(mlp_of(model.get_base_model()), fused.mlp):
        train(model)
    refusal(export.verify, DOWN)


def test_a_quantized_head_that_is_tied_to_the_embedding():
    model = tiny(dtype=FP32, tie_word_embeddings=True, **ONE)
    model = by_modelopt(model, [rule("lm_head.weight_quantizer", num_bits=8, axis=0)])
    export = qexport.export_for_rollout(model)
    assert "took 1 of 1" in str(export.verify())

    def fused_loss(self, input_ids, **kwargs):
        return F.linear(self.model(input_ids).last_hidden_state, self.lm_head.weight)

    with patched(model, fused_loss):
        refusal(export.verify, "lm_head.weight")


@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_head_that_the_trainer_applies_itself(fused_loss, caplog):
    rules = [*INT8, rule("lm_head.weight_quantizer", num_bits=8, axis=0)]
    model = by_modelopt(tiny(dtype=FP32, **ONE), rules).train()
    export = qexport.export_for_rollout(model)
    with torch.no_grad():
        model(input_ids=tokens())  # the old log-probs
    hidden = model.model(input_ids=tokens()).last_hidden_state
    (F.linear(hidden, model.lm_head.weight) if fused_loss else model.lm_head(hidden)).sum()
    export.send(Recorder())
    assert f"A training pass took {8 - fused_loss} of 8" in str(export.verify())
    assert caplog.text.count("lm_head.weight: exported quantized, but no training") == fused_loss


@pytest.mark.parametrize("backend", ["eager", "grouped_mm"])
def test_experts_that_get_no_token_or_have_no_quantizer(backend):
    model = tiny("qwen3_moe", FP32, num_experts=8, **ONE)
    model.set_experts_implementation(backend)
    qexport.quantize(model, "int4_w4a16")
    mlp_of(model).experts.down_proj_weight_quantizers[0].disable()
    model.train()(input_ids=tokens(1, 1))
    model(input_ids=tokens())
    assert "A training pass took 6 of 6" in str(qexport.export_for_rollout(model).verify())


def test_a_tower_that_text_never_reaches_is_counted_as_unseen():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, **ONE}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=256, **sizes),
    )
    model = by_modelopt(transformers.LlavaForConditionalGeneration(config), INT8)
    report = qexport.export_for_rollout(model).verify()
    assert report.ok
    assert "took 7 of 13 weights through their quantizers. No pass has reached the other 6" in str(
        report
    )


@pytest.mark.parametrize("source", ["qexport", "modelopt"])
@pytest.mark.parametrize("family", MAMBAS)
def test_dt_proj_is_exported_as_it_trains(family, source, tmp_path, caplog):
    model = tiny(family, FP32, **MAMBAS[family])
    model = (
        qexport.quantize(model, "fp8_channel") if source == "qexport" else by_modelopt(model, INT8)
    )
    export = qexport.export_for_rollout(model)
    engine, calls = served(export, tmp_path), []
    dt_proj = next(it for name, it in model.named_modules() if name.endswith("dt_proj"))
    dt_proj.register_forward_hook(lambda *_: calls.append(1))  # older Transformers do call it
    train(model.train())
    export.send(engine)
    assert torch.equal(logits(engine.model), logits(model.eval()))
    layers = {name.split(".")[-2] for name in export.plan.schemes}
    assert ("dt_proj" in layers) == bool(calls)
    assert {"x_proj", "out_proj"} <= layers
    assert ("dt_proj.weight: the model multiplies by the weight" in caplog.text) != bool(calls)
    assert any(it.endswith("dt_proj.weight_quantizer") for it in export.plan.skips) != bool(calls)


def test_folding_leaves_dt_proj_as_it_trains():
    model = qexport.quantize(tiny("mamba", FP32, **MAMBAS["mamba"]), "int4_w4a16")
    before = logits(model)
    assert torch.equal(logits(qexport.fold_weights(model)), before)


def test_a_linear_layer_with_a_forward_of_its_own_is_planned_quantized_before_any_pass():
    model = qexport.quantize(tiny("falcon", FP32, **ONE).to("meta"), "int8_w8a8")
    assert len(qexport.export_for_rollout(model).plan.schemes) == 4


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_whose_kernel_skips_a_quantizer_is_not_folded(has_run):
    model = mixture()
    expected, before = logits(model), snapshot(model)
    with patched(mlp_of(model).experts, fused.experts):
        if has_run:
            model.train()(input_ids=tokens())
        for fold in (qexport.fold_weights, lambda it: qexport.folded(it).__enter__()):
            with pytest.raises(qexport.UnsupportedError, match=f"{EXPERTS}.*folding changes"):
                fold(model)
    assert differences(before, snapshot(model.eval())) == []
    assert torch.equal(logits(qexport.fold_weights(model)), expected)


def test_find_mismatch_names_the_layers(tmp_path):
    model = mixture()
    export = qexport.export_for_rollout(model)
    engine = served(export, tmp_path)
    with patched(mlp_of(model).experts, fused.experts):
        report = qexport.find_mismatch(model, export, engine, [[5, 77]], max_tokens=4)
        refusal(lambda: export.send(engine), EXPERTS)
    projections = [f"{e}.{it}_proj" for e in range(4) for it in ("gate", "up", "down")]
    assert {layer.name: layer.cause for layer in report.suspects} == {
        f"model.layers.0.mlp.experts.{it}.weight": "skipped quantizer" for it in projections
    }
    assert report.kl > 1e-5


def test_the_report_says_what_was_seen(caplog):
    model = by_modelopt(tiny(**ONE), INT8)
    with patched(model, lambda *args, **kwargs: 1 / 0):
        export = qexport.export_for_rollout(model)
        assert export.verify().forward_pass is None
        assert "No forward pass has been seen" in str(export.verify())
        for _ in range(4):
            export.send(Recorder())
        assert caplog.text.count("No forward pass has been seen") == 1
    assert export.verify().forward_pass == "probe"
    logits(model)
    assert export.verify().forward_pass == "evaluation"
    model.model(input_ids=tokens())  # as trainers with a loss of their own call it
    assert export.verify().forward_pass == "training"


def test_a_probe_runs_in_training_mode_under_the_autocast_and_leaves_no_trace():
    model, seen = quantized("fp8", "llama", FP32, attention_dropout=0.5, **ONE), []
    mlp_of(model).register_buffer("count", torch.zeros(()))

    def forward(self, hidden):
        self.count += 1
        self.last = random.random()
        seen.append((self.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return type(self).forward(self, hidden)

    with patched(mlp_of(model), forward), torch.inference_mode():
        before = snapshot(model), random.getstate()
        qexport.export_for_rollout(model, dtype=torch.bfloat16)
    assert seen == [(True, True, True)]
    assert differences(before[0], snapshot(model)) == []
    assert random.getstate() == before[1]
    assert not hasattr(mlp_of(model), "last")


def test_a_probe_stops_before_a_model_rescales_its_own_weights():
    model = qexport.quantize(tiny("rwkv", FP32, rescale_every=1), "int8_w8a8")
    expected = logits(model)  # in evaluation mode it halves some weights, and in training undoes it
    before = snapshot(model)
    qexport.export_for_rollout(model)
    assert differences(before, snapshot(model)) == []
    assert torch.equal(logits(model), expected)


def test_no_kernel_is_launched_on_a_copy_that_has_no_storage():
    """Liger's RoPE is patched in for every model of the class, and Triton takes a null pointer."""
    called, launched = [], []

    def rope(query, key, *args, **kwargs):
        called.append(query.device.type)
        launched.append(query.data_ptr())
        return query, key

    model = qexport.quantize(tiny(rms_norm_eps=3e-6, **ONE).to("meta"), "int4_w4a16")
    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope):
        assert len(qexport.export_for_rollout(model).plan.schemes) == 7
    assert (called, launched) == (["meta"], [])


def test_most_passes_are_not_watched_and_watching_changes_no_gradient():
    model, watched, gradients = dense().train(), [], []
    mlp_of(model).register_forward_hook(lambda *_: watched.append(bool(modes())))
    for _ in range(8):
        loss = model(input_ids=tokens(), labels=tokens()).loss
        gradients.append(torch.autograd.grad(loss, mlp_of(model).up_proj.weight)[0])
    assert watched == [True] * 4 + [False] * 4
    assert torch.equal(gradients[0], gradients[-1])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_raises_blames_nobody(error):
    model = dense().train()
    with patched(mlp_of(model), mock.Mock(side_effect=error)), pytest.raises(error):
        model(input_ids=tokens())
    mlp_of(model).down_proj.weight.data.mul_(torch.ones(256))  # as an optimizer does
    train(model)
    assert modes() == []
    assert TensorQuantizer.forward.__module__ == TensorQuantizer.__module__
    assert qexport.export_for_rollout(model).verify().forward_pass == "training"


def test_another_thread_may_read_weights_during_a_pass():
    model = dense().train()

    def copy_aside(mlp, *_):
        thread = threading.Thread(target=lambda: mlp.down_proj.weight @ torch.ones(256))
        thread.start()
        thread.join()

    mlp_of(model).register_forward_hook(copy_aside)
    assert qexport.export_for_rollout(train(model)).verify().ok


def test_a_watched_model_is_copied_saved_and_freed_as_before(tmp_path):
    model = dense()
    keys = list(model.state_dict())
    qexport.export_for_rollout(train(model.train()))
    twin = copy.deepcopy(model)
    with patched(mlp_of(twin), fused.mlp):
        train(twin)
    refusal(export_of(twin), DOWN)
    qexport.export_for_rollout(model)
    assert list(model.state_dict()) == keys
    model.save_pretrained(tmp_path)
    for module in model.modules():  # ModelOpt's own classes cannot be pickled
        ours = [value for key, value in vars(module).items() if key.startswith("_qexport")]
        pickle.dumps([ours, module._forward_hooks])
    pickle.dumps(model._forward_pre_hooks)
    weight = weakref.ref(mlp_of(model).up_proj.weight)
    del model, module
    gc.collect()
    assert weight() is None


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_trains_and_is_probed(whole):
    torch.compiler.reset()
    model = by_modelopt(tiny(dtype=FP32, **ONE), [rule("*down_proj.weight_quantizer", num_bits=8)])
    export, expected = qexport.export_for_rollout(model), logits(model)
    (model if whole else model.model.layers[0]).compile(backend="eager")
    torch.testing.assert_close(model(input_ids=tokens(seed=5)).logits, expected)
    assert export.verify().ok
    with patched(mlp_of(model), fused.mlp):
        refusal(export.verify, DOWN)


@pytest.mark.slow
def test_a_compiled_function_inside_a_watched_pass():
    """As Megatron's fused activations are, and flex attention."""
    torch.compiler.reset()
    gated = torch.compile(lambda gate, up: F.silu(gate) * up, fullgraph=True)
    model = dense().train()
    expected = logits(model)
    with patched(mlp_of(model), lambda it, x: it.down_proj(gated(it.gate_proj(x), it.up_proj(x)))):
        torch.testing.assert_close(logits(model), expected)
        report = qexport.export_for_rollout(train(model, steps=6)).verify()
    assert "A training pass took 7 of 7" in str(report)
