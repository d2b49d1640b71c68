"""The plug-in for NeMo RL, in stand-ins for its workers, on Megatron's own ranks."""

import contextlib
import pkgutil
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import qexport
from qexport import InputError, TransferError, UnsupportedError
from qexport.integrations.nemo_rl import GENERATION_WORKER, POLICY_WORKER
from tests.sources.test_megatron_trainer import distribute, step
from tests.support.engines import held_vllm
from tests.support.engines.cases import needs
from tests.support.engines.servers import PROMPT
from tests.support.frameworks import install, nemo_rl, trainer
from tests.support.frameworks.trainer import gap
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks

RECIPE_WITH_HEAD = """\
algorithm: max
quant_cfg:
  - {quantizer_name: "*", enable: false}
  - {quantizer_name: "*lm_head.weight_quantizer", cfg: {num_bits: 8, axis: 0}}
"""


@pytest.fixture(autouse=True)
def _nemo_rl(monkeypatch):
    install(monkeypatch, nemo_rl.modules())


def config(**overrides):
    """NeMo RL's `policy`, with `__` for the dots of an override."""
    found = {
        "qexport": {"recipe": "int4_w4a16"},
        "megatron_cfg": {"enabled": True},
        "generation": {"backend": "vllm", "worker_extension_cls_fqn": GENERATION_WORKER},
    }
    for path, value in overrides.items():
        *parents, leaf = path.split("__")
        inner = found
        for key in parents:
            inner = inner.setdefault(key, {})
        inner[leaf] = value
    return found


def new_worker(name, *args, **kwargs):
    return pkgutil.resolve_name(name).remote(*args, **kwargs).instance


def job(model, settings, folder, serve, sizes, colocated):
    """Two steps, a checkpoint, and a second job that resumes from it."""
    from qexport.integrations.nemo_rl.options import RefitOptions

    tolerance = trainer.tolerance(model, settings)
    cfg = config(qexport=settings, generation__model_name="the/original")
    command = RefitOptions(**settings).export_command()
    start = trainer.run_export_command(command, model, folder)
    cfg["generation"]["qexport_start_from"] = start
    # A replica apart has a GPU of its own, and the first rank on its node feeds it.
    gpu, feeder = ("GPU-1", 1) if colocated else ("GPU-2", 0)

    def build():
        return trainer.build(model, **sizes)

    def make_llm(model, tokenizer, **options):
        assert tokenizer == "the/original"
        return stack.enter_context(serve(model, **options))

    def rollout_and_step(policy):
        nemo_rl.refit(policy, generation, colocated)
        trained = policy.get_logprobs()
        if dist.get_rank() == feeder:
            llm = generation.llm
            served = llm.logprobs() if isinstance(llm, trainer.InProcess) else llm.logprobs(PROMPT)
            assert gap(served, trained) < tolerance
        policy.train()
        return trained

    def work():
        chunks = build()
        unquantized = trainer.forward(chunks)
        trainer.step(chunks)
        afresh = new_worker(POLICY_WORKER, cfg, lambda: chunks, model.config)
        calibrated_after_a_step = afresh.get_logprobs()

        policy = new_worker(POLICY_WORKER, cfg, build, model.config)
        first = rollout_and_step(policy)
        assert torch.equal(policy.get_reference_policy_logprobs(), unquantized)
        second = rollout_and_step(policy)
        assert gap(first, unquantized) > 0.02
        assert gap(first, second) > 0.3
        if "calibration" not in settings:
            assert torch.equal(second, calibrated_after_a_step)
        weights = folder / "step_2/policy/weights"
        policy.save_checkpoint(weights_path=str(weights))
        third = rollout_and_step(policy)
        assert gap(trainer.InProcess(weights.parent / "quantized").logprobs(), third) < tolerance

        resumed = rollout_and_step(new_worker(POLICY_WORKER, cfg, build, model.config, weights))
        # The activations' amax is measured again.
        assert torch.equal(resumed, third) or "calibration" in settings

    with contextlib.ExitStack() as stack:
        generation = new_worker(GENERATION_WORKER, cfg["generation"], make_llm, gpu)
        run_ranks(2, work)


