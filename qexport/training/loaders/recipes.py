"""Finding and loading recipes. Importing this file loads neither torch nor ModelOpt."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic
import yaml

from qexport.arguments import did_you_mean
from qexport.errors import InputError, UnsupportedError
from qexport.training.loaders import recipe_files
from qexport.training.loaders.recipe_errors import check_bits, check_sections, explain
from qexport.training.loaders.textfiles import files_beside

if TYPE_CHECKING:
    from qexport.wire.quantized import QuantizedCheckpoint

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has the recipes inside the package, and a checkout has them beside it.
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | pydantic.BaseModel
"""A name, a path, a checkpoint, an `mtq` config, or what `modelopt.recipe.load_recipe` returns."""

_ON_WEIGHTS_ALONE = (None, "max", "mse", "lsq")


@dataclass(frozen=True)
class Recipe:
    """A checked ModelOpt configuration, which shares nothing with the caller's.

    Attributes:
        name: What to call it in a message.
        rules: ModelOpt's `QuantizerCfgEntry` list. A later rule overrides an earlier one.
        algorithm: As `mtq.calibrate` takes it.
        checkpoint: If set, it has the formats and scales, and the rules only switch all off.
    """

    name: str
    rules: list[Any]
    algorithm: Any
    checkpoint: "QuantizedCheckpoint | None" = None

    @property
    def config(self) -> dict[str, Any]:
        """As `mtq.quantize` takes it."""
        return {"quant_cfg": self.rules, "algorithm": self.algorithm}

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The calibration algorithms in order, each as a dict with a `method`."""
        steps = self.algorithm if isinstance(self.algorithm, list) else [self.algorithm]
        return [step if isinstance(step, dict) else {"method": step} for step in steps]

    @property
    def methods(self) -> list[str]:
        return [step["method"] for step in self.steps if step["method"] is not None]

    @property
    def scales_inputs(self) -> bool:
        """Whether the algorithm moves a scale from each weight to its input quantizer."""
        return not {"smoothquant", "awq_lite", "awq_full", "svdquant"}.isdisjoint(self.methods)

    @property
    def searches_with_data(self) -> bool:
        """Whether the algorithm reads data, whatever the quantizers are."""
        from qexport.compat.modelopt import layerwise

        return any(
            step["method"] not in _ON_WEIGHTS_ALONE or layerwise(step).get("enable")
            for step in self.steps
        )


def shipped_recipes() -> dict[str, str]:
    """The name of each recipe that comes with qexport, and when to choose it."""
    return {
        path.stem: yaml.safe_load(path.read_bytes())["metadata"]["description"]
        for path in sorted(FOLDER.glob("*.yaml"))
    }


def load_recipe(recipe: RecipeLike) -> Recipe:
    """A shipped recipe's name, a YAML path, a ModelOpt recipe's name or an `mtq` config.

    Or a quantized checkpoint, as a folder or a name on the hub.
    """
    if isinstance(recipe, str | os.PathLike):
        name = os.fspath(recipe)
        if _is_checkpoint(name):
            return _of_checkpoint(name)
        return _checked(name, _load_file(name, _locate(name)))
    if kind := recipe_files.other_kind(key for key, value in _fields(recipe) if value is not None):
        raise _other_kind("the recipe", kind)
    config = getattr(recipe, "quantize", recipe)  # what `modelopt.recipe.load_recipe` returns
    if not hasattr(config, "items"):  # in 0.44, ModelOpt's config classes are no mappings
        raise InputError(
            f"A recipe is a name, a YAML path or an mtq config, not a {type(config).__name__}."
        )
    return _checked("the recipe", copy.deepcopy(dict(config.items())))


def _fields(recipe: Any) -> Iterable[tuple[Any, Any]]:
    return recipe.items() if hasattr(recipe, "items") else ()


def _other_kind(name: str, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name}: this is {kind}, and qexport takes quantization (PTQ) recipes. Apply it "
        "with ModelOpt and export the model, or choose another recipe."
    )


