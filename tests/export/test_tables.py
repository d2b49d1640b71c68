"""A send reads weights by address. What it sends is what the trainer's quantizers give then."""

import pytest
import torch

import qexport
from qexport.export.encoder import Encoder
from tests.support.cuda import simulator
from tests.support.exports import quantized
from tests.support.models import tiny
from tests.support.numbers import same_bits

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def small(recipe, device="cpu"):
    return quantized(recipe, num_hidden_layers=1).to(device)


def trained(model):
    found = {name: weight.detach() for name, weight in model.named_parameters()}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_quantizer") and name.endswith("_proj"):
            found[f"{name}.weight"] = layer.weight_quantizer(layer.weight).detach()
    return found


def assert_serves(sent, model):
    expected = trained(model)
    assert all(torch.equal(sent[name], expected[name]) for name in sent.keys() & expected.keys())
    assert len(sent.keys() & expected.keys()) >= 11


def reallocate(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data * 1.25


def replace_amax(model):
    for module in model.modules():
        if "_amax" in module._buffers:
            module._buffers["_amax"] = module._amax * 0.5


def widen_amax(model):
    for module in model.modules():
        if "_amax" in module._buffers:
            module._amax.data = module._amax.float() * 0.7


def transpose_in_place(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T


def misalign(model):
    for weight in model.parameters():
        room = weight.new_empty(weight.numel() + 1)
        weight.data = room[1:].view(weight.shape).copy_(weight.data * 0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "change", [reallocate, replace_amax, widen_amax, transpose_in_place, misalign]
)
def test_a_table_follows_what_a_trainer_does_to_its_tensors(change, device):
    model = small("int8_w8a8", device)
    export = qexport.export_for_rollout(model)
    dict(export)
    change(model)
    assert_serves(dict(export), model)


def test_tensors_that_shared_memory_may_part():
    model = small("int8_w8a8")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data = mlp.gate_proj.weight.data
    export = qexport.export_for_rollout(model)
    assert_serves(dict(export), model)
    for layer in (mlp.up_proj, mlp.gate_proj):
        layer.weight.data = -layer.weight.data.flip(0)
        assert_serves(dict(export), model)


def test_weights_that_move_between_two_buckets_are_read_where_they_are():
    model = small("int8_w8a8")
    export = qexport.export_for_rollout(model)
    list(export.buckets(1))
    buckets = export.buckets(1)
    first = {name: tensor.clone() for name, tensor in next(buckets).tensors()}
    for weight in model.parameters():
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)
    rest = {name: tensor.clone() for bucket in buckets for name, tensor in bucket.tensors()}
    assert_serves(first | rest, model)


def test_weights_that_trade_places_during_the_first_pass_spoil_no_table():
    model = small("int8_w8a8")
    export, mlp = qexport.export_for_rollout(model), model.model.layers[0].mlp
    buckets = export.buckets(1)
    next(buckets)
    gate, up = mlp.gate_proj.weight.data, mlp.up_proj.weight.data
    kept = gate.clone()
    mlp.up_proj.weight.data, mlp.gate_proj.weight.data = gate.copy_(up), up.copy_(kept)
    list(buckets)
    sent = {name: it.clone() for bucket in export.buckets(1) for name, it in bucket.tensors()}
    assert_serves(sent, model)


def test_weights_that_are_freed_between_two_buckets_are_refused():
    model = small("int8_w8a8")
    export = qexport.export_for_rollout(model)
    list(export.buckets(1))
    buckets = export.buckets(1)
    next(buckets)
    model.model.layers[0].mlp.down_proj.weight.untyped_storage().resize_(0)
    with pytest.raises(qexport.QExportError, match="down_proj"):
        list(buckets)


class Nowhere:
    begin = send = commit = abort = staticmethod(lambda *arguments: None)


def test_a_senders_buffer_that_is_too_short_is_never_written():
    sender, memory = Nowhere(), torch.zeros(1 << 20, dtype=torch.uint8)
    sender.allocate = lambda nbytes: memory[: nbytes - 64]
    with pytest.raises(qexport.InputError, match="The sender's allocate gave"):
        qexport.export_for_rollout(tiny()).send(sender)
    assert not memory.any()


def mixture(recipe, experts, device):
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    width = 128 if recipe == "fp8_block" else 32
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "head_dim", "vocab_size"), width)
    config = Qwen3MoeConfig(
        **sizes,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_experts=experts,
        num_experts_per_tok=2,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return qexport.quantize(model, recipe, calibration=[torch.arange(8)[None]]).to(device)


@pytest.mark.parametrize("layout", ["folded", "compressed-tensors"])
@pytest.mark.parametrize(
    "recipe",
    ["fp8", "fp8_channel", "fp8_block", "int8_w8a8", "int4_w4a16", "nvfp4", "mxfp4", "mxfp8"],
)
def test_a_steady_send_reads_no_part(recipe, layout, monkeypatch):
    export = qexport.export_for_rollout(mixture(recipe, 4, "cpu"), layout=layout)
    first = export.send(Nowhere())
    monkeypatch.setattr(Encoder, "encode", None)
    monkeypatch.setattr("qexport.export.tables._Planner", None)
    assert export.send(Nowhere()).bytes_sent == first.bytes_sent > 0


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("nvfp4", "modelopt"), ("fp8", "folded"), ("int4_w4a16", "compressed-tensors")],
)
def test_launches_and_waits_do_not_grow_with_the_experts(recipe, layout, monkeypatch):
    monkeypatch.setattr("qexport.export.spots._FEW_RUNS", 10**9)  # both are sampled in one way

    def counts(experts):
        export = qexport.export_for_rollout(mixture(recipe, experts, "cuda"), layout=layout)
        assert len(list(export.buckets())) == 1
        export.send(Nowhere())
        simulator.counts.clear()
        export.send(Nowhere())
        return simulator.totals()["launch"], simulator.totals()["sync"]

    few = counts(4)
    assert few == counts(64)
    assert min(few) > 0


def test_weights_that_a_senders_begin_moves_are_read_where_they_are():
    model = small("fp8")
    export, sent = qexport.export_for_rollout(model, layout="compressed-tensors"), {}
    receiver = qexport.Receiver(
        export.plan, lambda new: sent.update((n, t.clone()) for n, t in new)
    )
    export.send(receiver)
    before, begin = dict(sent), receiver.begin

    def move_and_begin(*arguments):
        for weight in model.parameters():
            old, weight.data = weight.data, weight.data.clone()
            old.zero_()
        return begin(*arguments)

    receiver.begin = move_and_begin
    export.send(receiver)
    assert all(same_bits(sent[name], before[name]) for name in export.plan.by_name)
