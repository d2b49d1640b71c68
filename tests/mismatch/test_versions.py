"""`sample` says which version answered. The scripted servers put an update where it hurts."""

import dataclasses

import pytest
import torch

import qexport
from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Answer, Sampler, complete_in_turn
from tests.support.engines.simulated import Engine, Trainer, at
from tests.support.exports import served
from tests.support.models import tiny

PROMPT = [5, 6, 7]
DOWN = qexport.TransferError("It is down.")


def answer(token, reason="length", version=None):
    return Answer([token], [-1.0], reason, version)


class Scripted:
    """Each replica gives its replies in turn, and holds the version beside each from then on."""

    def __init__(self, *scripts):
        self._samplers = [self._sampler(f"replica {n}", it) for n, it in enumerate(scripts)]

    def _sampler(self, name, script):
        held = [1]

        def ask(prompt, request):
            reply, held[0] = script.pop(0)
            if reply is DOWN:
                raise reply
            return [reply]

        return Sampler(name, ask, Sampling(), lambda: held[0])

    def complete(self, prompts, request):
        return complete_in_turn(self._samplers, prompts, request)

    def versions(self):
        return {}


@pytest.mark.parametrize(
    ("script", "token", "version"),
    [
        ([(answer(7), 1)], 7, 1),
        ([(answer(7, version=1), 2)], 7, 1),
        ([(answer(7), 2), (answer(8), 2)], 8, 2),
        ([(answer(7, "abort", 1), 2), (answer(8, version=2), 2)], 8, 2),
        ([(Answer([], [], "abort"), 1), (answer(8), 1)], 8, 1),
        ([(answer(7), version) for version in range(2, 18)], 7, None),
    ],
    ids=["undisturbed", "stamped", "in doubt", "aborted", "aborted unbegun", "always in doubt"],
)
def test_an_update_beside_a_request(script, token, version):
    rollouts = qexport.sample(Scripted(script), [PROMPT], max_tokens=1)

    assert (rollouts.completions, rollouts.versions) == ([[token]], (version,))
    assert rollouts.finish_reasons == ("length",)
    assert not script


@pytest.mark.parametrize(
    ("reply", "cause"),
    [((DOWN, 1), "It is down"), ((answer(7), None), "It has restarted, and lost version 1")],
)
def test_others_take_the_prompts_of_a_replica_that_fails(reply, cause, caplog):
    rollouts = qexport.sample(Scripted([reply], [(answer(8), 1)] * 2), [PROMPT] * 2, max_tokens=1)

    assert (rollouts.completions, rollouts.versions) == ([[8], [8]], (1, 1))
    assert f"replica 0 failed: {cause}" in caplog.text
    with pytest.raises(qexport.TransferError, match=f"replica 0 failed: {cause}"):
        qexport.sample(Scripted([reply]), [PROMPT])


def test_an_answer_is_not_lost_to_the_timeout_by_asking_again():
    script = [(Answer([], [], "abort"), 2), (answer(7, "abort", 2), 3), (DOWN, 3)]
    rollouts = qexport.sample(Scripted(script), [PROMPT], timeout=1e-9)

    assert (rollouts.completions, rollouts.finish_reasons) == ([[7]], ("abort",))


@pytest.mark.parametrize(("in_flight", "requests", "version"), [("wait", 2, 5), ("keep", 1, None)])
def test_a_request_that_may_span_updates_is_made_once(in_flight, requests, version):
    engine = Engine("a")

    def update_beside(take):
        found = take()
        engine.set(label=5)
        return found

    with Trainer([engine]).connection as connection:
        (replica,) = connection._replicas
        replica.routes.settings = dataclasses.replace(replica.routes.settings, in_flight=in_flight)
        at(engine, "generate", update_beside)
        assert qexport.sample(connection, [PROMPT]).versions == (version,)
    assert engine.steps.count("generate") == requests


def test_versions_follow_their_rows():
    rollouts = qexport.Rollouts.of([PROMPT] * 3, [answer(7, version=it) for it in (4, None, 6)])

    assert rollouts[1:].versions == (None, 6)
    assert rollouts[torch.tensor([2, 0])].to("cpu").versions == (6, 4)


def test_a_local_engine_says_its_version(tmp_path):
    export = qexport.export_for_rollout(tiny())
    engine = served(export, tmp_path)
    assert qexport.sample(engine, [PROMPT], samples=2).versions == (0, 0)
    export.send(engine, version=41)
    assert qexport.sample(engine, [PROMPT]).versions == (41,)
