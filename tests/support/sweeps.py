"""Leaves some of a test's cases to `make test-slow`."""

import pytest


def slow(*values):
    return [pytest.param(it, marks=pytest.mark.slow) for it in values]


def slow_but(cases, *quick):
    """`cases` are tuples, and each of `quick` is one of them or the beginning of some."""
    cases = list(cases)
    wanted = [[it for it in cases if it[: len(start)] == start] for start in quick]
    assert all(wanted), "a quick case is not among the cases"
    kept = [it for each in wanted for it in each]
    return [pytest.param(*it, marks=() if it in kept else pytest.mark.slow) for it in cases]
