"""An engine's config is compared with the trainer's by meaning."""

import dataclasses
import functools
import json
import re

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

import qexport
from qexport import UnsupportedError
from qexport.engines import checks
from qexport.layouts import declared
from qexport.wire.config import check_config, check_expert_dtype, check_quantization
from qexport.wire.settings import differences
from tests.support.exports import calibrate, logits, quantized, served
from tests.support.families import family_model
from tests.support.models import FAMILIES, tiny, tiny_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
CHANGES = [
    ("llama", {"rms_norm_eps": 1e-2}, "rms_norm_eps"),
    ("llama", {"rope_parameters": ROPE | YARN}, "rope_parameters"),
    ("llama", {"rope_parameters": ROPE | {"rope_theta": 5e5}}, "rope_parameters"),
    ("mistral", {"sliding_window": 4}, "sliding_window"),
    ("qwen3_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
    ("deepseek_v3", {"routed_scaling_factor": 1.0}, "routed_scaling_factor"),
    ("granite", {"logits_scaling": 4.0}, "logits_scaling"),
    ("phimoe", {"router_jitter_noise": 0.5}, "router_jitter_noise"),
]
WITHOUT_EFFECT = {
    "use_cache": False,
    "attention_dropout": 0.5,
    "pad_token_id": 2,
    "eos_token_id": 7,
    "max_position_embeddings": 4096,
    "router_aux_loss_coef": 0.5,
}


def plan_of(model, **options):
    return qexport.export_for_rollout(model, **options).plan


def folder_with(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return [tmp_path]


@pytest.mark.parametrize(("family", "change", "key"), CHANGES)
def test_a_setting_that_changes_the_logits_is_refused_on_every_path(family, change, key, tmp_path):
    base, trainer = tiny(family), tiny(family, **change)
    assert not torch.equal(logits(base), logits(trainer))
    export, engine = (
        qexport.export_for_rollout(trainer),
        served(qexport.export_for_rollout(base), tmp_path / "base"),
    )
    base.save_pretrained(tmp_path / "plain")
    for attempt in (
        lambda: export.send(engine),
        lambda: export.send(qexport.Receiver(plan_of(base), list)),
        lambda: check_config(export.plan, base.config.to_dict()),
        lambda: checks.check_folder(export.plan, [tmp_path / "plain"]),
    ):
        with pytest.raises(UnsupportedError, match=f"{key}.* (is|in) .*`save` writes"):
            attempt()
    engine = served(export, tmp_path / "restarted")
    export.send(engine)
    assert torch.equal(logits(engine.model), logits(trainer))


def test_settings_that_change_no_logit_are_accepted(tmp_path):
    engine = served(qexport.export_for_rollout(tiny("qwen3_moe", seed=1)), tmp_path)
    trainer = tiny("qwen3_moe", **WITHOUT_EFFECT)
    qexport.export_for_rollout(trainer).send(engine)
    assert torch.equal(logits(engine.model), logits(trainer))


def test_a_setting_can_be_declared_to_change_nothing(tmp_path):
    engine = served(qexport.export_for_rollout(tiny(run="first")), tmp_path)
    trainer = tiny(seed=1, run="second")
    export = qexport.export_for_rollout(trainer)
    with pytest.raises(UnsupportedError, match=r"config\.qexport_unchecked = \['run'\]"):
        export.send(engine)
    trainer.config.qexport_unchecked = ["run"]
    export.send(engine)
    assert torch.equal(logits(engine.model), logits(trainer))


def test_a_nested_config_is_compared():
    ours = {"model_type": "llava", "vision_config": {"layer_norm_eps": 1e-5, "model_type": "a"}}
    theirs = {"model_type": "llava", "vision_config": {"layer_norm_eps": 1e-6, "model_type": "b"}}
    assert list(differences(ours, theirs)) == [("vision_config.layer_norm_eps", 1e-6, 1e-5)]


def test_what_transformers_rewrites_on_loading_is_no_difference():
    file = {"head_dim": 72, "qk_nope_head_dim": 128, "layer_types": ["mamba", "attention"]}
    loaded = file | {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
    assert list(differences(loaded, file)) == []
    swapped = file | {"layer_types": ["attention", "mamba"]}
    assert [it.key for it in differences(loaded, swapped)] == ["layer_types"]


@pytest.mark.parametrize("name", ["deepseek_yarn", "deepseek_llama_scaling"])
def test_what_vllm_rewrites_as_it_builds_a_model_is_no_difference(name):
    ours = tiny_config("deepseek_v3", rope_parameters=ROPE | YARN).to_dict()
    theirs = ours | {"rope_parameters": ours["rope_parameters"] | {"rope_type": name}}
    assert list(differences(ours, theirs)) == []
    # vLLM runs any scaling of this family as YaRN.
    linear = ours | {"rope_parameters": ours["rope_parameters"] | {"rope_type": "linear"}}
    assert next(differences(linear, theirs)).key == "rope_parameters.rope_type"
    assert not list(differences({"num_ln_in_parallel_attn": None}, {"num_ln_in_parallel_attn": 2}))


def test_the_layers_of_a_window_count_only_if_there_is_one():
    """Qwen2.5's base and instruct models differ so."""
    sizes = FAMILIES["llama"] | {"num_hidden_layers": 2, "sliding_window": 4}

    def keys(use):
        configs = (
            transformers.Qwen2Config(**sizes, use_sliding_window=use, max_window_layers=each)
            for each in (1, 2)
        )
        return [it.key for it in differences(*(each.to_dict() for each in configs))]

    assert keys(use=False) == []
    assert "layer_types" in keys(use=True)


def test_a_file_that_states_only_that_rope_is_not_scaled():
    ours = {"rope_parameters": ROPE | YARN}
    assert next(differences(ours, {"rope_scaling": None})).key == "rope_parameters.rope_type"


@pytest.mark.parametrize(
    "damage",
    [
        {"sliding_window": 4, "layer_types": 2},
        {"rms_norm_eps": {"__float__": "small"}},
        {"rope_scaling": {"rope_type": ["yarn"]}},
        {"rope_scaling": {"rope_type": "yarn"}, "original_max_position_embeddings": "4k"},
        {"text_config": "llama"},
        {"quantization_config": ["fp8"]},
    ],
)
def test_a_config_with_a_value_of_the_wrong_type_is_refused(damage):
    plan = packed("fp8", "fp8")
    with pytest.raises(UnsupportedError, match="`save` writes"):
        check_config(plan, plan.config | {"quantization_config": None} | damage)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": 1,}', b'{"text_config": 1}', b"\xff"])
def test_a_file_that_cannot_be_read_is_named(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    (note,) = checks.check_folder(packed("fp8", "fp8"), [tmp_path])
    assert f"{tmp_path / 'config.json'} cannot be read" in note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_byte_order_mark_is_read(encoding, tmp_path):
    plan = packed("fp8", "fp8")
    (tmp_path / "config.json").write_text(json.dumps(plan.config | {"rms_norm_eps": 1.0}), encoding)
    with pytest.raises(UnsupportedError, match="rms_norm_eps"):
        checks.check_folder(plan, [tmp_path])


def test_the_older_spelling_of_rope_means_the_same(tmp_path):
    plan = plan_of(tiny(rope_parameters=ROPE | YARN | {"beta_fast": 32}))
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    older = FAMILIES["llama"] | {
        "model_type": "llama",
        "rope_theta": 10000,
        "rope_scaling": scaling,
    }
    check_config(plan, older)
    checks.check_folder(plan, folder_with(older, tmp_path))
    for wrong in (None, scaling | {"factor": 2}, scaling | {"beta_slow": 2}):
        with pytest.raises(UnsupportedError, match="rope_parameters"):
            check_config(plan, older | {"rope_scaling": wrong})


def test_rope_is_compared_for_each_kind_of_layer():
    ours = tiny_config("gemma3_text").to_dict()
    older = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None}
    assert list(differences(ours, older)) == []
    (found,) = differences(ours, older | {"rope_local_base_freq": 5e4})
    assert found.key == "rope_parameters.sliding_attention.rope_theta"


@pytest.mark.parametrize(("family", "read"), [("mellum", False), ("olmo3", True)])
def test_defaults_that_an_older_release_puts_beside_the_kinds_count_where_read(family, read):
    kinds = dict.fromkeys(("full_attention", "sliding_attention"), ROPE | {"rope_theta": 5e5})
    ours = {"model_type": family, "rope_parameters": kinds}
    found = list(differences(ours, ours | {"rope_parameters": kinds | ROPE}))
    assert bool(found) == read


def test_the_length_counts_where_rope_reads_it():
    ours = {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}}
    lengths = [ours | {"max_position_embeddings": each} for each in (64, 128)]
    assert [it.key for it in differences(*lengths)] == ["rope_parameters.max_position_embeddings"]


def test_a_file_that_omits_a_setting_means_its_default(tmp_path):
    folder = folder_with(FAMILIES["llama"] | {"model_type": "llama"}, tmp_path)
    assert checks.check_folder(plan_of(tiny()), folder) == []
    with pytest.raises(UnsupportedError, match=r"rms_norm_eps is 1e-06 in the engine and 0\.01"):
        checks.check_folder(plan_of(tiny(rms_norm_eps=1e-2)), folder)


@pytest.mark.parametrize("flag", [{"rope_scaling": YARN}, {"rope_parameters": ROPE | YARN}])
def test_an_engines_flags_count(flag, tmp_path):
    plain, yarn = plan_of(tiny()), plan_of(tiny(rope_parameters=ROPE | YARN))
    for folders in (folder_with(plain.config, tmp_path), ["elsewhere"]):
        checks.check_folder(yarn, folders, json.dumps(flag))
        with pytest.raises(UnsupportedError, match="'yarn' in the engine"):
            checks.check_folder(plain, folders, flag)


def test_an_unquantized_export_that_the_first_release_called_packed_is_updated():
    export = qexport.export_for_rollout(tiny(), layout="fp8")
    receiver = qexport.Receiver(dataclasses.replace(export.plan, layout="fp8"), list)
    assert export.send(receiver).version == receiver.version == 1


def by_the_library(preset, ignore=("lm_head", "re:.*mlp.gate$"), targets=("Linear",), **weights):
    """A config as llm-compressor writes one."""
    scheme = preset_name_to_scheme(preset, list(targets))
    storage = "pack-quantized" if preset.startswith("W4") else "float-quantized"
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore), format=storage)
    found = json.loads(config.model_dump_json(exclude={"config_groups"}))
    group = json.loads(json.dumps(scheme.model_dump(), default=str))
    group["weights"] |= ({"group_size": 32} if preset.startswith("W4") else {}) | weights
    return found | {"config_groups": {"all": group}}


