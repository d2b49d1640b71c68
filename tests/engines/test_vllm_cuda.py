"""vLLM's own GPU worker and layers, on the branches that they take on Hopper and on Blackwell.

Only compiled code has stand-ins, and no forward pass runs: see `programs/pretend_gpu.py`. A test
names its cases as parameters, and all of a session's cases share one process.
"""

import contextlib
import copy
import json
import os
import re
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import pytest
import torch
from safetensors.torch import load_file

import qexport
from qexport.engines.vllm.inferred import check_server
from qexport.layouts import fusion
from qexport.wire.checkpoint import PLAN_FILE, read_plan
from tests.support.engines.cases import changed, needs, needs_release
from tests.support.engines.pretend import (
    FAMILIES,
    SIZES,
    Case,
    model_of,
    run_cases,
    save_versions,
    server_info,
    versions,
)
from tests.support.engines.processes import LIBRARIES, on_test_bed, vllm_release
from tests.support.exports import (
    PACKED_LAYOUTS,
    by_modelopt,
    calibrate,
    quantized,
    trained_experts,
    trained_weights,
)
from tests.support.models import tiny

pytestmark = [
    *needs("vllm"),
    pytest.mark.skipif(not on_test_bed("vllm"), reason="the stand-ins are for the CPU's vLLM"),
]
slow = pytest.mark.slow

CT = "compressed-tensors"
ALLOWED = {"additional_config": {"qexport_allow_activation_mismatch": True}}
NO_DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "0"}
LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}
ALL_DEEP_GEMM = {
    "options": {"moe_backend": "deep_gemm"},
    "environment": {"VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"},
}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    tests = [it for it in request.session.items if it.module is request.module]
    tests = [it for it in tests if not any(mark.args[0] for mark in it.iter_markers("skipif"))]
    values = (value for test in tests for value in test.callspec.params.values())
    cases = dict.fromkeys(value for value in values if isinstance(value, Case))
    return run_cases(list(cases), tmp_path_factory.mktemp("cases"))


def cases(**named):
    return pytest.mark.parametrize(list(named), [list(named.values())], ids=[pytest.HIDDEN_PARAM])


def assert_exact(result, *kernels):
    """Every update went in, changed the model, and left it and its captured storage as cold."""
    problem = result.get("no_start") or result.get("failed") or result.get("refused")
    assert not problem, problem
    assert (result["updates"], result["moved"]) == (len(result["exports"]), True)
    assert result["differ"] == []
    # These numbers are tested apart: graphs capture them under FlashInfer alone.
    assert [it for it in result["stale"] if not re.search("_[kvq]_scale_float$", it)] == []
    assert set(kernels) <= set(result["kernels"])


def assert_exact_but_for_unused(result, *kernels):
    """Parameters that nothing loads or reads keep what they were made with."""
    unused = re.compile(r"input_(global_)?scale$|attn\.([qkv]|prob)_(scale|zero_point)$")
    assert_exact(
        result
        | {
            it: [n for n in result.get(it, ()) if not unused.search(n)]
            for it in ("differ", "stale")
        },
        *kernels,
    )


def assert_refused(result, pattern):
    """Before the pause."""
    assert re.search(pattern, result.get("refused", "")), result
    assert (result["updates"], result["untouched"]) == (0, True)


def remedied(gpu, recipe, layout, kind, **environment):
    """The options that qexport's refusals ask for, and leave to differ where there are none."""
    options = {}
    if recipe == "fp8_block":
        environment |= NO_DEEP_GEMM
    if recipe == "fp8_kv" and layout != "folded":
        options = {
            "enforce_eager": True,
            "kv_cache_dtype": "fp8_e4m3" if layout == "fp8" else "auto",
        }
    if (recipe, gpu) in (("mxfp4", "blackwell"), ("nvfp4", "hopper"), ("mxfp8", "hopper")):
        options = ALLOWED
    # vLLM cannot apply quantizers inside fused experts, and says so as it starts.
    attributes = {"keep_attrs": False} if (layout, kind) == ("folded", "mixture") else {}
    return Case(gpu, versions(recipe, layout, kind, 3, **attributes), options, environment)


