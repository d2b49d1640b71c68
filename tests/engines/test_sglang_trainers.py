"""Trainers that die, freeze or meet each other at a real SGLang, and an SGLang that restarts."""

import contextlib
import json
import os
import queue
from pathlib import Path

import psutil
import pytest

import qexport
from qexport import TransferError
from qexport.engines import lease
from qexport.engines.sglang import group
from qexport.engines.sglang.leftovers import Links
from qexport.worker.sglang import handshake
from tests.support.engines import serve_sglang
from tests.support.engines.cases import needs
from tests.support.engines.proxy import Proxy
from tests.support.engines.sglang_load import (
    PREFIX,
    RETRACTING,
    SERVERS,
    also_on,
    ask,
    serving,
    steady_load,
    wait_for_more,
)
from tests.support.engines.trainers import TrainerProcess
from tests.support.ports import free_port

pytestmark = needs("sglang")

LOAD = "update_weights_from_tensor"


@pytest.fixture(scope="module", params=SERVERS)
def engine(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("sglang"), **request.param) as engine:
        yield engine


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "TERM", 1.0)


def send(engine, url=None, timeout=600, **options):
    with engine.connect(url, **options) as sender:
        return engine.send(sender, timeout=timeout)


def answering(engine):
    [version] = engine.judge([ask(engine.server, PREFIX, 8)])
    return version


def needs_plugin(engine):
    if not engine.options.get("plugin", True):
        pytest.skip("with the plugin only")


@contextlib.contextmanager
def held_at(engine, proxy, stage, **options):
    """A trainer whose request waits in the proxy. Yields it, and a call that delivers that."""
    arrived, verdicts = queue.Queue(), queue.Queue()

    def hold(request):
        arrived.put(None)
        verdicts.get()
        reply = request.forward()
        arrived.put(reply)
        return reply

    def deliver():
        verdicts.put(None)
        return arrived.get(timeout=120)

    proxy.at(stage, hold)
    with TrainerProcess(lambda: send(engine, proxy.url, **options)) as trainer:
        arrived.get(timeout=120)
        yield trainer, deliver


def kill_at(engine, proxy, stage, **options):
    """The request arrives once the trainer is dead, and its helpers have cleaned up after it."""
    with held_at(engine, proxy, stage, **options) as (trainer, deliver):
        helpers = psutil.Process(trainer.pid).children()
        trainer.kill()
        engine.server.wait_until(lambda: not any(map(lives, helpers)), timeout=30)
        deliver()


def lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.usefixtures("short_lease")
@also_on("DP 2", "DP 2, no plugin")
def test_a_trainer_killed_at_any_stage_is_followed_by_its_successor(engine):
    stages = ["pause_generation", "pause_generation 2", "update_weight_version"]
    if "dp_size" in engine.options:
        stages += ["update_weights_from_disk"]
    else:
        stages += [f"{LOAD} 2", "end_weight_update"]
    sent = set()
    with Proxy(engine.server.url) as proxy, steady_load(engine.server, 6, (30, 45)) as replies:
        for stage in [*stages, "update_weight_version 2"]:
            wait_for_more(engine.server, replies, 7)
            kill_at(engine, proxy, stage)
            sent.add(send(engine, proxy.url))
        wait_for_more(engine.server, replies, 7)
    assert {it.reason for it in replies} == {"length"}
    assert engine.judge(replies) >= sent


@pytest.mark.slow
@pytest.mark.usefixtures("short_lease")
def test_requests_that_a_dead_trainer_kept_in_place_do_not_run_on_half_an_update(engine):
    with Proxy(engine.server.url) as proxy, steady_load(engine.server, 4, (45,)) as replies:
        wait_for_more(engine.server, replies)
        kill_at(engine, proxy, f"{LOAD} 2", in_flight="keep", flush_cache=False)
        version = send(engine, proxy.url)
        wait_for_more(engine.server, replies, 9)
    assert "abort" in {it.reason for it in replies}
    assert version in engine.judge([it for it in replies if it.reason == "length"])


@pytest.mark.usefixtures("short_lease")
@pytest.mark.parametrize(
    ("transport", "stage"),
    [("shared-memory", f"{LOAD} 2"), ("broadcast", "update_weights_from_distributed 2")],
)
def test_killed_trainers_leave_nothing_that_piles_up(transport, stage, engine, monkeypatch):
    if engine.options.get("plugin", True):  # as if each trainer had another host
        monkeypatch.setattr(group.GroupRecord, "add", lambda self, name: None)

    def held():
        members = [psutil.Process(pid) for pid in engine.server.members()]
        schedulers = [it for it in members if it.name().startswith("sglang::sched")]
        assert schedulers
        return (
            len(members),
            *map(psutil.Process.num_fds, schedulers),
            *map(psutil.Process.num_threads, schedulers),
        )

    def segments():
        return set(Path("/dev/shm").glob(f"{Links(proxy.url)._prefix}*"))

    counts = []
    with Proxy(engine.server.url) as proxy:
        for _ in range(3):
            kill_at(engine, proxy, stage, transport=transport)
            counts.append(held())
            assert len(segments()) == (transport == "shared-memory")
        assert all(last <= first for first, last in zip(counts[0], counts[-1], strict=True)), counts
        assert send(engine, proxy.url, transport=transport) == answering(engine)
        assert not segments()


