"""A maker's quantized checkpoint, which has no plan of its own, as an engine or as a model."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from qexport.arguments import usable_device, user_path
from qexport.engines.local.model import LocalModel, outline
from qexport.errors import InputError
from qexport.formats.dtypes import dtype_name
from qexport.layouts import FOLDED
from qexport.planning.planner import bind_plan
from qexport.sources import read_source
from qexport.sources.source import ReadOptions
from qexport.training.quantize import quantize_on_meta
from qexport.wire.checkpoint import PLAN_FILE, read_plan, read_tensors, require_intact
from qexport.wire.config import without_quantization
from qexport.wire.plan import Plan
from qexport.wire.quantized import CheckpointName, QuantizedCheckpoint, open_checkpoint
from qexport.wire.quantized_files import CONFIG_FILE, find_folder, is_hub_name


def load_dequantized(
    checkpoint: CheckpointName,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
) -> PreTrainedModel:
    """A quantized checkpoint as a plain Transformers model, to train. It is in evaluation mode.

    It takes every checkpoint that `quantize` takes, also those that Transformers cannot load.

    Args:
        checkpoint: A folder, or a name on the hub.
        dtype: By default, the one in the checkpoint's config.
    """
    release = open_checkpoint(checkpoint)
    require_intact(release.folder)
    plan = plan_of(release)
    tensors = [it for it in plan.tensors if it.role not in ("input_scale", "kv_scale")]
    plan = dataclasses.replace(plan, tensors=tuple(tensors), activations={})
    local = LocalModel(plan, usable_device(device))
    model: Any = local.model
    if dtype is not None and dtype_name(dtype) != plan.dtype:
        for parameter in model.parameters():
            if dtype_name(parameter.dtype) == plan.dtype:
                parameter.data = parameter.data.to(dtype)
        model.config.dtype = dtype
    local.load(_Tensors(release, plan))
    model.name_or_path = model.config.name_or_path = str(release.folder)
    if model.can_generate() and (release.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(release.folder)
    return model.requires_grad_(True)


def read_start(name: CheckpointName) -> tuple[Path, Plan, Iterator[tuple[str, Tensor]]]:
    """The folder, the plan and the tensors of a saved export, or else of a maker's checkpoint."""
    folder = user_path(name)
    if isinstance(name, str) and is_hub_name(name):
        folder = find_folder(name)
    if os.path.exists(folder / PLAN_FILE) or not os.path.exists(folder / CONFIG_FILE):
        plan = read_plan(folder)
        return folder, plan, read_tensors(folder, plan)
    try:
        release = open_checkpoint(folder)
    except InputError as error:
        raise InputError(
            f"{folder} is not a saved export, which Export.save writes, nor a quantized checkpoint"
            f" that can be served: {error}"
        ) from None
    plan = plan_of(release)
    return folder, plan, iter(_Tensors(release, plan).items())


def plan_of(release: QuantizedCheckpoint) -> Plan:
    """That of an export `like=` it."""
    dtype = release.dtype or torch.bfloat16
    config = without_quantization(release.config)
    model = outline(Plan(FOLDED, False, dtype_name(dtype), config, ()))
    model.name_or_path = model.config.name_or_path = str(release.folder)
    quantize_on_meta(model, release.folder)
    known = frozenset(release.weight_names())
    options = ReadOptions(dtype=dtype, packs=True, layout=release.layout, known=known)
    source = read_source(model, options)
    return bind_plan(source, release.layout, True, like=release).plan


class _Tensors(Mapping[str, Tensor]):
    """The plan's tensors, each mapped from its file when it is asked for."""

    def __init__(self, release: QuantizedCheckpoint, plan: Plan) -> None:
        if missing := next((it for it in plan.by_name if it not in release.tensors), None):
            raise InputError(f"{release.name} lacks {missing}, which its model needs.")
        self._read, self._names = release.reader(), plan.by_name

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
