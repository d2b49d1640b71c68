"""qexport's settings: one mapping in the framework's config."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic

from qexport.arguments import DEFAULT_TIMEOUT, did_you_mean
from qexport.errors import InputError, UnsupportedError
from qexport.layouts import FOLDED, LAYOUTS
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE


class PluginOptions(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Those of every plug-in. docs/frameworks.md describes them."""

    recipe: str | None
    rollout_only: bool = False
    layout: Literal[LAYOUTS] = FOLDED  # type: ignore[valid-type]
    keep_attrs: bool = True
    calibration: str | None = None
    save_export: bool = True
    transport: Literal["auto", "cuda-ipc", "shared-memory", "broadcast"] = "auto"
    bucket_size: pydantic.PositiveInt = DEFAULT_BUCKET_SIZE
    timeout: float = pydantic.Field(DEFAULT_TIMEOUT, gt=0, allow_inf_nan=False)

    @property
    def training_recipe(self) -> str | None:
        """The recipe that the trainer is quantized with, if it is."""
        return None if self.rollout_only else self.recipe

    def recipe_is_checkpoint(self) -> bool:
        from qexport.training.loaders.recipes import load_recipe  # an engine has no ModelOpt

        return self.recipe is not None and load_recipe(self.recipe).checkpoint is not None

    def export_arguments(self, calibration: Any, tokenizer: Any) -> dict[str, Any]:
        """For `export_for_rollout`. The data is for a trainer without quantizers."""
        arguments = self.model_dump(include={"keep_attrs", "layout", "timeout"})
        if "layout" not in self.model_fields_set and self.recipe_is_checkpoint():
            del arguments["layout"]
            arguments["like"] = self.recipe
        if self.rollout_only and self.recipe is not None:
            arguments |= {"recipe": self.recipe, "calibration": calibration, "tokenizer": tokenizer}
        return arguments


class PolicyOptions(PluginOptions, frozen=True):
    """slime's and NeMo RL's."""

    recipe: str

    @classmethod
    def read(cls, given: object, place: str) -> Self:
        """`place` is where the user writes the mapping."""
        if not isinstance(given, Mapping) or "recipe" not in given:
            raise InputError(
                f"The job names no recipe. Set {place}.recipe to int4_w4a16, or to another of"
                " `qexport recipes`."
            )
        if unknown := given.keys() - cls.model_fields.keys():
            name = min(map(str, unknown))
            hint, known = did_you_mean(name, cls.model_fields), ", ".join(cls.model_fields)
            raise InputError(f"{place}.{name} is no setting.{hint} Settings: {known}.")
        try:
            return cls(**given)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{place}.{first['loc'][0]} is {first['input']!r:.100}. {first['msg']}."
            ) from None

    def export_command(self) -> str:
        """The command that makes a folder for the engine to start from."""
        data = f" --calibration {self.calibration}" if self.calibration else ""
        return f"qexport export MODEL rollout --recipe {self.recipe} --layout {self.layout}{data}"

    def require_max_calibration(self) -> None:
        from qexport.training.loaders.recipes import load_recipe  # an engine has no ModelOpt

        if self.rollout_only:  # the export refuses those that would change a weight
            return
        if others := [name for name in load_recipe(self.recipe).methods if name != "max"]:
            raise UnsupportedError(
                f"{self.recipe} is calibrated by {others[0]}, whose result neither the optimizer's"
                " copy of the weights nor the job's checkpoints would hold. Choose a recipe whose"
                " algorithm is max, such as int4_w4a16 or nvfp4."
            )
