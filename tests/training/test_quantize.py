import copy
import io
import logging

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import transformers
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

import qexport
from qexport.sources import quantizer_settings, quantizers
from qexport.training.loaders.recipes import shipped_recipes
from qexport.training.quantize import quantize_on_meta
from tests.support.models import FAMILIES, tiny, tokens, train
from tests.support.numbers import same_bits

# The weights' scheme, the activations' scheme, and whether the recipe needs data.
RECIPES = {
    "fp8": ("fp8 per tensor", "fp8 per tensor", True),
    "fp8_block": ("fp8 in 128x128 blocks", "dynamic fp8 in groups of 128", False),
    "fp8_block_ue8m0": ("fp8_ue8m0 in 128x128 blocks", "dynamic fp8_ue8m0 in groups of 128", False),
    "fp8_channel": ("fp8 per row", "dynamic fp8 per row", False),
    "fp8_kv": ("fp8 per tensor", "fp8 per tensor", True),
    "int4_awq": ("int4 in groups of 32", None, True),
    "int4_w4a16": ("int4 in groups of 32", None, False),
    "int8_w8a8": ("int8 per row", "dynamic int8 per row", False),
    "mxfp4": ("dynamic mxfp4 in groups of 32", None, False),
    "mxfp4_experts": ("dynamic mxfp4 in groups of 32", None, False),
    "mxfp8": ("dynamic mxfp8 in groups of 32", "dynamic mxfp8 in groups of 32", False),
    "nvfp4": ("nvfp4 in groups of 16", "nvfp4 in groups of 16", True),
    "nvfp4_experts": ("nvfp4 in groups of 16", None, False),
    "nvfp4_w4a16": ("nvfp4 in groups of 16", None, False),
}
FP8 = {"num_bits": (4, 3), "axis": None}


def quantized(recipe, family="llama", **changes):
    data = tokens() if RECIPES[recipe][2] else None
    return qexport.quantize(tiny(family, **changes), recipe, calibration=data)


def enabled(model, part=""):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, TensorQuantizer) and module.is_enabled and part in name
    }


def config(*rules, algorithm="max"):
    return {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *rules], "algorithm": algorithm}


def state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_state(model, expected):
    found = model.state_dict()
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []


def test_the_table_has_every_shipped_recipe():
    assert RECIPES.keys() == shipped_recipes().keys()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains(recipe, family, capsys, caplog):
    if recipe.endswith("_experts") and family == "llama":
        with pytest.raises(qexport.UnsupportedError, match=r"quantizes nothing.*\.experts\."):
            quantized(recipe)
        return
    model, (weights, inputs, _) = quantized(recipe, family), RECIPES[recipe]
    assert capsys.readouterr().out == ""
    assert [each for each in caplog.records if each.name.startswith("qexport")] == []
    found = enabled(model, "weight_quantizer").values()
    assert {str(quantizers.weight_scheme(each)) for each in found} == {weights}
    found = enabled(model, "input_quantizer").values()
    assert {str(quantizers.activation_scheme(each)) for each in found} == {inputs} - {None}
    assert not any(enabled(model, part) for part in ("lm_head", "embed", ".gate."))

    def loss():
        return model(input_ids=tokens(), labels=tokens()).loss.item()

    before = loss()
    plain = tiny(family)(input_ids=tokens(), labels=tokens()).loss.item()
    assert 0 < abs(before - plain) < 0.2
    train(model)
    assert all(each.grad.any() for name, each in model.named_parameters() if "proj" in name)
    assert loss() < before - 0.2


def test_nvfp4_experts_leaves_out_shared_experts_and_attention():
    names = enabled(quantized("nvfp4_experts", "deepseek_v3"))
    assert len(names) == 2 * 4
    assert all(".mlp.experts." in name for name in names)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_leave_out_heads_embeddings_routers_and_towers_by_name(recipe):
    kept = ["layers.0.mlp.experts.local_experts.0.linear_fc1", "layers.0.moe.experts.1.gate_proj"]
    left_out = [
        *("lm_head", "output_layer", "embed_out", "embedding.word_embeddings"),
        *("layers.0.mlp.router", "layers.0.mlp.gate", "layers.0.moe.gate"),
        *("layers.0.mlp.shared_expert_gate", "visual.blocks.0.qkv", "vision_encoder.fc1"),
    ]
    model = nn.Module()
    for name in kept + left_out:
        parent = model
        *path, leaf = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, nn.Linear(32, 32, device="meta"))
    found = enabled(quantize_on_meta(model, recipe), "weight_quantizer")
    assert {name.rpartition(".")[0] for name in found} == set(kept)