@pytest.mark.parametrize(
    ("family", "recipe", "layout", "sizes"),
    [
        ("qwen3", "int4_w4a16", "compressed-tensors", {"pp": 2}),
        pytest.param("qwen3", "fp8_channel", "folded", {"pp": 2}, marks=pytest.mark.slow),
        pytest.param(
            "qwen3_moe", "int4_w4a16", "compressed-tensors", {"ep": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_engine_serves_the_policy(family, recipe, layout, sizes, tmp_path, monkeypatch):
    def serve(folder, **_):
        return trainer.in_process(monkeypatch, folder)

    settings = {"recipe": recipe, "layout": layout}
    job(trainer.in_fp32(family), settings, tmp_path, serve, sizes, colocated=True)


@needs("vllm")[0]
@needs("vllm")[1]
@pytest.mark.parametrize("colocated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_vllm_serves_the_policy(colocated, tmp_path):
    def serve(folder, weight_transfer_config, load_format):
        return held_vllm(
            folder, weight_transfer_config=weight_transfer_config, load_format=load_format
        )

    if colocated:
        settings = {"recipe": "mxfp4", "layout": "compressed-tensors", "delta": True}
    else:
        settings = {"recipe": "fp8", "transport": "broadcast"}
        settings["calibration"] = trainer.calibration_file(tmp_path)
    sizes = {"tp": 2} if colocated else {"pp": 2}
    job(trainer.in_fp32("qwen3"), settings, tmp_path, serve, sizes, colocated)


def test_a_refit_and_a_checkpoint_have_the_step_that_is_not_gathered_yet(tmp_path, monkeypatch):
    model, cfg = trainer.in_fp32("qwen3"), config(generation__model_name="the/original")
    command = "qexport export MODEL rollout --recipe int4_w4a16 --layout folded"
    start = trainer.run_export_command(command, model, tmp_path)

    def work():
        ddp, optimizer = distribute(*to_megatron(model))
        policy = new_worker(POLICY_WORKER, cfg, lambda: [ddp], model.config)

        def refitted():
            nemo_rl.refit(policy, generation, colocated=True)
            return engine

        def saved():
            policy.save_checkpoint(weights_path=str(tmp_path / "policy/weights"))
            return trainer.InProcess(tmp_path / "policy/quantized")

        for seed, updated in enumerate((refitted, saved, refitted)):
            policy.get_reference_policy_logprobs()
            before = policy.get_logprobs()
            step(ddp, optimizer, seed)
            assert not any(it.param_gather_dispatched for it in ddp.bucket_groups)
            served, trained = updated().logprobs(), policy.get_logprobs()
            assert gap(trained, before) > 0.1
            assert gap(served, trained) < 1e-5 or dist.get_rank() == 1

    with trainer.in_process(monkeypatch, start) as engine:
        generation = new_worker(GENERATION_WORKER, cfg["generation"], lambda **_: engine)
        run_ranks(2, work)


@pytest.mark.slow
def test_only_the_rollouts_are_quantized(tmp_path, monkeypatch):
    model = trainer.in_fp32("qwen3")
    cfg = config(generation__model_name="the/original", qexport__rollout_only=True)
    start = qexport.export_for_rollout(model, recipe="int4_w4a16").save(tmp_path / "start")

    def work():
        expected = trainer.plain_and_quantized(lambda: to_megatron(model, tp=2), "int4_w4a16")
        policy = new_worker(POLICY_WORKER, cfg, lambda: trainer.build(model, tp=2), model.config)
        for plain, quantized in expected:
            nemo_rl.refit(policy, generation, colocated=True)
            assert dist.get_rank() or gap(engine.logprobs(), quantized) < 1e-4
            assert torch.equal(policy.get_logprobs(), plain)
            assert torch.equal(policy.get_reference_policy_logprobs(), expected[0][0])
            policy.train()

    with trainer.in_process(monkeypatch, start) as engine:
        generation = new_worker(GENERATION_WORKER, cfg["generation"], lambda **_: engine)
        run_ranks(2, work)


def test_a_model_with_an_encoder_has_that_cache_flushed():
    from qexport.engines.vllm.control import LlmControl
    from qexport.integrations.nemo_rl.replicas import RemoteLlm
    from qexport.transport.deadline import Deadline

    flushed = []
    llm = SimpleNamespace(
        reset_prefix_cache=lambda: flushed.append("prefix"),
        llm_engine=SimpleNamespace(reset_encoder_cache=lambda: flushed.append("encoder")),
    )
    handle = pkgutil.resolve_name(GENERATION_WORKER).remote({"model_name": "any"}, lambda **_: llm)
    control = LlmControl(RemoteLlm(handle), SimpleNamespace(flush_cache=True), Deadline(10))
    control.check(
        qexport.Plan("folded", False, torch.bfloat16, {"vision_config": {"depth": 1}}, ())
    )
    control.flush()
    assert flushed == ["prefix", "encoder"]


def test_a_draft_of_no_tokens_is_no_draft():
    from qexport.integrations.nemo_rl.options import read_options

    off = {"method": "mtp", "num_speculative_tokens": 0}
    read_options(config(generation__vllm_kwargs__speculative_config=off))


def test_fused_logprobs_are_refused_with_a_quantized_head(tmp_path):
    model, recipe = tiny(tie_word_embeddings=False), tmp_path / "head.yaml"
    recipe.write_text(RECIPE_WITH_HEAD)

    def work():
        def policy(recipe, fused):
            cfg = config(qexport__recipe=recipe, megatron_cfg__use_fused_linear_logprobs=fused)
            new_worker(POLICY_WORKER, cfg, lambda: trainer.build(model, pp=2), model.config)

        policy("int4_w4a16", fused=True)
        policy(str(recipe), fused=False)
        with pytest.raises(UnsupportedError, match="use_fused_linear_logprobs=False"):
            policy(str(recipe), fused=True)

    run_ranks(2, work)


def test_what_only_a_built_policy_can_refuse():
    model = tiny()

    def work():
        def policy(recipe):
            cfg = config(qexport__recipe=recipe)
            return new_worker(POLICY_WORKER, cfg, lambda: trainer.build(model), model.config)

        with pytest.raises(InputError, match=r"--recipe fp8_channel.*qexport_start_from"):
            policy("fp8_channel")
        with pytest.raises(TransferError, match="No vLLM has started"):
            policy("int4_w4a16").stream_weights_via_ipc_zmq()

    run_ranks(1, work)


@pytest.mark.parametrize(
    ("setting", "value", "kind", "message"),
    [
        ("qexport", None, InputError, "Set policy.qexport.recipe"),
        ("qexport__layout", "modelopt", InputError, "policy.generation.qexport_start_from"),
        ("generation__worker_extension_cls_fqn", None, InputError, "ExportVllmWorker"),
        ("generation__backend", "sglang", UnsupportedError, "backend=vllm"),
        ("megatron_cfg__enabled", False, UnsupportedError, "megatron_cfg.enabled=true"),
        ("quant_cfg", "NVFP4_DEFAULT_CFG", UnsupportedError, "policy.quant_cfg"),
        ("megatron_cfg__fp8_cfg__enabled", True, UnsupportedError, "once more"),
        ("megatron_cfg__peft__enabled", True, UnsupportedError, "adapters"),
        ("draft__enabled", True, UnsupportedError, "draft model"),
        ("generation__vllm_kwargs__speculative_config", {"a": 1}, UnsupportedError, "draft model"),
        ("generation__refit_transport", "nccl_reshard", UnsupportedError, "Set it to null"),
        ("generation__vllm_cfg__async_engine", True, UnsupportedError, "synchronous"),
        ("generation__vllm_cfg__precision", "fp8", UnsupportedError, "bfloat16"),
        ("generation__vllm_cfg__kv_cache_dtype", "fp8_e4m3", UnsupportedError, "fp8_kv"),
        ("generation__vllm_cfg__expert_parallel_size", 2, UnsupportedError, "data-parallel"),
    ],
)
def test_refusals_come_before_anything_is_built(setting, value, kind, message):
    cfg = config(**{setting: value})
    with pytest.raises(kind, match=message):
        new_worker(POLICY_WORKER, cfg, None, None)
    if setting.startswith("generation__vllm"):
        with pytest.raises(kind, match=message):
            new_worker(GENERATION_WORKER, cfg["generation"] | {"model_name": "any"}, None)


def test_a_replica_is_fed_from_its_own_node_where_there_is_a_rank():
    from qexport.integrations.nemo_rl.replicas import VllmReplicaActor, feeders

    replicas = [VllmReplicaActor(None, node, ["apart"]) for node in "babbcd"]
    assert feeders(replicas, list("aabb"), list("0123")) == [2, 0, 3, 2, 0, 1]


def test_a_colocated_replica_is_fed_from_one_of_its_gpus_whenever_it_started():
    from qexport.integrations.nemo_rl.replicas import VllmReplicaActor, feeders

    replicas = [VllmReplicaActor(None, "a", list(gpus)) for gpus in ("z", "wx", "y")]
    assert feeders(replicas, list("aaaa"), list("wxyz")) == [3, 0, 2]


def test_the_launcher_names_the_workers_and_their_environments(tmp_path, monkeypatch):
    python = tmp_path / f"{nemo_rl.POLICY}.MegatronPolicyWorker/bin/python"
    python.parent.mkdir(parents=True)
    python.touch()
    script = tmp_path / "run_grpo.py"
    script.write_text("import sys\nsys.exit(' '.join(sys.argv[1:]))")
    monkeypatch.setenv("NEMO_RL_VENV_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["-m", str(script), "--config=a.yaml"])
    with pytest.raises(SystemExit, match=r"^--config=a\.yaml") as end:
        runpy.run_module("qexport.integrations.nemo_rl", run_name="__main__")

    named = dict(re.findall(r"\+\+(\S+)\.worker_extension_cls_fqn=(\S+)", str(end.value)))
    registry = sys.modules["nemo_rl.distributed.ray_actor_environment_registry"]
    found = {key: registry.ACTOR_ENVIRONMENT_REGISTRY[name] for key, name in named.items()}
    assert found == {"policy": str(python), "policy.generation": "uv run --extra vllm"}
