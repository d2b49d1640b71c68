"""The command line of every example."""

import argparse
import atexit
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig

import qexport
from rl import task


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = made.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--recipe", default="nvfp4_w4a16", help="a recipe's name or path, or 'none'")
    add(
        "--layout",
        default="folded",
        choices=["folded", "compressed-tensors", "modelopt", "fp8"],
        help="how weights travel to the engine",
    )
    add("--engine", default="local", choices=["local", "vllm", "sglang"], help="what samples")
    add("--url", nargs="+", help="the server, or several replicas")
    add("--serve", action="store_true", help="start a small server for this run, in place of --url")
    add("--delta", action="store_true", help="send only what changed")
    add("--steps", type=at_least(1), default=20, help="optimizer steps, each with one update")
    add("--prompts", type=at_least(1), default=6, help="prompts in a step")
    add("--samples", type=at_least(2), default=8, help="completions for each prompt")
    add("--lr", type=float, default=2e-5, help="AdamW's learning rate")
    add("--seed", type=at_least(0), default=0, help="picks the prompts and the samples")
    add("--out", type=Path, default=Path("runs/grpo"), help="for metrics, plot and checkpoints")
    return made


def run(main: Callable, parser: argparse.ArgumentParser, *, distributed: bool = False) -> None:
    """Call `main` with the options, and end with one line where qexport refuses something."""
    options = _parse(parser)
    # Both warn at length about GPU libraries that a CPU run does not need.
    if options.device.type == "cpu":
        warnings.filterwarnings("ignore", category=UserWarning, module="megatron|modelopt")
    if distributed and not dist.is_initialized():
        if "RANK" not in os.environ:
            parser.error(f"start it with torchrun --nproc-per-node 2 {sys.argv[0]}")
        dist.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    try:
        main(options)
    except qexport.QExportError as error:
        sys.exit(f"error: {error}")


def _parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, and three that follow from them.

    Those are this process's `device`, the `dtype` that trainer and engine compute in, and the
    `packed_layout` of the final checkpoint.
    """
    options = parser.parse_args()
    if bool(options.url) + options.serve != (options.engine != "local"):
        parser.error("--engine vllm and sglang need either --url or --serve; local takes neither")
    if not 0 < options.lr < 1:
        parser.error("--lr must lie between 0 and 1")
    if options.out.exists() and not options.out.is_dir():
        parser.error(f"--out must be a folder, and {options.out} is a file")
    if options.prompts > len(task.TRAIN):
        parser.error(f"--prompts must be at most the task's {len(task.TRAIN)}")
    try:
        AutoConfig.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"--model cannot be loaded: {str(error).splitlines()[0]}")
    options.recipe = None if options.recipe == "none" else options.recipe
    packs = options.recipe and options.layout == "folded"
    options.packed_layout = "compressed-tensors" if packs else options.layout
    options.device = torch.device("cpu")
    if torch.cuda.is_available():
        options.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(options.device)
    on_laptop = options.device.type == "cpu" and options.engine == "local"
    options.dtype = torch.float32 if on_laptop else torch.bfloat16
    return options


def at_least(smallest: int):
    def count(text: str) -> int:
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"must be at least {smallest}")
        return int(text)

    return count