def _is_checkpoint(name: str) -> bool:
    from qexport.wire.quantized_files import CONFIG_FILE, is_hub_name

    path = Path(os.path.expanduser(name))
    if name in _shipped() or path.suffix.lower() in recipe_files.SUFFIXES:
        return False
    if name and os.path.isdir(path):  # `Path.is_dir` raises for a name that is too long
        return (path / CONFIG_FILE).exists() or any(path.glob("*.safetensors"))
    modelopts = os.path.isdir(recipe_files.modelopt_folder() / name.partition("/")[0])
    return is_hub_name(name) and not modelopts and _find(name) is None


def _of_checkpoint(name: str) -> Recipe:
    from qexport.wire.quantized import open_checkpoint

    checkpoint = open_checkpoint(name)
    rules = [{"quantizer_name": "*", "enable": False}]
    return replace(_checked(name, {"quant_cfg": rules, "algorithm": None}), checkpoint=checkpoint)


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in FOLDER.glob("*.yaml")}


def _find(name: str) -> Path | None:
    return (
        _shipped().get(name)
        or recipe_files.find(name, [Path()])
        or recipe_files.find_modelopts(name)
        or recipe_files.find(name, [recipe_files.modelopt_folder() / "general" / "ptq"])
    )


def _locate(name: str) -> Path:
    if (found := _find(name)) is not None:
        return found
    shipped, path = _shipped(), Path(os.path.expanduser(name))
    is_file_name = path.suffix.lower() in recipe_files.SUFFIXES
    hint = (
        did_you_mean(name, files_beside(path, "*.[yY]*[lL]") if is_file_name else [])
        or did_you_mean(name, shipped)
        or did_you_mean(name, recipe_files.modelopt_names("**/ptq/**/*.yaml"))
    )
    raise InputError(
        f"There is no recipe or file named {name!r:.200}.{hint} qexport's recipes are "
        f"{', '.join(sorted(shipped))}."
    )


def _load_file(name: str, path: Path) -> dict[str, Any]:
    if path.is_dir():  # ModelOpt's other form: metadata.yaml beside quantize.yaml
        path = recipe_files.find("quantize", [path]) or path
    file = recipe_files.read(path)
    if kind := file.other_kind():
        raise _other_kind(name, kind)
    bare = "quant_cfg" in file.content or "algorithm" in file.content
    if bare or (file.schema or "").endswith(".QuantizeConfig"):
        return file.content
    if problem := check_sections(file.content):
        raise InputError(f"{name}: {problem}")
    return file.content["quantize"]


def _checked(name: str, config: dict[str, Any]) -> Recipe:
    from modelopt.torch.quantization.config import QuantizeConfig
    from modelopt.torch.quantization.mode import CalibrateModeRegistry, get_modelike_from_algo_cfg

    from qexport.compat import modelopt as compat

    config = compat.readable(config)
    try:
        parsed = QuantizeConfig(**config)
    except Exception as error:
        raise InputError(f"{name}: {explain(error, config, QuantizeConfig)}") from error
    if "quant_cfg" not in config:
        raise InputError(f"{name}: it has no quant_cfg, the list of rules that choose formats.")
    if problem := check_bits(parsed.quant_cfg):
        raise InputError(f"{name}: {problem}")
    recipe = Recipe(name, compat.applicable(parsed.quant_cfg), _plain(parsed.algorithm))

    known = compat.calibration_algorithms()
    for step in recipe.steps:
        if step.get("method", "") not in (None, *known):
            raise InputError(
                f"{name}: there is no algorithm {step.get('method')!r:.100}."
                f"{did_you_mean(step.get('method'), known)} ModelOpt has {', '.join(known)}."
            )
        ((mode, options),) = get_modelike_from_algo_cfg(step)
        schema = CalibrateModeRegistry[mode].config_class
        try:
            schema(**options)
        except Exception as error:
            raise InputError(f"{name}: algorithm: {explain(error, options, schema)}") from error
        if compat.layerwise(step).get("export_dir"):
            raise UnsupportedError(
                f"{name}: layerwise.export_dir writes a checkpoint while it calibrates, and leaves "
                "a model that cannot be trained. Use the recipe without it."
            )
    return recipe


def _plain(algorithm: Any) -> Any:
    if isinstance(algorithm, list):
        return [_plain(step) for step in algorithm]
    return algorithm.model_dump() if hasattr(algorithm, "model_dump") else algorithm
