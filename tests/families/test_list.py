"""The list of families is that of the two libraries, and the manual's figures are the list's."""

import ast

import pytest
import transformers
from transformers.models.auto import modeling_auto

from tests.families.listed import FAMILIES, MANUAL, REFUSED
from tests.support.engines import model_files
from tests.support.engines.cases import needs, needs_release

GENERATING = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
# vLLM knows these by their makers' names, and Transformers has given their classes others.
IN_VLLM = {
    "bailing_hybrid": "BailingMoeV3ForCausalLM",
    "cosmos3_omni": "Cosmos3ForConditionalGeneration",
    "deepseek_ocr2": "DeepseekOCR2ForCausalLM",
    "glmga": "Glm4vForConditionalGeneration",
    "hyperclovax_vision_v2": "HCXVisionV2ForCausalLM",
    "minimax_m3_vl_text": "MiniMaxM3SparseForCausalLM",
    "mistral_large4": "MistralLarge4ForCausalLM",
    "ovis2_5": "Ovis2_5",
    "unlimited_ocr": "UnlimitedOCRForCausalLM",
}


def letters(architecture):
    """The two libraries spell some alike but for case and underscores, as PhiMoE."""
    return architecture.replace("_", "").lower()


def vllms_architectures():
    registry = model_files.package("vllm") / "model_executor/models/registry.py"
    tables = {
        node.targets[0].id: node.value
        for node in ast.parse(registry.read_text()).body
        if isinstance(node, ast.Assign)
    }
    return {letters(key.value) for name in GENERATING for key in tables[name].keys}


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=needs("vllm"))])
def test_the_list_has_every_family_that_both_libraries_have(engine):
    needs_release(0, 35)
    served = vllms_architectures()
    shared = {
        transformers.CONFIG_MAPPING[family].model_type  # "gpt-sw3" is a name for "gpt2"
        for table in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items()
        if letters(IN_VLLM.get(family, name)) in served
    }
    assert sorted(shared) == FAMILIES, "bring tests/families/families.txt up to date"


def test_at_most_one_in_twenty_is_refused():
    refused = {family for family, _ in REFUSED}
    assert refused <= set(FAMILIES)
    assert {step for _, step in REFUSED} <= {"loading", "packing", "sampling"}
    assert len(refused) <= 0.05 * len(FAMILIES)
    assert f"{len(FAMILIES) - len(refused)} of the {len(FAMILIES)} families" in MANUAL
