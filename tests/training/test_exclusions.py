"""Heads, towers, routers and convolutions stay unquantized, whatever they are called."""

import itertools
import re
from pathlib import Path

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import transformers
import yaml
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import qexport
from qexport.training.loaders.recipe_files import modelopt_folder
from qexport.training.loaders.recipes import FOLDER, shipped_recipes
from qexport.training.quantize import quantize_on_meta
from tests.first_release import FILES
from tests.support.exports import by_modelopt, calibrate, rule
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.shrink import shrunk, shrunk_folder

SAMPLE = (
    "gemma3",
    "kimi_k25",
    "nemotron_h",
    "llama4",
    "qwen3_5_moe",
    "zaya",
    "emu3",
    "inkling2",
    "longcat_flash",
)
NO_TEXT_PASS = ("blip-2", "gemma3n")  # one needs an image, and the other timm
LISTED = (Path(__file__).parents[1] / "families/families.txt").read_text().split()
FAMILIES = [
    it if it in SAMPLE else pytest.param(it, marks=pytest.mark.slow)
    for it in LISTED
    if it not in NO_TEXT_PASS
]
# What Transformers calls the layers that weigh experts. vLLM gives none of them a `quant_config`.
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
MAKES_A_KERNEL = re.compile(r"\.sconv\.weight_proj$")
LAYER = re.compile("(Block|Layer)$")
PROJECTIONS = {f"{it}_proj" for it in ("q", "k", "v", "o", "gate", "up", "down")}
INT8 = {"num_bits": 8, "axis": 0}


def quantized_layers(model):
    """The modules that have an enabled quantizer of any kind."""

    def is_on(child):
        holds_quantizers = isinstance(child, TensorQuantizer | nn.ModuleList) and all(
            isinstance(it, TensorQuantizer | nn.ModuleList) for it in child.modules()
        )
        return holds_quantizers and any(getattr(it, "is_enabled", 0) for it in child.modules())

    owners = (it for it in model.modules() if not isinstance(it, nn.ModuleList))
    return {it for it in owners if any(map(is_on, it.children()))}


def names_of(model, modules):
    return {name for name, module in model.named_modules() if module in modules}


def quantized_names(model):
    return names_of(model, quantized_layers(model))


def leaves(model):
    return {name.rpartition(".")[2] for name in quantized_names(model)}


def disguised(model):
    """The model with every module under a meaningless name. Its own code still finds them."""
    numbers = itertools.count()
    for parent in list(model.modules()):
        if not isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            vars(parent).update(parent._modules)
            parent._modules = {f"m{next(numbers)}": it for it in parent._modules.values()}
    return model


def decoder_layers(model):
    """The layers that a pass over text runs."""
    ran = set()
    hooks = [
        it.register_forward_pre_hook(lambda layer, _: ran.add(layer))
        for it in model.modules()
        if isinstance(it, transformers.GradientCheckpointingLayer)
        or LAYER.search(type(it).__name__)
    ]
    with torch.no_grad():
        model(input_ids=tokens(1, 8))
    for hook in hooks:
        hook.remove()
    return ran


def with_rules(name, *, before=(), after=(), without=()):
    config = yaml.safe_load((FOLDER / f"{name}.yaml").read_text())["quantize"]
    first, *rest = [it for it in config["quant_cfg"] if it["quantizer_name"] not in without]
    config["quant_cfg"] = [first, rest[0], *before, *rest[1:], *after]
    return config


