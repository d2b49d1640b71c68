"""Quantizes the model that a command names, as its options say."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import qexport
from qexport.cli import models
from qexport.cli.terminal import Terminal
from qexport.errors import InputError
from qexport.export.recipe import has_quantizers
from qexport.training import rules
from qexport.training.calibration import check_rows
from qexport.training.loaders.recipes import load_recipe
from qexport.training.quantize import quantize_on_meta
from qexport.wire.quantized import open_checkpoint

logger = logging.getLogger(__name__)


class Quantized(NamedTuple):
    """A model, and the checkpoint that its export is like, if any."""

    model: Any
    like: str | None


def quantized(
    terminal: Terminal,
    model: str,
    layout: str | None = None,
    recipe: str | None = None,
    like: str | None = None,
    calibration: Path | None = None,
    tokenizer: str | None = None,
    recalibrate: bool = False,
    dtype: str | None = None,
    device: str = "cpu",
) -> Quantized:
    with terminal.stage(f"Loading {model}"):
        # Mistakes that need no weights are found before they load.
        chosen = None if recipe is None else load_recipe(recipe)
        _check_like(like, layout)
        if calibration is not None and not calibration.is_file():
            raise InputError(f"The calibration file {calibration} does not exist.")
        if tokenizer is not None and calibration is None:
            raise InputError("--tokenizer is for the texts of --calibration. Give that too.")
        folder = models.folder_of(model)
        may_resume = models.has_modelopt_state(folder)  # a folded model keeps its amax
        if chosen and calibration is None and not may_resume and rules.needs_data(chosen):
            raise InputError(
                f"{recipe} needs calibration data. Give --calibration a JSON Lines or Parquet"
                " file, or choose a recipe that needs none, such as fp8_channel."
            )
        if calibration is not None:
            is_run = chosen is not None and rules.needs_data(chosen)
            check_rows(calibration, models.token_bounds(folder) if is_run else None)
        if models.is_packed(folder):
            if recipe is None and like is None:
                recipe, like = _as_it_is(model, layout)
            elif os.path.realpath(model) != os.path.realpath(recipe or like or model):
                logger.warning("%s is quantized already, so its weights are rounded twice.", model)
        given = models.tokenizer(tokenizer) if tokenizer else None
        loaded = models.load(model, dtype, device)
    with terminal.stage("Calibrating"):
        if recipe is None and like is not None and not has_quantizers(loaded):
            recipe = _as_recipe(like)
        if recipe is not None:
            qexport.quantize(loaded, recipe, calibration=calibration, tokenizer=given)
        # A checkpoint's scales are taken as they are, so data must be asked for separately.
        calibrated = chosen is not None and chosen.checkpoint is None
        if not calibrated and (recalibrate or calibration is not None):
            qexport.recalibrate(loaded, calibration=calibration, tokenizer=given)
    return Quantized(loaded, like)


def outlined(
    model: str, layout: str | None, recipe: str | None, like: str | None, dtype: str | None
) -> Quantized:
    """On the meta device."""
    _check_like(like, layout)
    outline = models.outline(model, dtype, with_quantizers=recipe is None)
    if recipe is None and like is None:
        if (
            models.is_packed(model)
            and os.path.isdir(model)
            and any(Path(model).glob("*.safetensors"))
        ):
            recipe, like = _as_it_is(model, layout)
        elif models.is_packed(model):
            logger.warning(
                "%s describes a quantized checkpoint, and this is the plan of the plain model. Name"
                " that checkpoint with --like, which reads its shards, or give --recipe.",
                model,
            )
    if recipe is None and like is not None and not has_quantizers(outline):
        recipe = _as_recipe(like)
    if recipe is not None:
        quantize_on_meta(outline, recipe)
    return Quantized(outline, like)


def export_of(found: Quantized, layout: str | None = None, keep_attrs: bool = True) -> Any:
    given: dict[str, Any] = {} if layout is None else {"layout": layout}
    return qexport.export_for_rollout(found.model, keep_attrs, like=found.like, **given)


def _as_it_is(model: str, layout: str | None) -> tuple[str, str | None]:
    """The recipe and the `like` with which a quantized checkpoint keeps its codes and scales."""
    return _as_recipe(model), model if layout in (None, open_checkpoint(model).layout) else None


def _as_recipe(checkpoint: str) -> str:
    """Its folder may be called as a recipe is, such as `nvfp4`."""
    return str(open_checkpoint(checkpoint).folder)


def _check_like(like: str | None, layout: str | None) -> None:
    if like is not None and layout not in (None, own := open_checkpoint(like).layout):
        raise InputError(f"--like {like} has the layout {own}, not {layout}.")