# One of each family of kernels, and each that a reload once got wrong. The rest are slow.
QUICK = {
    ("hopper", "fp8", CT, "mixture"): ("CutlassFP8ScaledMMLinearKernel", "FlashInferExperts"),
    ("hopper", "int4_w4a16", CT, "mixture"): ("MarlinLinearKernel", "MarlinExperts"),
    ("blackwell", "fp8_block_ue8m0", "fp8", "mixture"): (
        "DeepGemmFp8BlockScaledMMKernel",
        "TrtLlmFp8ExpertsModular",
    ),
    ("blackwell", "nvfp4", "modelopt", "mixture"): (
        "FlashInferCuteDslNvFp4LinearKernel",
        "TrtLlmNvFp4ExpertsModular",
    ),
}


def every_case():
    for recipe, layouts in PACKED_LAYOUTS.items():
        for layout in ("folded", *layouts):
            for kind in FAMILIES if recipe != "nvfp4_experts" else ["mixture"]:
                if (layout, kind) == ("modelopt", "mixture") and re.match("fp8_[bc]", recipe):
                    continue  # vLLM has no such experts, and the export says so
                for gpu in ("hopper", "blackwell"):
                    key = (gpu, recipe, layout, kind)
                    marks = () if key in QUICK else slow
                    yield pytest.param(key, remedied(*key), id="-".join(key), marks=marks)
                    if layout != "folded" and kind == "mixture":
                        marks = () if key == ("hopper", "fp8", CT, kind) else slow
                        name = "-".join((*key, "layerwise"))
                        yield pytest.param(key, remedied(*key, **LAYERWISE), id=name, marks=marks)


@pytest.mark.parametrize(("key", "case"), list(every_case()))
def test_three_updates_equal_cold_loads(key, case, results):
    if key[1:3] == ("mxfp8", "modelopt"):
        needs_release(0, 25)
    if key[1:] == ("int8_w8a8", CT, "mixture") and vllm_release() < (0, 35):
        assert_refused(results[case], "experts.*int8.*unquantized in vLLM.*0.35 or later")
        return
    has_unused_scales = key[1] in ("nvfp4_w4a16", "nvfp4_experts") and case.environment
    check = assert_exact_but_for_unused if has_unused_scales else assert_exact
    check(results[case], *QUICK.get(key, ()))
    assert results[case]["asked"] == 1
    assert not any("not checked" in note for note in results[case]["notes"])


def without_remedies():
    for recipe, layouts in PACKED_LAYOUTS.items():
        if recipe != "fp8_kv":  # with the plugin, FlashInfer takes new scales
            for gpu in ("hopper", "blackwell"):
                case = Case(gpu, versions(recipe, layouts[0], "mixture", 3))
                yield pytest.param(f"{gpu}-{recipe}", case, id=f"{gpu}-{recipe}")


REFUSED_BY_DEFAULT = {
    *("hopper-fp8_block", "hopper-nvfp4", "hopper-mxfp8"),
    *("blackwell-fp8_block", "blackwell-mxfp4"),
}


@slow
@pytest.mark.parametrize(("name", "case"), list(without_remedies()))
def test_a_default_vllm_is_judged_alike_with_the_plugin_and_without(name, case, results):
    needs_release(0, 30)
    result, refused = results[case], name in REFUSED_BY_DEFAULT
    assert ("refused" in result) == refused
    with pytest.raises(qexport.UnsupportedError) if refused else contextlib.nullcontext():
        notes = check_server(read_plan(Path(result["exports"][0])), server_info(case.gpu))
        assert bool(notes) == bool(result["notes"])


HUMMING = Path(os.environ.get("TESTBED_HUMMING", LIBRARIES))
has_humming = pytest.mark.skipif(
    not (HUMMING / "humming").is_dir() or not on_test_bed("vllm") or vllm_release() < (0, 35),
    reason="Humming comes with the CPU's vLLM 0.35; run `make engines`",
)


