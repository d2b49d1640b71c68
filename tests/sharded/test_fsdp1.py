"""FSDP1, built as verl builds it. Expected values are one process's, or the forward pass's."""

import copy
import functools

import accelerate
import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
    _init_utils,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import qexport
from tests.support.models import tiny, tokens, train
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import (
    LAYOUTS,
    Recorder,
    amax_of,
    assert_same_exports,
    assert_same_tensors,
    assert_serves_what_it_computes,
    exports,
    logits_of,
    served,
    weight_only,
    with_recipe,
)

BF16, FP8, CT = torch.bfloat16, (4, 3), ("compressed-tensors",)
ONE = {"num_hidden_layers": 1}
INT4 = weight_only(num_bits=4, block_sizes={-1: 128})


def is_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def is_layer_or_factor(module):
    """verl's policy for LoRA."""
    weight = getattr(module, "weight", None)
    return is_layer(module) or (not [*module.children()] and getattr(weight, "requires_grad", 0))


def wrap(model, unit=is_layer, buffer_dtype=torch.float32, **options):
    return FSDP(
        model,
        auto_wrap_policy=functools.partial(lambda_auto_wrap_policy, lambda_fn=unit),
        device_id=torch.device("cpu"),
        mixed_precision=MixedPrecision(BF16, torch.float32, buffer_dtype),
        **options,
    )


def masters(family="llama", **changes):
    return tiny(family, torch.float32, **ONE, **changes)


def rounded(model):
    """What mixed precision makes of its weights. The buffers stay in fp32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(BF16)
    return model


def flat_shards(model):
    return [unit._handle.flat_param._local_shard for unit in FSDP.fsdp_modules(model)]


@pytest.mark.parametrize(
    ("ranks", "family", "recipe", "original"),
    [
        (3, "qwen2", "fp8_block", False),
        (3, "qwen3_moe", "int4_w4a16", True),
        (1, "llama", "int4_w4a16", False),
        *(pytest.param(3, "qwen3_moe", it, False, marks=pytest.mark.slow) for it in LAYOUTS),
    ],
)
def test_quantized_after_wrapping_it_has_the_bytes_of_one_process(ranks, family, recipe, original):
    """Three ranks split weights inside rows, blocks and experts."""
    model = masters(family, tie_word_embeddings=family == "qwen2")
    alone = with_recipe(rounded(model), recipe)
    expected, logits = exports(alone, LAYOUTS[recipe]), logits_of(alone)

    def work():
        wrapped = with_recipe(wrap(model, use_orig_params=original), recipe)
        assert_same_exports(wrapped, expected)
        assert torch.equal(logits_of(wrapped), logits)
        inner = qexport.export_for_rollout(wrapped.module)
        assert_same_tensors(dict(inner), expected["folded"][0])

    run_ranks(ranks, work)


@pytest.mark.parametrize(
    "options",
    [
        {"use_orig_params": False},
        {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    ],
    ids=["flat", "original"],
)
def test_quantized_before_wrapping_it_trains_on_quantized_weights(options, tmp_path):
    """ModelOpt's layers alone stop quantizing once FSDP1 has them."""
    model = qexport.quantize(masters(), "int4_w4a16")
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def work():
        wrapped = wrap(model.train(), **options)
        export, sender = qexport.export_for_rollout(wrapped, layout=CT[0]), Recorder()
        export.send(sender if dist.get_rank() == 0 else None)
        first, first_amax = sender.tensors, amax_of(wrapped)
        qexport.recalibrate(train(wrapped, steps=2))
        before = [shard.clone() for shard in flat_shards(wrapped)]
        export.send(sender if dist.get_rank() == 0 else None)
        export.save(tmp_path / "saved")
        assert export.verify().ok
        assert all(map(torch.equal, flat_shards(wrapped), before))
        assert_serves_what_it_computes(wrapped)

        name = "model.layers.0.mlp.down_proj.weight"
        if dist.get_rank() == 0:
            (saved,) = (tmp_path / "saved").glob("*.safetensors")
            assert torch.equal(load_file(saved)[f"{name}_packed"], sender.tensors[f"{name}_packed"])
            assert not torch.equal(first[f"{name}_packed"], sender.tensors[f"{name}_packed"])
        amax = wrapped.state_dict()[name].to(BF16).abs().view(-1, 32).amax(1, keepdim=True)
        assert torch.equal(amax_of(wrapped)[f"{name}_quantizer._amax"], amax.float())
        assert not torch.equal(first_amax[f"{name}_quantizer._amax"], amax.float())

    run_ranks(2, work)


def test_deltas_and_resuming_from_a_sharded_checkpoint(tmp_path):
    def start():
        wrapped = qexport.quantize(wrap(masters()), "int4_w4a16")
        FSDP.set_state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT)
        return wrapped, qexport.export_for_rollout(wrapped, layout=CT[0])

    def work():
        wrapped, export = start()
        export.save(tmp_path)
        engine = qexport.LocalEngine(tmp_path) if dist.get_rank() else None
        full = export.send(engine, delta=True)
        qexport.recalibrate(train(wrapped, lr=1e-5))
        delta = export.send(engine, delta=True)
        export.save(tmp_path)
        if engine is not None:
            assert 0 < delta.bytes_sent < full.bytes_sent / 4
            cold = qexport.LocalEngine(tmp_path).model
            assert torch.equal(logits_of(engine.model), logits_of(cold))

        resumed, again = start()
        resumed.load_state_dict(wrapped.state_dict())
        assert_same_tensors(dict(again), dict(export))

    run_ranks(2, work)


