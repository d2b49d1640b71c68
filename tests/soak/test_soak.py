"""Real engines under a load that preempts, with kills, stalls and restarts."""

import json
import os
import random

import pytest

from tests.soak.engines import ENGINES
from tests.soak.policy import Heard, Policy, judge, save_base
from tests.soak.soak import RESTARTS, STALLS, SUCCESSIONS, Soak
from tests.soak.usage import ALLOWED
from tests.support.engines.cases import needs

SEED = int(os.environ.get("SOAK_SEED", "0"))
UPDATES = int(os.environ.get("SOAK_UPDATES", "300"))
FAULTY = 1 / 6  # of the updates
ON_EACH = [pytest.param(name, marks=needs(kind)) for name, (kind, *_) in ENGINES.items()]


def run(soak, dice, updates, faults):
    """Each fault comes at least once."""
    chosen = [faults[it % len(faults)] for it in range(max(len(faults), int(updates * FAULTY)))]
    schedule = chosen + [None] * (updates - len(chosen))
    for fault in dice.sample(schedule, len(schedule)):
        soak.update(fault)


def assert_sound(soak, **more):
    faults, figures = soak.finish()
    print(json.dumps(figures | more, indent=1))
    assert not faults
    assert figures["preemptions"]
    assert figures["answers across an update"]
    assert figures["answers with a version"]
    assert soak.longest_wait < 1.5  # a loaded machine takes the rest


@pytest.mark.parametrize("name", [ON_EACH[0], ON_EACH[2]])
def test_a_few_updates(name, tmp_path):
    with Soak(name, tmp_path, SEED, defaults=True) as soak:
        soak.update()
        run(soak, random.Random(SEED), 10, ["trainer killed", "second trainer", *STALLS])
        assert_sound(soak)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_EACH)
def test_hundreds_of_updates(name, tmp_path):
    """The last engine lives through two thirds of them, and the last trainer through one."""
    dice, third = random.Random(SEED), -(-UPDATES // 3)
    with Soak(name, tmp_path, SEED) as soak:
        soak.update()
        run(soak, dice, third, [*RESTARTS, *SUCCESSIONS, *STALLS])
        soak.replace_trainer(transport="broadcast")  # what is set up once is no leak
        run(soak, dice, 4, ["link cut"])
        soak.replace_trainer()
        engine_before, _ = soak.usage()
        run(soak, dice, third, ["trainer killed", *SUCCESSIONS, *STALLS])
        soak.replace_trainer()
        _, trainer_before = soak.usage()
        run(soak, dice, third, STALLS)
        before = {"engine": engine_before, "trainer": trainer_before}
        after = dict(zip(before, soak.usage(), strict=True))
        assert_sound(soak, before=before, after=after)
    assert soak.refusals
    for who, held in after.items():
        grown = {it: held[it] - before[who][it] for it in ALLOWED}
        assert all(grown[it] <= ALLOWED[it] for it in ALLOWED), f"The {who} has grown by {grown}."


def test_the_judge_finds_mixed_stale_and_misnamed_answers(tmp_path):
    save_base(tmp_path)
    policy, prompt, tokens, logprobs = Policy(tmp_path), [5, 6, 7], [9, 8, 7, 6, 5, 4], {}
    for version in (1, 2):
        policy.become(version)
        logprobs[version] = policy.logprobs(prompt, tokens).tolist()

    def is_sound(heard, possible, named=None):
        return not judge(policy, [Heard(prompt, tokens, heard, frozenset(possible), named)])[0]

    assert is_sound(logprobs[1], [1, 2])
    assert is_sound(logprobs[2], [1, 2], named=2)
    assert not is_sound(logprobs[1][:5] + logprobs[2][5:], [1, 2])
    assert not is_sound(logprobs[1], [2])
    assert not is_sound(logprobs[1], [1, 2], named=2)