def on_humming(recipe, layout=CT, options=None, **more):
    save = versions(recipe, layout, "mixture", 3) if isinstance(recipe, str) else recipe
    return Case("hopper", save, options or {}, humming=str(HUMMING), **more)


def a_code_of_minus_8(folder):
    """The second version has outgrown its amax."""
    first = model_of("int4_w4a16", "mixture")
    return save_versions([first, changed(first, quantized=False)], folder, layout=CT)


DUMMY = {"load_format": "dummy"}


@has_humming
@cases(kept=on_humming(a_code_of_minus_8), recoded=on_humming(a_code_of_minus_8, tweak="recodes"))
def test_humming_keeps_the_kernel_that_graphs_captured(kept, recoded, results):
    assert_exact(results[kept], "HummingLinearKernel", "HummingIndexedExperts")
    assert re.search("Humming needs another kernel.*marlin", results[recoded]["refused"])


@slow
@has_humming
@pytest.mark.parametrize(
    "case",
    [
        on_humming("int4_w4a16"),
        on_humming("int4_w4a16", start=DUMMY),
        on_humming("int4_awq"),
        *(
            on_humming(it, layout)
            for it in ("nvfp4_w4a16", "nvfp4_experts")
            for layout in (CT, "modelopt")
        ),
        *(
            on_humming(it, layout, ALLOWED)
            for it in ("nvfp4", "mxfp8")
            for layout in (CT, "modelopt")
        ),
        on_humming("mxfp4", CT, ALLOWED),
    ],
)
def test_updates_on_humming_equal_cold_loads(case, results):
    assert_exact_but_for_unused(results[case])
    assert "Humming" in " ".join(results[case]["kernels"])


BOTH_MARLIN = {"linear_backend": "marlin", "moe_backend": "marlin"}


@slow
@has_humming
@cases(
    fp8_inputs=on_humming("mxfp4"),
    plain_inputs=on_humming("mxfp4", CT, {"linear_backend": "marlin"}),
    dummy=on_humming("nvfp4_w4a16", start=DUMMY),
    marlin=on_humming("nvfp4_w4a16", CT, BOTH_MARLIN, start=DUMMY),
)
def test_what_humming_would_change_is_refused(fp8_inputs, plain_inputs, dummy, marlin, results):
    assert_refused(results[fp8_inputs], r"fp8 per row in vLLM \(Humming.*--linear-backend marlin")
    assert_exact(results[plain_inputs], "MarlinMxFp4LinearKernel")
    assert_refused(results[dummy], "Humming.*dummy weights.*--moe-backend marlin")
    assert_exact_but_for_unused(results[marlin], "MarlinExperts")


def groups_of_128(folder):
    model = by_modelopt(tiny("qwen3_moe", **SIZES), "INT4_BLOCKWISE_WEIGHT_ONLY_CFG")
    return save_versions([model, changed(model)], folder, layout=CT)


def ragged(recipe, layout):
    def save(folder):
        model = quantized(recipe, "qwen3_moe", **SIZES, moe_intermediate_size=160)
        return save_versions([model, changed(model)], folder, layout=layout)

    return save


def backend(gpu, recipe, layout, name, **options):
    save = versions(recipe, layout, "mixture", 3)
    return Case(
        gpu,
        save,
        {"linear_backend": name, "moe_backend": name, **options},
        {"VLLM_TEST_FORCE_FP8_MARLIN": "1"},
    )


