"""One version an answer, from a real SGLang under load. Transformers judges each answer."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import qexport
from qexport import TransferError
from tests.support.engines.cases import needs
from tests.support.engines.proxy import Proxy
from tests.support.engines.sglang_load import (
    PREFIX,
    SERVERS,
    also_on,
    ask,
    serving,
    steady_load,
    wait_for_more,
)

pytestmark = needs("sglang")


@pytest.fixture(scope="module", params=SERVERS)
def engine(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("sglang"), **request.param) as engine:
        yield engine


@also_on("DP 2", "DP 2, no plugin", "PP 2", "overlap")
def test_steady_load_that_retracts_gets_one_version_an_answer(engine):
    server, sent = engine.server, set()
    clients = 8 * engine.options.get("dp_size", 1)
    with engine.connect() as sender, steady_load(server, clients) as replies:
        server.wait_until(lambda: any(it.info["num_retractions"] for it in replies), timeout=60)
        for _ in range(4):
            sent.add(engine.send(sender))
            wait_for_more(server, replies, clients + 1)
    assert {it.reason for it in replies} == {"length"}
    assert engine.judge(replies) >= sent
    assert any(it.info["cached_tokens"] >= len(PREFIX) for it in replies)


@pytest.mark.parametrize("in_flight", ["wait", pytest.param("abort", marks=pytest.mark.slow)])
def test_a_pause_that_finds_only_a_retracted_request_does_not_keep_it(in_flight, engine):
    """The overlap scheduler is so for one step, after its last running request has ended."""
    server, old = engine.server, int(engine.server.version)

    def retract(request):
        server.post("/pause_generation", {"mode": "retract"})
        server.post("/slow_down", {"forward_sleep_time": None})
        return request.forward()

    with (
        Proxy(server.url) as proxy,
        engine.connect(proxy.url, in_flight=in_flight) as sender,
        ThreadPoolExecutor(1) as pool,
        engine.slowed(),
    ):
        proxy.at("pause_generation", retract)
        request = pool.submit(ask, server, PREFIX, 150)
        server.wait_until(engine.running)
        engine.send(sender)
    assert in_flight == "abort" or request.result().reason == "length"
    assert {it["version"] for it in request.result().info["weight_versions"]} == {str(old)}


def test_a_resume_that_reaches_the_scheduler_after_its_update_counts(engine):
    """As it does if the KV cache is released: SGLang holds it back until that is resumed."""
    held = []

    def hold(request):
        held.append(json.loads(request.body))
        return httpx.Response(200, json={})

    with Proxy(engine.server.url) as proxy, engine.connect(proxy.url) as sender:
        proxy.at("continue_generation", hold)
        version = engine.send(sender)
    engine.server.post("/continue_generation", *held)
    assert engine.judge([ask(engine.server, PREFIX, 4)]) == {version}


def test_a_drain_ends_under_requests_of_one_token(engine):
    with engine.connect() as sender, steady_load(engine.server, lengths=(1, 2)) as replies:
        wait_for_more(engine.server, replies)
        version = engine.send(sender)
        wait_for_more(engine.server, replies, 9)
    assert version in engine.judge(replies)


@pytest.mark.slow
def test_abort_cuts_answers_off_and_mixes_none(engine):
    with engine.connect(in_flight="abort") as sender, ThreadPoolExecutor(1) as pool:
        with engine.slowed():
            request = pool.submit(ask, engine.server, PREFIX, 150)
            engine.server.wait_until(engine.running)
            version = engine.send(sender)
        assert request.result().reason == "abort"
        assert request.result().explained_by(engine.models[1 - version % 2])
        with steady_load(engine.server) as replies:
            wait_for_more(engine.server, replies)
            version = engine.send(sender)
            wait_for_more(engine.server, replies, 9)
    assert version in engine.judge([it for it in replies if it.reason == "length"])


def test_a_drain_that_times_out_leaves_the_old_version_and_the_retry_mixes_none(engine):
    server, old = engine.server, int(engine.server.version)
    with engine.connect() as sender, ThreadPoolExecutor(1) as pool:
        with engine.slowed():
            request = pool.submit(ask, server, PREFIX, 150)
            server.wait_until(engine.running)
            with pytest.raises(TransferError, match=r"(?s)waits for running.*version"):
                engine.send(sender, timeout=4)
            if engine.options.get("plugin", True):  # or they queue until that request ends
                assert engine.judge([ask(server, PREFIX, 1)]) == {old}
            assert not request.done()
        with steady_load(server) as replies:
            wait_for_more(server, replies)
            assert engine.judge(replies[:4]) == {old}
            version = engine.send(sender)
            wait_for_more(server, replies, 9)
    assert (request.result().reason, engine.judge([request.result()])) == ("length", {old})
    assert version in engine.judge(replies)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_drain(engine):
    server, old = engine.server, int(engine.server.version)

    def interrupt(request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return request.forward()

    with (
        Proxy(server.url) as proxy,
        engine.connect(proxy.url) as sender,
        ThreadPoolExecutor(1) as pool,
    ):
        proxy.at("flush_cache", interrupt)
        with engine.slowed():
            request = pool.submit(ask, server, PREFIX, 150)
            server.wait_until(engine.running)
            with pytest.raises(KeyboardInterrupt):
                engine.send(sender)
            assert not request.done()
        assert engine.judge([request.result(), ask(server, PREFIX, 4)]) == {old}


def test_the_cache_is_kept_only_when_asked(engine):
    for flush_cache in (False, True):
        with engine.connect(flush_cache=flush_cache) as sender, ThreadPoolExecutor(1) as pool:
            request = pool.submit(ask, engine.server, [*PREFIX, 3 + flush_cache], 100)
            engine.server.wait_until(lambda: engine.running() or request.done())  # noqa: B023
            engine.send(sender)
        assert len(request.result().info["weight_versions"]) == 1
        assert bool(ask(engine.server, PREFIX, 1).info["cached_tokens"]) != flush_cache


def test_sample_tells_the_version_of_answers_on_either_side_of_an_update(engine):
    """The update lands between the request and its computation, or between that and the reply."""
    with Proxy(engine.server.url) as proxy, engine.connect() as sender:
        old = engine.send(sender)

        def update_after(request):
            reply = request.forward()
            engine.send(sender)
            return reply

        def update_before(request):
            engine.send(sender)
            return request.forward()

        with engine.connect(proxy.url) as sampled:
            for fault in (update_after, update_before):
                proxy.at("generate", fault)
                rollouts = qexport.sample(sampled, [PREFIX], max_tokens=4)
                expected = old if fault is update_after else int(engine.server.version)
                assert (list(rollouts.versions), proxy.stages.count("generate")) == ([expected], 1)


@pytest.mark.slow
def test_several_tokenizer_workers_tell_one_version(tmp_path):
    """The proxy opens a connection for each request, so any worker may get it."""
    with (
        serving(tmp_path, tokenizer_worker_num=2) as engine,
        Proxy(engine.server.url) as proxy,
        engine.connect(proxy.url) as sender,
        steady_load(engine.server) as replies,
    ):
        for version in range(1, 5):
            wait_for_more(engine.server, replies)
            export = qexport.export_for_rollout(engine.models[version % 2])
            export.send(sender, version=version)
            for _ in range(8):
                assert list(qexport.sample(sender, [PREFIX], max_tokens=1).versions) == [version]
        assert proxy.stages.count("end_weight_update") == 4  # none was taken for a restart
    assert {it.reason for it in replies} == {"length"}
    assert engine.judge(replies) >= {1, 2, 3, 4}
