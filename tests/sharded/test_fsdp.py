"""FSDP2 and DTensor. The expected values are those of the same model in one process."""

import copy

import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from transformers.distributed import DistributedConfig

import qexport
from tests.support.models import tiny, tokens, train
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import (
    LAYOUTS,
    Recorder,
    assert_same_exports,
    assert_same_tensors,
    exports,
    recipes_for,
    weight_only,
    with_recipe,
)

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}
FP8, CT = (4, 3), ("compressed-tensors",)
BY_CONFIG = hasattr(DistributedConfig(), "tp_size")


def shard(model, **options):
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    for layer in base.model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def tensor_parallel(model, tp):
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, tp, plan)
    return model


def by_columns(parameter):
    return Shard(parameter.ndim - 1)


def whole_state(model):
    """Gathered by torch. A forward pass without a backward leaves the root's weights gathered."""
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in state.items()}


SHARDINGS = {
    "uneven": ("llama", 3, dict),
    "hsdp": ("qwen2", 4, lambda: {"mesh": mesh(copies=2, shards=2)}),
    "offloaded": ("llama", 2, lambda: {"offload_policy": CPUOffloadPolicy(pin_memory=False)}),
    "columns": ("qwen3_moe", 2, lambda: {"shard_placement_fn": by_columns}),
    "no experts on one rank": ("qwen3_moe", 3, dict),
}


@pytest.mark.parametrize("name", SHARDINGS)
def test_every_layout_has_the_bytes_of_one_process(name):
    family, ranks, options = SHARDINGS[name]
    sizes = {**WIDE, "tie_word_embeddings": family == "qwen2"}
    models = {recipe: with_recipe(tiny(family, **sizes), recipe) for recipe in recipes_for(ranks)}
    expected = {recipe: exports(model, LAYOUTS[recipe]) for recipe, model in models.items()}

    def work():
        chosen = options()
        for recipe, model in models.items():
            assert_same_exports(shard(model, **chosen), expected[recipe])

    run_ranks(ranks, work)


HARD = {
    "dynamic per tensor": (weight_only(num_bits=FP8, axis=None, type="dynamic"), ()),
    "dynamic per row": (weight_only(num_bits=FP8, axis=0, type="dynamic"), CT),
    "dynamic blocks": (
        weight_only(num_bits=FP8, block_sizes={-1: 128, -2: 128}, type="dynamic"),
        CT,
    ),
    "per column": (weight_only(num_bits=8, axis=1), ()),
    "chained": (
        weight_only(stages=[{"num_bits": 4, "block_sizes": {-1: 128}}, {"num_bits": FP8}]),
        (),
    ),
    "groups wider than a shard": (weight_only(num_bits=4, block_sizes={-1: 256}), ()),
}


@pytest.mark.parametrize(("ranks", "placement"), [(3, None), (2, by_columns)])
def test_amax_and_quantizers_that_span_shards(ranks, placement):
    models = {name: with_recipe(tiny(**WIDE), config) for name, (config, _) in HARD.items()}
    expected = {name: exports(model, HARD[name][1]) for name, model in models.items()}

    def work():
        for name, model in models.items():
            assert_same_exports(shard(model, shard_placement_fn=placement), expected[name])

    run_ranks(ranks, work)


def test_groups_that_straddle_column_shards_still_pack():
    model = with_recipe(tiny(**WIDE), weight_only(num_bits=4, block_sizes={-1: 128}))
    expected = exports(model, CT)
    run_ranks(4, lambda: assert_same_exports(shard(model, shard_placement_fn=by_columns), expected))


@pytest.mark.parametrize("recipe", ["fp8", "fp8_block"])
def test_fp32_masters_are_quantized_as_the_forward_pass_does(recipe):
    """Quantized after sharding, trained, recalibrated, and exported with the root gathered."""

    def work():
        model = tiny("qwen3", torch.float32, **WIDE)
        shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        qexport.quantize(model, recipe, calibration=[tokens(seed=dist.get_rank())])
        export = qexport.export_for_rollout(model)
        qexport.recalibrate(train(model))
        used = {}
        for name, module in model.named_modules():
            if name.endswith("proj.weight_quantizer"):
                key = name.removesuffix("_quantizer")
                module.register_forward_hook(lambda _, __, out, key=key: used.update({key: out}))
        with torch.no_grad():
            model(tokens())
        tensors = dict(export)
        assert len(used) == 7
        assert all(torch.equal(tensors[name], weight) for name, weight in used.items())
        assert tensors["model.norm.weight"].dtype == torch.bfloat16
        assert qexport.export_for_rollout(model, layout="compressed-tensors").verify().ok

    run_ranks(3, work)


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_with_an_empty_shard(lora_first):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = tiny(**WIDE)
    if lora_first:
        model = with_recipe(peft.get_peft_model(model, config), "fp8_channel")
    else:
        model = peft.get_peft_model(with_recipe(model, "int4_w4a16"), config)
    expected = exports(model.to(torch.bfloat16), CT if lora_first else ())
    run_ranks(3, lambda: assert_same_exports(shard(model), expected))


