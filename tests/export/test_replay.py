"""A connection gets the last version's buckets again, or an error. Never other weights."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qexport
from qexport.engines.connection import Connection
from qexport.engines.outgoing import Transports
from qexport.wire.sender import Receipt
from tests.support.exports import quantized
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_tensors
from tests.support.steps import step_of, step_through_data

BUCKET = 60_000


class Keeper(Connection):
    """It has no engine, and keeps the replay."""

    allocate = None

    def __init__(self):
        super().__init__([], Transports(torch.device("cpu"), None), 60)

    def take_replay(self, replay):
        self.replay = replay

    def begin_update(self, plan, version, base):
        return None if base is None or base.hash else "there is no base"

    def send(self, bucket):
        pass

    def commit_update(self, expected=None, replay=None):
        return Receipt()


def sent(export, **options):
    keeper = Keeper()
    export.send(keeper, bucket_size=BUCKET, **options)
    return keeper


def tensors_of(buckets):
    return {name: it.clone() for bucket in buckets for name, it in bucket.tensors()}


@pytest.mark.parametrize("recipe", [None, "fp8_channel"])
def test_the_live_weights_are_given_again_until_they_change(recipe):
    model = tiny() if recipe else quantized("fp8")
    export = qexport.export_for_rollout(model, layout="compressed-tensors", recipe=recipe)
    expected, replay = dict(export), sent(export).replay
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    for _ in range(2):
        assert_same_tensors(tensors_of(replay()), expected)
    step_through_data(model)()
    with pytest.raises(qexport.TransferError, match=r"cannot be sent again: .*weight has changed"):
        replay()


def test_a_single_value_that_has_changed_is_never_given():
    model, given = tiny(), {}
    export = qexport.export_for_rollout(model)
    expected, replay = dict(export), sent(export).replay
    model.lm_head.weight.data[0, 0] += 1
    buckets = replay()  # the sample does not reach that value
    with pytest.raises(qexport.TransferError, match="the weights have changed since"):  # noqa: PT012
        for bucket in buckets:
            given |= tensors_of([bucket])
    assert given
    assert all(torch.equal(it, expected[name]) for name, it in given.items())


def test_a_quantizer_that_was_turned_off_ends_it():
    model = quantized("fp8")
    export = qexport.export_for_rollout(model)
    replay = sent(export).replay
    model.model.layers[0].mlp.up_proj.weight_quantizer.disable()
    with pytest.raises(qexport.TransferError, match="quantizers have changed"):
        replay()


def test_a_baseline_outlasts_a_step_but_not_the_next_delta():
    model = tiny()
    export = qexport.export_for_rollout(model)
    expected, keeper = dict(export), sent(export, delta=True)
    replay = keeper.replay
    step_of(model)()
    assert_same_tensors(tensors_of(replay()), expected)
    begun = replay()
    next(begun)
    export.send(keeper, delta=True, version=1)  # the same number, even
    for again in (replay, lambda: next(begun)):
        with pytest.raises(qexport.TransferError, match="a later update has overwritten"):
            again()
    assert_same_tensors(tensors_of(keeper.replay()), dict(export))


@pytest.mark.parametrize("delta", [False, True])
def test_it_keeps_no_model_alive(delta):
    model = tiny()
    weight, keeper = weakref.ref(model.lm_head.weight), Keeper()
    qexport.export_for_rollout(model).send(keeper, delta=delta)
    del model
    gc.collect()
    assert weight() is None
    with pytest.raises(qexport.TransferError, match="dropped"):
        keeper.replay()


def test_one_of_several_ranks_has_it_only_with_the_whole_model_or_a_baseline():
    model = tiny(num_hidden_layers=1)
    expected = dict(qexport.export_for_rollout(model))

    def work():
        keeper = Keeper() if dist.get_rank() else None
        export = qexport.export_for_rollout(model)
        for is_sharded, delta in ((False, False), (True, False), (True, True)):
            if is_sharded and not delta:
                fully_shard(model)
            export.send(keeper, bucket_size=BUCKET, delta=delta)
            if keeper is not None and is_sharded and not delta:
                assert keeper.replay is None
            elif keeper is not None:
                assert_same_tensors(tensors_of(keeper.replay()), expected)

    run_ranks(2, work)
