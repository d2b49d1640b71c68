"""The engine's side of a step. Under torchrun the first rank talks to it for all."""

import contextlib
import os
import random
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import qexport
from rl import task

SERVER_COMMANDS = {
    "vllm": "VLLM_SERVER_DEV_MODE=1 vllm serve {folder} --host 127.0.0.1 --tokenizer {model}"
    """ --weight-transfer-config '{{"backend": "qexport"}}'""",
    "sglang": "python -m sglang.launch_server --model-path {folder} --tokenizer-path {model}"
    ' --admin-api-key "$QEXPORT_API_KEY"',
}
SERVER_WAIT_SECONDS = 480
TORCHRUNS = ("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


@contextlib.contextmanager
def engine(export: qexport.Export, options: Namespace) -> Iterator[qexport.Sender | None]:
    """An engine that serves the export. Other ranks get `None`, which they pass to `send`."""
    folder = export.save(options.out / "start").resolve()
    if not is_first_rank():
        opened = contextlib.nullcontext()
    elif options.engine == "local":
        opened = qexport.LocalEngine(folder, device=options.device)
    elif options.serve:
        opened = _serve(options.engine, folder)
    else:
        opened = _connect(options, str(folder))
    with opened as sender:
        if options.engine != "local":
            export.send(sender, delta=options.delta)  # it may hold an earlier run's weights
        yield sender


def collect(engine, tokenizer, options: Namespace, step: int) -> tuple[qexport.Rollouts, Tensor]:
    """A step's rollouts, and their rewards as [prompts, samples]. The same on every rank."""
    batch = [None]
    if is_first_rank():
        chance = random.Random(f"{options.seed}/{step}")
        problems = chance.sample(task.TRAIN, options.prompts)
        batch = [attempt(engine, tokenizer, problems, options.samples, chance.getrandbits(31))]
    if dist.is_initialized():
        dist.broadcast_object_list(batch)
    rollouts, rewards = batch[0]
    return rollouts.to(options.device), rewards.to(options.device)


def gap(batch: qexport.Rollouts, logprobs: Tensor) -> float:
    """The mean distance between the trainer's log-prob of a sampled token and the engine's."""
    return (logprobs.detach() - batch.logprobs)[batch.mask].abs().mean().item()


def held_out_reward(engine, tokenizer) -> float:
    _, rewards = attempt(engine, tokenizer, task.HELD_OUT, samples=1, seed=0)
    return rewards.mean().item()


def attempt(engine, tokenizer, problems, samples: int, seed: int):
    prompts = tokenizer([problem.prompt for problem in problems]).input_ids
    rollouts = qexport.sample(
        engine, prompts, max_tokens=task.MAX_TOKENS, samples=samples, seed=seed
    )
    texts = tokenizer.batch_decode(rollouts.completions)
    rewards = [task.reward(text, problems[i // samples].answer) for i, text in enumerate(texts)]
    return rollouts, torch.tensor(rewards).view(len(problems), samples)


@contextlib.contextmanager
def _serve(name: str, folder: Path) -> Iterator[qexport.Sender]:
    """A server on 127.0.0.1, started as the tests start theirs."""
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support import engines

    if reason := engines.why_missing(name):
        raise qexport.InputError(f"--serve: {reason}.")
    print(f"Starting {name} on {folder}", flush=True)
    # With torchrun's variables, the server's workers would wait for the trainer's rendezvous.
    own = {key: value for key, value in os.environ.items() if not key.startswith(TORCHRUNS)}
    with mock.patch.dict(os.environ, own, clear=True):
        server = getattr(engines, f"serve_{name}")(folder)
    with server, qexport.connect(name, server.url, api_key=server.key) as sender:
        yield sender


def _connect(options: Namespace, folder: str):
    try:
        return qexport.connect(options.engine, options.url)
    except qexport.TransferError as error:
        paths = {"folder": shlex.quote(folder), "model": shlex.quote(options.model)}
        command = SERVER_COMMANDS[options.engine].format(**paths)
        print(f"{error}\nWaiting. Start a server there, as in:\n  {command}", flush=True)
    deadline = time.monotonic() + SERVER_WAIT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(2)
        with contextlib.suppress(qexport.TransferError):
            return qexport.connect(options.engine, options.url)
    return qexport.connect(options.engine, options.url)