@slow
@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (Case("hopper", groups_of_128), "MacheteLinearKernel"),
        (
            Case("hopper", versions("fp8_block_ue8m0", CT, "mixture", 3), **ALL_DEEP_GEMM),
            "DeepGemm",
        ),
        (
            Case("blackwell", versions("fp8_block_ue8m0", CT, "mixture", 3), **ALL_DEEP_GEMM),
            "DeepGemm",
        ),
        (backend("blackwell", "nvfp4", CT, "cutlass"), "CutlassExpertsFp4"),
        (backend("blackwell", "nvfp4", CT, "flashinfer_cutlass"), "FlashInferExperts"),
        (backend("blackwell", "nvfp4", "modelopt", "flashinfer_trtllm"), "FlashInferTrtllmNvFp4"),
        (Case("ampere", versions("fp8", CT, "mixture", 3), ALLOWED), "MarlinFP8"),
        (backend("hopper", "fp8_block", "fp8", "marlin", **ALLOWED), "MarlinFP8"),
        (Case("blackwell", ragged("nvfp4", "modelopt")), "NvFp4"),
        (Case("blackwell", ragged("nvfp4", "modelopt"), environment=LAYERWISE), "NvFp4"),
        (Case("hopper", ragged("nvfp4_w4a16", CT)), "MarlinExperts"),
        (Case("blackwell", ragged("fp8", CT)), "FlashInferFP8"),
    ],
)
def test_other_kernels_and_padded_layers(case, kernel, results):
    if kernel == "NvFp4":  # 0.24 does not start from such experts
        needs_release(0, 35)
    assert_exact(results[case])
    assert kernel in " ".join(results[case]["kernels"])


@cases(
    case=Case("hopper", versions("fp8", "modelopt", "mixture"), {}, LAYERWISE, tweak="reads_values")
)
def test_a_model_that_does_not_tell_where_tensors_go_is_updated_with_a_note(case, results):
    assert_exact(results[case])
    assert "not checked against the plan (RuntimeError: needs real" in results[case]["notes"][0]


@cases(
    block=Case("hopper", versions("fp8_block", "fp8", "mixture"), tweak="reads_values"),
    mxfp4=Case("blackwell", versions("mxfp4", CT, "dense"), tweak="reads_values"),
)
def test_the_kernels_of_such_a_model_are_checked_all_the_same(block, mxfp4, results):
    assert_refused(results[block], "qkv_proj on DeepGEMM")
    assert_refused(results[mxfp4], "qkv_proj are unquantized in the trainer")


def block_values(model):
    """The trainer's weights, joined as vLLM joins them."""
    trained = {
        name[15:-7]: it for name, it in (trained_weights(model) | trained_experts(model)).items()
    }

    def joined(*names):
        return torch.cat([trained[name] for name in names]).float()

    def stacked(*leaves):
        return torch.stack([joined(*(f"mlp.experts.{e}.{it}" for it in leaves)) for e in range(4)])

    return {
        "self_attn.qkv_proj.weight": joined(*(f"self_attn.{it}_proj" for it in "qkv")),
        "self_attn.o_proj.weight": joined("self_attn.o_proj"),
        "mlp.experts.w13_weight": stacked("gate_proj", "up_proj"),
        "mlp.experts.w2_weight": stacked("down_proj"),
    }


def equal_to_the_trainer(result, model):
    held = load_file(Path(result["exports"][0], "values.safetensors"))
    # The trainer multiplies in bf16, which holds a power of two times a code exactly.
    held = {name.removeprefix("model.layers.0."): it.bfloat16() for name, it in held.items()}
    return [torch.equal(held[name].float(), it) for name, it in block_values(model).items()]


@cases(
    powers=Case(
        "hopper",
        versions("fp8_block_ue8m0", "fp8", "mixture"),
        **ALL_DEEP_GEMM,
        look="block_values",
    ),
    plain=Case(
        "hopper", versions("fp8_block", "fp8", "mixture"), **ALL_DEEP_GEMM, look="block_values"
    ),
    without=Case(
        "hopper",
        versions("fp8_block", CT, "mixture"),
        environment=NO_DEEP_GEMM,
        look="block_values",
    ),
)
def test_deep_gemm_keeps_scales_that_are_powers_of_two_and_no_others(
    powers, plain, without, results
):
    assert_exact(results[powers], "DeepGemmFp8BlockScaledMMKernel", "TritonOrDeepGemmExperts")
    assert all(equal_to_the_trainer(results[powers], model_of("fp8_block_ue8m0", "mixture")))

    assert_refused(results[plain], "q_proj on DeepGEMM.*fp8_block_ue8m0.*VLLM_USE_DEEP_GEMM=0")
    assert not any(equal_to_the_trainer(results[plain], model_of("fp8_block", "mixture")))

    assert_exact(results[without])
    assert all(equal_to_the_trainer(results[without], model_of("fp8_block", "mixture")))
    assert results[powers]["notes"] == results[without]["notes"] == []


