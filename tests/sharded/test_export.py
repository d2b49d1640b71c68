"""What every sharded export promises, whichever trainer it reads. The shards here are FSDP2's."""

import os
import pickle
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import qexport
from qexport.export import route
from qexport.transport.process_group import ProcessGroup
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import Recorder, assert_same_tensors, with_recipe

BUCKET, TIMEOUT = 150_000, 1.0
LAYOUT = "compressed-tensors"


@pytest.fixture(scope="module")
def model():
    return with_recipe(tiny(), "fp8_channel")


@pytest.fixture(scope="module")
def expected(model):
    return dict(qexport.export_for_rollout(model, layout=LAYOUT))


def sharded(model, **options):
    return qexport.export_for_rollout(fully_shard(model), layout=LAYOUT, **options)


def record_messages():
    """The messages that this rank sends, a list for each exchange."""
    exchanges, exchange = [], ProcessGroup.exchange

    def recording(self, sends, receives, timeout):
        exchanges.append([(peer, len(data)) for peer, data in sends])
        exchange(self, sends, receives, timeout)

    ProcessGroup.exchange = recording
    return exchanges


def assert_recovers(export, expected, sender):
    """The trainer's own group still works, and so does a retry."""
    total = torch.ones(())
    dist.all_reduce(total)
    assert total == dist.get_world_size()
    if sender is not None:
        assert "commit" not in sender.calls
        assert sender.calls.count("abort") == 1
    report = export.send(sender, bucket_size=BUCKET)
    assert report.version == 1
    if sender is not None:
        assert sender.calls.count("commit") == 1
        assert_same_tensors(sender.tensors, expected)


def test_each_sender_gets_the_whole_model_and_the_others_nothing(model, expected):
    def work():
        export, exchanges = sharded(model), record_messages()
        sender = Recorder() if dist.get_rank() != 1 else None
        if dist.get_rank() == 2:
            sender.version = 6
        report = export.send(sender, bucket_size=BUCKET)
        assert report.version == 7
        if sender is not None:
            assert_same_tensors(sender.tensors, expected)
            assert len(exchanges) == sum(call.startswith("send") for call in sender.calls) > 3
        assert (report.bytes_sent > 0) == (sender is not None)
        assert all(peer != 1 for messages in exchanges for peer, _ in messages)
        assert export.send(sender).version == 8

    run_ranks(3, work)


@pytest.mark.parametrize("shortest_run", [1, 5000, 1 << 30])
def test_buckets_are_those_of_one_process_at_any_size(model, monkeypatch, shortest_run):
    monkeypatch.setattr(route, "SHORTEST_RUN", shortest_run)
    single, sizes = qexport.export_for_rollout(model, layout=LAYOUT), (1, 40_000, 1 << 30)

    def copies(export, size):
        return [(it.entries, it.data.numpy().tobytes()) for it in export.buckets(size)]

    expected = [copies(single, size) for size in sizes]

    def work():
        export = sharded(model)
        assert [copies(export, size) for size in sizes] == expected

    run_ranks(3, work)


def test_replicas_share_the_work_and_send_each_byte_once(model, expected):
    from torch.distributed.device_mesh import init_device_mesh

    def work():
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
        export, exchanges = qexport.export_for_rollout(model, layout=LAYOUT), record_messages()
        buckets = export.buckets(BUCKET, ranks=[2])
        found = {name: it.clone() for bucket in buckets for name, it in bucket.tensors()}
        assert_same_tensors(found, expected if dist.get_rank() == 2 else {})
        return sum(size for messages in exchanges for _, size in messages)

    sent, half = run_ranks(4, work), sum(it.nbytes for it in expected.values()) / 2
    assert sent[0] == sent[2] == 0  # rank 2 has this half itself
    assert half <= sent[1] + sent[3] < 1.01 * half
    assert min(sent[1], sent[3]) > 0.35 * half


def test_save_writes_one_checkpoint(model, tmp_path):
    qexport.export_for_rollout(model, keep_attrs=False).save(tmp_path / "single")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")

    def work():
        export = qexport.export_for_rollout(fully_shard(model), keep_attrs=False)
        assert (export.save(tmp_path / "sharded") / "config.json").exists()
        with pytest.raises(qexport.InputError, match="is not an earlier export"):
            export.save(tmp_path / "taken")

    run_ranks(2, work)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sharded", "single", "taken"]
    for path in (tmp_path / "single").glob("*.*"):
        assert path.read_bytes() == (tmp_path / "sharded" / path.name).read_bytes()
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "sharded")(tokens())


