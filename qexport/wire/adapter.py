"""The plan of a LoRA adapter, and whether an engine holds the base that it was trained on.

Such a plan is a folded one. Its tensors have peft's names, and its config is peft's
`adapter_config.json`, with a description of the base under `KEY`. The scaling is folded into B.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic
import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.layouts import FOLDED
from qexport.wire.config import RESTART, check_config, check_dtype, without_quantization
from qexport.wire.plan import Plan, TensorSpec
from qexport.wire.versioned import UnreadableError, read_versioned

FORMAT_VERSION = 1
KEY = "qexport"
NAME = "qexport"
"""The model name under which a server answers from the adapter."""
PREFIX = "base_model.model."
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

SEND_WHOLE = "leave out adapter_only, to send the whole model with the adapter merged"
START_FROM_BASE = "Start it from what `export.base.save` writes."

# Shares of a sample's norm. Kernels and stored scales round by less than the first, and no format
# moves a weight by the second.
_ROUNDING, _QUANTIZATION = 0.01, 0.5


class Sample(pydantic.BaseModel, frozen=True):
    """The first rows and columns of a weight of the base, as the trainer multiplies by it.

    Attributes:
        name: In the checkpoint. `source` is the trainer's name.
    """

    name: str
    source: str
    quantized: bool
    values: list[list[float]]


class Base(pydantic.BaseModel, frozen=True):
    """The model under an adapter. One that the trainer holds packed has no `samples`."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    quantizes_inputs: bool
    samples: list[Sample]


ReadSample = Callable[[Sample], Tensor | None]
"""An engine's values for a sample, up to a factor. It may have fewer rows, or none here."""


def peft_config(plan: Plan) -> dict[str, Any]:
    return {key: value for key, value in plan.config.items() if key != KEY}


def pairs(plan: Plan) -> Iterator[tuple[TensorSpec, TensorSpec]]:
    """Each A with its B. Those of one `source` make up its rows in order, expert by expert."""
    return zip(plan.tensors[::2], plan.tensors[1::2], strict=True)


def module_of(name: str) -> str:
    """The checkpoint's module that the adapter's tensor `name` belongs to."""
    return name.removeprefix(PREFIX).rpartition(".lora_")[0]


def check_base(
    plan: Plan,
    config: Mapping[str, Any],
    dtype: object,
    started_from: Plan | None,
    read: ReadSample,
) -> list[str]:
    """Refuse an engine with another base than the adapter's. Returns notes for the report.

    Args:
        started_from: The plan of the engine's base, if that is a saved export.
    """
    base = _base_of(plan)
    check_dtype(plan, dtype)
    try:
        check_config(Plan(FOLDED, False, plan.dtype, base.config, ()), without_quantization(config))
    except UnsupportedError as error:
        raise UnsupportedError(str(error).replace(RESTART, START_FROM_BASE)) from None
    is_quantized = bool(config.get("quantization_config") or getattr(started_from, "schemes", None))
    notes = _check_samples(base.samples, is_quantized, read)
    if started_from and base.samples and bool(started_from.activations) != base.quantizes_inputs:
        who = "trainer" if base.quantizes_inputs else "engine"
        notes.append(f"Only the {who} quantizes the base's activations.")
    return notes


def _base_of(plan: Plan) -> Base:
    try:
        return read_versioned(json.dumps(plan.config.get(KEY)), Base.model_validate, FORMAT_VERSION)
    except UnreadableError as error:
        raise UnsupportedError(
            f"The adapter's description {error}. Install the same qexport release on both sides."
        ) from None


def _check_samples(samples: list[Sample], is_quantized: bool, read: ReadSample) -> list[str]:
    if not samples:
        return ["The base's weights were not compared with the engine's. Use find_mismatch."]
    worst = 0.0
    for sample in samples:
        if (held := read(sample)) is None:
            continue
        error = _distance(held.cpu().double(), torch.tensor(sample.values, dtype=torch.float64))
        allowed = _QUANTIZATION if is_quantized and not sample.quantized else _ROUNDING
        if not error <= allowed:
            raise UnsupportedError(
                f"The engine's base is not the trainer's: {sample.name} differs by {error:.1%}."
                f" {START_FROM_BASE} If the trainer's base has changed since export_for_rollout,"
                " call that again."
            )
        worst = max(worst, error)
    if worst <= _ROUNDING:
        return []
    return [f"The engine's base is quantized and the trainer's is not: they are {worst:.0%} apart."]


def _distance(held: Tensor, sent: Tensor) -> float:
    """The sine of the angle between them: a kernel may round the inputs that read `held`."""
    held, sent = held.flatten(), sent[: len(held)].flatten()
    if not held.any() or not sent.any():
        return float(held.any() or sent.any())
    cosine = (held @ sent / (held.norm() * sent.norm())).clamp(0, 1)
    return float((1 - cosine.square()).sqrt())
