"""Deltas of real exports."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

import qexport
from tests.support.deltas import is_full, same
from tests.support.exports import PACKED_LAYOUTS, logits, quantized, served
from tests.support.models import smollm, tokens, train
from tests.support.ranks import run_ranks

CELLS = [
    *((recipe, layouts[-1]) for recipe, layouts in PACKED_LAYOUTS.items()),
    ("fp8_kv", "folded"),
    ("int4_awq", "folded"),
]


class Mirror(qexport.LocalEngine):
    """Keeps what it is given to load, and skips the slow decoding."""

    def _load(self, tensors):
        self.loaded = tensors


@pytest.mark.slow
def test_fifty_steps_of_smollm(tmp_path):
    """Its first two layers and its whole embedding. One set of master weights serves all three."""
    master = smollm(torch.float32, layers=2)
    shared = {id(parameter): parameter for parameter in master.parameters()}
    fp8, int4 = (
        qexport.quantize(copy.deepcopy(master, dict(shared)), recipe)
        for recipe in ("fp8_channel", "int4_w4a16")
    )
    cells = [(fp8, "compressed-tensors"), (int4, "compressed-tensors"), (fp8, "folded")]
    runs = []
    for index, (model, layout) in enumerate(cells):
        export = qexport.export_for_rollout(model, layout=layout, dtype=torch.bfloat16)
        engine = Mirror(export.save(tmp_path / str(index)))
        export.send(engine, delta=True)
        runs.append((export, engine, []))
    optimizer = torch.optim.AdamW(master.parameters(), lr=1e-6, fused=True)
    for step in range(50):
        ids = tokens(1, 8, seed=step)
        fp8(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for export, engine, reports in runs:
            reports.append(export.send(engine, delta=True))
            assert same(engine.loaded, export)
    for export, engine, reports in runs:
        assert engine.version == 51
        assert not any(map(is_full, reports))
        assert sum(report.changed for report in reports) > 0
        assert max(report.bytes_sent for report in reports) < export.plan.total_bytes / 100


@pytest.mark.parametrize(("recipe", "layout"), CELLS)
def test_a_chain_of_deltas_equals_a_cold_load(recipe, layout, tmp_path):
    family = "qwen3_moe" if recipe == "nvfp4_experts" else "llama"
    model = quantized(recipe, family, torch.float32)
    export = qexport.export_for_rollout(model, layout=layout, dtype=torch.bfloat16)
    engine = served(export, tmp_path / "start")
    first = logits(engine.model)
    export.send(engine, delta=True)
    for step in range(2):
        train(model, lr=2e-5, seed=step)
        report = export.send(engine, delta=True, bucket_size=50_000)
        assert 0 < report.changed < 0.1
        assert report.bytes_saved > 3 * report.bytes_sent
    assert f"{report.bytes_saved:,} bytes saved" in str(report)
    assert torch.equal(logits(engine.model), logits(served(export, tmp_path / "cold").model))
    assert not torch.equal(logits(engine.model), first)


def test_a_rebuilt_version_is_the_checkpoint_that_save_writes(tmp_path):
    model = qexport.quantize(smollm(layers=1), "int4_w4a16")
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    directory = qexport.VersionDirectory(tmp_path / "versions")
    for _ in range(3):
        train(model.requires_grad_(True), lr=1e-4)
        report = export.send(directory, delta=True)
    assert report.version == 3
    assert not is_full(report)
    qexport.prune_versions(directory.path, 2)
    saved, out = export.save(tmp_path / "saved"), tmp_path / "out"
    assert qexport.rebuild_version(directory.path, out) == 3
    for path in saved.rglob("*.*"):
        assert (out / path.relative_to(saved)).read_bytes() == path.read_bytes()
    assert transformers.AutoTokenizer.from_pretrained(out)("a").input_ids


def test_a_sharded_trainer_sends_deltas(tmp_path):
    model = quantized("int8_w8a8", dtype=torch.float32)
    options = {"layout": "compressed-tensors", "dtype": torch.bfloat16}
    qexport.export_for_rollout(model, **options).save(tmp_path)

    def work():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        export = qexport.export_for_rollout(model, **options)
        engine = Mirror(tmp_path) if torch.distributed.get_rank() else None
        export.send(engine, delta=True)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.0001)
        report, whole = export.send(engine, delta=True, bucket_size=60_000), dict(export)
        return engine and (same(engine.loaded, whole), report)

    exact, report = run_ranks(2, work)[1]
    assert exact
    assert 0 < report.changed < 0.1
    assert report.bytes_saved > 3 * report.bytes_sent


def test_the_receiving_side_imports_only_small_libraries():
    code = (
        "import sys, qexport.versions.history, qexport.worker.handler;"
        "print(*sorted({'numba', 'modelopt', 'transformers', 'httpx'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
