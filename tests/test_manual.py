"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import transformers

import qexport
from qexport.cli import main
from qexport.training.loaders.recipes import shipped_recipes
from tests.support.exports import logits, quantized
from tests.support.makers import released
from tests.support.models import SMOLLM, smollm, smollm_folder, tokens

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def short_smollm(tmp_path_factory):
    """SmolLM2's first layers, to keep these tests quick."""
    folder = tmp_path_factory.mktemp("smollm")
    smollm(layers=2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(smollm_folder()).save_pretrained(folder)
    return str(folder)


IMPORTS, *SET_UPS, LOOP = blocks("README.md", "python")


@pytest.mark.parametrize("set_up", SET_UPS, ids=["recipe", "like", "adapter_only", "quantize"])
def test_the_readmes_code(set_up, short_smollm, tmp_path, monkeypatch):
    def train_step(model, batch):
        model(batch, labels=batch).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    monkeypatch.chdir(tmp_path)
    code = (IMPORTS + set_up + LOOP).replace(SMOLLM, short_smollm)
    names = {"batches": [tokens(1, 4), tokens(1, 4, seed=1)], "train_step": train_step}
    exec(code.replace("Qwen/Qwen3-8B-FP8", str(released("fp8_block"))), names)
    assert names["engine"].version == 2
    assert not torch.equal(
        logits(names["engine"].model), logits(qexport.LocalEngine(names["start"]).model)
    )


def test_the_receivers_example():
    export, got = qexport.export_for_rollout(quantized("fp8")), []
    (code,) = [block for block in blocks("docs/api.md", "python") if "Receiver(" in block]
    exec(code, {"qexport": qexport, "export": export, "load_weights": got.extend})
    assert [name for name, _ in got] == list(export.plan.by_name)


def test_the_command_lines(short_smollm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for line in blocks("docs/cli.md", "sh")[0].splitlines():
        assert main(shlex.split(line.replace(SMOLLM, short_smollm))[1:]) == 0, line
    assert "all equal the trainer's" in capsys.readouterr().out


def test_the_quickstart(short_smollm, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["quickstart.py", "--model", short_smollm, "--steps", "2"])
    monkeypatch.setenv("COLUMNS", "120")
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    rows = re.findall(r"(\d\.\de[-+]\d+) +│ +(\d\.\de[-+]\d+)", capsys.readouterr().out)
    assert len(rows) == 2
    assert all(float(ours) < 1e-6 and float(unquantized) > 1e-2 for ours, unquantized in rows)


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_files_that_a_page_names_exist(page):
    folders = "|".join(path.name for path in (ROOT / "qexport").iterdir() if path.is_dir())
    named = re.findall(rf"`((?:tests|benchmarks|qexport|{folders})/[\w/]+\.py)`", page.read_text())
    assert [
        it for it in named if not ((ROOT / it).exists() or (ROOT / "qexport" / it).exists())
    ] == []


def test_the_tables_have_every_shipped_recipe():
    for page in ("exactness", "layouts", "recipes"):
        rows = re.findall(r"^\| (.*?) \|", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE)
        assert set(re.findall(r"`(\w+)`", " ".join(rows))) >= shipped_recipes().keys(), page
