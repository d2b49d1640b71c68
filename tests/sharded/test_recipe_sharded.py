"""`recipe=` on several ranks. The reference is a quantized copy of the model in one process."""

import copy
import os
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel

import qexport
from tests.sharded.test_deepspeed import start, step
from tests.sharded.test_fsdp import WIDE, by_columns, mesh, shard, tensor_parallel, whole_state
from tests.sharded.test_fsdp1 import is_layer, is_layer_or_factor, masters, rounded, wrap
from tests.sources.test_megatron import SIZES
from tests.sources.test_megatron_trainer import distribute
from tests.sources.test_megatron_trainer import step as megatron_step
from tests.support.megatron import to_megatron
from tests.support.megatron_families import plain_model
from tests.support.models import tiny, train
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import Recorder, assert_same_tensors, logits_of
from tests.support.rollout_only import DATA, of_a_copy, untouched
from tests.support.sweeps import slow, slow_but

CT, ONE = "compressed-tensors", {"num_hidden_layers": 1}
LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


def export_of(model, recipe, **options):
    return qexport.export_for_rollout(model, recipe=recipe, calibration=DATA, layout=CT, **options)


def expected_of(model, recipe):
    """On every rank alike, so ModelOpt's all-reduce changes nothing."""
    return dict(of_a_copy(model, recipe, layout=CT, group=alone()))


def alone():
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    return groups[dist.get_rank()]


@torch.no_grad()
def double(*models):
    for parameter in (it for model in models for it in model.parameters()):
        parameter.mul_(2)


def with_tp(model):
    grid = mesh(dp=2, tp=2)
    return shard(tensor_parallel(model, grid["tp"]), mesh=grid["dp"])


FSDP2 = {
    "uneven": ("qwen3_moe", 3, "fp8_block", shard),
    "static inputs": ("llama", 2, "fp8_kv", shard),
    "tensor parallel": ("llama", 4, "nvfp4_w4a16", with_tp),
    "hsdp": ("qwen2", 4, "nvfp4_w4a16", lambda it: shard(it, mesh=mesh(copies=2, shards=2))),
    "columns": ("llama", 2, "int4_w4a16", lambda it: shard(it, shard_placement_fn=by_columns)),
    "offloaded": (
        "llama",
        2,
        "fp8_channel",
        lambda it: shard(it, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    ),
}


@pytest.mark.parametrize("name", [*list(FSDP2)[:3], *slow(*list(FSDP2)[3:])])
def test_fsdp2(name):
    family, ranks, recipe, sharded = FSDP2[name]
    whole = tiny(family, **WIDE, tie_word_embeddings=family == "qwen2")

    def work():
        model = sharded(copy.deepcopy(whole))
        with untouched(model):
            export = export_of(model, recipe)
            assert_same_tensors(dict(export), expected_of(whole, recipe))
        train(model, steps=2)
        whole.load_state_dict(whole_state(model))
        logits_of(model)  # it leaves the root gathered
        if recipe == "fp8_kv":
            export.recalibrate()
        assert_same_tensors(dict(export), expected_of(whole, recipe))
        assert export.verify().ok
        train(model)

    run_ranks(ranks, work)


def test_fsdp2_with_lora_on_a_model_that_is_sharded_and_loaded_later():
    whole = peft.get_peft_model(tiny(**ONE), peft.LoraConfig(**LORA))

    def work():
        with torch.device("meta"):
            base = transformers.AutoModelForCausalLM.from_config(whole.config)
            model = peft.get_peft_model(base, peft.LoraConfig(**LORA))
        export = export_of(model, "int4_w4a16")
        shard(model).to_empty(device="cpu")
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, copy.deepcopy(whole.state_dict()), options=options)
        for _ in range(2):
            assert_same_tensors(dict(export), expected_of(whole, "int4_w4a16"))
            double(model, whole)

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("recipe", "original", "lora"),
    slow_but(
        [(it, *rest) for it in ("fp8", "fp8_block") for rest in ((0, 0), (1, 0), (0, 1))],
        ("fp8", 0, 0),
        ("fp8_block", 1, 0),
    ),
)
def test_fsdp1(recipe, original, lora):
    whole = masters()
    whole = peft.get_peft_model(whole, peft.LoraConfig(**LORA)) if lora else whole

    def work():
        unit, options = (
            is_layer_or_factor if lora else is_layer,
            {"use_orig_params": bool(original)},
        )
        model, other = (wrap(copy.deepcopy(whole), unit, **options) for _ in range(2))
        export = export_of(model, recipe)
        assert_same_tensors(dict(export), expected_of(rounded(whole), recipe))
        with torch.autocast("cpu", enabled=bool(lora), cache_enabled=False):  # as peft needs it
            for each in (model, other):
                train(each, steps=2)
            assert torch.equal(logits_of(model), logits_of(other))
            train(model, lr=0)
        with FSDP.summon_full_params(other):
            whole.load_state_dict(other.state_dict())
        with untouched(model, but=["_is_root"]):
            if recipe == "fp8":
                export.recalibrate()
            assert_same_tensors(dict(export), expected_of(rounded(whole), recipe))
        assert list(model.state_dict()) == list(other.state_dict())

    run_ranks(3, work)


