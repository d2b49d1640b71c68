"""Every recipe and layout that vLLM runs on a CPU: A, B, A equals cold loads of A and B."""

import contextlib
import functools
import json

import modelopt.torch.quantization as mtq
import pytest
import torch

import qexport
from tests.support.engines import held_vllm
from tests.support.engines.cases import (
    SMALL_BUCKETS,
    changed,
    distance,
    needs,
    needs_release,
    trainer_logprobs,
)
from tests.support.engines.processes import on_test_bed, run_program, vllm_release
from tests.support.engines.servers import PROMPT, VLLM_OPTIONS
from tests.support.exports import PACKED_LAYOUTS, calibrate, quantized, rule
from tests.support.models import smollm, tiny
from tests.support.sweeps import slow_but

pytestmark = needs("vllm")

NO_CPU_KERNEL = {"nvfp4_w4a16", "nvfp4_experts", "fp8_kv"}
DEEP_GEMM = {"linear_backend": "deep_gemm"}  # on a CPU, a stand-in that rounds as it does
CASES = [
    (recipe, layout)
    for recipe, layouts in PACKED_LAYOUTS.items()
    for layout in ("folded", *(() if recipe in NO_CPU_KERNEL else layouts))
]


@functools.lru_cache(1)
def versions(recipe):
    if recipe == "nvfp4_experts":
        model = quantized(recipe, "qwen3_moe")
    elif recipe.startswith("fp8_block"):  # SmolLM2's 576 columns do not divide into blocks of 128
        model = quantized(recipe, num_key_value_heads=4)
    else:
        model = qexport.quantize(smollm(layers=2), recipe, calibration=calibrate)
    return model, changed(model)


@contextlib.contextmanager
def cold_loads(exports, folder, **options):
    """An engine started from each export. They start side by side."""
    saved = [export.save(folder / str(index)) for index, export in enumerate(exports)]
    engines = [held_vllm(path, **options) for path in saved]
    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.callback(engine.stop)
        yield [stack.enter_context(engine) for engine in engines]


# Each format once, and each layout.
QUICK = [
    ("fp8", "folded"),
    ("fp8", "fp8"),
    ("fp8_channel", "compressed-tensors"),
    ("fp8_block", "modelopt"),
    ("fp8_block_ue8m0", "fp8"),
    ("fp8_kv", "folded"),
    ("int8_w8a8", "compressed-tensors"),
    ("int4_w4a16", "compressed-tensors"),
    ("int4_awq", "folded"),
    ("nvfp4", "modelopt"),
    ("nvfp4_experts", "folded"),
    ("mxfp4", "compressed-tensors"),
    ("mxfp8", "modelopt"),
]


@pytest.mark.parametrize(("recipe", "layout"), slow_but(CASES, *QUICK))
def test_updates_equal_cold_loads_and_follow_the_trainer(recipe, layout, tmp_path):
    if (recipe, layout) == ("int8_w8a8", "compressed-tensors"):
        needs_release(0, 35)
    if (recipe, layout) == ("mxfp8", "modelopt"):
        needs_release(0, 25)
    models = versions(recipe)
    exports = [qexport.export_for_rollout(model, layout=layout) for model in models]
    options = DEEP_GEMM if recipe == "fp8_block_ue8m0" else {}
    with (
        cold_loads(exports, tmp_path, **options) as engines,
        qexport.connect("vllm", engines[0]) as sender,
    ):
        cold = [engine.logprobs(PROMPT) for engine in engines]
        for which in (0, 1, 0):
            exports[which].send(sender, bucket_size=SMALL_BUCKETS)
            assert engines[0].logprobs(PROMPT) == cold[which]
        assert engines[0].version == "3"
    trained = [trainer_logprobs(model) for model in models]
    apart = distance(*trained)
    assert distance(cold[0], trained[0]) < apart / 3
    assert distance(cold[1], trained[1]) < apart / 3


