"""Usage: cuda_reloads FOLDER CASES

For each case in that JSON file, starts vLLM's worker as it would on a GPU, and sends it updates.
After each, its model is compared with a cold load of the same export. A case has:

    gpu, environment, options: Those of every engine in it.
    exports: The worker starts from the first. It is sent the others, and then the first.
    start: Options of that worker alone.
    humming: The folder that has that package, if vLLM is to find it.
    tweak, look: Functions of this file. One changes the worker, and one reports on it at the end.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import pretend_gpu
import pretend_humming

pretend_gpu.install()

import torch  # noqa: E402
from pretend_engine import Engine, same, state  # noqa: E402
from results import hand_back  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from saved_export import send  # noqa: E402
from vllm.config import CUDAGraphMode  # noqa: E402
from vllm.model_executor.layers.linear import RowParallelLinear  # noqa: E402

import qexport  # noqa: E402
from qexport.wire.checkpoint import PLAN_FILE  # noqa: E402
from qexport.worker.vllm import dry_run  # noqa: E402


def kernels(model):
    found = []
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        for holder in (method, getattr(layer, "scheme", None)):
            members = getattr(holder, "__dict__", {}).values()
            found += [it for it in members if hasattr(it, "apply_weights")]
        found.append(getattr(getattr(method, "moe_kernel", None), "fused_experts", None))
        found.append(getattr(layer, "impl", None))
    return sorted({type(it).__name__ for it in found if it is not None})


def attention(engine):
    return engine.model.model.layers[0].self_attn.attn


def balanced(start):
    """vLLM allows it with several GPUs only."""
    engine = start()
    engine.worker.vllm_config.parallel_config.enable_eplb = True
    return engine


def plain_outputs(start):
    """As vLLM builds `indexer.weights_proj` and others, whatever the checkpoint says."""
    build = RowParallelLinear.__init__

    def without_quantization(self, *args, **kwargs):
        build(self, *args, **{**kwargs, "quant_config": None})
        self.quant_config = kwargs["quant_config"]  # for comparison with a cold load

    with mock.patch.object(RowParallelLinear, "__init__", without_quantization):
        return start()


def reads_values(start):
    """A loader that gives no answer without the real weights."""
    engine = start()
    load = type(engine.model).load_weights

    class Model(type(engine.model)):
        def load_weights(self, weights):
            if self is not engine.model:
                raise RuntimeError("needs real weights")
            return load(self, weights)

    engine.model.__class__ = Model
    return engine


def has_served(start):
    """What FlashInfer's first forward pass leaves, with piecewise graphs. Both need a GPU."""
    engine = start()
    engine.worker.vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
    layer = attention(engine)
    assert (layer.impl.bmm1_scale, layer.impl.bmm2_scale) == (None, None)
    layer.impl.bmm1_scale = layer.impl.scale * layer._q_scale_float * layer._k_scale_float
    layer.impl.bmm2_scale = layer._v_scale_float
    return engine


def recodes(start):
    """As without the plugin's change to Humming."""
    with mock.patch("vllm.config.get_current_vllm_config_or_none", return_value=None):
        return start()


def block_values(engine, folder):
    """Block FP8 weights as the kernels hold them, times their scales. Hopper keeps their layout."""
    held, values = dict(engine.model.named_parameters()), {}
    for name, codes in held.items():
        if codes.dtype == torch.float8_e4m3fn:
            scales = held.get(f"{name}_scale", held.get(f"{name}_scale_inv"))
            scales = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
            values[name.replace("routed_experts.", "")] = codes.float() * scales
    save_file(values, folder / "values.safetensors")


def run(case, result):
    folders, options = [Path(it) for it in case["exports"]], case.get("options", {})

    def start():
        return Engine(folders[0], **options, **case.get("start", {}))

    engine = globals()[case["tweak"]](start) if "tweak" in case else start()
    captured, differ, stale = state(engine.model), set(), set()
    before = {name: it.clone() if torch.is_tensor(it) else it for name, it in captured.items()}
    result |= {"kernels": kernels(engine.model), "updates": 0}
    with (
        contextlib.closing(qexport.connect("vllm", engine)) as sender,
        mock.patch(
            "qexport.worker.vllm.plugin.find_destinations", wraps=dry_run.find_destinations
        ) as asked,
    ):
        try:
            # The engine may have started from a plain checkpoint, which cannot be sent.
            for folder in (it for it in (*folders[1:], folders[0]) if (it / PLAN_FILE).exists()):
                result["notes"] = list(send(folder, sender).notes)
                result["updates"] += 1
                held, cold = state(engine.model), state(Engine(folder, **options).model)
                differ |= {it for it in cold if not same(held.get(it), cold[it])}
                stale |= {it for it in captured if not same(captured[it], cold.get(it))}
                result["moved"] = result.get("moved") or any(
                    not same(before[it], held.get(it)) for it in before
                )
        except qexport.UnsupportedError as error:
            held = state(engine.model)
            result["refused"] = str(error)
            result["untouched"] = all(same(held.get(it), before[it]) for it in before)
    result |= {"differ": sorted(differ), "stale": sorted(stale - differ), "asked": asked.call_count}
    if "look" in case:
        globals()[case["look"]](engine, folders[0])


def guarded(case):
    result = {}
    try:
        with contextlib.ExitStack() as stack:
            if "humming" in case:
                stack.enter_context(pretend_humming.installed(case["humming"]))
            stack.enter_context(pretend_gpu.machine(case["gpu"], case.get("environment", {})))
            run(case, result)
    except Exception:
        result["failed" if "kernels" in result else "no_start"] = traceback.format_exc()
    return result


hand_back({name: guarded(it) for name, it in json.loads(Path(sys.argv[2]).read_text()).items()})
