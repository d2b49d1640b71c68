"""Time fake quantization and `recalibrate` beside ModelOpt's own code and a plain copy.

python -m benchmarks.training [--device cuda] [--threads 2] [--layers 48]
"""

import argparse
import contextlib
import copy
import io
import time
from collections.abc import Callable

import qexport  # isort: skip  # before ModelOpt, which torch 2.16 cannot import by itself

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.model_calib import max_calibrate
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from benchmarks import shapes
from qexport.training.loaders.recipes import load_recipe

RECIPES = ("fp8", "fp8_channel", "fp8_block", "int8_w8a8", "int4_w4a16", "nvfp4_w4a16", "mxfp4")
SHAPE = (12288, 4096)  # up_proj of an 8B model
MANY = 2000


def best(work: Callable[[], object], device: torch.device, runs: int = 4) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def both(recipe: str, layers: int, shape: tuple[int, int], device: torch.device) -> list[nn.Module]:
    """The same layers, quantized by qexport and by ModelOpt alone."""

    def build() -> nn.Module:
        torch.manual_seed(0)
        options = {"bias": False, "dtype": torch.bfloat16, "device": device}
        return nn.Sequential(*(nn.Linear(shape[1], shape[0], **options) for _ in range(layers)))

    weights_only = {"quantizer_name": "*input_quantizer", "enable": False}
    loaded = load_recipe(recipe)
    config = {"quant_cfg": [*loaded.rules, weights_only], "algorithm": loaded.algorithm}
    with contextlib.redirect_stdout(io.StringIO()):
        return [qexport.quantize(build(), config), mtq.quantize(build(), config)]


def modelopt_recalibrate(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if "weight_quantizer" in name and isinstance(module, TensorQuantizer):
            module.reset_amax()
    max_calibrate(model)


def row(recipe: str, device: torch.device) -> str:
    ours, theirs = both(recipe, 1, SHAPE, device)
    weight = ours[0].weight
    unit = best(weight.detach().clone, device)

    def copies(work: Callable[[], object]) -> str:
        return f"{best(work, device) / unit:.2f}"

    missing = "fp4" in recipe and device.type != "cuda"
    static = not recipe.startswith("mx")
    cells = [
        copies(lambda: ours[0].weight_quantizer(weight)),
        "none" if missing else copies(lambda: theirs[0].weight_quantizer(weight)),
        copies(lambda: qexport.recalibrate(ours)) if static else "no static amax",
        copies(lambda: modelopt_recalibrate(theirs)) if static else "no static amax",
    ]
    return f"| `{recipe}` | {' | '.join(cells)} |"


def overhead(label: str, ours: nn.Module, theirs: nn.Module, device: torch.device) -> str:
    """On weights so small that all of the time is overhead. The first call makes the plan."""
    stages = [it for name, it in ours.named_modules() if "weight_quantizer" in name]
    count = sum(isinstance(it, TensorQuantizer) and it.is_enabled for it in stages)
    first = best(lambda: qexport.recalibrate(ours), device, runs=1)
    later = best(lambda: qexport.recalibrate(ours), device)
    peer = best(lambda: modelopt_recalibrate(theirs), device, runs=2)
    cells = " | ".join(f"{seconds / count * 1e6:.1f}" for seconds in (first, later, peer))
    return f"| {label} | {count:,} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--layers", type=int, default=8, help="of 128 tiny experts each")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    print(f"One {SHAPE[0]}x{SHAPE[1]} bf16 weight, in copies of it into new memory:\n")
    print("| Recipe | Fake quantization | ModelOpt's | `recalibrate` | ModelOpt's |")
    print("|---|---|---|---|---|")
    for recipe in RECIPES:
        print(row(recipe, args.device), flush=True)

    print("\n`recalibrate` on tiny weights, in µs for each weight quantizer:\n")
    print("| Model | Quantizers | First call | Later calls | ModelOpt's |")
    print("|---|---|---|---|---|")
    layers = both("fp8_channel", MANY, (32, 32), args.device)
    print(overhead("Linear layers, `fp8_channel`", *layers, args.device), flush=True)
    for recipe in ("fp8", "int4_w4a16", "nvfp4_w4a16"):
        model = shapes.quantized(shapes.many_experts(args.layers, 32, args.device), recipe)
        print(
            overhead(f"Stacked experts, `{recipe}`", model, copy.deepcopy(model), args.device),
            flush=True,
        )


if __name__ == "__main__":
    main()