def test_block_scales_that_deep_gemm_would_round_are_refused(tmp_path):
    if not on_test_bed("vllm"):
        pytest.skip("only some GPUs have DeepGEMM")
    export = qexport.export_for_rollout(versions("fp8_block")[0], layout="fp8")
    with cold_loads([export], tmp_path, **DEEP_GEMM) as (engine,):
        cold = engine.logprobs(PROMPT)
        with (
            qexport.connect("vllm", engine) as sender,
            pytest.raises(qexport.UnsupportedError, match=r"fp8_block_ue8m0.*DEEP_GEMM=0"),
        ):
            export.send(sender)
        assert engine.logprobs(PROMPT) == cold


def test_a_format_that_would_be_wrong_after_an_update_is_refused_at_connect(tmp_path):
    if not on_test_bed("vllm") or vllm_release() >= (0, 34):
        pytest.skip("only an older vLLM's CPU kernel is at fault")
    export = qexport.export_for_rollout(quantized("int8_w8a8"), layout="compressed-tensors")
    with cold_loads([export], tmp_path) as (engine,):
        with pytest.raises(qexport.UnsupportedError, match=r"INT8.*Use vLLM 0\.35 or later"):
            qexport.connect("vllm", engine)
        assert all(torch.tensor(engine.logprobs(PROMPT)).isfinite())


def two_formats():
    """FP8 per channel in the attention, and FP8 per tensor in the MLP."""
    per_token = {"type": "dynamic", "block_sizes": {-1: None}}
    rules = [
        rule("*"),
        rule("*attn*proj.weight_quantizer", num_bits=(4, 3), axis=0),
        rule("*attn*proj.input_quantizer", num_bits=(4, 3), **per_token),
        rule("*mlp*weight_quantizer", num_bits=(4, 3), axis=None),
        rule("*mlp*input_quantizer", num_bits=(4, 3), axis=None),
    ]
    return qexport.quantize(tiny(), {"quant_cfg": rules, "algorithm": "max"}, calibration=calibrate)


def test_an_older_vllm_names_the_release_that_takes_a_layout(tmp_path):
    if vllm_release() >= (0, 25):
        pytest.skip("this vLLM is not that old")
    mixed = qexport.export_for_rollout(two_formats(), layout="modelopt")
    mxfp8 = qexport.export_for_rollout(quantized("mxfp8"), layout="modelopt")
    fp8 = qexport.export_for_rollout(quantized("fp8"), layout="modelopt")
    with cold_loads([fp8], tmp_path) as (engine,), qexport.connect("vllm", engine) as sender:
        for export, release in ((mxfp8, "0.25"), (mixed, "0.30")):
            with pytest.raises(qexport.UnsupportedError, match=f"Use vLLM {release} or later"):
                export.send(sender)
    with (
        cold_loads([mixed], tmp_path / "mixed", load_format="dummy") as (engine,),
        pytest.raises(qexport.UnsupportedError, match=r"beside other formats.*Use vLLM 0\.30"),
    ):
        qexport.connect("vllm", engine)


def test_experts_that_a_failed_update_left_half_loaded(tmp_path):
    a = quantized("int4_w4a16", "qwen3_moe")
    exports = [qexport.export_for_rollout(model) for model in (a, changed(a))]
    with cold_loads(exports[:1], tmp_path) as (engine,), qexport.connect("vllm", engine) as sender:
        cold = engine.logprobs(PROMPT)
        sender.begin(exports[1].plan, 1)
        for bucket in exports[1].buckets(1):
            sender.send(bucket)
            if ".experts.2." in bucket.entries[0]["name"]:
                break
        sender.abort(KeyboardInterrupt())
        exports[0].send(sender, bucket_size=SMALL_BUCKETS)
        assert engine.logprobs(PROMPT) == cold