def test_the_plan_is_agreed_once_and_again_when_any_rank_changes(model):
    def work():
        from qexport.export import state as module

        export, plans, assemble = sharded(model), [], module.assemble
        module.assemble = lambda *args: plans.append(1) or assemble(*args)
        dict(export), dict(export)
        assert not plans
        quantizer = model.model.layers[0].mlp.down_proj.weight_quantizer
        if dist.get_rank() == 1:
            quantizer.disable()
        with pytest.raises(qexport.QExportError, match=r"down_proj.*quantize it differently"):
            dict(export)
        quantizer.disable()
        model.model.layers[0].mlp.down_proj.input_quantizer.disable()
        assert dict(export)["model.layers.0.mlp.down_proj.weight"].dtype == torch.bfloat16
        assert len(plans) == 2

    run_ranks(2, work)


def test_clipping_is_counted_over_all_ranks(model):
    def work():
        export = sharded(model)
        model.model.layers[0].mlp.up_proj.weight._local_tensor.data[: 3 + 2 * dist.get_rank()] = 9
        assert sum(layer.clipped for layer in export.verify().layers) == 8 * 128
        return export.send(Recorder() if dist.get_rank() == 0 else None).clipped

    quantized = sum(it.numel() for name, it in model.named_parameters() if "proj" in name)
    assert run_ranks(2, work) == [8 * 128 / quantized] * 2


def test_verify_sees_bytes_that_were_damaged_between_ranks(model):
    def work():
        export, exchange = sharded(model), ProcessGroup.exchange

        def damaging(self, sends, receives, timeout):
            exchange(self, sends, receives, timeout)
            if dist.get_rank() == 1:
                receives[0].data[0] ^= 1

        assert export.verify().ok
        ProcessGroup.exchange = damaging
        return [layer.name for layer in export.verify().layers if not layer.ok]

    first, second = run_ranks(2, work)
    assert first == second
    assert len(first) == 1


def test_nothing_is_pickled(model):
    def work():
        fully_shard(model)
        qexport.export_for_rollout(model, keep_attrs=False).send(Recorder())  # Numba's cache is one
        saved = pickle.dumps, pickle.loads, pickle.Pickler, pickle.Unpickler
        pickle.dumps = pickle.loads = pickle.Pickler = pickle.Unpickler = None
        dist.distributed_c10d._pickler = dist.distributed_c10d._unpickler = None
        try:
            export = qexport.export_for_rollout(model, keep_attrs=False)
            assert export.send(Recorder()).version == 1
        finally:
            pickle.dumps, pickle.loads, pickle.Pickler, pickle.Unpickler = saved

    run_ranks(2, work)


def test_many_updates_and_failures_leak_nothing(model):
    def work():
        export, store = sharded(model), dist.group.WORLD.get_group_store()

        def usage(updates, failures):
            for _ in range(failures):
                with pytest.raises(qexport.TransferError):
                    export.send(Recorder(send1=refuse))
            for _ in range(updates):
                export.send(Recorder())
            dist.barrier()
            found = psutil.Process().num_fds(), psutil.Process().num_threads(), store.num_keys()
            dist.barrier()
            return found

        before = usage(2, 0)
        assert usage(30, 0)[::2] == before[::2]
        descriptors, threads, _ = usage(1, 10)
        assert descriptors == before[0]
        assert threads <= before[1] + 1

    run_ranks(2, work)


def refuse():
    raise RuntimeError("the engine says no")


def stall():
    threading.Event().wait(4 * TIMEOUT)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"begin": refuse}, "the start of the update: RuntimeError: the engine says no"),
        ({"send2": refuse}, "bucket 2: RuntimeError: the engine says no"),
        ({"send2": stall, "abort": stall}, "did not answer bucket 2 within 1 s"),
    ],
    ids=["refuses the plan", "rejects a bucket", "never answers"],
)
def test_a_sender_that_fails_raises_everywhere(model, expected, hooks, message):
    def work():
        export, rank = sharded(model), dist.get_rank()
        sender = [Recorder(**hooks), None, Recorder()][rank]
        started = time.monotonic()
        with pytest.raises(
            qexport.TransferError, match=("On rank 0: .*" if rank else "") + message
        ):
            export.send(sender, bucket_size=BUCKET, timeout=TIMEOUT)
        assert time.monotonic() - started < 4 * TIMEOUT  # sooner than the stall ends
        assert_recovers(export, expected, sender)

    run_ranks(3, work)


