"""`~` in every path that the API takes."""

import shutil

import pytest

import qexport
from qexport.sources.megatron import hf_config
from qexport.training.loaders.recipes import FOLDER
from tests.support.engines.workers import Workers, send
from tests.support.exports import quantized
from tests.support.models import tiny


def export():
    return qexport.export_for_rollout(quantized("fp8_channel"), layout="compressed-tensors")


def through_a_directory(home):
    with qexport.connect("vllm", Workers(), directory=home) as engine:
        send(engine)


CALLS = {
    "save": lambda home: export().save(f"{home}/saved").joinpath("config.json").stat(),
    "engine": lambda home: qexport.LocalEngine(f"{home}/start"),
    "dequantized": lambda home: qexport.load_dequantized(f"{home}/start"),
    "like": lambda home: qexport.export_for_rollout(tiny(), like=f"{home}/start"),
    "checkpoint": lambda home: qexport.quantize(tiny(), f"{home}/start"),
    "recipe": lambda home: qexport.quantize(tiny(), f"{home}/r.yaml"),
    "calibration": lambda home: qexport.quantize(tiny(), "fp8", calibration=f"{home}/ids.jsonl"),
    "hf_config": lambda home: hf_config.load(f"{home}/start"),
    "directory": through_a_directory,
    "versions": lambda home: export().send(qexport.VersionDirectory(f"{home}/more")),
    "list": lambda home: qexport.list_versions(f"{home}/versions"),
    "rebuild from": lambda home: qexport.rebuild_version(f"{home}/versions", "~/first"),
    "rebuild to": lambda home: qexport.rebuild_version("~/versions", f"{home}/second"),
    "prune": lambda home: qexport.prune_versions(f"{home}/versions", 1),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("home"), export()
    start.save(folder / "start")
    start.send(qexport.VersionDirectory(folder / "versions"))
    shutil.copy(FOLDER / "fp8_channel.yaml", folder / "r.yaml")
    (folder / "ids.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    return folder


@pytest.mark.parametrize("name", CALLS)
def test_a_tilde(name, home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    CALLS[name]("~")
    with pytest.raises(qexport.InputError, match="~nouser"):
        CALLS[name]("~nouser")
    assert list(tmp_path.iterdir()) == []