@functools.cache
def packed(recipe, layout):
    return plan_of(quantized(recipe, "qwen3_moe", num_key_value_heads=4), layout=layout)


CT = "compressed-tensors"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*.gate"]}
ATTENTION = {"exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}


def rotated(location):
    group = {"type": "hadamard", "apply": [{"targets": ["re:.*down_proj"], "location": location}]}
    return by_the_library("W4A16") | {"transform_config": {"config_groups": {"R4": group}}}


MAKERS = [
    ("fp8_block", "fp8", BLOCKS | {"fmt": "float8_e4m3fn"}, None),
    ("fp8_block", "fp8", BLOCKS | {"fmt": "e5m2"}, "e5m2"),
    ("fp8_block", "fp8", BLOCKS | {"scale_fmt": "ue8m0"}, "fp8_block_ue8m0"),
    ("fp8_block_ue8m0", "fp8", BLOCKS | {"scale_fmt": "ue8m0"}, None),
    ("fp8_block_ue8m0", "fp8", BLOCKS, None),
    ("fp8", CT, by_the_library("FP8") | {"format": "naive-quantized"}, None),
    ("int4_w4a16", CT, by_the_library("W4A16") | {"format": "naive-quantized"}, "q_proj"),
    ("int4_w4a16", CT, rotated("weight_input"), None),
    ("int4_w4a16", CT, rotated("input"), "transform_config"),
    ("int4_w4a16", CT, by_the_library("W4A16", ignore=[r"re:.*\.(?<=mlp\.|moe_x\.)gate$"]), None),
    ("int4_w4a16", CT, by_the_library("W4A16") | {"ignore": "lm_head"}, "no list of names"),
    ("fp8_block", "fp8", BLOCKS | {"fmt": "e4m3"}, None),
    ("fp8_block", "fp8", BLOCKS | {"modules_to_not_convert": ["lm_head", "mlp.gate"]}, None),
    ("fp8_block", "fp8", BLOCKS | {"weight_block_size": [64, 64]}, "blocks of [64, 64]"),
    ("fp8_block", "fp8", BLOCKS | {"ignored_layers": ["model.layers.1.mlp"]}, "layers.1.mlp"),
    ("fp8_block", "fp8", BLOCKS | {"ignored_layers": ["self_attn.qkv_proj"]}, "q_proj"),
    ("fp8", "fp8", {"quant_method": "fp8", "activation_scheme": "static"}, None),
    ("fp8", "fp8", {"quant_method": "fp8", "activation_scheme": "dynamic"}, "dynamic activations"),
    ("int4_w4a16", CT, by_the_library("W4A16"), None),
    ("int4_w4a16", CT, by_the_library("W4A16", targets=["re:.*_proj$"], ignore=[]), None),
    ("int4_w4a16", CT, by_the_library("W4A16", actorder="weight", observer="mse"), None),
    ("int4_w4a16", CT, by_the_library("W4A16", actorder="group"), "reordered"),
    ("int4_w4a16", CT, by_the_library("W4A16", group_size=64), "groups of 64"),
    ("int4_w4a16", CT, by_the_library("W4A16_ASYM"), "asymmetric"),
    ("int4_w4a16", CT, by_the_library("W4A16", ignore=["re:.*self_attn.*"]), "q_proj"),
    (
        "int4_w4a16",
        CT,
        by_the_library("W4A16", targets=["Linear", "lm_head"], ignore=[]),
        "lm_head",
    ),
    ("int4_w4a16", CT, by_the_library("W4A16", ignore=["re:("]), "'re:(' is no regular expression"),
    ("fp8_channel", CT, by_the_library("FP8_DYNAMIC"), None),
    ("fp8_block", CT, by_the_library("FP8_BLOCK"), None),
    ("fp8", CT, by_the_library("FP8"), None),
    ("fp8_kv", CT, by_the_library("FP8"), "the KV cache"),
    ("nvfp4_w4a16", "modelopt", {"quantization": NVFP4}, None),
    ("nvfp4_w4a16", "modelopt", {"quantization": NVFP4 | ATTENTION}, "q_proj"),
    ("nvfp4_experts", "modelopt", {"quantization": NVFP4 | ATTENTION}, None),
    ("nvfp4_experts", "modelopt", {"quantization": NVFP4}, "q_proj"),
    ("nvfp4", "modelopt", {"quantization": NVFP4}, "W4A16_NVFP4"),
]


@pytest.mark.parametrize(("recipe", "layout", "theirs", "cause"), MAKERS)
def test_a_makers_quantization_config_is_read_for_its_meaning(recipe, layout, theirs, cause):
    plan = packed(recipe, layout)
    config = plan.config | {"quantization_config": theirs}
    if cause is None:
        check_config(plan, config)
    else:
        with pytest.raises(UnsupportedError, match=re.escape(cause)):
            check_config(plan, config)


def test_a_pattern_that_would_never_finish_is_refused(monkeypatch):
    monkeypatch.setattr(declared, "_MATCH_SECONDS", 0.01)
    plan, theirs = packed("int4_w4a16", CT), by_the_library("W4A16", ignore=[r"re:(.|.)*\d$"])
    with pytest.raises(UnsupportedError, match="takes too long to match"):
        check_config(plan, plan.config | {"quantization_config": theirs})


def test_an_fp8_export_of_the_first_release_does_not_declare_its_kv_cache():
    plan = packed("fp8_kv", "fp8")
    stated = dict(plan.config["quantization_config"])
    del stated["kv_cache_quant_algo"]
    older = dataclasses.replace(plan, config=plan.config | {"quantization_config": stated})
    check_config(plan, older.config)
    check_config(older, plan.config)
    with pytest.raises(UnsupportedError, match="the KV cache is 'FP8'"):
        check_config(packed("fp8", "fp8"), plan.config)


def test_an_encoder_that_only_the_maker_quantized_is_refused(tmp_path):
    """Both checkpoints have one config, which does not name the encoder."""
    model = qexport.quantize(family_model("kimi_k25"), "int4_w4a16")
    export = qexport.export_for_rollout(model, layout=CT)
    config = export.config | {"quantization_config": by_the_library("W4A16")}
    encoder = next(it for it in export.plan.by_name if re.match(r"vision.*fc0\.weight", it))
    for name, extra in (("plain", []), ("quantized", [f"{encoder}_scale"])):
        (tmp_path / name).mkdir()
        folder_with(config, tmp_path / name)
        index = {"weight_map": dict.fromkeys([*export.plan.by_name, *extra], "all.safetensors")}
        (tmp_path / name / "model.safetensors.index.json").write_text(json.dumps(index))
    assert checks.check_folder(export.plan, [tmp_path / "plain"]) == []
    with pytest.raises(UnsupportedError, match="fc0 is 'quantized' in the engine"):
        checks.check_folder(export.plan, [tmp_path / "quantized"])
    assert checks.check_folder(export.plan, [export.save(tmp_path / "restarted")]) == []


def test_a_folder_may_describe_its_format_in_modelopts_file_alone(tmp_path):
    plan = packed("nvfp4_w4a16", "modelopt")
    folder = folder_with(plan.config | {"quantization_config": None}, tmp_path)
    with pytest.raises(UnsupportedError, match="the quantization method"):
        checks.check_folder(plan, folder)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4}))
    assert checks.check_folder(plan, folder) == []


