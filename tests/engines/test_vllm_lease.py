"""Two trainer processes and one real vLLM, under load."""

import pytest
import torch

import qexport
from tests.support.doctor import finding
from tests.support.engines import serve_vllm
from tests.support.engines.cases import (
    SMALL_BUCKETS,
    changed,
    distance,
    needs,
    trainer_logprobs,
    watching,
)
from tests.support.engines.proxy import Proxy
from tests.support.engines.trainers import FORK, TrainerProcess, held_at
from tests.support.exports import quantized

pytestmark = [*needs("vllm"), pytest.mark.slow]

ARRANGEMENTS = {
    "one worker": {},
    "dp 2 by tp 2": {"data_parallel_size": 2, "tensor_parallel_size": 2},
}


class Policies:
    """In fp32, an engine's log-probs tell A, B and any mix of them apart."""

    def __init__(self):
        a = quantized("int4_w4a16", dtype=torch.float32)
        self.models = {"A": a, "B": changed(a)}
        self._logprobs = {name: trainer_logprobs(it) for name, it in self.models.items()}

    def export(self, name):
        return qexport.export_for_rollout(self.models[name])

    def send(self, name, url, **options):
        with qexport.connect("vllm", url, transport="shared-memory") as sender:
            self.export(name).send(sender, bucket_size=SMALL_BUCKETS, **options)

    def which(self, found):
        near = (name for name, it in self._logprobs.items() if distance(found, it) < 1e-3)
        return next(near, "a mix")


@pytest.fixture(scope="module")
def policies():
    return Policies()


@pytest.fixture(scope="module", params=ARRANGEMENTS)
def server(request, policies, tmp_path_factory):
    folder = policies.export("A").save(tmp_path_factory.mktemp("A"))
    with serve_vllm(folder, **ARRANGEMENTS[request.param]) as server:
        yield server


@pytest.fixture(autouse=True)
def no_answer_is_mixed(server, policies):
    with watching(server) as seen:
        yield
    assert set(map(policies.which, seen)) <= {"A", "B"}


def trainer_of_a_at(stage, server, policies):
    return held_at(stage, server.url, lambda url: policies.send("A", url, version=41))


def test_two_trainers_at_once(server, policies):
    together = FORK.Barrier(2)

    def train(name):
        export = policies.export(name)
        with qexport.connect("vllm", server.url) as sender:
            for _ in range(6):
                together.wait(120)
                try:
                    export.send(sender, bucket_size=SMALL_BUCKETS)
                except qexport.TransferError as error:
                    if "is updating it" not in str(error):
                        raise

    with TrainerProcess(lambda: train("A")) as a, TrainerProcess(lambda: train("B")) as b:
        assert (a.outcome(), b.outcome()) == ("committed", "committed")
    assert policies.which(server.logprobs()) in ("A", "B")


def test_a_holder_is_disturbed_by_no_rival_verify_or_doctor(server, policies):
    policies.send("B", server.url)
    with trainer_of_a_at("attach", server, policies) as (first, go, _):
        with pytest.raises(qexport.TransferError, match=rf"Process {first.pid} .*version 41"):
            policies.send("B", server.url)
        assert not server.paused
        with qexport.connect("vllm", server.url) as sender:
            assert policies.export("B").verify(sender).ok
        assert finding("engine.transport", server.url).status == "passed"
        go.set()
        assert first.outcome() == "committed"
    assert (policies.which(server.logprobs()), server.version) == ("A", "41")


@pytest.mark.parametrize("stage", ["pause", "load 2", "update_weight_version"])
def test_a_frozen_trainer_wakes_in_its_successors_update(stage, server, policies):
    def wake(request):
        asked = len(own.stages)
        first.wake()
        outcomes.extend([first.outcome(), set(own.stages[asked:])])
        return request.forward()

    outcomes = []
    with trainer_of_a_at(stage, server, policies) as (first, go, own), Proxy(server.url) as proxy:
        first.freeze()
        go.set()
        proxy.at("load 2", wake)
        policies.send("B", proxy.url, version=42)
    assert "another trainer took it over" in outcomes[0]
    assert not outcomes[1] & {"pause", "reset_prefix_cache", "update_weight_version"}
    assert (policies.which(server.logprobs()), server.version) == ("B", "42")
