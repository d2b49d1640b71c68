"""The engine's side of a step."""

import contextlib
import random
from argparse import Namespace
from collections.abc import Iterator

import torch
from torch import Tensor

import qexport
from rl import servers
from rl.ranks import from_first_rank, is_first_rank
from rl.task import Problem, Task


@contextlib.contextmanager
def engine(
    export: qexport.Export, task: Task, options: Namespace
) -> Iterator[qexport.Sender | None]:
    """An engine that serves the export. Other ranks get `None`, which they pass to `send`."""
    folder = export.save(options.out / "start").resolve()
    if not is_first_rank():
        opened = contextlib.nullcontext()
    elif options.engine == "local":
        opened = qexport.LocalEngine(folder, device=options.device)
    elif options.serve:
        opened = servers.serve(options, folder, task.longest)
    else:
        opened = servers.connect(options, folder)
    with opened as sender:
        if options.engine != "local":
            # It may hold another run's weights, or be paused in the update of one that was killed.
            export.send(sender, delta=options.delta)
        yield sender


def collect(engine, task: Task, options: Namespace, step: int) -> tuple[qexport.Rollouts, Tensor]:
    """A step's rollouts, and their rewards as [prompts, samples]. The same on every rank."""
    seed = random.Random(f"{options.seed}/{step}").getrandbits(31)
    rollouts, rewards = from_first_rank(
        lambda: attempt(engine, task, task.problems(step), options, options.samples, seed)
    )
    return rollouts.to(options.device), rewards.to(options.device)


def attempt(
    engine, task: Task, problems: list[Problem], options: Namespace, samples: int, seed: int
) -> tuple[qexport.Rollouts, Tensor]:
    end = task.tokenizer.eos_token_id  # a Megatron model's config does not name it
    rollouts = qexport.sample(
        engine,
        [problem.tokens for problem in problems],
        max_tokens=options.max_tokens,
        samples=samples,
        seed=seed,
        stop_token_ids=[] if end is None else [end],
    )
    rows = enumerate(zip(rollouts.completions, (~rollouts.truncated).tolist(), strict=True))
    rewards = [task.reward(problems[row // samples], *answer) for row, answer in rows]
    return rollouts, torch.tensor(rewards).view(len(problems), samples)


def measures(batch: qexport.Rollouts, logprobs: Tensor) -> dict[str, float]:
    return {
        "mismatch_kl": batch.kl(logprobs).item(),
        "logprob_gap": gap(batch, logprobs),
        "completion_tokens": batch.mask.sum().item() / len(batch),
    }


def gap(batch: qexport.Rollouts, logprobs: Tensor) -> float:
    """The mean distance between the trainer's log-prob of a sampled token and the engine's."""
    return (logprobs.detach() - batch.logprobs)[batch.mask].abs().mean().item()
