"""The plug-in's settings, as Hydra hands them over."""

import importlib.util
from pathlib import Path

import pytest

import qexport


@pytest.fixture(scope="module")
def read():
    """Without the package around it, which imports verl."""
    path = Path(qexport.__file__).parent / "integrations/verl/options.py"
    spec = importlib.util.spec_from_file_location("verl_options", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.read_options


def test_other_keys_are_the_models(read):
    options = read({"attn_implementation": "sdpa", "qexport_recipe": None, "qexport_delta": "true"})
    assert (options.recipe, options.layout, options.delta) == (None, "folded", True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"qexport_recipy": "fp8"}, "qexport_recipy is no setting. Did you mean qexport_recipe"),
        ({"qexport_layout": "fp8"}, r"names no recipe. Add \+actor_rollout_ref"),
        ({"qexport_recipe": "fp8", "qexport_layout": "awq"}, "qexport_layout is 'awq'.*folded"),
        (
            {"qexport_recipe": "fp8", "qexport_rollout_only": 1, "qexport_quantize_reference": 1},
            "Leave .*qexport_quantize_reference out",
        ),
        ({"qexport_recipe": "fp8", "qexport_timeout": 0}, "qexport_timeout is 0"),
        ({"qexport_recipe": "fp8", "qexport_bucket_size": "1GB"}, "qexport_bucket_size is '1GB'"),
    ],
)
def test_mistakes_name_the_key(read, given, message):
    with pytest.raises(qexport.InputError, match=message):
        read(given)