@pytest.mark.parametrize(
    ("recipe", "layout"), [("int4_w4a16", "compressed-tensors"), ("fp8", "modelopt")]
)
def test_an_engine_started_from_dummy_weights_serves_what_a_cold_load_does(
    recipe, layout, tmp_path
):
    export = qexport.export_for_rollout(quantized(recipe), layout=layout)
    with (
        cold_loads([export], tmp_path / "cold") as (cold,),
        cold_loads([export], tmp_path / "dummy", load_format="dummy") as (engine,),
        qexport.connect("vllm", engine) as sender,
    ):
        assert engine.logprobs(PROMPT) != cold.logprobs(PROMPT)
        for _ in range(2):
            export.send(sender, bucket_size=SMALL_BUCKETS)
            assert engine.logprobs(PROMPT) == cold.logprobs(PROMPT)


@pytest.mark.parametrize("flags", [(), ("--no-g-idx",)], ids=["g_idx", "no_g_idx"])
def test_what_a_layerwise_reload_from_dummy_weights_gets_wrong_by_itself(flags, tmp_path):
    if not on_test_bed("vllm") or vllm_release() != (0, 24):
        pytest.skip("it replaces kernels of vLLM 0.24")
    # With so many experts, their shapes have more elements than the last one's scales.
    model = quantized("int4_w4a16", "qwen3_moe", num_experts=288, num_hidden_layers=1)
    saved = qexport.export_for_rollout(model, layout="compressed-tensors").save(tmp_path)
    arguments = json.dumps({**VLLM_OPTIONS, "model": str(saved)})
    found = run_program("vllm", "dummy_start", arguments, saved, *flags)
    assert found["scales"] == [1.0] * 4
    assert found["constant"] == list(range(64))
    assert found["waiting"] == []
    assert found["captured"] == pytest.approx(found["sent"])


def own_amax():
    """K and V are quantized too, and one of three fused layers has another amax."""
    model = quantized("fp8_kv", dtype=torch.float32)
    model.model.layers[0].self_attn.k_proj.input_quantizer.amax /= 8
    return model


def svdquant():
    """Pre-quant scales, low-rank terms, and a dynamic amax that spans both ranks' columns."""
    rules = [
        rule("*"),
        rule("*proj.weight_quantizer", num_bits=4, block_sizes={-1: 32}),
        rule("*proj.input_quantizer", num_bits=(4, 3), axis=None),
    ]
    config = {"quant_cfg": rules, "algorithm": {"method": "svdquant", "lowrank": 8}}
    model = mtq.quantize(tiny(dtype=torch.float32, num_key_value_heads=1), config, calibrate)
    quantizer = model.model.layers[0].mlp.down_proj.input_quantizer
    quantizer.reset_amax()
    quantizer._dynamic = True
    return model


@pytest.mark.parametrize(("make", "ranks"), [(own_amax, 1), (svdquant, 2)])
def test_activations_are_quantized_as_in_the_trainer(make, ranks, tmp_path):
    model = make()
    export = qexport.export_for_rollout(model)
    with cold_loads([export], tmp_path, tensor_parallel_size=ranks) as (engine,):
        cold, trained = engine.logprobs(PROMPT), trainer_logprobs(model)
        for name, buffer in model.named_buffers():
            if name.endswith(("input_quantizer._amax", "_pre_quant_scale", "_lora_b")):
                buffer *= 0.75
        with qexport.connect("vllm", engine) as sender:
            export.send(sender, bucket_size=SMALL_BUCKETS)
        updated, retrained = engine.logprobs(PROMPT), trainer_logprobs(model)

    mtq.disable_quantizer(model, lambda name: "weight_quantizer" not in name)
    unquantized = distance(trainer_logprobs(model), retrained)
    assert distance(cold, trained) < unquantized / 5
    assert distance(updated, retrained) < unquantized / 5


def test_quantizers_inside_fused_experts_stop_the_start(tmp_path):
    export = qexport.export_for_rollout(quantized("fp8", "qwen3_moe"))
    with pytest.raises(RuntimeError, match=r"cannot apply the quantizer of \S+experts.*keep_attrs"):
        held_vllm(export.save(tmp_path)).__enter__()