def block_experts(**options):
    return Case(
        "hopper", versions("fp8_block", CT, "mixture"), {"linear_backend": "cutlass", **options}
    )


@cases(
    experts=block_experts(moe_backend="deep_gemm"),
    triton=block_experts(),
    small_batches=Case("hopper", versions("fp8_block_ue8m0", CT, "dense")),
    off=Case("blackwell", versions("fp8_block_ue8m0", CT, "dense"), environment=NO_DEEP_GEMM),
)
def test_each_layer_is_asked_how_it_rounds_scales(experts, triton, small_batches, off, results):
    assert_refused(results[experts], r"experts\.0\.gate_proj on DeepGEMM")
    assert re.search(r"experts\S+ activations to powers.*GEMM=0", results[triton]["notes"][0])
    for case in (small_batches, off):
        assert re.search("does not always round.*q_proj.*FLASHINFER=0", results[case]["notes"][0])


def mxfp4_inputs_too(folder):
    model = by_modelopt(tiny("qwen3_moe", **SIZES), "MXFP4_DEFAULT_CFG")
    return save_versions([model, changed(model)], folder, layout=CT)


MARLIN = {"linear_backend": "marlin"}


@cases(
    dense=Case("blackwell", versions("mxfp4", CT, "dense")),
    marlin=Case("blackwell", versions("mxfp4", CT, "dense"), MARLIN),
    experts=Case(
        "blackwell", versions("mxfp4", CT, "mixture"), {**MARLIN, "moe_backend": "marlin"}
    ),
    both=Case("blackwell", mxfp4_inputs_too),
)
def test_mxfp4_on_blackwell(dense, marlin, experts, both, results):
    assert_refused(results[dense], "q_proj are unquantized in the trainer.*--linear-backend marlin")
    assert_exact(results[marlin], "MarlinMxFp4LinearKernel")
    assert_refused(results[experts], r"experts\S+ are unquantized.*Quantize their inputs to MXFP4")
    assert_exact(results[both], "CutlassExpertsMxfp4")


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        (Case("hopper", versions("nvfp4", "modelopt", "dense")), "nvfp4_w4a16"),
        (Case("hopper", versions("mxfp8", CT, "dense")), "Blackwell"),
        (Case("ampere", versions("fp8", CT, "mixture", 3)), "a GPU that has that format"),
        (
            Case(
                "blackwell", versions("nvfp4", "modelopt", "mixture", 3), {"moe_backend": "marlin"}
            ),
            "without options",
        ),
    ],
)
def test_a_kernel_that_falls_back_to_weights_alone_is_refused(case, remedy, results):
    assert_refused(results[case], rf"and unquantized in vLLM \(Marlin.*{remedy}")


@cases(case=Case("hopper", versions("nvfp4", "modelopt", "dense"), ALLOWED))
def test_other_activations_may_be_accepted(case, results):
    assert_exact(results[case], "MarlinNvFp4LinearKernel")
    assert "unquantized in vLLM" in results[case]["notes"][0]


@cases(case=Case("hopper", versions("fp8", CT, "mixture", 3), tweak="balanced"))
def test_expert_load_balancing_is_refused(case, results):
    assert_refused(results[case], "without --enable-eplb")


KV = versions("fp8_kv", CT, "dense")


def same_kv_scales(folder):
    first = model_of("fp8_kv", "dense")
    second = changed(first, quantized=False)
    qexport.recalibrate(second)
    return save_versions([first, second], folder, layout=CT)