def test_trainers_that_take_turns_keep_their_broadcasts_working(engine):
    with engine.connect(transport="broadcast") as one, engine.connect(transport="broadcast") as two:
        for sender in (one, two, one, one):
            assert engine.send(sender) == answering(engine)


def test_a_second_trainer_is_refused_before_it_pauses_anything(engine):
    with (
        Proxy(engine.server.url) as proxy,
        held_at(engine, proxy, "update_weight_version") as (trainer, deliver),
    ):
        # Without the plugin, only trainers of one host that use one URL exclude each other.
        has_plugin = engine.options.get("plugin", True)
        with Proxy(engine.server.url) if has_plugin else contextlib.nullcontext(proxy) as other:
            before = len(other.stages)
            with pytest.raises(TransferError, match=f"{trainer.pid}.* is updating it"):
                send(engine, other.url)
            assert set(other.stages[before:]) <= {"model_info", "server_info", "weights_checker"}
        if has_plugin:  # the first release's handshake
            ranks = engine.server.post(handshake.ROUTE, handshake.REQUEST)["ranks"]
            told = [json.loads(it["checksums"]["qexport"])["stages"][0] for it in ranks]
            assert any("Another trainer" in (it["refusal"] or "") for it in told)
        deliver()
        assert trainer.outcome() == "committed"
    assert answering(engine) == int(engine.server.version)


@pytest.mark.usefixtures("short_lease")
@also_on("TP 2")
def test_a_frozen_trainer_is_replaced_and_then_neither_writes_nor_resumes(engine):
    needs_plugin(engine)
    with (
        Proxy(engine.server.url) as slow,
        Proxy(engine.server.url) as proxy,
        held_at(engine, slow, f"{LOAD} 2") as (frozen, deliver_late),
    ):
        frozen.freeze()
        with held_at(engine, proxy, "end_weight_update") as (successor, deliver):
            assert "another trainer took it over" in deliver_late().text
            frozen.wake()
            assert frozen.outcome() != "committed"
            assert not {"continue_generation", "end_weight_update"} & set(slow.stages)
            deliver()
            assert successor.outcome() == "committed"
    assert answering(engine) == int(engine.server.version)


@pytest.mark.usefixtures("short_lease")
def test_a_trainer_that_freezes_in_a_broadcast_holds_it_only_until_its_timeout(engine):
    needs_plugin(engine)
    stage, options = "update_weights_from_distributed", {"transport": "broadcast", "timeout": 8}
    with (
        Proxy(engine.server.url) as proxy,
        held_at(engine, proxy, stage, **options) as (frozen, deliver),
    ):
        frozen.freeze()
        assert "Timed out" in deliver().text
        assert send(engine, transport="broadcast") == answering(engine)


@pytest.mark.slow
def test_a_request_that_a_frozen_server_reads_late_does_not_end_it(engine):
    schedulers = [psutil.Process(pid) for pid in engine.server.members()]
    schedulers = [it for it in schedulers if it.name().startswith("sglang::sched")]

    def freeze(request):
        for each in schedulers:
            each.suspend()
        return request.forward()

    with Proxy(engine.server.url) as proxy:
        proxy.at(LOAD, freeze)
        try:
            with (
                engine.connect(proxy.url) as sender,
                pytest.raises(TransferError, match="No answer"),
            ):
                engine.send(sender, timeout=3)
        finally:
            for each in schedulers:
                each.resume()
        assert send(engine, proxy.url) == answering(engine)


def test_a_full_dev_shm_is_found_before_the_pause(engine, monkeypatch):

    def full(*arguments):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with Proxy(engine.server.url) as proxy:
        with pytest.raises(TransferError, match="/dev/shm has no room"):
            send(engine, proxy.url, transport="shared-memory")
        assert "pause_generation" not in proxy.stages
    with engine.connect() as sender:
        assert engine.send(sender) == answering(engine)
        assert list(sender.transports.values()) == ["broadcast"]


def test_a_trainer_that_it_cannot_reach_does_not_hold_it(engine):
    needs_plugin(engine)

    def to_a_closed_port(request):
        body = json.loads(request.body) | {"master_port": free_port()}
        request.body = json.dumps(body).encode()
        return request.forward()

    with Proxy(engine.server.url) as proxy:
        proxy.at("init_weights_update_group", to_a_closed_port)
        with pytest.raises(TransferError, match=r"cannot connect to the trainer.*`address`"):
            send(engine, proxy.url, transport="broadcast")
        assert "pause_generation" not in proxy.stages
    assert answering(engine) == int(engine.server.version)


@pytest.mark.slow
def test_a_restart_is_noticed_and_the_next_send_works(engine):
    """It ends the module's server, so it comes last."""
    folder, port = engine.server.get("/model_info")["model_path"], engine.server.port
    options = {**RETRACTING, **engine.options, "admin_api_key": engine.server.key}
    with engine.connect() as by_memory, engine.connect(transport="broadcast") as by_group:
        engine.send(by_memory)
        version = engine.send(by_group)
        engine.server.stop()
        with serve_sglang(folder, port=port, **options) as restarted:
            restarted.http.headers, engine.server = engine.server.http.headers, restarted
            rollouts = qexport.sample(by_group, [PREFIX], max_tokens=4)
            assert list(rollouts.versions) == [version] == [answering(engine)]
            for sender in (by_memory, by_group):
                assert engine.send(sender) == answering(engine)