def test_a_special_token_counts_where_the_model_embeds_it():
    def differing(family, theirs):
        ours = {"model_type": family, "eos_token_id": 5}
        return [it.key for it in differences(ours, ours | {"eos_token_id": theirs})]

    assert differing("qwen4_moe", 6) == ["eos_token_id"]
    assert differing("qwen4_moe", [5, 6]) == differing("qwen3_moe", 6) == []


def test_deepseek_v4s_fp8_experts_are_declared_as_vllm_reads_them():
    model = qexport.quantize(family_model("deepseek_v4"), "fp8", calibration=calibrate)
    plan = plan_of(model, layout="fp8")
    assert plan.config["expert_dtype"] == "fp8"
    check_quantization(plan, "deepseek_v4_fp8")
    without = {key: value for key, value in plan.config.items() if key != "expert_dtype"}
    for theirs in (without, without | {"expert_dtype": "fp4"}):
        with pytest.raises(UnsupportedError, match="expert_dtype is 'fp4' in the engine"):
            check_expert_dtype(plan, theirs)
        check_config(plan, theirs)  # other engines do not read it


def test_only_the_outer_config_says_whether_a_multimodal_models_head_is_tied():
    ours = transformers.Qwen3VLMoeConfig(text_config={"tie_word_embeddings": True}).to_dict()
    assert not ours["tie_word_embeddings"]
    vllms = ours | {"text_config": ours["text_config"] | {"tie_word_embeddings": False}}
    assert not list(differences(ours, vllms))
    (found,) = differences(ours, ours | {"tie_word_embeddings": True})
    assert found.key == "tie_word_embeddings"