def test_no_engine_commits_when_another_rejects_its_last_bucket(model, expected):
    def work():
        export = sharded(model)
        sender = Recorder(send1=refuse) if dist.get_rank() else Recorder()
        with pytest.raises(qexport.TransferError, match="the engine says no"):
            export.send(sender)
        assert_recovers(export, expected, sender)

    run_ranks(2, work)


def test_a_failed_commit_says_which_engines_did_commit(model):
    def work():
        sender = [Recorder(), Recorder(commit=refuse), None][dist.get_rank()]
        with pytest.raises(qexport.TransferError, match=r"(?s)says no.*on rank 0 did commit"):
            sharded(model).send(sender)
        return sender and sender.calls[-1]

    assert run_ranks(3, work) == ["commit", "abort", None]


def test_nan_on_a_rank_without_a_sender(model, expected):
    def work():
        export, rank = sharded(model), dist.get_rank()
        random, local = (
            torch.get_rng_state(),
            model.model.layers[1].mlp.down_proj.weight._local_tensor.data,
        )
        good, sender = local.clone(), None if rank else Recorder()
        if rank == 1:
            local[3, 5] = torch.nan
        start = "" if rank == 1 else "On rank 1: "
        with pytest.raises(
            qexport.BadValueError, match=f"^{start}model.layers.1.mlp.down_proj.*NaN"
        ):
            export.send(sender, bucket_size=BUCKET)
        local.copy_(good)
        assert_recovers(export, expected, sender)
        assert torch.equal(torch.get_rng_state(), random)

    run_ranks(3, work)


@pytest.mark.parametrize("when", ["before the call", "while encoding", "during an exchange"])
def test_a_stalled_rank_is_named(model, expected, when):
    def work():
        from qexport.export.encoder import Encoder

        export, rank = sharded(model), dist.get_rank()
        owner, name = (
            (Encoder, "finish") if when == "while encoding" else (ProcessGroup, "exchange")
        )
        method, sender = getattr(owner, name), None if rank else Recorder()

        def stalling(*args):
            setattr(owner, name, method)
            time.sleep(3 * TIMEOUT)
            return method(*args)

        if rank == 1 and when == "before the call":
            time.sleep(3 * TIMEOUT)
        elif rank == 1:
            setattr(owner, name, stalling)
        with pytest.raises(qexport.TransferError, match=r"(?i)rank 1 (did not reach|during)"):
            export.send(sender, bucket_size=BUCKET, timeout=TIMEOUT)
        if sender is not None and when == "before the call":
            assert not sender.calls
            sender.calls.append("abort")
        assert_recovers(export, expected, sender)

    run_ranks(3, work)


@pytest.mark.parametrize("when", ["while encoding", "during an exchange"])
def test_a_dead_rank_raises_on_the_survivors(model, when):
    def work():
        from qexport.export.encoder import Encoder

        export, rank = sharded(model), dist.get_rank()
        dict(export)
        if rank == 2:
            owner, name = (
                (Encoder, "finish") if when == "while encoding" else (ProcessGroup, "exchange")
            )
            setattr(owner, name, lambda *_: os._exit(9))
        sender = None if rank else Recorder()
        with pytest.raises(qexport.TransferError, match=r"(?i)rank 2 (did not reach|during).*dead"):
            export.send(sender, bucket_size=BUCKET, timeout=TIMEOUT)
        return sender and sender.calls[-1]

    assert run_ranks(3, work, may_die=[2]) == ["abort", None, None]


def test_the_death_of_the_rank_that_hosts_the_store(model, tmp_path):
    def work():
        export = sharded(model)
        dist.barrier()
        if dist.get_rank() == 1:
            with pytest.raises(qexport.TransferError, match=r"rank 0, .* has probably died"):
                export.send(Recorder(), timeout=TIMEOUT)
            (tmp_path / "raised").touch()
        os._exit(0)

    run_ranks(2, work, may_die=[0, 1], timeout=30)
    assert (tmp_path / "raised").exists()


