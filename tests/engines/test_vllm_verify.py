"""`verify(engine)` reads what vLLM's layers multiply by, and changes nothing."""

import json

import pytest

import qexport
from qexport.cli import main
from qexport.worker.vllm import WORKER_METHOD
from tests.engines.test_vllm_formats import CASES, versions
from tests.support.engines import held_vllm, serve_vllm
from tests.support.engines.cases import changed, needs, needs_release, packed_for_two_workers
from tests.support.engines.processes import on_test_bed, vllm_release
from tests.support.engines.readings import cuda_readings
from tests.support.engines.servers import PROMPT, VLLM_OPTIONS, Vllm, _flags
from tests.support.exports import quantized
from tests.support.models import tiny

pytestmark = needs("vllm")

CT = "compressed-tensors"
PLANTED = {"worker_extension_cls": "planted.Planted"}
FIRST, SECOND = "model.layers.0", "model.layers.1"
# FlashAttention takes no other sizes.
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def plant(engine, *fault, ranks=(0,)):
    if not on_test_bed("vllm"):
        pytest.skip("the faults are written for the layouts of the CPU's kernels")
    request = json.dumps([ranks, *fault])
    if hasattr(engine, "url"):
        engine.post("/collective_rpc", {"method": "plant", "args": [request]})
    else:
        engine.collective_rpc("plant", args=(request,))


def differing(report):
    return [layer.name for layer in report.layers if not layer.ok]


def methods(report):
    return {layer.name: held.method for layer in report.layers for held in layer.engine}


def assert_all_read(report):
    assert report.ok, report
    assert "none" not in methods(report).values(), report


