"""Every family that Transformers and vLLM share, shrunk and loaded from disk.

`make test-families` runs them all, and `make test` those in `SAMPLE`.
"""

import contextlib
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import qexport
from qexport.wire.checkpoint import stored_names
from qexport.wire.config import check_config
from tests.families.listed import FAMILIES, REFUSED
from tests.support.models import tokens
from tests.support.shrink import load, shrunk, shrunk_folder
from tests.support.sweeps import slow

SAMPLE = ("gemma3", "gptj", "nemotron_h", "qwen3_5_moe")
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13, 14]]
# What runs on text and stays in 16 bits, by Transformers' names. All else must be packed.
KEPT = re.compile("|".join([
    # Heads, embeddings, routers and convolutions.
    r"lm_head|^decoder\.weight|embed_out|router|\.gate\.|shared_expert_gate|moe_statics",
    r"conv(1d|_qk_\w+)?\.weight|sconv\.",
    # Gemma's projections of its embeddings, outside the decoder's layers.
    r"altup_(unembed_)?projections|per_layer_model_projection",
    # No layers: tables, biases, and the few rows that mix residual streams.
    r"_bias(\.proj)?$|rel_logits_proj|hc_|_hc\.|hyper_connection|_input\.query|norm",
    # Layers that vLLM does not quantize.
    r"in_proj_(a|b|ba)\.|indexer\.(wk|weights_proj)|_expert_proj|_res_proj|self_conditioning",
    r"compressor\.(indexer\.)?(kv_proj|gate_proj|scorer)|kpool_compress",
]))  # fmt: skip
# BLIP-2 runs its tower on every input, and vLLM does not quantize Inkling's shared experts.
# ModelOpt has no quantizer for DeepSeek-V4's grouped projection.
ALSO_KEPT = {
    "blip-2": r"^(?!language_model)",
    "deepseek_v4": r"o_a_proj",
    "inkling_mm_model": r"shared_experts",
    "inkling_text": r"shared_experts",
}


@pytest.fixture(params=[each if each in SAMPLE else slow(each)[0] for each in FAMILIES])
def family(request):
    name = request.param
    if (name, "loading") in REFUSED:
        with refused(name, "loading", Exception):
            shrunk(name)
        pytest.skip("the manual lists it as refused")
    return name


def refused(family, step, kind=qexport.UnsupportedError):
    if (family, step) not in REFUSED:
        return contextlib.nullcontext()
    return pytest.raises(kind, match=re.escape(REFUSED[family, step]))


@torch.no_grad()
def logits(model):
    inputs = {"input_ids": tokens(seed=5)}
    if model.config.model_type == "blip-2":
        inputs["pixel_values"] = torch.ones(2, 3, 224, 224, dtype=model.dtype)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a diffusion model starts from noise
        return model(**inputs).logits


@torch.no_grad()
def step(model):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
    qexport.recalibrate(model)


def matrices_in_use(model):
    """The weights of the layers that run on text, embeddings apart."""
    ran = set()
    hooks = [each.register_forward_hook(lambda it, *_: ran.add(it)) for each in model.modules()]
    logits(model)
    for hook in hooks:
        hook.remove()
    return {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if module in ran and not isinstance(module, nn.Embedding)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.squeeze().ndim > 1
    }


def packed_weights(folder, plan):
    """The trainer's names for what the files hold in FP8."""
    saved = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    codes = (it for it in plan.tensors if saved[it.name].dtype == torch.float8_e4m3fn)
    return {name.partition("[")[0] for it in codes for name in it.source.split(" + ")}


def test_folds_exactly(family, tmp_path):
    model = shrunk(family)
    unquantized = logits(model)
    expected = logits(qexport.quantize(model, "int4_w4a16"))
    assert not torch.equal(expected, unquantized)

    folder = qexport.export_for_rollout(model).save(tmp_path)

    plain, mistakes = load(folder, output_loading_info=True)
    assert not any(mistakes.values())
    run_experts_alike(plain, model)
    assert torch.equal(logits(plain), expected)
    assert torch.equal(logits(qexport.LocalEngine(folder).model), expected)


def run_experts_alike(model, other):
    """An older ModelOpt runs quantized experts one by one, which sums in another order."""
    if other.config.get_text_config()._experts_implementation == "eager":
        model.config.get_text_config()._experts_implementation = "eager"


def test_packs_and_is_served(family, tmp_path):
    """Scales that are powers of two leave nothing to round, so the logits are equal."""
    model = shrunk(family)
    matrices = matrices_in_use(model)
    qexport.quantize(model, "fp8_block_ue8m0")

    with refused(family, "packing"):
        export = qexport.export_for_rollout(model, layout="compressed-tensors")
        engine = qexport.LocalEngine(export.save(tmp_path))
    if (family, "packing") in REFUSED:
        return

    check_config(export.plan, transformers.AutoConfig.from_pretrained(tmp_path).to_dict())
    assert torch.equal(logits(engine.model), logits(model))
    step(model)
    expected = logits(model)
    assert not torch.equal(logits(engine.model), expected)
    export.send(engine)
    assert torch.equal(logits(engine.model), expected)
    with refused(family, "sampling"):
        rollouts = qexport.sample(engine, PROMPTS, max_tokens=2, seed=0)
        assert rollouts.logprobs.isfinite().all()

    left = matrices - packed_weights(tmp_path, export.plan)
    kept = re.compile(ALSO_KEPT.get(family, "^$"))
    assert not sorted(name for name in left if not KEPT.search(name) and not kept.search(name))


def test_is_served_from_a_checkpoint_that_needs_no_conversion(family, tmp_path):
    """Some makers release the model's own names and stacks, where Transformers would convert."""
    if stored_names(shrunk_folder(family, converted=False)) == stored_names(shrunk_folder(family)):
        pytest.skip("the family's checkpoints need no conversion")
    model = qexport.quantize(shrunk(family, converted=False), "fp8_block_ue8m0")
    expected = logits(model)

    for layout in ("folded", "compressed-tensors"):
        folder = qexport.export_for_rollout(model, layout=layout).save(tmp_path / layout)
        assert torch.equal(logits(qexport.LocalEngine(folder).model), expected), layout


@torch.no_grad()
def test_samples_what_the_trainer_scores(family, tmp_path):
    """In fp32, where a wrong mask or position stands out. The head is tied if it was not."""
    tied = not getattr(shrunk(family).config, "tie_word_embeddings", False)
    model = shrunk(family, torch.float32, tied=tied)
    export = qexport.export_for_rollout(model)
    engine = qexport.LocalEngine(export.save(tmp_path))
    # An fp32 product's last bit depends on where its operands lie in memory.
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-5, rtol=0)

    with refused(family, "sampling"):
        rollouts = qexport.sample(engine, [*PROMPTS, [15]], max_tokens=3, seed=0)
        scores = rollouts.score(model(input_ids=rollouts.inputs).logits)
        torch.testing.assert_close(scores, rollouts.logprobs, atol=1e-3, rtol=0)
        report = qexport.find_mismatch(model, export, engine, PROMPTS, max_tokens=3, samples=2)
        assert report.max_gap < 1e-3
        assert not report.suspects
