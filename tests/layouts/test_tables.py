"""The tables of fused and unquantized layers miss nothing that the engines' model files have."""

import functools
import re
from collections import defaultdict

import pytest
from transformers.models.auto import modeling_auto

from qexport.layouts import fusion
from qexport.layouts.unquantized import UNQUANTIZED_IN, unquantized_in_vllm
from tests.support.engines import model_files
from tests.support.engines.cases import needs

# The `model_type` of a file that Transformers does not know, where it is not the file's name.
FAMILY_OF = {"glm4v": "chatglm", "glm5next": "glm5_next", "ernie55": "ernie5_5_moe"}
# The checkpoint's name for a layer that the engine renames before it fuses or builds it.
CHECKPOINT_NAME = {
    "output_gate_proj": "gate_proj",
    "fused_wkv_wgate": "wkv",
    "wk_weights_proj": "wk",
    "pooler": "pre_expert_proj",
    "unpooler": "post_expert_proj",
    "qkvr": "wq_du",
}
NO_MATRIX = re.compile(r"conv1d|_norm$|_padding$|^mlp_w13$|gate\.weight_1$")
# SGLang fuses the first only where it is unquantized. The second is Qwen 1's, which is obsolete.
# The third is a slip in a draft model of vLLM 0.24.
LEFT_OUT = {("f_b_proj", "g_b_proj"), ("w2", "w1"), ("up_proj", "down_proj")}
# The second is Mistral Large 4's, which Transformers lacks.
OTHER_MODELS = re.compile("Classification|MistralMLA")
ENCODER = re.compile(
    "Vision|ViT|Audio|Speech|Whisper|Encoder|Projector|QFormer|Patch|Adapter|Aligner|Downsample"
    "|Multimodal|SelfConditioning"
)
# The module that holds an unquantized layer, by the name of the engine's class for it.
PARENTS = {
    "Indexer": "indexer",
    "Compressor": "compressor",
    "Router": "router",
    "Attention": "attn",
}
PARENTS |= {"SinkExperts": "shared_experts"}


@functools.cache
def transformers_families():
    """The `model_type`s that each of vLLM's models serves."""
    found, models = defaultdict(set), model_files.vllm_models()
    for table in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM"):
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
            if name in models:
                found[models[name]].add(family)
    return found


def missed_groups(files):
    missed = []
    for file in files:
        config = {"model_type": FAMILY_OF.get(file.model, file.model)}
        for group in file.groups - LEFT_OUT:
            leaves = [name.rpartition(".")[2] for name in group]
            leaves = [CHECKPOINT_NAME.get(leaf, leaf) for leaf in leaves]
            if any(NO_MATRIX.search(name) for name in group):
                continue
            in_16_bits = (
                len(unquantized_in_vllm([f"{parent}.{leaf}" for leaf in leaves], config))
                for parent in ("indexer", "compressor")
            )
            # A list may name only some layers of a module that has q, k and v.
            tries = (
                fusion.fusion_keys([*leaves, *it], config) for it in ((), ("q_proj", "k_proj"))
            )
            fused = any(len({keys[leaf] for leaf in leaves}) == 1 for keys in tries)
            if not fused and len(leaves) not in in_16_bits:
                missed.append((file.path, group))
    return sorted(missed)


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=needs(name)) for name in ("vllm", "sglang")]
)
def test_every_group_that_an_engine_fuses_is_in_the_table(engine):
    files = model_files.model_files(engine)
    assert sum(("q_proj", "k_proj", "v_proj") in file.groups for file in files) > 80
    assert not (missed := missed_groups(files)), "\n".join(map(str, missed))


@pytest.mark.parametrize(
    "text",
    [
        'class M:\n packed_modules_mapping = {"ab": ["a_proj", "b_proj"]}',
        'stacked_params_mapping = [(".ab", ".a_proj", 0), (".ab", ".b_proj", 1)]',
        'WeightsMapper(orig_to_new_stacked={".a_proj": (".ab", 0), ".b_proj": (".ab", 1)})',
    ],
)
def test_a_group_that_the_table_lacks_is_found(text):
    assert missed_groups([model_files.read("new", text)]) == [("new", ("a_proj", "b_proj"))]


def test_a_leaf_is_fused_by_family_and_by_its_neighbours():
    modules = [f"0.{leaf}" for leaf in ("q_proj", "k_proj", "g_proj")]
    modules += [f"1.{leaf}" for leaf in ("q_a_proj", "kv_a_proj_with_mqa", "g_proj")]

    def together(family):
        keys = fusion.fusion_keys(modules, {"text_config": {"model_type": family}})
        return keys["0.g_proj"] == keys["0.q_proj"], keys["1.g_proj"] == keys["1.q_a_proj"]

    assert together("kimi_linear") == (True, True)
    assert together("olmo_hybrid") == (True, False)
    in_sequence = fusion.fusion_keys(["ff.key", "ff.value"], {"model_type": "rwkv"})
    assert len(set(in_sequence.values())) == 2
    assert together("laguna") == (False, False)


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=needs("vllm"))])
def test_every_layer_that_vllm_leaves_unquantized_is_in_the_table(engine):
    """For the families that Transformers has. An encoder's family must have a row of its own."""
    missed, seen = [], set()
    for file in model_files.model_files(engine):
        families = transformers_families().get(file.model, ())
        if file.model == "transformers" or re.search("mtp|dspark|dfl|eagle|speculator", file.path):
            continue
        for owner, attribute in file.unquantized if families else ():
            seen.add(attribute)
            if "conv" in attribute or OTHER_MODELS.search(owner):
                continue
            if ENCODER.search(owner) or re.search("vision|audio|tower", file.path):
                known = any(it.startswith(tuple(UNQUANTIZED_IN)) for it in families)
            else:
                parent = next((it for word, it in PARENTS.items() if word in owner), "layer")
                module = f"{parent}.{CHECKPOINT_NAME.get(attribute, attribute)}"
                known = any(unquantized_in_vllm([module], {"model_type": it}) for it in families)
            if not known:
                missed.append((file.path, owner, attribute, sorted(families)))
    assert {"gate", "weights_proj"} <= seen
    assert not missed, "\n".join(map(str, missed))
