"""Deltas into a real vLLM."""

import threading

import pytest
import torch

import qexport
from tests.support.deltas import is_full
from tests.support.engines import serve_vllm
from tests.support.engines.cases import needs, packed_for_two_workers
from tests.support.exports import quantized
from tests.support.models import train
from tests.support.sweeps import slow

pytestmark = needs("vllm")


@pytest.mark.parametrize("workers", [*slow(1), 2])
def test_a_chain_of_deltas_gives_the_logprobs_of_a_cold_load(workers, tmp_path):
    recipe = "int4_w4a16" if workers == 1 else packed_for_two_workers()
    model = quantized(recipe, dtype=torch.float32)
    export = qexport.export_for_rollout(model, layout="compressed-tensors", dtype=torch.bfloat16)
    directory = qexport.VersionDirectory(tmp_path / "versions")
    options = {"tensor_parallel_size": workers}
    with (
        serve_vllm(export.save(tmp_path / "start"), **options) as server,
        qexport.connect("vllm", server.url, staged=True) as engine,
    ):
        versions, answers, done = [server.logprobs()], [], threading.Event()

        def ask():
            while not done.is_set():
                answers.append(server.logprobs())

        client = threading.Thread(target=ask)
        client.start()
        try:
            for step in range(6):
                train(model, lr=3e-5, seed=step)
                report = export.send(engine, delta=step > 0, bucket_size=100_000)
                assert is_full(report) == (step == 1)
                assert step < 2 or report.bytes_saved > 3 * report.bytes_sent
                assert report.paused_seconds < report.seconds
                export.send(directory, delta=True, version=report.version)
                versions.append(server.logprobs())
        finally:
            done.set()
            client.join()
        assert server.version == "6"
        last = server.logprobs()
    assert len(set(map(tuple, versions))) == 7
    # A request that shares its batch may differ in the last bits, and versions differ by far more.
    known = torch.tensor(versions)
    apart = torch.pdist(known, p=torch.inf).min()
    gaps = torch.cdist(torch.tensor(answers), known, p=torch.inf).amin(1)
    assert gaps.max() < apart / 2

    assert qexport.rebuild_version(directory.path, tmp_path / "cold") == 6
    with serve_vllm(tmp_path / "cold", **options) as cold:
        assert cold.logprobs() == last
