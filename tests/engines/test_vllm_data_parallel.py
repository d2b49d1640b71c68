"""Real vLLM with several engines behind one URL, or one engine behind each."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import qexport
from qexport import TransferError
from tests.support.engines.cases import SMALL_BUCKETS, needs
from tests.support.engines.proxy import Proxy
from tests.support.engines.vllm_load import (
    Versions,
    ask,
    is_pausing,
    plant,
    preempting,
    speeding_up,
)
from tests.support.ports import free_port

pytestmark = needs("vllm")

TWO_ENGINES = {"data_parallel_size": 2, "api_server_count": 1}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return Versions(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return Versions(tmp_path_factory.mktemp("mixture"), "qwen3_moe")


@pytest.fixture(scope="module")
def lockstep(mixture):
    with mixture.serve(**TWO_ENGINES) as server:
        yield server


def served(versions, server):
    return [versions.which(*ask(server, max_tokens=4, engine=engine)) for engine in (0, 1)]


@pytest.mark.slow
def test_worker_errors_at_dp_2_and_tp_2_leave_no_stale_answers(dense):
    with (
        dense.serve(**TWO_ENGINES, tensor_parallel_size=2) as server,
        qexport.connect("vllm", server.url) as connection,
    ):
        for engine in (0, 1):
            plant(server, "attach", engine, ranks=(0, 1))
        dense.send("B", connection)
        assert connection.transports == {server.url: "broadcast"}
        for name, ranks in (("A", [0]), ("B", [0, 1])):
            plant(server, "finish", engine=1, ranks=ranks)
            with pytest.raises(TransferError, match="Worker 2: A planted fault in finish"):
                dense.send(name, connection)
            dense.send(name, connection)
            assert served(dense, server) == [name, name]


def test_a_mixture_is_repaired_after_an_error_on_engine_1_alone(lockstep, mixture):
    with qexport.connect("vllm", lockstep.url) as connection:
        mixture.send("A", connection)
        plant(lockstep, "load", engine=1, skip=1)
        with pytest.raises(TransferError, match=r"Worker 1: A planted fault in load.*paused"):
            mixture.send("B", connection, bucket_size=SMALL_BUCKETS)
    lockstep.post("/pause", mode="keep", clear_cache=False)  # as the first release's trainer does
    with qexport.connect("vllm", lockstep.url) as connection:
        mixture.send("B", connection)
    assert served(mixture, lockstep) == ["B", "B"]


def test_a_mixture_resumes_after_a_pause_that_got_no_answer(lockstep, mixture):
    def hang_up(request):
        pool.submit(request.forward)
        lockstep.wait_until(lambda: is_pausing(lockstep))
        proxy.at("pause", speeding_up(lockstep))

    with (
        Proxy(lockstep.url) as proxy,
        ThreadPoolExecutor(1) as pool,
        qexport.connect("vllm", proxy.url) as connection,
    ):
        mixture.send("A", connection)
        with preempting(lockstep, engine=1) as answers:
            proxy.at("pause", hang_up)
            with pytest.raises(TransferError, match="/sleep did not get through"):
                mixture.send("B", connection)
            assert not lockstep.paused
            mixture.send("B", connection)
    assert {mixture.which(it) for it in answers} == {"A"}
    assert served(mixture, lockstep) == ["B", "B"]


def test_deltas_when_engine_1_writes_the_host_copy(lockstep, mixture):
    export = qexport.export_for_rollout(mixture.models["A"])
    with qexport.connect("vllm", lockstep.url) as connection:
        plant(lockstep, "stage", engine=0, delay=1)
        reports = [export.send(connection, delta=True) for _ in range(2)]
    assert [it.bytes_saved > 0 for it in reports] == [False, True]
    assert served(mixture, lockstep) == ["A", "A"]


@pytest.mark.slow
def test_engines_behind_an_external_load_balancer(mixture):
    shared = {"data_parallel_size": 2, "data_parallel_address": "127.0.0.1"}
    shared["data_parallel_rpc_port"] = free_port()
    with contextlib.ExitStack() as stack:
        servers = [mixture.serve(**shared, data_parallel_rank=rank) for rank in (0, 1)]
        for server in servers:
            stack.callback(server.stop)
        urls = [stack.enter_context(server).url for server in servers]
        for name, transport in (("B", "broadcast"), ("A", "shared-memory")):
            with qexport.connect("vllm", urls, transport=transport) as connection:
                mixture.send(name, connection, timeout=60)
            assert [mixture.which(*ask(it, max_tokens=4)) for it in servers] == [name, name]
