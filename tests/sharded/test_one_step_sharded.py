"""A step on any rank aborts a send on all. Gathering and resharding do not."""

import contextlib

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

import qexport
from tests.sharded.test_deepspeed import run, start, step
from tests.sharded.test_fsdp1 import wrap
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import Recorder, assert_same_tensors, with_recipe
from tests.support.steps import held_step, step_of, step_through_data
from tests.support.sweeps import slow

BUCKET, ONE = 100_000, {"num_hidden_layers": 1}
CHANGED = "The weights changed while they were being exported"


def meanwhile(export, action):
    """Every rank acts between two buckets, so `action` may be collective."""
    found = {}
    for number, bucket in enumerate(export.buckets(BUCKET)):
        found |= {name: it.clone() for name, it in bucket.tensors()}
        if number == 0:
            action()
    return found


def assert_sees(export, action):
    with pytest.raises(qexport.TransferError, match=CHANGED):
        meanwhile(export, action)


def assert_overlooks(export, action):
    assert_same_tensors(meanwhile(export, action), dict(export))


def assert_all_refuse(export, under_way):
    sender = None if dist.get_rank() else Recorder()
    refused = pytest.raises(qexport.TransferError, match="Another thread is in an optimizer step")
    with under_way, refused:
        export.send(sender)
    assert sender is None or sender.calls == []


def backward(model):
    model(input_ids=tokens(), labels=tokens()).loss.backward()


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("lora", [False, *slow(True)])
def test_fsdp2(lora):
    model = with_recipe(with_lora(tiny(**ONE)), "fp8_channel") if lora else tiny(**ONE)

    def work():
        fully_shard(model.get_decoder().layers[0])
        export, rank = qexport.export_for_rollout(fully_shard(model)), dist.get_rank()
        for action in (model.unshard, model.reshard, lambda: model(tokens())):
            assert_overlooks(export, action)
        assert_overlooks(export, lambda: backward(model))

        senders = [Recorder(), Recorder(begin=step_through_data(model, share=0.2))]
        with pytest.raises(qexport.TransferError, match=("" if rank else "On rank 1: ") + CHANGED):
            export.send(senders[rank], bucket_size=BUCKET)
        assert "commit" not in senders[rank].calls
        assert export.send(senders[rank]).version == 1

        assert_sees(export, step_of(model, foreach=True))
        held = held_step(step_of(model, foreach=False), skip=1)
        assert_all_refuse(export, held if rank else contextlib.nullcontext())

    run_ranks(2, work)


@pytest.mark.parametrize("lora", [True, *slow(False)])
def test_fsdp1(lora):
    """With LoRA, a unit's flat parameter is nearly all frozen."""
    model = tiny(dtype=torch.float32, **ONE)

    def summon(wrapped):
        with FSDP.summon_full_params(wrapped, writeback=True):
            pass

    def work():
        wrapped = wrap(with_lora(model) if lora else model, use_orig_params=lora)
        export = qexport.export_for_rollout(wrapped)
        optimizer = torch.optim.AdamW(wrapped.parameters(), lr=0.01, foreach=False)
        for action in (summon, torch.no_grad()(lambda it: it(tokens())), backward):
            assert_overlooks(export, lambda action=action: action(wrapped))
        assert_sees(export, optimizer.step)
        backward(wrapped)
        trains = any(it.grad is not None for it in wrapped.parameters())
        held = held_step(optimizer.step, skip=0)
        assert_all_refuse(export, held if trains else contextlib.nullcontext())

    run_ranks(2, work)


def test_an_fsdp1_unit_that_has_been_read_may_be_freed():
    model = tiny(dtype=torch.float32, num_hidden_layers=3)
    expected = dict(qexport.export_for_rollout(model, dtype=torch.bfloat16))

    def work():
        wrapped, found = wrap(model), {}
        for bucket in qexport.export_for_rollout(wrapped).buckets(BUCKET):
            found |= {name: it.clone() for name, it in bucket.tensors()}
            if "model.layers.1.mlp.up_proj.weight" in found:
                wrapped.model.layers[0]._flat_param.untyped_storage().resize_(0)
        assert_same_tensors(found, expected)

    run_ranks(2, work)


def test_a_shard_in_torchaos_wrapper_is_not_read_by_address():
    float8, model = pytest.importorskip("torchao.float8"), tiny(**ONE)
    expected = dict(qexport.export_for_rollout(model))
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8.convert_to_float8_training(model.model, config=config)

    def work():
        assert_same_tensors(dict(qexport.export_for_rollout(model)), expected)
        assert_same_tensors(dict(qexport.export_for_rollout(fully_shard(model))), expected)

    run_ranks(2, work)


@pytest.mark.parametrize("stage", slow(2, 3))
def test_deepspeed(deepspeed, stage):
    model = tiny(**ONE)

    def gather(engine):
        with deepspeed.zero.GatheredParameters(list(engine.parameters()), modifier_rank=0):
            pass

    def work():
        engine = start(deepspeed, model, stage)
        export = qexport.export_for_rollout(engine)
        assert_overlooks(export, lambda: gather(engine))
        assert_overlooks(export, lambda: engine.backward(engine(tokens(), labels=tokens()).loss))
        assert_sees(export, engine.step)
        assert_sees(export, lambda: step(engine))
        engine.backward(engine(tokens(), labels=tokens()).loss)
        assert_all_refuse(export, held_step(engine.step, skip=0))

    run(2, work)


@pytest.mark.slow
def test_megatrons_distributed_optimizer():
    from tests.sources import test_megatron_trainer as trainer

    def work():
        ddp, optimizer = trainer.distribute(*trainer.plain_model("llama"))
        export = qexport.export_for_rollout([ddp])
        trainer.step(ddp, optimizer, 0)
        ddp.zero_grad_buffer()
        assert_overlooks(export, lambda: trainer.run([ddp], tokens(), backward=True))
        assert_sees(export, optimizer.step)
        ddp.zero_grad_buffer()
        trainer.run([ddp], tokens(), backward=True)
        assert_all_refuse(export, held_step(optimizer.step_with_ready_grads, "copy_", 1))

    run_ranks(2, work)
