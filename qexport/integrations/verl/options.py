"""qexport's settings in verl's config."""

from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from qexport.arguments import DEFAULT_TIMEOUT, did_you_mean
from qexport.errors import InputError
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE

PREFIX = "qexport_"
# The one free-form part of verl's config that a trainer, a reference policy and a server all get.
PLACE = "actor_rollout_ref.model.override_config"


class Options(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Each is `PLACE.PREFIX<name>`. docs/verl.md describes them."""

    recipe: str | None
    layout: Literal["folded", "compressed-tensors", "modelopt", "fp8", "mxfp4"] = "folded"
    keep_attrs: bool = True
    delta: bool = False
    calibration: str | None = None
    quantize_reference: bool = True
    save_export: bool = True
    transport: Literal["auto", "cuda-ipc", "shared-memory", "broadcast"] = "auto"
    bucket_size: pydantic.PositiveInt = DEFAULT_BUCKET_SIZE
    timeout: float = pydantic.Field(DEFAULT_TIMEOUT, gt=0, allow_inf_nan=False)


def read_options(override_config: Mapping[str, Any]) -> Options:
    given = {
        key.removeprefix(PREFIX): value
        for key, value in override_config.items()
        if key.startswith(PREFIX)
    }
    if unknown := given.keys() - Options.model_fields.keys():
        name = min(unknown)
        hint = did_you_mean(name, Options.model_fields, lambda choice: PREFIX + choice)
        known = ", ".join(PREFIX + each for each in Options.model_fields)
        raise InputError(f"{PLACE}.{PREFIX}{name} is no setting.{hint} Settings: {known}.")
    if "recipe" not in given:
        raise InputError(
            f"The job names no recipe. Add +{PLACE}.{PREFIX}recipe=int4_w4a16, or another, or null"
            " to send unquantized weights."
        )
    try:
        return Options(**given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{PLACE}.{PREFIX}{first['loc'][0]} is {first['input']!r:.100}. {first['msg']}."
        ) from None
