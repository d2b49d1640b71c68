"""Sharded trainers' steady sends run from tables alone, on every rank."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qexport
from qexport.export.encoder import Encoder
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_tensors, with_recipe


def assert_reads_no_part(model, **options):
    for layout in ("folded", "compressed-tensors"):
        export = qexport.export_for_rollout(model, layout=layout, **options)
        with mock.patch("qexport.export.tables._Planner.add", return_value=False):
            expected = dict(qexport.export_for_rollout(model, layout=layout, **options))
        dict(export)
        with (
            mock.patch.object(Encoder, "encode", None),
            mock.patch("qexport.sources.quantizers.attribute", None),
            mock.patch("torch._foreach_copy_", None),
        ):
            assert_same_tensors(dict(export), expected)


@pytest.mark.parametrize("recipe", ["nvfp4", "int4_w4a16"])
def test_fsdp_with_fp32_masters(recipe):
    def work():
        model = tiny("qwen3_moe", num_hidden_layers=1).float()
        with_recipe(model, recipe)
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        assert_reads_no_part(model)

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("recipe", "sizes"), [("fp8_channel", {"tp": 2}), ("nvfp4_w4a16", {"ep": 2})], ids=str
)
def test_megatron(recipe, sizes):
    def work():
        model = tiny("qwen3_moe", num_hidden_layers=1)
        chunks = qexport.quantize(to_megatron(model, **sizes), recipe)
        assert_reads_no_part(chunks, hf_config=model.config)

    run_ranks(2, work)
