"""Sharded stacks of experts give the packed bytes of the same model in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers.distributed import DistributedConfig

import qexport
from tests.sharded.test_fsdp import BY_CONFIG, by_columns, mesh, shard
from tests.sharded.test_fsdp1 import wrap
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_exports, exports, with_recipe
from tests.support.shrink import load, shrunk_folder
from tests.support.stacks import stacked

CASES = [
    ("gpt_oss", "mxfp4_experts", "mxfp4"),
    ("llama4_text", "fp8_channel", "compressed-tensors"),
    ("llama4_text", "nvfp4_w4a16", "modelopt"),
    ("granitemoe", "fp8_block", "fp8"),
]


def packed(model, layout):
    return {layout: exports(model, [layout])[layout]}


def experts_of(model):
    return [it for it in model.modules() if hasattr(it, "down_proj_weight_quantizer")]


@pytest.mark.parametrize(
    ("ranks", "divide"),
    [
        pytest.param(3, shard, id="by experts"),
        pytest.param(2, lambda it: shard(it, shard_placement_fn=by_columns), id="by outputs"),
        pytest.param(3, wrap, id="flattened", marks=pytest.mark.slow),
    ],
)
def test_fsdp(ranks, divide):
    models = [stacked(family, recipe) for family, recipe, _ in CASES]
    expected = [packed(model, case[2]) for model, case in zip(models, CASES, strict=True)]

    def work():
        for model, tensors in zip(models, expected, strict=True):
            assert_same_exports(qexport.recalibrate(divide(model)), tensors)

    run_ranks(ranks, work)


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_gpt_oss_under_expert_or_tensor_parallelism(axis):
    model = stacked("gpt_oss", "mxfp4_experts")
    expected = packed(model, "mxfp4")

    def work():
        ranks = mesh(ep=2)
        for experts in experts_of(model):
            for name, stack in list(experts._parameters.items()):
                divided = distribute_tensor(stack.data, ranks, [Shard(axis)])
                experts._parameters[name] = torch.nn.Parameter(divided)
        assert_same_exports(model, expected)

    run_ranks(2, work)


@pytest.mark.skipif(not BY_CONFIG, reason="this Transformers shards by tp_plan")
def test_expert_parallelism_by_transformers(monkeypatch):
    folder = shrunk_folder("qwen3_5_moe_text", converted=False)
    expected = packed(with_recipe(load(folder), "fp8_block"), "fp8")

    def work():
        for name, value in {"RANK": dist.get_rank(), "LOCAL_RANK": 0, "WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        model = load(folder, distributed_config=DistributedConfig(fsdp_size=2, ep_size=2))
        assert_same_exports(with_recipe(model, "fp8_block"), expected)

    run_ranks(2, work)


def test_weights_that_are_sent_transposed():
    models = {
        "compressed-tensors": stacked("gpt2", "fp8_channel"),
        "folded": stacked("qwen3_vl_moe", text_config={"moe_intermediate_size": 32}),
    }
    expected = {layout: packed(model, layout) for layout, model in models.items()}

    def work():
        for layout, model in models.items():
            assert_same_exports(fully_shard(model), expected[layout])

    run_ranks(3, work)