FULL = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


@cases(
    outside=Case("blackwell", KV, FULL, tweak="has_served"),
    inside=Case("blackwell", KV, FULL),
    dummy=Case("blackwell", KV, FULL, start={"load_format": "dummy"}),
    same=Case("blackwell", same_kv_scales, FULL),
    triton=Case("blackwell", KV, {**FULL, "attention_backend": "TRITON_ATTN"}),
)
def test_flashinfer_reads_the_cache_with_the_new_scales(
    outside, inside, dummy, same, triton, results
):
    # A cold load has no products of the scales yet, so equal ones have been dropped.
    assert results[outside]["differ"] == []
    assert {it.rpartition(".")[2] for it in results[outside]["stale"]} >= {
        "bmm1_scale",
        "bmm2_scale",
    }
    assert re.search(
        r"CUDA graphs.*changes those of \S+attn.*PIECEWISE", results[inside]["refused"]
    )
    assert_refused(results[dummy], "CUDA graphs.*dummy.*TRITON_ATTN")
    assert_exact(results[same], "FlashInferImpl")
    assert results[same]["stale"] == []
    assert "will be refused" in results[same]["notes"][-1]
    assert_exact(results[triton], "TritonAttentionImpl")


@cases(
    plain=Case("hopper", versions("fp8_kv", "fp8", "dense")),
    flagged=Case("hopper", versions("fp8_kv", "fp8", "dense"), {"kv_cache_dtype": "fp8_e4m3"}),
    unasked=Case("hopper", versions("fp8", CT, "mixture", 3), {"kv_cache_dtype": "fp8"}),
)
def test_the_kv_cache_must_be_as_the_trainer_quantized_it(plain, flagged, unasked, results):
    assert_refused(results[plain], "--kv-cache-dtype fp8_e4m3")
    assert_exact(results[flagged])
    assert "scales to 16 bits" in results[flagged]["notes"][0]
    assert_refused(results[unasked], "KV cache is fp8.*--kv-cache-dtype auto")


def unknown_fusion(declared):
    """As for a family that the table lacks: vLLM fuses gate and up, and the trainer is not told."""

    def save(folder):
        with mock.patch.dict(fusion._FUSED_NAME, gate_proj="gate_proj", up_proj="up_proj"):
            model = qexport.quantize(tiny("qwen3", **SIZES), "nvfp4", calibration=calibrate)
            if declared:
                model.config.qexport_fused = [["gate_proj", "up_proj"]]
                qexport.recalibrate(model)
            return save_versions([model, changed(model)], folder, layout="modelopt")

    return save


@cases(apart=Case("blackwell", unknown_fusion(False)), told=Case("blackwell", unknown_fusion(True)))
def test_layers_that_the_engine_fuses_must_share_their_scale(apart, told, results):
    remedy = re.escape('qexport_fused = [["gate_proj", "up_proj"]]')
    assert_refused(results[apart], rf"one scale for \S+gate_proj and \S+up_proj.*{remedy}")
    assert_exact(results[told])


def with_more(change):
    """The engine starts from a checkpoint that has no plan, and the update has one tensor more."""

    def save(folder):
        first = tiny("qwen3", **SIZES)
        second = copy.deepcopy(first)
        change(second.model.layers[0].mlp)
        folders = save_versions([first, second], folder)
        (folders[0] / PLAN_FILE).unlink()
        return folders

    return save


def a_layer(mlp):
    mlp.probe = torch.nn.Linear(256, 8, bias=False, dtype=torch.bfloat16)


def a_bias(mlp):
    mlp.down_proj.bias = torch.nn.Parameter(torch.ones(256, dtype=torch.bfloat16))


def plain_outputs_left_out(folder):
    rules = [{"quantizer_name": f"*{it}_proj.*", "enable": False} for it in ("o", "down")]
    model = by_modelopt(tiny("qwen3", **SIZES), "FP8_DEFAULT_CFG", *rules)
    qexport.recalibrate(model)
    return save_versions([model, changed(model)], folder, layout=CT)