def test_scales_that_are_folded_into_the_weights():
    config = {**weight_only(num_bits=4, block_sizes={-1: 128}), "algorithm": "awq_lite"}
    model = tiny(**WIDE)
    mtq.quantize(model, config, lambda it: it(tokens()))
    expected = {keep: exports(model, keep_attrs=keep) for keep in (True, False)}
    assert any("_pre_quant_scale" in name for name in expected[True]["folded"][0])

    def work():
        shard(model)
        for keep, each in expected.items():
            assert_same_exports(model, each, keep_attrs=keep)

    run_ranks(2, work)


def test_a_checkpoint_that_keeps_its_experts_stacked():
    model = tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=32)
    plain = exports(model)
    quantized = with_recipe(copy.deepcopy(model), weight_only(num_bits=FP8, axis=None))
    expected = exports(quantized)

    def work():
        assert_same_exports(shard(model), plain)
        assert_same_exports(shard(quantized), expected)

    run_ranks(3, work)


def test_wrappers_leave_no_trace_in_the_names():
    model = with_recipe(tiny(), "fp8_channel")
    expected = exports(model, CT)

    def work():
        model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
        assert_same_exports(
            torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), expected
        )
        assert_same_exports(torch.compile(shard(model)), expected)

    run_ranks(2, work)


def test_an_export_follows_a_model_that_is_sharded_later():
    def work():
        for sharded in (shard, lambda model: tensor_parallel(model, mesh(tp=2))):
            model = tiny()
            export = qexport.export_for_rollout(model)
            expected = dict(export)
            sharded(model)
            assert_same_tensors(dict(export), expected)

    run_ranks(2, work)


def test_fsdp_with_tensor_parallelism():
    """Each tensor-parallel rank's quantizer sees its own shard, gathered across FSDP2."""
    expected = {
        recipe: exports(with_recipe(tiny(**WIDE), recipe), LAYOUTS[recipe]) for recipe in LAYOUTS
    }

    def work():
        grid = mesh(dp=2, tp=2)
        for recipe in LAYOUTS:
            model = shard(tensor_parallel(tiny(**WIDE), grid["tp"]), mesh=grid["dp"])
            assert_same_exports(with_recipe(model, recipe), expected[recipe])

    run_ranks(4, work)


@pytest.mark.skipif(not BY_CONFIG, reason="this Transformers shards by tp_plan")
@pytest.mark.parametrize(
    ("family", "ranks", "sizes"),
    [
        ("llama", 2, {"tp_size": 2}),
        ("qwen3_moe", 2, {"tp_size": 2, "ep_size": 2}),
        ("qwen3_moe", 4, {"fsdp_size": 4, "ep_size": 2}),
    ],
    ids=str,
)
def test_models_that_transformers_shards(tmp_path, monkeypatch, family, ranks, sizes):
    tiny(family, **WIDE).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    recipes, plain = ("fp8_channel", "nvfp4_w4a16"), exports(load(tmp_path))
    expected = {recipe: exports(with_recipe(load(tmp_path), recipe), CT) for recipe in recipes}

    def work():
        for name, value in {"RANK": dist.get_rank(), "LOCAL_RANK": 0, "WORLD_SIZE": ranks}.items():
            monkeypatch.setenv(name, str(value))
        for recipe in recipes:
            model = load(tmp_path, distributed_config=DistributedConfig(**sizes))
            assert_same_tensors(dict(qexport.export_for_rollout(model)), plain["folded"][0])
            assert_same_exports(with_recipe(model, recipe), expected[recipe])

    run_ranks(ranks, work)


def test_tp_plan_gives_the_whole_model_or_a_refusal(tmp_path, monkeypatch):
    tiny(**WIDE).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = exports(load(tmp_path))
    options = {"distributed_config": DistributedConfig(tp_size=2)} if BY_CONFIG else {}

    def work():
        for name, value in {"RANK": dist.get_rank(), "LOCAL_RANK": 0, "WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        model = load(tmp_path, **(options or {"tp_plan": "auto", "device_mesh": mesh(tp=2)}))
        if isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor):
            assert_same_exports(model, expected)
        else:
            with pytest.raises(qexport.UnsupportedError, match="without DTensors"):
                qexport.export_for_rollout(model)

    run_ranks(2, work)


