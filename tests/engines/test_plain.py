"""Requests to unmodified engines name every tensor. What they say is worked out once."""

import dataclasses

import pytest

from qexport import Bucket
from qexport.engines import plain
from qexport.wire.bucket import with_data
from tests.support.buckets import contents, described, lines_run, mixture, random_buckets


def packed(bucket, plan):
    part = plain.without_gaps(plain.checkpoint_part(bucket, plan))
    return part, plain.manifest(part), plain.pieces(part)


@pytest.mark.parametrize("form", [lambda it: it, lambda it: Bucket(it.data, it.entries)])
def test_each_send_has_its_own_bytes_and_no_baked_attribute(form):
    baked, *rest = mixture().tensors
    plan = dataclasses.replace(mixture(), tensors=(dataclasses.replace(baked, role="baked"), *rest))
    (first,) = random_buckets(plan)
    for bucket in (first, with_data(first, first.data + 1)):
        expected = contents(plan, [bucket])
        del expected[baked.name]
        part, manifest, pieces = packed(form(bucket), plan)
        assert described(part.tensors()) == expected
        assert bytes(part.data.tolist()) == b"".join(expected[it][2] for it in manifest["names"])
        listed = zip(*manifest.values(), pieces, strict=True)
        assert {n: (f"torch.{d}", s, bytes(it.tolist())) for n, d, s, it in listed} == expected


def test_a_steady_send_runs_no_line_for_each_tensor():
    def cost(experts):
        plan = mixture(experts, layers=1)
        (bucket,) = random_buckets(plan)
        return [lines_run(lambda: packed(bucket, plan)) for _ in range(2)][-1]

    assert cost(4) == cost(64) > 0
