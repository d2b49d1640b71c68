import importlib.metadata
import re
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from qexport.compat import releases

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("version", "remedy"),
    [("2.99.0+cu130", r"verify\(\).*'torch==2\.15\.\*'"), ("2.9.1", r"Install 'torch>=2\.11'")],
)
def test_an_untested_release_gets_one_warning(version, remedy, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.warns(UserWarning, match=rf"this is {re.escape(version)}\. .*{remedy}") as caught:  # noqa: PT031
        releases.warn_if_untested("torch")
        releases.warn_if_untested("torch")
    assert len(caught) == 1


@pytest.mark.parametrize("version", ["2.11.0a0+nv26.1", "2.15.3"])
def test_a_tested_release_gets_none(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        releases.warn_if_untested("torch")
    assert caught == []


def test_requirements_start_at_the_oldest_tested_release_and_never_end():
    extras = (lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev")
    lines = [*PROJECT["dependencies"], *(line for each in extras for line in each)]
    wanted = {each.name: each.specifier for each in map(Requirement, lines)}
    assert {bound.operator for each in wanted.values() for bound in each} == {">="}
    for name, (major, minor), _ in releases.TESTED.values():
        assert wanted[name] == f">={major}.{minor}"


def test_every_requirement_is_imported_by_qexport_or_for_modelopt():
    source = "\n".join(path.read_text() for path in (ROOT / "qexport").rglob("*.py"))
    modules = set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE))
    owners = importlib.metadata.packages_distributions()
    used = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    assert {Requirement(line).name for line in PROJECT["dependencies"]} - used == {"requests"}