def test_only_the_first_rank_has_weights(monkeypatch):
    """Quantized before wrapping, and calibrated by the first forward pass."""
    # FSDP1 asks for a GPU here, though gloo can broadcast too.
    monkeypatch.setattr(_init_utils, "_check_module_states_for_sync_module_states", list)
    model = masters()
    alone = qexport.quantize(rounded(model), "fp8", calibration=[tokens()])

    def materialize(module):
        if dist.get_rank():
            module.to_empty(device="cpu", recurse=False)

    def work():
        with accelerate.init_empty_weights():
            empty = type(model)(model.config).eval()
        mine = qexport.quantize(empty if dist.get_rank() else model, "fp8", calibration=[tokens()])
        wrapped = wrap(mine, param_init_fn=materialize, sync_module_states=True)
        assert torch.equal(logits_of(wrapped), logits_of(alone))
        assert_same_tensors(amax_of(wrapped), amax_of(alone))
        train(wrapped)

    run_ranks(2, work)


def test_quantizers_that_need_more_than_a_shard():
    configs = [
        (weight_only(num_bits=FP8, axis=None, type="dynamic"), ()),
        (weight_only(num_bits=FP8, axis=0, type="dynamic"), CT),
        (weight_only(stages=[{"num_bits": 4, "block_sizes": {-1: 128}}, {"num_bits": FP8}]), ()),
    ]
    models = [qexport.quantize(tiny(**ONE), config) for config, _ in configs]
    expected = [exports(model, it[1]) for model, it in zip(models, configs, strict=True)]

    def work():
        for model, each in zip(models, expected, strict=True):
            assert_same_exports(wrap(model), each)

    run_ranks(3, work)


def test_offloading_and_buffers_that_the_first_pass_rounds(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # it needs a GPU

    def work():
        reference = wrap(masters(), cpu_offload=CPUOffload(offload_params=True))
        assert_serves_what_it_computes(qexport.quantize(reference, "int4_w4a16"))

        actor = qexport.quantize(wrap(masters()), "int4_w4a16")
        export = qexport.export_for_rollout(train(actor))
        for handle in actor._all_handles:  # as verl moves them, into memory of their own
            old = handle.flat_param.data
            handle.flat_param_to("cpu", copy=True)
            handle.flat_param._local_shard = handle.flat_param.data
            old.fill_(torch.nan)
        assert torch.equal(logits_of(served(export)), logits_of(actor))

        narrow = wrap(qexport.quantize(masters(), "int4_w4a16"), buffer_dtype=BF16)
        early = dict(qexport.export_for_rollout(narrow))
        logits_of(narrow)
        assert_same_tensors(early, dict(qexport.export_for_rollout(narrow)))

    run_ranks(2, work)


def test_hybrid_sharding():
    model = qexport.quantize(tiny(**ONE), "fp8_block")
    expected = exports(model, ("fp8",))

    def work():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
        wrapped = wrap(model, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
        assert_same_exports(qexport.recalibrate(wrapped), expected)

    run_ranks(4, work)


def test_lora_whose_factors_are_units_of_their_own():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(masters(), config)
    alone = qexport.quantize(rounded(model), "int4_w4a16")
    expected = exports(alone, CT)

    def work():
        wrapped = qexport.quantize(wrap(model, is_layer_or_factor), "int4_w4a16")
        assert_same_exports(wrapped, expected)
        assert torch.equal(logits_of(wrapped), logits_of(alone))
        assert_same_tensors(amax_of(wrapped), amax_of(alone))
        before = wrapped.state_dict()
        after = qexport.recalibrate(train(wrapped, steps=2)).state_dict()
        factors = [name for name in before if ".lora_" in name and name.endswith("weight")]
        assert len(factors) == 4
        assert not any(torch.equal(before[name], after[name]) for name in factors)
        assert_serves_what_it_computes(wrapped)

    run_ranks(2, work)


def test_names_in_rules_folding_and_refusals():
    def work():
        config = copy.deepcopy(INT4)
        config["quant_cfg"].append({"quantizer_name": "model.layers.0.mlp.*", "enable": False})
        wrapped = qexport.quantize(wrap(masters()), config)
        assert [name.split(".")[3] for name in amax_of(wrapped)] == ["self_attn"] * 4
        logits = logits_of(wrapped)
        with qexport.folded(wrapped):
            assert torch.equal(logits_of(wrapped), logits)
        assert torch.equal(logits_of(wrapped), logits)
        assert torch.equal(logits_of(qexport.fold_weights(wrapped)), logits)
        assert_serves_what_it_computes(qexport.quantize(wrapped, "nvfp4_w4a16"))

        with pytest.raises(qexport.UnsupportedError, match="Quantize before sharding"):
            qexport.quantize(wrap(masters()), "int4_awq", calibration=[tokens()])
        foreign = wrap(mtq.quantize(masters(), copy.deepcopy(INT4)))
        with pytest.raises(qexport.UnsupportedError, match=r"forward pass skips.*recalibrate"):
            qexport.export_for_rollout(foreign)
        assert_serves_what_it_computes(qexport.recalibrate(foreign))

    run_ranks(2, work)
