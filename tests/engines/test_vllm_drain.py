"""One version an answer, on a real vLLM whose KV cache is too small for its requests."""

import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import qexport
from qexport import TransferError
from qexport.engines import lease
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import SamplingRequest
from qexport.transport import nccl
from tests.support.engines.cases import SMALL_BUCKETS, needs, needs_release
from tests.support.engines.processes import on_test_bed
from tests.support.engines.programs.without_cuda import TrainerCommunicator
from tests.support.engines.proxy import Proxy
from tests.support.engines.vllm_load import (
    NEW_TOKENS,
    Heard,
    Versions,
    ask,
    is_pausing,
    metric,
    preempting,
    prompts,
    slow_down,
    speeding_up,
    steadily,
)

pytestmark = needs("vllm")

REQUEST = SamplingRequest(NEW_TOKENS, 1, 0, 120, Sampling(), [])


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return Versions(tmp_path_factory.mktemp("versions"))


@pytest.fixture(scope="module")
def started(versions):
    with versions.serve() as server:
        yield server


@pytest.fixture
def server(started, versions):
    """The shared server, holding A as version 1."""
    with qexport.connect("vllm", started.url) as connection:
        versions.send("A", connection, version=1)
    return started


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as proxy:
        yield proxy


def assert_whole(versions, answers, name="A"):
    found = [(versions.which(it), len(it.tokens)) for it in answers]
    assert found == [(name, NEW_TOKENS)] * len(answers)


def sampler_of(connection):
    return connection._replicas[0].routes.sampler(REQUEST)


@pytest.mark.parametrize(("count", "samples"), [(5, 1), (2, 3)])
def test_preempted_requests_finish_first_and_new_ones_queue(
    count, samples, server, proxy, versions
):
    def pause(request):
        reply = pool.submit(request.forward)
        server.wait_until(lambda: is_pausing(server))
        late.append(pool.submit(ask, server, max_tokens=8))
        slow_down(server, 0)
        return reply.result()

    late, before = [], metric(server, "num_preemptions_total")
    with ThreadPoolExecutor(2) as pool, qexport.connect("vllm", proxy.url) as connection:
        with preempting(server, count, samples) as answers:
            proxy.at("pause", pause)
            report = versions.send("B", connection)
        assert [versions.which(it) for it in late[0].result()] == ["B"]
    assert_whole(versions, answers)
    assert metric(server, "num_preemptions_total") > before
    assert not report.notes


def test_abort_ends_preempted_requests_too(server, versions):
    with (
        qexport.connect("vllm", server.url, in_flight="abort") as connection,
        preempting(server) as answers,
    ):
        versions.send("B", connection)
    assert {(it.finish_reason, versions.which(it)) for it in answers} == {("abort", "A")}


def test_under_steady_load_each_drain_ends_and_each_answer_names_its_version(server, versions):
    def complete():
        (prompt,) = prompts(1)
        return prompt, *sampler.ask(prompt, REQUEST._replace(max_tokens=12))

    before = metric(server, "num_preemptions_total")
    with qexport.connect("vllm", server.url) as connection:
        sampler = sampler_of(connection)
        with steadily(complete, clients=8) as results:
            for version, name in enumerate("BABA", 2):
                assert versions.send(name, connection).version == sampler.version() == version
                server.wait_until(lambda v=version: any(it.version == v for _, it in results), 60)
    assert metric(server, "num_preemptions_total") > before
    for prompt, answer in results:
        assert versions.which(Heard(prompt, *answer[:2])) == "BA"[answer.version % 2]
        assert answer.finish_reason == "length"