def test_planted_differences_are_named_and_a_send_repairs_them(tmp_path):
    model = quantized("fp8", "qwen2", tie_word_embeddings=True)
    export = qexport.export_for_rollout(model, layout="modelopt")
    attention, mlp = f"{FIRST}.self_attn", f"{SECOND}.mlp"
    fused = [f"{attention}.{each}_proj.weight" for each in "qkv"]
    faults = [
        ((f"{attention}.qkv_proj", "under_a_larger_scale", 1.3), fused),
        ((f"{mlp}.down_proj.weight_scale", "scale", 1.05), [f"{mlp}.down_proj.weight"]),
        ((f"{attention}.qkv_proj.weight_scale", "scale", 1.001), fused),
        ((f"{attention}.qkv_proj.bias", "nudge"), [f"{attention}.q_proj.bias"]),
        (("model.norm.weight", "roll", 0), ["model.norm.weight"]),
        (("model.embed_tokens.weight", "nudge"), ["model.embed_tokens.weight"]),
        (
            (f"{mlp}.down_proj.input_scale", "scale", 2),
            [f"{mlp}.down_proj.input_quantizer._amax"],
        ),
    ]
    with (
        held_vllm(export.save(tmp_path), **PLANTED) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        cold = engine.logprobs(PROMPT)
        report = export.verify(connection)
        assert_all_read(report)
        assert (methods(report)[fused[0]], methods(report)["model.norm.weight"]) == (
            "kernel",
            "tensor",
        )
        assert (engine.logprobs(PROMPT), engine.version) == (cold, "default")
        for fault, names in faults:
            plant(engine, *fault)
            report = export.verify(connection)
            assert (differing(report), report.first_difference) == (names, names[0]), report
            export.send(connection)
        assert_all_read(export.verify(connection))
        assert engine.logprobs(PROMPT) == cold

        newer = qexport.export_for_rollout(changed(model), layout="modelopt")
        assert set(differing(newer.verify(connection))) >= set(newer.plan.schemes)
        with pytest.raises(qexport.UnsupportedError, match="Cannot verify"):
            qexport.export_for_rollout(model).verify(connection)
        assert engine.logprobs(PROMPT) == cold


@pytest.mark.parametrize(
    ("recipe", "kept"),
    [("fp8_block", False), pytest.param("fp8_block_ue8m0", True, marks=pytest.mark.slow)],
)
def test_deepgemms_requantization_shows_unless_the_recipe_trains_so(recipe, kept, tmp_path):
    export = qexport.export_for_rollout(quantized(recipe, num_key_value_heads=4), layout="fp8")
    with (
        held_vllm(export.save(tmp_path), **PLANTED) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        plant(engine, f"{SECOND}.mlp.down_proj", "to_powers_of_two")
        report = export.verify(connection)
        assert differing(report) == ([] if kept else [f"{SECOND}.mlp.down_proj.weight"])
        # No one value is then further off than a kernel may round it.
        plant(engine, f"{FIRST}.mlp.down_proj.weight_scale_inv", "scale", 1.009)
        assert export.verify(connection).first_difference == f"{FIRST}.mlp.down_proj.weight"


def test_experts_and_a_kernels_own_copy(tmp_path):
    model = quantized("int4_w4a16", "qwen3_moe")
    export = qexport.export_for_rollout(model)
    experts = f"{SECOND}.mlp.experts"
    with (
        held_vllm(export.save(tmp_path), **PLANTED) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        cold = engine.logprobs(PROMPT)
        assert_all_read(export.verify(connection))
        assert engine.logprobs(PROMPT) == cold

        plant(engine, f"{experts}.routed_experts.w2_weight.2", "nudge")
        assert differing(export.verify(connection)) == [f"{experts}.2.down_proj.weight"]
        export.send(connection)
        plant(engine, f"{experts}.routed_experts.w2_weight.1", "roll", 1)
        names = differing(export.verify(connection))
        assert {name.rsplit(".", 2)[0] for name in names} == {f"{experts}.1"}
        export.send(connection)
        plant(engine, f"{FIRST}.self_attn.o_proj", "keep_a_copy")
        assert differing(export.verify(connection)) == [f"{FIRST}.self_attn.o_proj.weight"]


def test_every_replica_and_every_worker_of_a_server_is_read(tmp_path, capsys):
    sizes = {"hidden_size": 256, "num_key_value_heads": 1}  # so both workers hold that head
    export = qexport.export_for_rollout(quantized(packed_for_two_workers(), **sizes), layout=CT)
    saved, norm = export.save(tmp_path), f"{SECOND}.input_layernorm.weight"
    first, second = serve_vllm(saved), serve_vllm(saved, tensor_parallel_size=2, **PLANTED)
    with first, second, qexport.connect("vllm", [first.url, second.url]) as connection:
        export.send(connection, delta=True)
        cold = second.logprobs()
        assert_all_read(export.verify(connection))

        # Another process may look without taking the engine from its trainer.
        command = ["verify", str(saved), "--url", second.url]
        assert main([*command, "--transport", "broadcast"]) == 0
        assert "all equal the export's" in capsys.readouterr().out
        assert export.send(connection, delta=True).changed == 0
        assert second.logprobs() == cold

        plant(second, norm, "scale", 2, ranks=[1])
        (wrong,) = [layer for layer in export.verify(connection).layers if not layer.ok]
        assert [(it.replica, it.ok) for it in wrong.engine] == [
            (first.url, True),
            (second.url, False),
        ]
        assert main([*command, "--json"]) == 1
        assert [it["name"] for it in json.loads(capsys.readouterr().out)["wrong"]] == [norm]

        first.post("/pause")
        with pytest.raises(qexport.UnsupportedError, match="paused, asleep"):
            export.verify(connection)
        export.send(connection)
        assert_all_read(export.verify(connection))


def test_an_older_plugin_is_refused_before_it_is_asked_what_it_lacks(tmp_path):
    export = qexport.export_for_rollout(tiny())
    with held_vllm(export.save(tmp_path)) as engine:
        call = engine.collective_rpc

        def older(method, args):
            assert "verify" not in method
            replies = call(method, args=args)
            for reply in replies if method == WORKER_METHOD else ():
                reply.pop("verifies", None)
            return replies

        engine.collective_rpc = older
        with qexport.connect("vllm", engine) as connection:
            with pytest.raises(qexport.UnsupportedError, match=r"older qexport.*Install this"):
                export.verify(connection)
            assert export.send(connection).version == 1


@pytest.mark.slow
def test_tensors_that_only_a_gpu_has(tmp_path):
    """KV scales, packed experts and MLA's copies, after the post-processing of CUDA's branches."""
    if not on_test_bed("vllm"):
        pytest.skip("it stands in for a GPU")
    needs_release(0, 35)
    attention, experts = f"{FIRST}.self_attn", f"{SECOND}.mlp.experts"
    plain, blocks = {"VLLM_USE_DEEP_GEMM": "0"}, quantized("fp8_block", "qwen3_moe", head_dim=64)
    static = quantized("fp8", "deepseek_v3", topk_method="noaux_tc", **MLA)
    absorbing, kv_b = f"{attention}.mla_attn.mla_attn", f"{attention}.kv_b_proj.weight"
    cases = {
        "dequantized": (static, "fp8", plain, [f"{absorbing}.W_UV", "scale", 2]),
        "by_identity": (static, "fp8", {}, None),
        "kv": (quantized("fp8_kv"), CT, plain, [f"{attention}.attn._v_scale", "scale", 2]),
        "mla": (
            tiny("deepseek_v3", topk_method="noaux_tc", **MLA),
            "folded",
            plain,
            [f"{absorbing}.W_UV", "scale", 2],
        ),
        "experts": (
            blocks,
            "fp8",
            plain,
            [f"{experts}.routed_experts.w2_weight_scale_inv.3", "scale", 1.001],
        ),
        "deepgemm": (blocks, "fp8", {}, None),
        "blackwell": (blocks, "fp8", {}, None),
        "ue8m0": (quantized("fp8_block_ue8m0", "qwen3_moe", head_dim=64), "fp8", {}, None),
        "marlin": (quantized("int4_w4a16", "qwen3_moe"), CT, plain, None),
    }
    requests = {
        name: {
            "gpu": "hopper",
            "environment": environment,
            "export": str(qexport.export_for_rollout(model, layout=layout).save(tmp_path / name)),
            **({"fault": fault} if fault else {}),
        }
        for name, (model, layout, environment, fault) in cases.items()
    }
    for name in ("deepgemm", "blackwell", "ue8m0"):
        requests[name]["options"] = {"moe_backend": "deep_gemm"}
    requests["dequantized"]["lora"] = f"{attention}.kv_b_proj"
    allowed = {"qexport_allow_activation_mismatch": True}
    requests["by_identity"]["options"] = {"additional_config": allowed}
    requests["blackwell"]["gpu"] = "blackwell"
    found = cuda_readings(tmp_path, requests)
    assert not (failures := [it for it in found.values() if isinstance(it, str)]), failures[0]
    wrong = {
        name: [[key for key, (_, ok) in each.items() if not ok] for each in readings]
        for name, readings in found.items()
    }
    assert wrong["kv"] == [[], [f"{attention}.v_bmm_quantizer._amax"]]
    router = f"{SECOND}.mlp.gate.weight"  # Transformers keeps it in fp32, and vLLM rounds it
    assert wrong["mla"] == [[router], [kv_b, router]]
    assert wrong["dequantized"] == [[router], [kv_b, router]]
    assert kv_b in wrong["by_identity"][0]
    assert wrong["experts"] == [[], [f"{experts}.3.down_proj.weight"]]
    up = f"{experts}.0.up_proj.weight"
    assert {name: found[name][0][up] for name in ("deepgemm", "blackwell", "ue8m0", "marlin")} == {
        "deepgemm": ["tensor", False],
        "blackwell": ["outputs", False],
        "ue8m0": ["tensor", True],
        "marlin": ["none", True],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "layout"), CASES)
def test_every_format_is_read_and_an_older_version_shows(recipe, layout, tmp_path):
    if (recipe, layout) == ("int8_w8a8", CT):
        needs_release(0, 35)
    if (recipe, layout) == ("mxfp8", "modelopt"):
        needs_release(0, 25)
    old, new = (qexport.export_for_rollout(model, layout=layout) for model in versions(recipe))
    with held_vllm(old.save(tmp_path)) as engine, qexport.connect("vllm", engine) as connection:
        assert_all_read(old.verify(connection))
        assert set(differing(new.verify(connection))) >= set(new.plan.schemes)
        new.send(connection)
        served = engine.logprobs(PROMPT)
        assert_all_read(new.verify(connection))
        assert engine.logprobs(PROMPT) == served


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"pipeline_parallel_size": 2}),
        ("qwen3_moe", {"tensor_parallel_size": 2}),
        ("mixtral", {}),
        ("phi3", {"tensor_parallel_size": 2}),  # fused in its checkpoint
        ("gpt_neox", {}),  # its loader reorders rows
        ("gpt2", {}),  # and this one's transposes
    ],
    ids=str,
)
def test_other_families_and_shardings(family, options, tmp_path):
    model = tiny(family, pad_token_id=0)
    old, new = (qexport.export_for_rollout(it) for it in (model, changed(model, quantized=False)))
    with (
        held_vllm(old.save(tmp_path), **options) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        assert_all_read(old.verify(connection))
        assert not any(layer.ok for layer in new.verify(connection).layers)


@pytest.mark.slow
def test_with_lora_enabled_it_is_read_and_updated(tmp_path):
    needs_release(0, 35)
    model = quantized("int4_w4a16", "qwen2")
    old, new = (qexport.export_for_rollout(it) for it in (model, changed(model)))
    with (
        held_vllm(old.save(tmp_path), enable_lora=True) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        assert_all_read(old.verify(connection))
        assert set(differing(new.verify(connection))) >= set(new.plan.schemes)
        new.send(connection)
        assert_all_read(new.verify(connection))


@pytest.mark.slow
def test_a_loader_that_misses_layers_wrapped_for_lora_is_refused(tmp_path):
    needs_release(0, 35)
    # On a CPU, vLLM has no LoRA for experts.
    model = tiny("deepseek_v3", first_k_dense_replace=2, topk_method="noaux_tc", **MLA)
    old, new = (qexport.export_for_rollout(it) for it in (model, changed(model, quantized=False)))
    with (
        held_vllm(old.save(tmp_path), enable_lora=True) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        with pytest.raises(qexport.UnsupportedError, match="without --enable-lora"):
            new.send(connection)
        assert_all_read(old.verify(connection))


@pytest.mark.slow
def test_experts_that_lora_has_renamed_are_read_and_their_update_is_refused(tmp_path):
    model = tiny("qwen3_moe")
    old, new = (qexport.export_for_rollout(it) for it in (model, changed(model, quantized=False)))
    with (
        held_vllm(old.save(tmp_path), **PLANTED) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        plant(engine, f"{SECOND}.mlp", "wrap_experts_for_lora")
        with pytest.raises(qexport.UnsupportedError, match=r"experts.*without --enable-lora"):
            new.send(connection)
        assert_all_read(old.verify(connection))
        assert f"{SECOND}.mlp.experts.0.up_proj.weight" in differing(new.verify(connection))


@pytest.mark.slow
def test_a_loader_that_passes_over_layers_wrapped_for_lora_is_refused(tmp_path):
    if vllm_release() >= (0, 35):
        pytest.skip("its loader looks through the wrappers of linear layers")
    model = tiny("qwen3_moe")
    old, new = (qexport.export_for_rollout(it) for it in (model, changed(model, quantized=False)))
    lora = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"]}
    with (
        held_vllm(old.save(tmp_path), **lora) as engine,
        qexport.connect("vllm", engine) as connection,
    ):
        with pytest.raises(qexport.UnsupportedError, match=r"qkv_proj as it is.*enable-lora"):
            new.send(connection)
        assert_all_read(old.verify(connection))


@pytest.mark.slow
def test_a_later_data_parallel_engine_is_heard(tmp_path):
    export, norm = qexport.export_for_rollout(tiny()), "model.norm.weight"
    flags = _flags({**VLLM_OPTIONS, **PLANTED, "data_parallel_size": 2})
    command = ("vllm.entrypoints.cli.main", "serve", export.save(tmp_path), *flags)
    # On a CPU, each engine would want a NUMA node of its own.
    numa = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    server = Vllm("vllm", *command, environment={"TESTBED_EAGER": "1", **numa})
    with server, qexport.connect("vllm", server.url) as connection:
        assert_all_read(export.verify(connection))
        plant(server, norm, "scale", 2, ranks=[1])
        report = export.verify(connection)
        assert differing(report) == [norm]
        assert "data-parallel engine 1" in str(report)
        export.send(connection)
        assert_all_read(export.verify(connection))
