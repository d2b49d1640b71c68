"""qexport's settings in verl's config."""

from collections.abc import Mapping
from typing import Any

import pydantic

from qexport.arguments import did_you_mean
from qexport.errors import InputError
from qexport.integrations.policy.options import PluginOptions

PREFIX = "qexport_"
# The one free-form part of verl's config that a trainer, a reference policy and a server all get.
PLACE = "actor_rollout_ref.model.override_config"


class Options(PluginOptions, frozen=True):
    """Each is `PLACE.PREFIX<name>`. docs/verl.md describes them."""

    delta: bool = False
    quantize_reference: bool = True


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
        options = Options(**given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{PLACE}.{PREFIX}{first['loc'][0]} is {first['input']!r:.100}. {first['msg']}."
        ) from None
    if options.rollout_only and options.quantize_reference and "quantize_reference" in given:
        raise InputError(
            f"With {PREFIX}rollout_only, neither the actor nor its reference policy is quantized."
            f" Leave {PLACE}.{PREFIX}quantize_reference out."
        )
    return options