@pytest.mark.parametrize("in_flight", ["keep", "abort"])
def test_an_answer_that_an_update_cuts_into_says_so(in_flight, server, versions):
    with (
        qexport.connect("vllm", server.url, in_flight=in_flight) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        generated = metric(server, "generation_tokens_total")
        slow_down(server, 0.2)
        request = pool.submit(sampler_of(connection).ask, prompts(1)[0], REQUEST)
        server.wait_until(lambda: metric(server, "generation_tokens_total") > generated)
        versions.send("B", connection)
        slow_down(server, 0)
        (answer,) = request.result()
    if in_flight == "keep":
        assert (answer.finish_reason, answer.version) == ("length", None)
    else:
        assert answer.finish_reason == "abort"
        assert answer.version in (None, 1)


def test_a_request_that_is_aborted_before_it_begins(server):
    with qexport.connect("vllm", server.url) as connection, ThreadPoolExecutor(1) as pool:
        server.post("/sleep", level=0)
        request = pool.submit(sampler_of(connection).ask, prompts(1)[0], REQUEST)
        while not wait([request], 0.05).done:
            server.post("/sleep", level=0, mode="abort")
    server.post("/wake_up")
    assert [tuple(it) for it in request.result()] == [([], [], "abort", None)]


def test_sampling_waits_for_a_server_that_its_user_paused(server, proxy):
    def resume_afterwards(request):
        reply = request.forward()
        server.post("/resume")
        return reply

    needs_release(0, 35)  # an older one queues the request
    with qexport.connect("vllm", proxy.url) as connection:
        server.post("/pause", mode="wait")
        proxy.at("v1/completions", resume_afterwards)
        assert qexport.sample(connection, prompts(1), max_tokens=2).versions == (1,)
    assert proxy.stages.count("v1/completions") == 2


def test_the_successor_of_a_trainer_that_was_killed_in_the_drain(
    server, proxy, versions, monkeypatch
):
    def train():
        torch.set_num_threads(1)
        go.wait()
        versions.send("B", qexport.connect("vllm", server.url))

    monkeypatch.setattr(lease, "TERM", 0.5)
    context = multiprocessing.get_context("fork")
    go, trainer = context.Event(), context.Process(target=train, daemon=True)
    trainer.start()
    with ThreadPoolExecutor(1) as pool, preempting(server) as answers:
        go.set()
        server.wait_until(lambda: is_pausing(server))
        trainer.kill()
        late = pool.submit(ask, server, max_tokens=8)
        proxy.at("pause", speeding_up(server))
        with qexport.connect("vllm", proxy.url) as connection:
            versions.send("B", connection)
    assert_whole(versions, answers)
    assert [versions.which(it) for it in late.result()] == ["B"]


@pytest.mark.parametrize("end", [pytest.param("timeout", marks=pytest.mark.slow), "ctrl-c"])
def test_a_drain_that_is_given_up_leaves_the_old_version_serving(end, server, proxy, versions):
    def interrupt(request):
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(request.forward)
            server.wait_until(lambda: is_pausing(server))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return reply.result()

    with qexport.connect("vllm", proxy.url) as connection:
        versions.send("A", connection, version=1)
        with preempting(server) as answers:
            slow_down(server, 0.12)
            if end == "ctrl-c":
                proxy.at("pause", interrupt)
            with pytest.raises(TransferError if end == "timeout" else KeyboardInterrupt):
                versions.send("B", connection, timeout=8 if end == "timeout" else 120)
            assert (server.paused, server.version) == (False, "1")
            assert metric(server, "num_requests_running")
            proxy.at("pause", speeding_up(server))
            versions.send("B", connection)
    assert_whole(versions, answers)


def test_a_retry_after_a_failed_write_runs_nothing_in_between(server, proxy, versions):
    with qexport.connect("vllm", proxy.url) as connection, ThreadPoolExecutor(1) as pool:
        with preempting(server) as answers:
            slow_down(server, 0.01)
            proxy.at("load 2", proxy.refuse)
            with pytest.raises(TransferError, match="paused"):
                versions.send("B", connection, bucket_size=SMALL_BUCKETS)
        late = pool.submit(ask, server, max_tokens=8)
        versions.send("B", connection)
        assert [versions.which(it) for it in late.result()] == ["B"]
    assert {versions.which(it) for it in answers} == {"A"}


def test_no_prefix_of_the_old_version_is_used_by_a_request_that_queued(server, proxy, versions):
    def queue_up(request):
        late.append(pool.submit(server.generate, prompt, 4))
        return request.forward()

    late, (prompt,) = [], prompts(1)
    server.generate(prompt, 1)
    with qexport.connect("vllm", proxy.url) as connection, ThreadPoolExecutor(1) as pool:
        proxy.at("start", queue_up)
        versions.send("B", connection)
    assert versions.which(Heard(prompt, *late[0].result())) == "B"


@pytest.mark.skipif(not on_test_bed("vllm"), reason="gloo stands in for NCCL on a CPU only")
def test_without_the_plugin_preempted_requests_finish_or_are_aborted(versions, monkeypatch):
    def queue_up_in_the_drain(request):
        reply = pool.submit(request.forward)
        server.wait_until(lambda: is_pausing(server))
        late.append(pool.submit(ask, server))
        server.wait_until(lambda: reply.done() or metric(server, "num_requests_waiting"))
        slow_down(server, 0)
        return reply.result()

    needs_release(0, 35)
    monkeypatch.setattr(nccl, "Communicator", TrainerCommunicator)
    options = {"program": "vllm_over_gloo", "weight_transfer_config": {"backend": "nccl"}}
    with (
        versions.serve(**options) as server,
        Proxy(server.url) as proxy,
        qexport.connect("vllm", proxy.url) as connection,
    ):
        assert "preempted" not in str(versions.send("A", connection).notes)
        with preempting(server) as answers:
            proxy.at("pause", speeding_up(server))
            assert "preempted" not in str(versions.send("B", connection).notes)
        assert_whole(versions, answers)

        with preempting(server):
            pass  # preemptions that are over do not disturb the next update
        with ThreadPoolExecutor(3) as pool:
            slow_down(server, 0.2)
            early, late = pool.submit(ask, server), []
            server.wait_until(lambda: metric(server, "num_requests_running"))
            proxy.at("pause", queue_up_in_the_drain)
            versions.send("A", connection)
        assert_whole(versions, early.result(), "B")
        assert_whole(versions, late[0].result(), "A")

        with steadily(lambda: ask(server, max_tokens=12)[0], clients=8) as answers:
            server.wait_until(lambda: answers)
            report = versions.send("B", connection)
            count = len(answers)
            server.wait_until(lambda: len(answers) > count + 8)
        assert {versions.which(it) for it in answers if it.tokens} == {"A", "B"}
        assert all(it.finish_reason == "abort" or len(it.tokens) == 12 for it in answers)
        aborted = any(it.finish_reason == "abort" for it in answers)
        assert ("were aborted" in str(report.notes)) == aborted
