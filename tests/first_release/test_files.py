"""What users stored with the first release opens whole."""

import json
import shutil

import modelopt.torch.opt as mto
import pytest
import torch
from safetensors.torch import load_file

import qexport
from qexport.cli import main
from qexport.formats import Scheme
from tests.first_release import FILES, digests, lines
from tests.support.exports import calibrate, quantized
from tests.support.models import tiny, tokens

PLANS = lines("plans.jsonl")
EXPORTS = sorted(path for path in (FILES / "exports").iterdir() if path.is_dir())


def plan_in(line):
    return qexport.Plan.from_json(json.dumps(line["plan"]))


def tensors_in(folder):
    return {
        name: it for file in folder.glob("*.safetensors") for name, it in load_file(file).items()
    }


@pytest.mark.parametrize("line", PLANS, ids=lambda it: f"{it['recipe']}-{it['plan']['layout']}")
def test_a_plan_keeps_its_fields_and_its_fingerprint(line):
    plan = plan_in(line)
    assert plan.fingerprint == line["fingerprint"]
    assert json.loads(plan.to_json()) == line["plan"]


def test_rewording_a_message_changes_no_fingerprint(monkeypatch):
    monkeypatch.setattr(Scheme, "__str__", lambda scheme: "other words")
    assert [plan_in(line).fingerprint for line in PLANS] == [it["fingerprint"] for it in PLANS]
    assert "other words" in plan_in(PLANS[1]).summary()


@pytest.mark.parametrize("recipe", sorted((FILES / "recipes").iterdir()), ids=lambda it: it.stem)
def test_a_recipe_gives_the_plans_that_it_gave(recipe):
    """Today's recipe of that name does too, so a new trainer can update an engine of then."""
    family = "qwen3_moe" if "experts" in recipe.stem else "llama"
    stored = qexport.quantize(tiny(family, num_hidden_layers=1), recipe, calibration=calibrate)
    expected = {
        it["plan"]["layout"]: it["fingerprint"] for it in PLANS if it["recipe"] == recipe.stem
    }
    assert len(expected) > 1
    for model in (stored, quantized(recipe.stem, family, num_hidden_layers=1)):
        exports = {it: qexport.export_for_rollout(model, layout=it) for it in expected}
        assert {layout: it.plan.fingerprint for layout, it in exports.items()} == expected


@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: folder.name)
def test_a_saved_export_serves_what_its_trainer_computed(folder):
    trained, model = load_file(f"{folder}.safetensors"), qexport.LocalEngine(folder).model
    logits = trained.pop("logits")
    assert len(trained) == 7
    # INT4's scales are stored in bf16, which may move a weight by one step of that dtype.
    tolerance = 2**-7 * ("int4" in folder.name)
    for name, weight in trained.items():
        torch.testing.assert_close(model.get_parameter(name), weight, rtol=tolerance, atol=0)
    torch.testing.assert_close(model(tokens(1, 8)).logits, logits, rtol=0, atol=0.05)
    assert main(["verify", str(folder)]) == 0


@pytest.mark.parametrize("pruned", [False, True])
def test_a_snapshot_and_two_deltas_are_rebuilt(pruned, tmp_path):
    root = shutil.copytree(FILES / "versions", tmp_path / "versions")
    expected = json.loads((FILES / "versions.json").read_text())
    assert [it.snapshot for it in qexport.list_versions(root)] == [True, False, False]
    if pruned:
        assert qexport.prune_versions(root, 2) == [1]
    for version in (2, 3) if pruned else (1, 2, 3):
        qexport.rebuild_version(root, tmp_path / "out", version)
        assert digests(tensors_in(tmp_path / "out")) == expected[str(version)]


def test_a_modelopt_checkpoint_that_names_our_backend_is_restored():
    qexport.register_backend()
    model = tiny(seed=1, num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    exported = dict(qexport.export_for_rollout(mto.restore(model, FILES / "modelopt.pth")))
    trained = load_file(FILES / "modelopt.safetensors")
    logits = trained.pop("logits")
    assert model.model.layers[0].mlp.up_proj.input_quantizer.backend == "qexport"
    assert digests({name: exported[name] for name in trained}) == digests(trained)
    torch.testing.assert_close(model(tokens(1, 8)).logits, logits, rtol=0, atol=0.05)