@cases(
    layer=Case("hopper", with_more(a_layer)),
    bias=Case("hopper", with_more(a_bias)),
    packed=Case(
        "hopper",
        versions("fp8", CT, "dense"),
        start={"load_format": "dummy"},
        tweak="plain_outputs",
    ),
    skipped=Case("hopper", plain_outputs_left_out, tweak="plain_outputs"),
)
def test_a_tensor_without_a_parameter_is_refused(layer, bias, packed, skipped, results):
    if vllm_release() < (0, 35):  # its loader passes over what it does not know
        assert re.search(r"does not load \S+mlp\.probe\.weight", results[layer]["notes"][0])
    else:
        assert_refused(results[layer], r"no parameter for \S+mlp\.probe\.weight")
    assert_refused(results[bias], r"no parameter for \S+down_proj\.bias")
    assert_refused(results[packed], r"keeps \S+o_proj in 16 bits.*enable: false")
    assert_exact(results[skipped])


def with_a_copy_of_the_head(tied):
    """The engine starts from a tied checkpoint that holds its head too, as Qwen3-0.6B's does."""

    def save(folder):
        first, second = tiny("qwen3", **SIZES), tiny("qwen3", **SIZES, tie_word_embeddings=tied)
        first.lm_head.weight.data.copy_(first.model.embed_tokens.weight)
        folders = save_versions([first, changed(second, quantized=False)], folder)
        config = json.loads((folders[0] / "config.json").read_text())
        (folders[0] / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
        (folders[0] / PLAN_FILE).unlink()
        return folders

    return save


@cases(
    tied=Case("hopper", with_a_copy_of_the_head(True)),
    untied=Case("hopper", with_a_copy_of_the_head(False)),
)
def test_a_head_that_vllm_has_tied_again_counts_as_tied(tied, untied, results):
    assert (results[tied].get("refused"), results[tied]["updates"]) == (None, 1), results[tied]
    assert (results[tied]["moved"], results[tied]["differ"]) == (True, [])
    assert_refused(results[untied], "tie_word_embeddings")


def family(name, recipe, **changes):
    def save(folder):
        model = quantized(recipe, name, **changes)
        return save_versions([model, changed(model)], folder, layout=CT)

    return Case("hopper", save, {"enforce_eager": True})


@slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(family("llama", "fp8", tie_word_embeddings=True), id="tied"),
        pytest.param(family("qwen2", "int4_w4a16"), id="biases"),
        pytest.param(family("mixtral", "fp8"), id="mixtral"),
        pytest.param(family("gemma3_text", "fp8_channel", head_dim=64), id="gemma3"),
        pytest.param(family("phi3", "fp8", pad_token_id=0), id="phi3"),
    ],
)
def test_other_families_answer_and_are_updated(case, results):
    assert_exact(results[case])
    assert results[case]["notes"] == []


def mla(layout, plain="", **environment):
    def save(folder):
        sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        model = quantized("fp8", "deepseek_v3", kv_lora_rank=512, topk_method="noaux_tc", **sizes)
        mtq.disable_quantizer(model, plain)
        return save_versions([model, changed(model)], folder, layout=layout)

    return Case("hopper", save, {"enforce_eager": True}, environment=environment)


@slow
@cases(static=mla("fp8"), remedy=mla(CT, "*kv_b_proj*"), plain=mla("fp8", VLLM_USE_DEEP_GEMM="0"))
def test_mla_is_updated_unless_kv_b_proj_has_a_static_input_scale(static, remedy, plain, results):
    needs_release(0, 35)  # 0.24 allocates on a GPU as it imports those backends
    assert_refused(results[static], "kv_b_proj multiplied by what its static input scale")
    assert_exact(results[plain])
    assert "kv_b_proj without its activation quantizer" in results[plain]["notes"][-1]
    assert_exact(results[remedy])
    (note,) = results[remedy]["notes"]
    assert "mlp.gate.weight to 16 bits" in note
