"""SGLang's own layers, reloaded on their CUDA branches with stand-ins only for the kernels.

A cold load says what an update must give. The same updates without the plugin say what qexport
must refuse then.
"""

import functools
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

import qexport
from qexport import UnsupportedError
from qexport.engines.sglang import plugin, unaided
from tests.support.engines.cases import changed, needs
from tests.support.engines.processes import HERE, interpreter, on_test_bed
from tests.support.exports import PACKED_LAYOUTS, by_modelopt, quantized, rule
from tests.support.models import tiny

pytestmark = [
    *needs("sglang"),
    pytest.mark.skipif(not on_test_bed("sglang"), reason="it makes a CPU pass for a GPU"),
]

CT, DENSE, MIXTURE = "compressed-tensors", "qwen3", "qwen3_moe"
SIZES = {"hidden_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 1}
CHANGES = {
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
OWN_RECIPES = {
    "int4 experts": [rule("*experts*weight_quantizer*", num_bits=4, block_sizes={-1: 32})],
    "fp8_channel experts": [
        rule("*experts*weight_quantizer*", num_bits=(4, 3), axis=0),
        rule("*experts*input_quantizer*", num_bits=(4, 3), type="dynamic", block_sizes={-1: None}),
    ],
    "fp8_channel but kv_b_proj": [
        rule("*proj*weight_quantizer*", num_bits=(4, 3), axis=0),
        rule("*proj*input_quantizer*", num_bits=(4, 3), type="dynamic", block_sizes={-1: None}),
        rule("*kv_b_proj*"),
    ],
}
BOTH = ("updates", "without_plugin")


class Case(NamedTuple):
    """`refused` is part of the refusal with the plugin. `flags` are the server's."""

    gpu: str
    family: str
    recipe: str
    layout: str
    refused: str | None = None
    flags: tuple[tuple[str, object], ...] = ()
    trials: tuple[str, ...] = BOTH

    def __str__(self):
        return "-".join([*self[:4], *(f"{key}={value}" for key, value in self.flags)])


def cannot_start(gpu, family, recipe, layout):
    """SGLang has no layers for these."""
    return (
        (layout == "modelopt" and recipe.startswith(("fp8_channel", "fp8_block")))
        or (recipe == "mxfp8" and (layout == CT or gpu == "hopper"))
        or (recipe == "int8_w8a8" and family == MIXTURE)
    )


def refused(gpu, family, recipe, layout):
    """By SGLang's defaults, as its source has them."""
    mixture, hopper = family == MIXTURE, gpu == "hopper"
    causes = {
        "mxfp4": mixture and "passes over .*experts.w13_weight",
        "fp8_block": not hopper and "rounds its weights again.*fp8_block_ue8m0.*-backend triton",
        "fp8_block_ue8m0": (mixture or (hopper and layout == CT)) and "power-of-two scales",
        "fp8_kv": "have no KV scales",  # Qwen3's attention layers
        "nvfp4": hopper and "leaves its activations unquantized.*nvfp4_w4a16",
        **dict.fromkeys(
            ("nvfp4_w4a16", "nvfp4_experts"),
            mixture and not hopper and layout == "modelopt" and "--moe-runner-backend marlin",
        ),
    }
    return causes.get(recipe) or None


def flags(**options):
    return tuple(options.items())


def shipped(*key, **options):
    return Case(*key, refused(*key), **options)


NO_DEEPGEMM = flags(fp8_gemm_runner_backend="triton", moe_runner_backend="triton")
TRITON = flags(attention_backend="triton")
MARLIN = flags(moe_runner_backend="marlin")
FAILURES = (*BOTH, "interrupted", "memory", "from_another_client")
CAPTURES = ("kv_scales", "colocated", "peer_fails")
QUICK = [
    shipped("blackwell", MIXTURE, "int4_w4a16", CT, trials=(*FAILURES, "from_dummy_weights")),
    shipped("blackwell", MIXTURE, "nvfp4", "modelopt"),
    shipped("blackwell", DENSE, "fp8_block", "fp8", trials=(*BOTH, "requantized")),
    Case(
        "blackwell",
        "llama",
        "fp8_kv",
        "modelopt",
        None,
        TRITON,
        (*BOTH, *CAPTURES, "other_release"),
    ),
]
DEFAULTS = [
    shipped(gpu, family, recipe, layout)
    for gpu in ("hopper", "blackwell")
    for family in (DENSE, MIXTURE)
    for recipe, layouts in PACKED_LAYOUTS.items()
    for layout in layouts
    if family == MIXTURE or recipe != "nvfp4_experts"
]
OTHERS = [
    # The remedies that refusals name.
    Case(
        "blackwell", MIXTURE, "fp8_block", "fp8", flags=NO_DEEPGEMM, trials=(*BOTH, "requantized")
    ),
    Case("blackwell", MIXTURE, "fp8_block", CT, flags=NO_DEEPGEMM),
    Case(
        "blackwell",
        MIXTURE,
        "fp8_block_ue8m0",
        "fp8",
        flags=flags(moe_runner_backend="deep_gemm"),
        trials=(*BOTH, "requantized"),
    ),
    Case("blackwell", MIXTURE, "nvfp4_experts", "modelopt", flags=MARLIN),
    Case("hopper", "llama", "fp8_block", CT),
    # Other kernels, caches and families.
    Case(
        "blackwell",
        MIXTURE,
        "nvfp4",
        "modelopt",
        flags=flags(moe_runner_backend="flashinfer_cutlass"),
    ),
    Case("hopper", DENSE, "fp8", CT, "does not quantize K and V", flags(kv_cache_dtype="fp8_e4m3")),
    Case(
        "hopper", "llama", "fp8_kv", CT, "--kv-cache-dtype fp8_e4m3", flags(kv_cache_dtype="bf16")
    ),
    Case(
        "hopper", DENSE, "fp8_block", CT, "not quantize K and V", flags(kv_cache_dtype="fp8_e5m2")
    ),
    Case("hopper", MIXTURE, "int4 experts", CT),
    Case("blackwell", MIXTURE, "int4 experts", CT),
    Case("hopper", MIXTURE, "fp8_channel experts", CT),
    Case("blackwell", MIXTURE, "int4_w4a16", "folded"),
    Case("hopper", "llama", "fp8_block", "fp8", "passes over .*weight_scale_inv"),
    Case("blackwell", "llama", "mxfp8", "modelopt", "passes over .*weight_scale_inv"),
    Case("hopper", "llama", "fp8_kv", "fp8", trials=(*BOTH, "kv_scales")),
    Case("hopper", "llama", "fp8_kv", CT, trials=(*BOTH, "kv_scales")),
    Case("hopper", "qwen2_moe", "fp8_kv", CT, trials=(*BOTH, "kv_scales")),
    Case("hopper", "deepseek_v3", "fp8_block", "fp8"),
    Case("hopper", "deepseek_v3", "fp8_channel", CT, r"one scale.*'\*kv_b_proj\*', enable: false"),
    Case("hopper", "deepseek_v3", "fp8_channel but kv_b_proj", CT),
    Case("hopper", "deepseek_v3", "fp8", "fp8", "one scale"),
    Case(
        "hopper",
        MIXTURE,
        "nvfp4_w4a16",
        CT,
        flags=MARLIN,
        trials=(*FAILURES, "rebalanced"),
    ),
]
SLOW = [it for it in DEFAULTS if str(it) not in map(str, QUICK)] + OTHERS


def cases(wanted=lambda case: not cannot_start(*case[:4])):
    every = [(it, ()) for it in QUICK] + [(it, pytest.mark.slow) for it in SLOW]
    chosen = [pytest.param(it, marks=marks, id=str(it)) for it, marks in every if wanted(it)]
    return pytest.mark.parametrize("case", chosen)


def with_trial(name):
    return cases(lambda case: name in case.trials)


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="sglang-reload-")


@functools.cache
def models(family, recipe):
    sizes = SIZES | CHANGES.get(family, {})
    if recipe in OWN_RECIPES:
        first = by_modelopt(tiny(family, **sizes), OWN_RECIPES[recipe])
    else:
        first = quantized(recipe, family, **sizes)
    return first, changed(first)


@functools.cache
def saved(family, recipe, layout):
    """The plan, and the folders of two versions."""
    exports = [qexport.export_for_rollout(it, layout=layout) for it in models(family, recipe)]
    root = Path(scratch().name, f"{family}-{recipe}-{layout}")
    return exports[0].plan, [str(it.save(root / str(n))) for n, it in enumerate(exports)]


SELECTED = set()


@pytest.fixture(scope="module", autouse=True)
def note_the_selected_cases(request):
    ours = (it for it in request.session.items if it.path == request.path)
    SELECTED.update(it.callspec.params["case"] for it in ours)


@functools.cache
def run(gpu):
    """SGLang reads its GPU when it is imported, so each has a process of its own."""
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    jobs = {
        str(it): {"folders": saved(*it[1:4])[1], "options": dict(it.flags), "trials": it.trials}
        for it in SELECTED
        if it.gpu == gpu
    }
    (folder / "cases").write_text(json.dumps(jobs))
    command = [
        interpreter("sglang"),
        HERE / "programs/sglang_reload.py",
        folder,
        gpu,
        folder / "cases",
    ]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((folder / "result").read_text())


def found(case):
    return run(case.gpu)[str(case)]


def trial(case, name):
    outcome = found(case).get("cannot_start") or found(case)[name]
    assert "error" not in outcome, outcome["traceback"]
    return outcome["result"]


def refusal(check, case, *arguments):
    try:
        check(saved(*case[1:4])[0], *arguments)
    except UnsupportedError as error:
        return str(error)
    return None


@cases()
def test_each_update_equals_a_cold_load_where_the_graphs_read(case):
    result = trial(case, "updates")
    assert result["start"] == []
    if "passes over" in (case.refused or ""):
        name = plugin.read_answer([result["greeting"]]).workers[0].never_loaded
        assert name not in found(case)["changed"]
        assert "put nothing into" in result["raised"]
        return
    assert any(re.search(r"(proj|experts)\.(w13_)?weight", it) for it in found(case)["changed"])
    if case.family == "qwen2_moe":
        # A cold load of this family drops the KV scales. `test_kv_scales` has the reference.
        for paths in (*result["updates"], result["begun"], result["cancelled"]):
            paths[:] = [it for it in paths if not re.search(r"\.[kv]_scale(_float)?$", it)]
    assert result.get("raised") is None
    assert result["updates"] == [[], [], []]
    assert (result["begun"], result["cancelled"], result["draft"]) == ([], [], 0)


@cases()
def test_the_handshake_refuses_kernels_that_differ_from_the_trainer(case):
    assert plugin.read_answer([found(case)["no_greeting"]]).workers == []
    workers, why_absent = plugin.read_answer([trial(case, "updates")["greeting"]])
    assert (len(workers), why_absent) == (1, "")
    message = refusal(plugin.check, case, workers)
    assert re.search(case.refused, message or "") if case.refused else message is None


@cases()
def test_without_the_plugin_just_what_fails_is_refused(case):
    result, launch = trial(case, "without_plugin"), unaided.Launch(found(case)["info"], {})
    fails = "raised" in result or any(result["updates"])
    unknowable = case.recipe == "fp8_block_ue8m0"
    message = refusal(unaided.check, case, launch, "Install it")
    assert (message is not None) == bool(fails or case.refused or unknowable), (message, result)
    if message is None:
        assert result["draft"] > 0  # from disk, which is why that route is refused with a draft
        plan = saved(*case[1:4])[0]
        assert bool(result["begun"]) == unaided.begin_changes_layers(plan, launch)
        if case.layout == "folded":
            assert result["cancelled"] == []
        elif case.recipe == "nvfp4":
            assert any("weight_scale" in path for path in result["cancelled"])


@cases(lambda case: cannot_start(*case[:4]))
def test_what_sglang_has_no_layers_for(case):
    assert re.search("only|not support", found(case)["cannot_start"]["error"])


@with_trial("interrupted")
def test_a_failed_update_is_an_error_and_the_next_mends_it(case):
    result = trial(case, "interrupted")
    lacking, wrong, ended = result["errors"]
    assert "put nothing into model.layers.0.self_attn.o_proj.weight_packed" in lacking
    assert "[7, 7]" in wrong
    assert "[7, 7]" in ended
    assert result["mended"] == [[], [], []]


@with_trial("memory")
def test_a_reload_holds_one_layer_twice_at_most(case):
    sizes = trial(case, "memory")
    assert sizes["loaded"] < sizes["model"] / 20
    assert sizes["peak"] <= sizes["loaded"] + sizes["layer"] < sizes["model"] / 2
    assert sizes["after"] == 0


@with_trial("from_dummy_weights")
def test_a_server_started_from_dummy_weights(case):
    assert trial(case, "from_dummy_weights") == []


@with_trial("from_another_client")
def test_another_clients_update_is_left_to_sglang(case):
    assert trial(case, "from_another_client")["raised"] == trial(case, "without_plugin")["raised"]


@with_trial("rebalanced")
def test_experts_go_where_the_balancer_has_moved_them(case):
    expected, held = trial(case, "rebalanced")
    assert held == expected != []


@with_trial("requantized")
def test_deepgemm_changes_the_weights_of_just_what_is_refused(case):
    share = trial(case, "requantized")
    assert share > 0.5 if case.refused else share == 0


@with_trial("kv_scales")
def test_kv_scales(case):
    result = trial(case, "kv_scales")
    tensors = load_file(next(Path(saved(*case[1:4])[1][0]).glob("*.safetensors")))
    names = [next(it for it in tensors if it.endswith(end)) for end in (".k_scale", ".v_scale")]
    assert result["scales"] == [[tensors[name].item() for name in names]]
    # FlashAttention reads them from tensors. Any other backend's graphs hold them as constants.
    again = found(case)["info"]["attention_backend"] not in ("fa3", "fa4")
    assert result["captures"] == [0, again, again]


@with_trial("colocated")
def test_graphs_are_captured_again_only_once_the_cache_is_back(case):
    assert trial(case, "colocated") == [0, 0, 1, 1]


@with_trial("peer_fails")
def test_no_rank_captures_its_graphs_alone(case):
    result = trial(case, "peer_fails")
    assert result == {"errors": ["rank 1 is out of memory"] * 2, "captures": [0, 1]}


@with_trial("other_release")
def test_a_release_with_other_arguments_still_starts(case):
    assert trial(case, "other_release") == [{"added": 1}] * 4
