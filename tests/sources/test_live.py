"""`Source.tensors` holds what every part reads, wherever the trainer has moved it."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from qexport.sources import read_source
from qexport.sources.source import ReadOptions
from tests.support.exports import quantized
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import with_recipe


def places(source):
    """For each view that a part reads, the listed tensors that hold it, with its offset."""
    tensors, found = source.tensors(), {}
    for weight in source.weights:
        for part in (it for it in weight.parts if not it.needs):
            plain = part.unquantized
            for read in (part.read,) if plain is None else (plain.matrix, plain.amax):
                address = read().data_ptr()
                found[weight.name, part.start, read] = [
                    (index, address - it.data_ptr())
                    for index, it in enumerate(tensors)
                    if 0 <= address - it.data_ptr() < it.nbytes
                ]
    return found


def assert_follows(source, move):
    before, addresses = places(source), [it.data_ptr() for it in source.tensors()]
    assert {len(each) for each in before.values()} == {1}
    kept = [it.detach() for it in source.tensors()]  # so that no address is used again
    move()
    assert not source.changed()
    assert not {it.data_ptr() for it in source.tensors() if it.numel()} & set(addresses), kept
    assert places(source) == before


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("recipe", ["fp8", "int4_w4a16"])
def test_parts_keep_their_places_when_tensors_and_their_dicts_are_replaced(recipe, family):
    model = quantized(recipe, family)

    def replace():
        for module in model.modules():
            state = vars(module)
            own = state["_parameters"].items()
            state["_parameters"] = {k: v if v is None else nn.Parameter(v.clone()) for k, v in own}
            state["_buffers"] = {k: v.clone() for k, v in state["_buffers"].items()}

    assert_follows(read_source(model, ReadOptions()), replace)


def test_a_tied_weight_is_listed_once_and_an_emptied_slot_keeps_its_place():
    model = quantized("fp8", tie_word_embeddings=True)
    source = read_source(model, ReadOptions())
    before = source.tensors()
    assert sum(it is model.lm_head.weight for it in before) == 1
    quantizer = model.model.layers[0].mlp.up_proj.weight_quantizer
    amax, quantizer._buffers["_amax"] = quantizer._amax, None
    assert [it.is_meta for it in source.tensors()] == [it is amax for it in before]


@pytest.mark.parametrize(
    "trainer", ["fsdp1", "fsdp2", pytest.param("megatron", marks=pytest.mark.slow)]
)
def test_shards_are_listed(trainer):
    def work():
        model, options = tiny(), ReadOptions()
        if trainer == "megatron":
            options = ReadOptions(hf_config=model.config)
            (model,) = with_recipe(to_megatron(model, tp=2), "fp8")
        elif trainer == "fsdp2":
            model = fully_shard(with_recipe(model, "fp8"))
        else:
            model = FullyShardedDataParallel(
                with_recipe(model, "fp8"), device_id=torch.device("cpu")
            )
        assert_follows(read_source(model, options), lambda: model._apply(torch.clone))

    run_ranks(2, work)
