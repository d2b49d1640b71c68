"""The command line of every example."""

import argparse
import atexit
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig

import qexport
from qexport.arguments import user_path
from rl import checkpoints

LONGEST_WAIT = timedelta(hours=2)  # for the first rank, while it samples or evaluates


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    made.set_defaults(resume=False, rollouts_only=False)
    add = made.add_argument_group("model and quantization").add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--recipe", default="nvfp4_w4a16", help="a recipe, a quantized checkpoint, or 'none'")
    add(
        "--layout",
        default="folded",
        choices=["folded", "compressed-tensors", "modelopt", "fp8", "mxfp4"],
        help="how weights travel to the engine",
    )
    add(
        "--dtype",
        choices=["bfloat16", "float32"],
        help="what both sides compute in; bfloat16, but for the local engine on a CPU",
    )

    add = made.add_argument_group("task").add_argument
    add("--data", type=_file, help="prompts as JSON Lines or Parquet, for the built-in ones")
    add("--held-out", type=_file, help="prompts to evaluate on, for a part of --data")
    add("--prompt-column", default="prompt", help="the column with a text or chat messages")
    add("--reward", metavar="FILE.py:FUNCTION", help="takes a completion, and columns by name")
    add("--max-tokens", type=at_least(1), default=24, help="the longest completion")
    add("--max-prompt-tokens", type=at_least(1), default=1024, help="longer prompts are left out")
    add("--no-chat-template", action="store_true", help="give the model the prompts as they are")
    add("--template-options", type=_object, default={}, help="JSON, for the chat template")

    add = made.add_argument_group("engine").add_argument
    add("--engine", default="local", choices=["local", "vllm", "sglang"], help="what samples")
    add("--url", nargs="+", help="the server, or several replicas")
    add("--serve", action="store_true", help="start a server for this run, in place of --url")
    add("--server-gpus", metavar="6,7", help="the GPUs that it is split over, or else the first")
    add("--server-memory", type=float, default=0.3, help="its share of each GPU's memory")
    add("--server-options", type=_object, default={}, help="JSON, more of the server's flags")
    add("--delta", action="store_true", help="send only what changed")

    add = made.add_argument_group("run").add_argument
    add("--steps", type=at_least(1), default=20, help="optimizer steps, each with one update")
    add("--prompts", type=at_least(1), default=8, help="prompts in a step")
    add("--samples", type=at_least(2), default=4, help="completions for each prompt")
    add("--lr", type=float, default=3e-5, help="AdamW's learning rate")
    add("--seed", type=at_least(0), default=0, help="picks the prompts and the samples")
    add("--out", type=_path, default=Path("runs/grpo"), help="for metrics, plot and checkpoints")
    add("--overwrite", action="store_true", help="delete an earlier run in --out")
    return made


def with_trainer_options(made: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Those of grpo.py's own loop. Megatron and TRL have theirs."""
    add = made.add_argument_group("trainer").add_argument
    add(
        "--rollouts-only",
        "--full-precision-trainer",
        action="store_true",
        help="quantize the engine's weights, and not the trainer's",
    )
    add("--micro-batch", type=at_least(1), default=16, help="completions in a rank's forward pass")
    add("--gradient-checkpointing", action="store_true", help="recompute activations")
    add("--save-every", type=at_least(0), default=10, help="steps between checkpoints; 0 for none")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, if there is one")
    return made


def run(main: Callable, parser: argparse.ArgumentParser, *, distributed: bool = False) -> None:
    """Call `main` with the options, and end with one line where qexport refuses something."""
    options = _parse(parser)
    # Both warn at length about GPU libraries that a CPU run does not need.
    if options.device.type == "cpu":
        warnings.filterwarnings("ignore", category=UserWarning, module="megatron|modelopt")
    if "RANK" in os.environ and not dist.is_initialized():
        backend = "nccl" if options.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=LONGEST_WAIT)
        atexit.register(dist.destroy_process_group)
    if distributed and not dist.is_initialized():
        parser.error(f"start it with torchrun --nproc-per-node 2 {sys.argv[0]}")
    # A scheduler's SIGTERM then stops the server and frees its shared memory, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with checkpoints.claimed(options):
            done = options.resume and checkpoints.latest(options.out) == options.steps
            if done and (options.out / "summary.json").is_file():
                print(f"{options.out} has had its {options.steps} steps. Raise --steps for more.")
            else:
                main(options)
    except qexport.QExportError as error:
        sys.exit(f"error: {error}")
    finally:
        signal.signal(signal.SIGTERM, before)


def _parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with this process's `device`, and `dtype` as torch's."""
    options = parser.parse_args()
    if bool(options.url) + options.serve != (options.engine != "local"):
        parser.error("--engine vllm and sglang need either --url or --serve; local takes neither")
    if not options.serve and (options.server_gpus or options.server_options):
        parser.error("--server-gpus and --server-options are for --serve")
    if not 0 < options.lr < 1 or not 0 < options.server_memory < 1:
        parser.error("--lr and --server-memory must lie between 0 and 1")
    if options.out.exists() and not options.out.is_dir():
        parser.error(f"--out must be a folder, and {options.out} is a file")
    if options.resume and options.overwrite:
        parser.error("give either --resume or --overwrite")
    options.model = os.path.expanduser(options.model)
    try:
        AutoConfig.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"--model cannot be loaded: {str(error).splitlines()[0]}")
    options.recipe = None if options.recipe == "none" else options.recipe
    options.rollouts_only &= bool(options.recipe)
    options.device = torch.device("cpu")
    if torch.cuda.is_available():
        options.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(options.device)
    on_laptop = options.device.type == "cpu" and options.engine == "local"
    options.dtype = getattr(torch, options.dtype or ("float32" if on_laptop else "bfloat16"))
    return options


def at_least(smallest: int):
    def count(text: str) -> int:
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"must be at least {smallest}")
        return int(text)

    return count


def _path(text: str) -> Path:
    try:
        return user_path(text)
    except qexport.InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _file(text: str) -> Path:
    if not (path := _path(text)).is_file():
        raise argparse.ArgumentTypeError(f"{text} is no file")
    return path


def _object(text: str) -> dict:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError('must be a JSON object, as {"name": false}') from None