def reward_model():
    folder = shrunk_folder("qwen2_moe")
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(folder, num_labels=1, pad_token_id=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_decoders_linear_layers_are_quantized_under_any_name(family):
    """Of what ModelOpt can quantize: all that text passes, less routers and convolutions."""
    reference, model = shrunk(family), shrunk(family)
    inside = names_of(
        reference, {it for each in decoder_layers(reference) for it in each.modules()}
    )
    others = {it for it in reference.modules() if isinstance(it, nn.Conv1d | nn.Embedding)}
    everything = {"quant_cfg": [rule("*"), rule("*weight_quantizer", **INT8)], "algorithm": None}
    possible = quantized_names(mtq.quantize(reference, everything))
    expected = {
        it
        for it in (possible & inside) - names_of(reference, others)
        if not ROUTER.search(it) and not MAKES_A_KERNEL.search(it)
    }
    assert expected
    assert possible - expected

    names = {module: name for name, module in model.named_modules()}
    qexport.quantize(disguised(model), with_rules("int8_w8a8") | {"algorithm": None})
    assert {names[it] for it in quantized_layers(model)} == expected


@pytest.mark.parametrize("recipe", [it for it in shipped_recipes() if "experts" not in it])
def test_a_reward_models_score_is_left_by_every_recipe(recipe):
    model = quantize_on_meta(reward_model().to("meta"), recipe)
    assert leaves(model) - {"self_attn", "experts"} == PROJECTIONS


@pytest.mark.parametrize(
    "recipe", [FILES / "recipes/fp8_channel.yaml", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG], ids=type
)
def test_so_it_is_by_modelopts_recipes_and_by_copies_of_the_first_releases(recipe):
    if isinstance(recipe, Path) and not (modelopt_folder() / "configs/ptq").exists():
        pytest.skip("ModelOpt 0.44 ships no parts to import")
    assert leaves(qexport.quantize(reward_model(), recipe)) - {"experts"} == PROJECTIONS


def test_kimis_projector_is_exported_as_it_was_loaded():
    model = shrunk("kimi_k25")
    before = {name: it.clone() for name, it in qexport.export_for_rollout(model)}
    after = dict(qexport.export_for_rollout(qexport.quantize(model, "int4_w4a16"), False))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("mm_projector" in name for name in before)
    assert changed
    assert all(".layers." in name and "language_model" in name for name in changed)


def test_a_hybrids_convolution_is_left_and_its_projections_are_not():
    model = qexport.quantize(shrunk("lfm2", layer_types=["conv", "full_attention"]), "fp8_channel")
    assert {"in_proj", "out_proj"} <= leaves(model)
    assert not model.model.layers[0].conv.conv.weight_quantizer.is_enabled


def test_a_layer_of_the_decoder_is_no_tower_whatever_its_name():
    model = qexport.quantize(shrunk("ernie4_5_vl_moe"), "int4_w4a16")
    plan = qexport.export_for_rollout(model, layout="compressed-tensors").plan
    experts = {spec.weight for spec in plan.tensors if ".experts." in spec.name}
    assert any("vision_moe.experts" in name for name in quantized_names(model))
    assert experts <= plan.schemes.keys()
    assert not any("vision" in name or "resampler" in name for name in plan.schemes)
    recipe = with_rules("int4_w4a16", after=[rule("*vision_moe*")])
    by_name = quantized_names(qexport.quantize(shrunk("ernie4_5_vl_moe"), recipe))
    assert not any("vision" in name for name in by_name)


def test_a_decoder_in_several_submodels_is_quantized_whole():
    """Most of BLT is in `global_transformer`, and its token embedding in `local_encoder`."""
    parts = ("encoder_config", "global_config", "decoder_config", "patcher_config")
    config = transformers.BltConfig(**{it: {"num_hidden_layers": 1} for it in parts})
    with torch.device("meta"):
        model = transformers.BltForCausalLM(config)
    linear = names_of(model, {it for it in model.modules() if isinstance(it, nn.Linear)})
    expected = {name for name in linear if "layers." in name}
    assert any("global_transformer" in name for name in expected)
    assert quantized_names(quantize_on_meta(model, "int4_w4a16")) == expected


def test_a_trainers_own_heads_and_tower_are_left():
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            settings = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
            config = transformers.SiglipVisionConfig(num_hidden_layers=1, **settings)
            self.eye = transformers.SiglipVisionModel(config)
            self.bridge = nn.Linear(32, 128)
            self.body = shrunk("llama")
            self.critic = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))

    names = quantized_names(qexport.quantize(Policy(), "fp8_channel"))
    assert len(names) == 2 * len(PROJECTIONS)
    assert all(name.startswith("body.model.layers.") for name in names)


