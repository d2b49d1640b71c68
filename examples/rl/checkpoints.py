"""The trainer's state on disk, and who may write to a run's folder.

A checkpoint is `checkpoints/step-N/`, in `torch.distributed.checkpoint`'s format. It gets that name
only once it is whole, and the one before is deleted only after that.
"""

import contextlib
import json
import os
import shutil
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from qexport import InputError
from rl.ranks import from_first_rank
from rl.task import Task

FORMAT_VERSION = 1
# What a run that resumes must share with the one that it continues.
FIXED = ("model", "recipe", "rollouts_only", "seed", "prompts", "samples", "lr")


@contextlib.contextmanager
def claimed(options: Namespace) -> Iterator[None]:
    """Refuse a folder that another run is using, or whose results this one would destroy."""
    out, lock = options.out, filelock.FileLock(options.out / ".lock", timeout=0)

    def claim() -> None:
        try:
            lock.acquire()  # the system frees it when the process dies
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {out}; give another --out.") from None
        except OSError as error:
            raise InputError(f"--out: {out} cannot be written: {error.strerror}.") from error
        if any(Path(options.model).resolve() == (out / it).resolve() for it in ("final", "start")):
            raise InputError(f"This run would replace --model {options.model}; give another --out.")
        if (steps := latest(out)) and options.resume:
            _require_same_run(out / f"checkpoints/step-{steps}", _fixed(options))
            if steps > options.steps:
                raise InputError(f"{out} has had {steps} steps; give --steps of at least that.")
        elif (steps or (out / "final").exists()) and not options.overwrite:
            go_on = "--resume to go on with it, " * bool(steps)
            raise InputError(
                f"{out} holds an earlier run. Give {go_on}another --out, or --overwrite."
            )

    try:
        from_first_rank(claim)
        yield
    finally:
        lock.release()


def latest(out: Path) -> int:
    """How many steps the newest checkpoint has had. 0 if there is none."""
    names = (path.name.removeprefix("step-") for path in out.glob("checkpoints/step-*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def clear(out: Path) -> None:
    """A checkpoint loses its name first, so that a kill leaves none half deleted."""
    _keep_only(out / "checkpoints", None)
    shutil.rmtree(out / "final", ignore_errors=True)


class Checkpoints:
    """Every rank makes every call. A quantized model's state has its amax."""

    def __init__(self, model, optimizer, task: Task, options: Namespace) -> None:
        self._model, self._optimizer, self._options = model, optimizer, options
        self._folder = options.out / "checkpoints"
        self._run = _fixed(options) | {"data": task.fingerprint()}
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")

    def restore(self) -> int:
        """Load the newest checkpoint, if `--resume` was given. Returns the step to go on with."""
        state = self._state()
        # torch has just made the optimizer's state by an idle step, which must not count.
        for each in self._optimizer.state.values():
            each["step"].zero_()
        if not (steps := latest(self._options.out) if self._options.resume else 0):
            return 0
        folder = self._folder / f"step-{steps}"
        _require_same_run(folder, self._run)
        try:
            dcp.load(state, checkpoint_id=folder)
        except (dcp.CheckpointException, OSError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{folder} is damaged, or is another model's: {cause}") from error
        set_state_dict(
            self._model,
            self._optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        return steps

    def save_if_due(self, steps: int) -> None:
        every, draft = self._options.save_every, self._folder / "partial"
        if not every or (steps % every and steps < self._options.steps):
            return
        from_first_rank(lambda: shutil.rmtree(draft, ignore_errors=True))
        try:
            dcp.save(self._state(), checkpoint_id=draft)
        except dcp.CheckpointException as error:  # which is also what a signal becomes there
            raise InputError(
                f"Saving {draft} was interrupted, or the disk is full. --resume goes on from the"
                f" checkpoint before. {str(error).strip().splitlines()[-1]}"
            ) from error
        from_first_rank(lambda: self._publish(draft, steps))

    def _state(self) -> dict:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def _publish(self, draft: Path, steps: int) -> None:
        with (draft / "run.json").open("w") as file:
            print(
                json.dumps({"format_version": FORMAT_VERSION, **self._run}), file=file, flush=True
            )
            os.fsync(file.fileno())
        _keep_only(self._folder, draft.rename(self._folder / f"step-{steps}"))


def _fixed(options: Namespace) -> dict:
    return {name: getattr(options, name) for name in FIXED}


def _require_same_run(folder: Path, run: dict) -> None:
    try:
        saved = json.loads((folder / "run.json").read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is damaged: {error}") from error
    if saved.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder} was written by another release of this example.")
    for name, value in run.items():
        if saved[name] != value:
            flag = f"--{name.replace('_', '-')} {saved[name]}, not {value}"
            raise InputError(
                f"{folder} was trained with {'other prompts' if name == 'data' else flag}."
                " Resume with the same, or start a new run in another --out."
            )


def _keep_only(folder: Path, kept: Path | None) -> None:
    shutil.rmtree(folder / "deleted", ignore_errors=True)
    for path in list(folder.glob("step-*")):
        if path != kept and path.name.removeprefix("step-").isdecimal():
            shutil.rmtree(path.rename(folder / "deleted"))