def test_a_vision_tower_stays_unquantized():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(
            text_config={"model_type": "llama", **FAMILIES["llama"]},
            vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 1, **vision},
        )
    )
    names = enabled(qexport.quantize(model, "fp8_kv", calibration=tokens()))
    assert len(names) == 2 * (7 * 2 + 2)
    assert all("language_model" in name for name in names)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
def test_fused_layers_share_the_largest_amax(recipe):
    model = tiny()
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    layers = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    layers += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]

    def set_amax(*values):
        for layer, value in zip(layers, values, strict=True):
            layer.weight.data[0, 0] = -value

    def amax_values():
        return [layer.weight_quantizer.amax.item() for layer in layers]

    set_amax(1, 2, 4, 8, 3, 1, 5)
    qexport.quantize(model, recipe, calibration=tokens())
    assert amax_values() == [4, 4, 4, 8, 3, 3, 5]
    set_amax(1, 2, 1, 1, 3, 6, 1)
    qexport.recalibrate(model)
    assert amax_values() == [2, 2, 2, 1, 6, 6, 1]

    attention.k_proj.input_quantizer.amax = torch.tensor(64.0)
    qexport.recalibrate(model)
    assert [layer.input_quantizer.amax == 64 for layer in layers[:4]] == [True, True, True, False]


def test_a_block_that_covers_a_whole_layer_is_not_shared():
    attention = quantized("fp8_block").model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        assert layer.weight_quantizer.amax == layer.weight.abs().max()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "name",
    [
        "INT8_DEFAULT_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
        "W4A8_AWQ_BETA_CFG",
    ],
)
def test_recalibrate_gives_the_amax_of_a_fresh_modelopt_calibration(name, family):
    recipe = {**getattr(mtq, name), "algorithm": "max"}
    sizes = {"num_hidden_layers": 1, "intermediate_size": 160}  # no whole number of blocks
    model = mtq.quantize(tiny(family, **sizes), recipe, lambda model: model(tokens()))
    fresh = tiny(family, seed=1, initializer_range=0.01, **sizes)
    model.load_state_dict(fresh.state_dict(), strict=False)
    inputs = {name: each.amax.clone() for name, each in enabled(model, "input_q").items()}
    addresses = [each.data_ptr() for each in model.buffers()]

    assert qexport.recalibrate(model) is model
    mtq.quantize(fresh, recipe, lambda model: model(tokens()))
    for name, expected in enabled(fresh, "weight_quantizer").items():
        if expected.amax.numel() > 1 or name.split(".")[4] in ("o_proj", "down_proj", "experts"):
            assert same_bits(model.get_submodule(name).amax, expected.amax), name
    assert all(model.get_submodule(name).amax == old for name, old in inputs.items())
    assert [each.data_ptr() for each in model.buffers()] == addresses


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_recalibrating_with_data_forgets_the_earlier_data(family):
    model = qexport.quantize(tiny(family), "fp8_kv", calibration=tokens(8, 64))
    before = state(model)
    few = tokens(1, 3, seed=5)
    qexport.recalibrate(model, calibration=few)
    assert_state(model, state(qexport.quantize(tiny(family), "fp8_kv", calibration=few)))
    key = "model.layers.0.self_attn.k_bmm_quantizer._amax"
    assert model.state_dict()[key] < before[key]


def test_the_kv_amax_is_that_of_the_cache():
    cache = tiny()(tokens(), use_cache=True).past_key_values
    for layer, cached in zip(quantized("fp8_kv").model.layers, cache.layers, strict=True):
        assert layer.self_attn.k_bmm_quantizer.amax == cached.keys.abs().max()
        assert layer.self_attn.v_bmm_quantizer.amax == cached.values.abs().max()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", {"target_modules": ["o_proj"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_the_lora_amax_is_that_of_what_the_forward_pass_quantizes(family, targets):
    lora = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    model = qexport.quantize(peft.get_peft_model(tiny(family), lora), "fp8_channel")
    assert not enabled(model, "lora_")
    seen = {}
    for each in enabled(model, "weight_quantizer").values():
        each.register_forward_pre_hook(lambda module, args: seen.update({module: args[0]}))

    for _ in range(2):
        model(tokens(4, 32))
        assert len(seen) >= 14
        for quantizer, weight in seen.items():
            assert torch.equal(quantizer.amax, weight.abs().amax(1, keepdim=True))
        qexport.recalibrate(train(model, lr=0.05))


