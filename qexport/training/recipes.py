"""Finding and loading recipes. Importing this file loads neither torch nor ModelOpt."""

import copy
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qexport.errors import InputError, UnsupportedError
from qexport.training import recipe_files
from qexport.training.quiet import quiet
from qexport.training.textfiles import suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the recipes inside the package, and a checkout has them beside it.
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

_ON_WEIGHTS_ALONE = (None, "max", "mse", "lsq")


@dataclass(frozen=True)
class Recipe:
    """A checked ModelOpt configuration, which shares nothing with the caller's.

    Attributes:
        name: What to call it in a message.
        rules: ModelOpt's `QuantizerCfgEntry` list. A later rule overrides an earlier one.
        algorithm: As `mtq.calibrate` takes it.
    """

    name: str
    rules: list[Any]
    algorithm: Any

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The calibration algorithms in order, each as a dict with a `method`."""
        steps = self.algorithm if isinstance(self.algorithm, list) else [self.algorithm]
        return [step if isinstance(step, dict) else {"method": step} for step in steps]

    @property
    def methods(self) -> list[str]:
        return [step["method"] for step in self.steps if step["method"] is not None]

    @property
    def searches_with_data(self) -> bool:
        """Whether the algorithm reads data, whatever the quantizers are."""
        return any(
            step["method"] not in _ON_WEIGHTS_ALONE or (step.get("layerwise") or {}).get("enable")
            for step in self.steps
        )


def shipped_recipes() -> dict[str, str]:
    """The name of each recipe that comes with qexport, and when to choose it."""
    return {
        path.stem: yaml.safe_load(path.read_bytes())["metadata"]["description"]
        for path in sorted(FOLDER.glob("*.yaml"))
    }


def load_recipe(recipe: Any) -> Recipe:
    """A shipped recipe's name, a YAML path, a ModelOpt recipe's name or an `mtq` config."""
    if isinstance(recipe, str | os.PathLike):
        name = os.fspath(recipe)
        return _checked(name, _load_file(name, _locate(name)))
    recipe = getattr(recipe, "quantize", recipe)  # what `modelopt.recipe.load_recipe` returns
    if not isinstance(recipe, Mapping):
        raise InputError(
            f"A recipe is a name, a YAML path or an mtq config, not a {type(recipe).__name__}."
        )
    return _checked("the recipe", copy.deepcopy(dict(recipe)))


def modelopt_folder() -> Path:
    spec = importlib.util.find_spec("modelopt_recipes")
    assert spec is not None
    assert spec.submodule_search_locations
    return Path(spec.submodule_search_locations[0])


def _locate(name: str) -> Path:
    shipped = {path.stem: path for path in FOLDER.glob("*.yaml")}
    if name in shipped:
        return shipped[name]
    library = modelopt_folder()
    folders = (Path(), library, library / "general" / "ptq")
    if found := recipe_files.find(name, folders):
        return found
    path = Path(name).expanduser()
    theirs = [str(each.relative_to(library))[:-5] for each in library.glob("**/ptq/**/*.yaml")]
    if path.suffix.lower() in recipe_files.SUFFIXES and os.path.isdir(path.parent):
        hint = suggestion(name, map(str, path.parent.glob("*.[yY]*[lL]")))
    else:
        hint = ""
    hint = hint or suggestion(name, shipped) or suggestion(name, theirs)
    raise InputError(
        f"There is no recipe or file named {name!r}.{hint} qexport's recipes are "
        f"{', '.join(sorted(shipped))}."
    )


def _load_file(name: str, path: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="qexport-recipe-") as scratch:
        if path.is_dir():  # ModelOpt's other form: metadata.yaml beside quantize.yaml
            path = recipe_files.find("quantize", [path]) or path
        clean = recipe_files.clean_copy(path, Path(scratch), modelopt_folder())

        from modelopt.recipe import load_config
        from modelopt.recipe.config import ModelOptPTQRecipe
        from modelopt.torch.quantization.config import QuantizeConfig

        kind = clean.other_kind()
        if kind is not None:
            raise UnsupportedError(
                f"{name}: this is {kind}, and qexport takes quantization (PTQ) recipes. Apply it "
                "with ModelOpt and export the model, or choose another recipe."
            )
        bare = not clean.keys.isdisjoint(QuantizeConfig.model_fields) or (
            clean.schema or ""
        ).endswith(".QuantizeConfig")
        try:
            with quiet():
                loaded = load_config(
                    clean.path, schema_type=QuantizeConfig if bare else ModelOptPTQRecipe
                )
        except Exception as error:
            raise InputError(f"{name}: {clean.rename(_explain(error))}") from error
    config = loaded if bare else loaded.quantize
    return {key: config[key] for key in config.model_fields_set}


def _checked(name: str, config: dict[str, Any]) -> Recipe:
    from modelopt.torch.quantization.config import QuantizeConfig
    from modelopt.torch.quantization.mode import CalibrateModeRegistry, get_modelike_from_algo_cfg

    try:
        parsed = QuantizeConfig(**config)
    except Exception as error:
        raise InputError(f"{name}: {_explain(error)}") from error
    if "quant_cfg" not in config:
        raise InputError(f"{name}: it has no quant_cfg, the list of rules that choose formats.")
    recipe = Recipe(name, list(parsed.quant_cfg), _plain(parsed.algorithm))

    known = [
        mode.removesuffix("_calibrate")
        for mode in CalibrateModeRegistry._name2descriptor
        if mode.endswith("_calibrate") and not mode.startswith("_")
    ]
    for step in recipe.steps:
        if step.get("method", "") not in (None, *known):
            raise InputError(
                f"{name}: there is no algorithm {step.get('method')!r}."
                f"{suggestion(step.get('method'), known)} ModelOpt has {', '.join(known)}."
            )
        try:
            ((mode, options),) = get_modelike_from_algo_cfg(step)
            CalibrateModeRegistry[mode].config_class(**options)
        except Exception as error:
            raise InputError(f"{name}: algorithm: {_explain(error)}") from error
    return recipe


def _plain(algorithm: Any) -> Any:
    if isinstance(algorithm, list):
        return [_plain(step) for step in algorithm]
    return algorithm.model_dump() if hasattr(algorithm, "model_dump") else algorithm


def _explain(error: BaseException) -> str:
    """One line for what pydantic or ModelOpt's loader found."""
    from pydantic import ValidationError

    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ValidationError):
        cause = cause.__cause__
    if cause is None:
        return " ".join(str(error).split())
    problems = cause.errors()
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    # Pydantic puts the names of a union's types among the keys.
    keys = [str(key) for key in problem["loc"] if str(key).replace("_", "").isalnum()]
    keys = [key for key in keys if key.islower() or key.isdecimal() or key == problem["loc"][-1]]
    if problem["type"] == "extra_forbidden":
        *parents, key = keys or [str(problem["loc"][-1])]
        where = f" in {'.'.join(parents)}" if parents else ""
        return f"unknown key {key!r}{where}.{suggestion(key, _known_keys())}"
    message = " ".join(problem["msg"].removeprefix("Value error, ").split())
    return f"{'.'.join(keys)}: {message}" if keys else message


def _known_keys() -> Iterator[str]:
    from modelopt.recipe import config as recipes
    from modelopt.torch.quantization import config as quantizers

    for each in (
        *vars(quantizers).values(),
        recipes.ModelOptPTQRecipe,
        recipes.RecipeMetadataConfig,
    ):
        if isinstance(each, type):
            yield from getattr(each, "model_fields", ())
    yield "imports"