def test_fsdp_over_experts_that_are_already_divided():
    """Each rank of a pair holds two experts and their quantizers, and FSDP2 halves those."""
    model = with_recipe(tiny("qwen3_moe", **WIDE), "fp8_block")
    expected = exports(model, ("fp8",))

    def work():
        grid, experts = mesh(dp=2, ep=2), model.model.layers[0].mlp.experts
        first, experts.num_experts = 2 * grid["ep"].get_local_rank(), 2
        for name in ("gate_up_proj", "down_proj"):
            sharded = distribute_tensor(getattr(experts, name).data, grid["ep"], [Shard(0)])
            setattr(experts, name, torch.nn.Parameter(sharded))
            own = list(getattr(experts, f"{name}_weight_quantizers"))[first : first + 2]
            setattr(experts, f"{name}_weight_quantizers", torch.nn.ModuleList(own))
        fully_shard(experts, mesh=grid["dp"])
        assert_same_exports(qexport.recalibrate(shard(model)), expected)

    run_ranks(4, work)


def test_experts_with_gate_and_up_packed_across_ranks():
    model = tiny("qwen3_moe")
    expected = exports(model)

    def work():
        experts, ranks = model.model.layers[0].mlp.experts, mesh(tp=2)
        for name, placement in (
            ("gate_up_proj", _StridedShard(1, split_factor=2)),
            ("down_proj", Shard(2)),
        ):
            sharded = distribute_tensor(getattr(experts, name).data, ranks, [placement])
            setattr(experts, name, torch.nn.Parameter(sharded))
        assert_same_exports(model, expected)

    run_ranks(2, work)


@pytest.mark.parametrize("lora", [False, True])
def test_folding(lora, caplog):
    model = tiny("qwen3_moe", **WIDE)
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).to(torch.bfloat16)
    with_recipe(model, "fp8_block")
    logits = model(tokens()).logits
    expected = dict(qexport.export_for_rollout(model, keep_attrs=False))

    def work():
        shard(model)
        before = whole_state(model)
        with qexport.folded(model), torch.no_grad():
            assert torch.equal(model(tokens()).logits, logits)
        assert_same_tensors(whole_state(model), before)
        assert torch.equal(model(tokens()).logits, logits)
        qexport.fold_weights(model)
        export = qexport.export_for_rollout(model)
        assert not export.plan.schemes
        assert_same_tensors(dict(export), expected)
        assert "since fold_weights" not in caplog.text
        dict(qexport.export_for_rollout(train(model)))
        assert "since fold_weights" in caplog.text
        qexport.quantize(model, "int4_w4a16")
        assert qexport.export_for_rollout(model, layout=CT[0]).verify().ok

    run_ranks(3, work)


def test_a_quantized_tied_head_is_sent_untied_and_cannot_be_folded_for_good():
    config = weight_only(num_bits=FP8, axis=0)
    config["quant_cfg"].append({"quantizer_name": "lm_head.weight_quantizer", "enable": True})
    model = with_recipe(tiny(tie_word_embeddings=True), config)
    expected, logits = exports(model), model(tokens()).logits
    assert expected["folded"][1]["tie_word_embeddings"] is False

    def work():
        assert_same_exports(shard(model), expected)
        with qexport.folded(model), torch.no_grad():
            assert torch.equal(model(tokens()).logits, logits)
        with pytest.raises(
            qexport.UnsupportedError, match=r"lm_head.weight is quantized and shares"
        ):
            qexport.fold_weights(model)

    run_ranks(2, work)


def test_a_group_without_all_the_shards_is_refused():
    def work():
        model = shard(tiny())
        own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        with pytest.raises(
            qexport.InputError, match=r"hold 16,384 of the 32,768 .* Pass a `group`"
        ):
            qexport.export_for_rollout(model, group=own)

    run_ranks(2, work)


def test_freed_storage_on_one_rank_is_refused_on_all():
    def work():
        model = shard(tiny())
        export = qexport.export_for_rollout(model)
        if dist.get_rank() == 1:
            model.lm_head.weight._local_tensor.untyped_storage().resize_(0)
        sender = Recorder()
        with pytest.raises(qexport.UnsupportedError, match=r"lm_head.weight has no storage"):
            export.send(sender)
        assert not sender.calls

    run_ranks(2, work)