class Broken(Recorder):
    limit_waits = 3


def test_ranks_that_make_different_calls_all_raise(model, expected, tmp_path):
    def work():
        export, rank = sharded(model), dist.get_rank()
        misreceives = [
            (lambda: export.verify() if rank else dict(export), "out of step.*iteration.*verify"),
            (lambda: list(export.buckets(BUCKET + rank)), "bucket_size=150000.*bucket_size=150001"),
            (lambda: qexport.export_for_rollout(model, bool(rank)), "keep_attrs=False.*=True"),
            (lambda: export.send(None), "No rank passed a sender"),
            (lambda: export.send("vllm" if rank else None), "send needs a Sender"),
            (lambda: list(export.buckets(ranks=[2])), r"some of the global ranks .* \[0, 1\]"),
            (lambda: export.send(Recorder(), bucket_size=-rank or 1), "must be a positive"),
            (lambda: export.send(Recorder(), timeout=-rank or 9), "timeout must be"),
            (lambda: export.save(tmp_path, shard_size=-rank or 1), "shard_size must be"),
            (lambda: export.save(None if rank else tmp_path), "None is not a path"),
        ]
        for mistake, message in misreceives:
            with pytest.raises(qexport.InputError, match=message):
                mistake()
        with pytest.raises(TypeError if rank else qexport.TransferError, match="not callable"):
            export.send(Recorder() if rank == 0 else Broken())
        assert_same_tensors(dict(export), expected)

    run_ranks(2, work)


def test_leaving_an_iteration_early(model, expected):
    def work():
        export, rank = sharded(model), dist.get_rank()
        assert next(iter(export))[0] == "model.embed_tokens.weight"
        kept = export.buckets(BUCKET)
        next(kept)
        if rank:  # one rank's iterator is collected, and the other's lives on
            del kept
        assert_same_tensors(dict(export), expected)
        if rank:
            next(export.buckets(BUCKET))
        else:
            with pytest.raises(
                qexport.InputError, match="On rank 1: It left buckets before the end"
            ):
                list(export.buckets(BUCKET))
        assert_same_tensors(dict(export), expected)

    run_ranks(2, work)


def test_two_groups_export_their_own_models():
    from torch.distributed.device_mesh import DeviceMesh

    models = [tiny(seed=seed) for seed in range(2)]
    expected = [dict(qexport.export_for_rollout(model)) for model in models]

    def work():
        groups, mine = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])], dist.get_rank() % 2
        with pytest.raises(qexport.InputError, match="this rank belongs to"):
            qexport.export_for_rollout(models[mine], group=groups[1 - mine])
        fully_shard(models[mine], mesh=DeviceMesh.from_group(groups[mine], "cpu"))
        export = qexport.export_for_rollout(models[mine], group=groups[mine])
        found = [dict(bucket.tensors()) for bucket in export.buckets(ranks=[2 + mine])]
        assert len(found) == (dist.get_rank() >= 2)
        for tensors in found:
            assert_same_tensors(tensors, expected[mine])

    run_ranks(4, work)


def test_a_plain_model_exports_alone_in_a_group_of_one(model, expected):
    def work():
        own = dist.new_group([0])
        if dist.get_rank() == 0:
            export = qexport.export_for_rollout(model, layout=LAYOUT, group=own)
            assert_same_tensors(dict(export), expected)

    run_ranks(2, work)


def test_deltas_reach_the_engine_of_one_rank(model, tmp_path):
    def work():
        export = sharded(model)
        export.save(tmp_path)
        engine = qexport.LocalEngine(tmp_path) if dist.get_rank() else None
        full = export.send(engine, delta=True, bucket_size=BUCKET)
        model.model.layers[0].mlp.up_proj.weight._local_tensor.data[0] *= -1
        delta = export.send(engine, delta=True, bucket_size=BUCKET)
        export.save(tmp_path)
        if engine is not None:
            assert 0 < delta.bytes_sent < export.plan.total_bytes / 20, (full, delta)
            cold = qexport.LocalEngine(tmp_path).model(tokens()).logits
            assert torch.equal(engine.model(tokens()).logits, cold)

    run_ranks(2, work)
