"""Cases for `programs/cuda_reloads.py`, which runs all that a test session needs in one process."""

import functools
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, fields

import qexport
from tests.support.engines.cases import changed
from tests.support.engines.processes import HERE, interpreter
from tests.support.exports import quantized

# Wide enough for every kernel's tiles, so that vLLM chooses as it does for a real model.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 64}
FAMILIES = {"dense": "qwen3", "mixture": "qwen3_moe"}


@functools.cache
def model_of(recipe, kind):
    return quantized(recipe, FAMILIES[kind], **SIZES)


def save_versions(models, folder, **options):
    exports = (qexport.export_for_rollout(model, **options) for model in models)
    return [export.save(folder / str(index)) for index, export in enumerate(exports)]


@functools.cache
def versions(recipe, layout, kind, count=2, **options):
    """A function that saves so many versions, each with other weights and another amax."""

    def save(folder):
        first = model_of(recipe, kind)
        models = [first, *(changed(first, seed=seed) for seed in range(1, count))]
        return save_versions(models, folder, layout=layout, **options)

    return save


@dataclass(frozen=True, eq=False)
class Case:
    """`save` takes a folder and returns those of the exports. The program describes the rest."""

    gpu: str
    save: Callable
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    start: dict = field(default_factory=dict)
    tweak: str | None = None
    look: str | None = None
    humming: str | None = None


def run_cases(cases, folder):
    """The result of each case, with the folders of its `exports`."""
    saved, jobs = {}, {}
    for index, case in enumerate(cases):
        if case.save not in saved:
            saved[case.save] = [str(it) for it in case.save(folder / str(index))]
        job = {it.name: getattr(case, it.name) for it in fields(case) if getattr(case, it.name)}
        jobs[index] = {**job, "save": None, "exports": saved[case.save]}
    (folder / "cases").write_text(json.dumps(jobs))
    # Not forked from the other programs' parent, whose vLLM has chosen the CPU already.
    done = subprocess.run(
        [interpreter("vllm"), HERE / "programs/cuda_reloads.py", folder, folder / "cases"],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (folder / "result").exists(), done.stderr[-12000:]
    results = json.loads((folder / "result").read_text()).values()
    return {it: {**got, "exports": saved[it.save]} for it, got in zip(cases, results, strict=True)}


def server_info(gpu, **settings):
    """What a server with these options and variables would say of itself. The rest are defaults."""
    names = {"ampere": "A100-SXM4-80GB", "ada": "L40S", "hopper": "H100 80GB", "blackwell": "B200"}
    switches = ("USE_DEEP_GEMM", "USE_DEEP_GEMM_E8M0", "BLOCKSCALE_FP8_GEMM_FLASHINFER")
    return {
        "system_env": {
            "nvidia_gpu_models": "\n".join(f"GPU {i}: NVIDIA {names[gpu]}" for i in "01")
        },
        "vllm_env": {f"VLLM_{it}": bool(int(settings.get(f"VLLM_{it}", 1))) for it in switches},
        "vllm_config": {
            "additional_config": settings.get("additional_config", {}),
            "attention_config": {"backend": settings.get("attention_backend")},
            "cache_config": {"cache_dtype": settings.get("cache_dtype", "auto")},
            "device_config": {"device": "cuda"},
            "kernel_config": {
                it: settings.get(it, "auto") for it in ("linear_backend", "moe_backend")
            },
            "parallel_config": {"enable_eplb": settings.get("enable_eplb", False)},
        },
    }
