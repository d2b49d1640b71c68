"""The task: complete `max(37,82)=`. Put your own prompts and reward here."""

import itertools
import random
from typing import NamedTuple

MAX_TOKENS = 2


class Problem(NamedTuple):
    prompt: str
    answer: str


def reward(completion: str, answer: str) -> float:
    """The share of the answer's digits that the completion has in the right place."""
    return sum(a == b for a, b in zip(completion, answer, strict=False)) / len(answer)


def _split(held_out: int) -> tuple[list[Problem], list[Problem]]:
    """A held-out pair of numbers is not trained on in either order."""
    pairs = list(itertools.combinations(range(10, 100), 2))
    random.Random(0).shuffle(pairs)
    problems = [
        Problem(f"max({a},{b})=", str(max(a, b)))
        for pair in pairs
        for a, b in itertools.permutations(pair)
    ]
    return problems[held_out:], problems[:held_out]


TRAIN, HELD_OUT = _split(held_out=64)
CALIBRATION = [problem.prompt + problem.answer for problem in TRAIN[:32]]