def test_lora_on_some_fused_layers_still_gives_one_amax():
    lora = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj"])
    model = qexport.quantize(peft.get_peft_model(tiny(), lora), "fp8", calibration=tokens())
    attention = model.get_base_model().model.layers[0].self_attn
    q = attention.q_proj
    assert q.weight_quantizer.amax > q.base_layer.weight.abs().max()
    assert attention.k_proj.weight_quantizer.amax == q.weight_quantizer.amax
    assert q.base_layer.input_quantizer.amax == q.input_quantizer.amax


def test_wrappers_change_nothing(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    expected = quantized("fp8")
    for parameter in expected.parameters():
        parameter.data *= 0.5
    qexport.recalibrate(expected, calibration=tokens())

    model = tiny()
    compiled = torch.compile(model, backend="eager")
    assert qexport.quantize(compiled, "fp8", calibration=tokens()) is compiled
    for parameter in model.parameters():
        parameter.data *= 0.5
    attention = model.model.layers[0].self_attn
    attention.k_proj = checkpoint_wrapper(attention.k_proj)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        qexport.recalibrate(nn.parallel.DistributedDataParallel(compiled), calibration=tokens())
    finally:
        torch.distributed.destroy_process_group()
    assert_state(model, state(expected))


def test_an_expert_that_calibration_never_reached_gets_a_reported_amax(caplog):
    model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(32, 32) for _ in range(3))})
    model["spare"] = nn.Linear(32, 32)

    def loop(model):
        model.experts[0](torch.full((1, 32), 2.0))
        model.experts[1](torch.full((1, 32), -3.0))

    qexport.quantize(model, "fp8", calibration=loop)
    assert [each.input_quantizer.amax for each in model.experts] == [2, 3, 3]
    assert model.experts[2].weight_quantizer.amax == model.experts[2].weight.abs().max()
    assert "never reached experts.2.input_quantizer. Each takes the largest" in caplog.text
    assert "never reached spare.input_quantizer, nor any counterpart" in caplog.text


@pytest.mark.parametrize("recipe", ["fp8", "int4_awq"])
def test_calibration_leaves_modes_rng_and_gradients_alone(recipe, capsys):
    model = tiny(attention_dropout=0.5).train()
    model.model.layers[1].eval()
    modes = {module: module.training for module in model.modules()}

    def loop(model):
        print("from the loop")
        assert not model.model.layers[0].training
        model(torch.randint(3, 200, (1, 8)))

    rng = torch.get_rng_state()
    qexport.recalibrate(qexport.quantize(model, recipe, calibration=loop), calibration=loop)
    assert torch.equal(torch.get_rng_state(), rng)
    assert all(module.training == mode for module, mode in modes.items())
    assert all(each.grad is None and each.requires_grad for each in model.parameters())
    assert set(capsys.readouterr().out.splitlines()) == {"from the loop"}


def failing_loop(model):
    model(tokens(4, 64))
    raise ValueError("from the loop")


