"""The direction of imports, and what each side of the package may load."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import qexport

PACKAGE = Path(qexport.__file__).parent

# A part may import only from the rows above its own.
LEVELS = [
    "errors progress",
    "arguments compat",
    "formats transport",
    "kernels layouts",
    "wire",
    "sources worker",
    "planning training versions",
    "engines",
    "export",
    "mismatch doctor",
    "cli integrations",
    "__init__ __main__",
]
LEVEL = {part: level for level, row in enumerate(LEVELS) for part in row.split()}
TRAINERS = {"modelopt", "transformers", "megatron", "peft"}


def imports():
    """Each import statement in the package, as its file, its part and the module it names."""
    for path in sorted(PACKAGE.rglob("*.py")):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_go_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {module}"
        for path, part, module in imports()
        if module.startswith("qexport.")
        and (target := module.split(".")[1]) != part
        and LEVEL[target] >= LEVEL[part]
    ]
    assert upward == []


def test_numbers_and_transfer_know_nothing_of_trainers():
    parts = {"formats", "kernels", "layouts", "wire", "transport", "worker", "versions"}
    found = {(part, module.split(".")[0]) for _, part, module in imports()}
    assert {(part, name) for part, name in found if part in parts and name in TRAINERS} == set()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import qexport", {"torch", "numba", *TRAINERS}),
        ("from qexport import Bucket, Plan, Receiver, connect", {"numba", *TRAINERS}),
    ],
)
def test_nothing_heavy_loads_before_it_is_needed(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "qexport" in loaded
    assert absent & set(loaded) == set()


@pytest.mark.parametrize("name", qexport.__all__)
def test_every_public_name_loads_and_is_in_the_manual(name):
    assert getattr(qexport, name).__name__ == name
    assert f"`{name}" in (PACKAGE.parent / "docs/api.md").read_text()


def test_no_two_classes_have_one_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(it.name for tree in trees for it in tree.body if isinstance(it, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_transports_know_no_plan_and_a_worker_needs_no_http_client():
    found = {(part, ".".join(module.split(".")[:2])) for _, part, module in imports()}
    assert {name for part, name in found if part == "transport" and "qexport." in name} == {
        "qexport.errors",
        "qexport.transport",
    }
    assert not any(part == "worker" and name.startswith("httpx") for part, name in found)