def test_fsdp1s_memory_is_not_kept_once_the_trainer_has_moved_it():
    """As verl offloads a model on one GPU, where FSDP1 shards nothing."""

    def work():
        model = FSDP(tiny(**ONE), device_id=torch.device("cpu"))
        export, handle = export_of(model, "fp8"), model._handle
        before, old = dict(export), weakref.ref(handle.flat_param.untyped_storage())
        handle.flat_param._local_shard = handle.flat_param.data = handle.flat_param.data.clone()
        logits_of(model)
        assert old() is None
        assert_same_tensors(dict(export), before)

    run_ranks(1, work)


def test_zero3(deepspeed):
    whole = tiny("qwen2", tie_word_embeddings=True, **ONE)

    def work():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        model = copy.deepcopy(whole)
        early = export_of(model, "int4_w4a16")
        engine, other = start(deepspeed, model), start(deepspeed, copy.deepcopy(whole))
        with untouched(model):
            export = export_of(engine, "fp8")
        assert_same_tensors(dict(export), expected_of(whole, "fp8"))
        for each in (engine, other):
            step(step(each))
        export.recalibrate()
        assert torch.equal(logits_of(step(engine)), logits_of(step(other)))
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            whole.load_state_dict(model.state_dict())
        assert_same_tensors(dict(early), expected_of(whole, "int4_w4a16"))
        export.recalibrate()
        assert_same_tensors(dict(export), expected_of(whole, "fp8"))

    run_ranks(2, work)


def test_one_replica_exports_while_the_other_does_nothing():
    whole = tiny(**ONE)
    expected = dict(of_a_copy(whole, "fp8", layout=CT))

    def work():
        model, group = DistributedDataParallel(whole), alone()
        if dist.get_rank() == 0:
            assert_same_tensors(dict(export_of(model, "fp8", group=group)), expected)

    run_ranks(2, work, timeout=60)


def test_one_ranks_freed_storage_is_raised_on_all():
    def work():
        model = shard(tiny(**ONE))
        export = export_of(model, "fp8_block")
        if dist.get_rank() == 1:
            model.lm_head.weight.to_local().untyped_storage().resize_(0)
        with pytest.raises(qexport.QExportError, match="has no storage"):
            export.send(Recorder())

    run_ranks(2, work, timeout=60)


MEGATRON = [
    ("qwen2", 4, "nvfp4_w4a16", {"tp": 2, "pp": 2}),
    ("qwen3_moe", 2, "fp8_block", {"ep": 2}),
    ("qwen3", 2, "int4_w4a16", {"pp": 2, "vpp": 2}),
    ("qwen3_moe", 4, "nvfp4_w4a16", {"ep": 2, "etp": 2}),
    ("llama", 2, "fp8_channel", {"tp": 2}),
]


@pytest.mark.parametrize(
    ("family", "ranks", "recipe", "sizes"), slow_but(MEGATRON, *MEGATRON[:2]), ids=str
)
def test_megatron(family, ranks, recipe, sizes):
    whole = tiny(family, **SIZES[family])

    def work():
        chunks = to_megatron(whole, **sizes)
        with untouched(*chunks):
            export = export_of(chunks, recipe, hf_config=whole.config)
            assert_same_tensors(dict(export), expected_of(whole, recipe))
        double(whole, *chunks)
        assert_same_tensors(dict(export), expected_of(whole, recipe))
        assert export.verify().ok

    run_ranks(ranks, work)


@pytest.mark.parametrize("family", ["qwen3_moe", *slow("llama")])
def test_megatron_with_data_and_weights_that_the_optimizer_has_not_gathered(family):
    def work():
        ddp, optimizer = distribute(*plain_model(family))
        handles = dict(ddp.remove_forward_pre_hook_handles)
        export = export_of([ddp], "fp8")
        megatron_step(ddp, optimizer, 0)
        export.recalibrate()
        assert ddp.remove_forward_pre_hook_handles == handles
        ddp.disable_forward_pre_hook()
        ddp.enable_forward_pre_hook()
        megatron_step(ddp, optimizer, 1)
        stale = dict(export)
        export.recalibrate()
        found = dict(export)
        qexport.quantize([ddp], "fp8", calibration=DATA)
        expected = dict(qexport.export_for_rollout([ddp], layout=CT))
        assert_same_tensors(found, expected)
        inputs = {name: it for name, it in expected.items() if name.endswith("input_scale")}
        assert_same_tensors(stale | inputs, expected)

    run_ranks(2, work)


def test_megatron_is_planned_while_its_storage_is_freed():
    def work():
        chunks = plain_model("qwen3_moe")
        expected = export_of(chunks, "fp8")
        tensors, values = dict(expected), {it: it.clone() for it in chunks[0].parameters()}
        for parameter in values:
            parameter.untyped_storage().resize_(0)
        export = export_of(chunks, "fp8")
        assert export.plan == expected.plan
        for parameter, value in values.items():
            parameter.untyped_storage().resize_(value.nbytes)
            parameter.data.copy_(value)
        assert_same_tensors(dict(export), tensors)

    run_ranks(1, work)