@pytest.mark.parametrize(
    ("recipe", "data", "error", "message"),
    [
        *[
            (name, None, qexport.InputError, f"{name} needs calibration data")
            for name, (*_, needs) in RECIPES.items()
            if needs
        ],
        (config({"quantizer_name": "*k_bmm*", "cfg": FP8}), None, qexport.InputError, "needs cal"),
        (
            config({"quantizer_name": "*q_prj*", "cfg": FP8}),
            None,
            qexport.UnsupportedError,
            r"No layer matches '\*q_prj\*'. Did you mean 'q_proj'",
        ),
        (
            config({"quantizer_name": "*", "parent_class": "nn.Lineer", "cfg": FP8}),
            None,
            qexport.UnsupportedError,
            "nn.Lineer",
        ),
        (mtq.MXFP6_DEFAULT_CFG, None, qexport.UnsupportedError, "cannot run .* on cpu"),
        ("fp8", [tokens(), torch.tensor([5, 999])], qexport.InputError, r"\[1\]: the token id 999"),
        ("fp8_kv", failing_loop, ValueError, "from the loop"),
        ("int4_awq", failing_loop, ValueError, "from the loop"),
    ],
)
def test_a_refused_call_leaves_the_model_as_it_was(recipe, data, error, message):
    model = tiny("qwen3_moe").train()
    before, kinds = state(model), [type(module) for module in model.modules()]
    with pytest.raises(error, match=message):
        qexport.quantize(model, recipe, calibration=data)
    assert [type(module) for module in model.modules()] == kinds
    assert all(module.training for module in model.modules())
    assert_state(model, before)
    assert torch.equal(model(tokens()).logits, tiny("qwen3_moe")(tokens()).logits)

    qexport.quantize(model, "fp8_kv", calibration=tokens())
    assert torch.equal(model(tokens()).logits, quantized("fp8_kv", "qwen3_moe")(tokens()).logits)


def test_a_failed_recalibration_changes_nothing():
    model = train(quantized("fp8_kv"))
    before, logits = state(model), model(tokens()).logits
    with pytest.raises(ValueError, match="from the loop"):
        qexport.recalibrate(model, calibration=failing_loop)
    assert_state(model, before)
    assert torch.equal(model(tokens()).logits, logits)


@pytest.mark.parametrize("recipe", ["fp8", "int4_w4a16"])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_bad_weights_are_named_and_no_amax_changes(recipe, bad):
    model = train(quantized(recipe))
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = bad
    before = state(model)
    with pytest.raises(qexport.BadValueError, match=r"^model\.layers\.1\.mlp\.up_proj\.weight_q"):
        qexport.recalibrate(model)
    assert_state(model, before)

    model = tiny()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = bad
    with pytest.raises(qexport.BadValueError, match="NaN or infinity"):
        qexport.quantize(model, recipe, calibration=tokens())


def test_models_in_the_wrong_state_are_refused():
    with pytest.raises(qexport.InputError, match="quantized already"):
        qexport.quantize(quantized("mxfp4"), "fp8_channel")
    with pytest.raises(qexport.InputError, match="no enabled quantizer"):
        qexport.recalibrate(tiny())
    with pytest.raises(qexport.InputError, match="still on the meta device"):
        qexport.recalibrate(qexport.quantize(nn.Linear(32, 32, device="meta"), "fp8_channel"))
    with pytest.raises(qexport.InputError, match="not a str"):
        qexport.quantize("a/hub-name", "fp8_channel")


def test_rules_that_match_no_layer_are_reported(caplog):
    rules = [{"quantizer_name": "*weight_quantizer", "cfg": FP8}]
    rules += [{"quantizer_name": name, "enable": False} for name in ("*lm_haed*", "*router*")]
    with caplog.at_level(logging.WARNING):
        qexport.quantize(tiny("qwen3_moe"), config(*rules))
    assert "No layer matches '*lm_haed*'. Did you mean 'lm_head'?" in caplog.text


@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_kv", "int4_awq", "mxfp8", "nvfp4"])
def test_copies_and_checkpoints_compute_the_same(recipe):
    model = qexport.recalibrate(train(quantized(recipe, "qwen3_moe")))
    file = io.BytesIO()
    mto.save(model, file)
    file.seek(0)
    expected = model(tokens()).logits
    for other in (copy.deepcopy(model), mto.restore(tiny("qwen3_moe", seed=1), file)):
        assert torch.equal(other(tokens()).logits, expected)


@pytest.mark.parametrize("recipe", [*RECIPES, "configs/ptq/presets/model/int8_smoothquant"])
def test_a_meta_model_gets_the_state_of_a_real_one(recipe):
    def outline(model):
        tensors = {name: value.shape for name, value in model.state_dict().items()}
        return tensors, {
            name: quantizer_settings.settings(each) for name, each in enabled(model).items()
        }

    with torch.device("meta"):
        model = tiny("deepseek_v3")
    quantize_on_meta(model, recipe)
    assert all(value.is_meta for value in model.state_dict().values())
    real = qexport.quantize(tiny("deepseek_v3"), recipe, calibration=tokens())
    assert outline(model) == outline(real)