def test_a_shared_expert_as_narrow_as_the_router_is_quantized():
    """Qwen3-Next has 512 experts, and a shared one with 512 rows."""
    model = tiny("qwen2_moe", num_experts=32, shared_expert_intermediate_size=32)
    block = model.model.layers[0].mlp
    assert block.gate.weight.shape == block.shared_expert.up_proj.weight.shape
    found = quantized_layers(qexport.quantize(disguised(model), "int4_w4a16"))
    assert {block.shared_expert.up_proj, block.shared_expert.down_proj} <= found
    assert block.shared_expert_gate not in found


@pytest.mark.parametrize("targets", [["score", "q_proj"], ["q_proj"]])
def test_a_head_is_found_under_peft(targets):
    task = None if "score" in targets else "SEQ_CLS"  # which trains a copy of the head
    config = peft.LoraConfig(r=4, target_modules=targets, task_type=task)
    model = qexport.quantize(peft.get_peft_model(reward_model(), config), "fp8_channel")
    assert leaves(model) - {"base_layer", "experts"} == PROJECTIONS
    assert not any("score" in name for name in quantized_names(model))


@pytest.mark.parametrize("trainer", ["fsdp1", "fsdp2"])
def test_they_are_found_in_a_sharded_model(trainer):
    model = reward_model()

    def work():
        layers = model.model.layers
        vars(layers[0].mlp)["shared_expert_gate"] = layers[0].mlp._modules["shared_expert_gate"]
        layers[0].mlp._modules["valve"] = layers[0].mlp._modules.pop("shared_expert_gate")
        if trainer == "fsdp1":
            policy, cpu = ModuleWrapPolicy({type(layers[0])}), torch.device("cpu")
            sharded = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
        else:
            sharded = [fully_shard(it) for it in (*layers, model)][-1]
        assert leaves(qexport.quantize(sharded, "int4_w4a16")) - {"experts"} == PROJECTIONS

    run_ranks(2, work)


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_rule_for_a_head_quantizes_it(place):
    recipe = with_rules("int4_w4a16", **{place: [rule("score.weight_quantizer", **INT8)]})
    model = qexport.quantize(reward_model(), recipe)
    assert leaves(model) - {"experts"} == PROJECTIONS | {"score"}


@pytest.mark.parametrize(
    "changes",
    [
        {"after": [rule("*mm_projector*weight_quantizer", **INT8)]},
        {"after": [rule("*_proj*.weight_quantizer", **INT8)]},
        {"after": [rule("mm_projector.proj.[02].weight_quantizer", **INT8)]},
        {"without": ["*vision*", "*visual*", "*projector*"]},
    ],
    ids=["its name", "a later general rule", "its checkpoint's name", "no exclusion"],
)
def test_a_projector_is_quantized_on_request(changes):
    model = qexport.quantize(shrunk("kimi_k25"), with_rules("int8_w8a8", **changes))
    assert sum("mm_projector" in name for name in quantized_names(model)) == 2
    assert "lm_head" not in leaves(model)


def test_a_recipe_without_the_usual_exclusions_means_what_it_does_in_modelopt():
    rules = [rule("*weight_quantizer", **INT8), rule("*embed_tokens*")]
    expected = quantized_names(by_modelopt(reward_model(), rules))
    recipe = {"quant_cfg": [rule("*"), *rules], "algorithm": "max"}
    assert quantized_names(qexport.quantize(reward_model(), recipe)) == expected
    assert "score" in expected


@pytest.mark.parametrize("recipe", ["fp8", "mxfp4"])
def test_modelopt_restores_the_exclusions(recipe, tmp_path):
    model = qexport.quantize(reward_model(), recipe, calibration=calibrate)
    mto.save(model, tmp_path / "state.pth")
    restored = mto.restore(reward_model(), tmp_path / "state.pth")
    assert quantized_names(restored) == quantized_names(model)
    assert torch.equal(restored(tokens()).logits, model(tokens()).logits)
