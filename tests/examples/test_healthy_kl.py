"""The manual's table of the KL that each recipe should have."""

import re

import pytest
import torch
import transformers

from benchmarks import recipe_kl
from qexport.training.loaders.recipes import shipped_recipes
from tests.support.examples import EXAMPLES
from tests.support.models import smollm, smollm_folder
from tests.support.sweeps import slow_but

PAGE = (EXAMPLES.parent / "docs/exactness.md").read_text().partition("## What KL is healthy")[2]
ROWS = re.findall(r"^\| `(\w+)` \| (\d[\d.e-]+) \| (\d[\d.e-]+)", PAGE, re.MULTILINE)


def test_it_speaks_of_every_recipe():
    assert [name for name in shipped_recipes() if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize(("recipe", "qat", "alone"), slow_but(ROWS, ("fp8_channel",)))
def test_a_smaller_sample_is_within_its_factor_of_three(recipe, qat, alone):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder())
    found = recipe_kl.measure(smollm(torch.bfloat16), tokenizer, recipe, samples=1, max_tokens=16)
    for ours, listed in zip(found, map(float, (qat, alone)), strict=True):
        assert listed / 3 < ours < listed * 3
