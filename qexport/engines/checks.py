"""Whether a server has a loader for a plan, and which config it was started from."""

import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qexport.errors import UnsupportedError
from qexport.layouts.modelopt import QUANT_CONFIG_FILE
from qexport.wire.checkpoint import stored_names
from qexport.wire.config import check_config, check_stored
from qexport.wire.layers import packed_methods, why_no_server_holds
from qexport.wire.plan import Plan


def check_layout(plan: Plan, engine: str) -> None:
    """Refuse a layout, or a format in it, that the engine has no loader for."""
    if engine in plan.passed:
        return
    rule = _RULES.get((engine, plan.layout))
    problem = rule and rule(plan)
    if not problem and engine in ("vLLM", "SGLang"):
        problem = why_no_server_holds(plan, engine)
    if problem:
        raise UnsupportedError(f"{engine} cannot serve this {plan.layout} export: {problem}.")
    plan.passed.add(engine)


def check_folder(plan: Plan, folders: Iterable[object], overrides: object = None) -> list[str]:
    """For an engine that tells only where its model came from. Returns notes for the report.

    Args:
        overrides: The keys that the engine's flags replace in that config, as a dict or as JSON.
    """
    paths = [Path(str(folder)) for folder in folders]
    found = ((path, config) for path in paths if (config := read_config(path)))
    folder, config = next(found, (Path(), None))
    changes = _as_dict(overrides)
    if config is None:
        if changes:
            check_config(plan, _overridden(plan.config, changes))
        for file in (path / "config.json" for path in paths if path.is_absolute()):
            if os.path.lexists(file):
                return [f"{file} cannot be read as a config, so the engine's was not checked."]
        return ["The engine's model folder is not on this host, so its config was not checked."]
    if changes or config != plan.config:
        check_config(plan, _overridden(_with_defaults(json.dumps(config)), changes))
        if config.get("quantization_config") and (key := f"tensors in {folder}") not in plan.passed:
            check_stored(plan, stored_names(folder))
            plan.passed.add(key)
    return []


def read_config(folder: object) -> dict[str, Any] | None:
    """The `config.json` in an engine's model folder, if this host has that folder."""
    config = _read_json(Path(str(folder)) / "config.json")
    nested = ("text_config", "quantization_config")
    if config is None or not all(isinstance(config.get(key) or {}, dict) for key in nested):
        return None
    apart = _read_json(Path(str(folder)) / QUANT_CONFIG_FILE)
    if apart and not config.get("quantization_config"):
        config["quantization_config"] = apart
    return config


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        found = json.loads(path.read_bytes()) if path.is_absolute() and path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _as_dict(overrides: object) -> dict[str, Any]:
    try:
        found = json.loads(overrides) if isinstance(overrides, str) else overrides
    except ValueError:  # vLLM also takes a function, and reports its name
        return {}
    return found if isinstance(found, dict) else {}


def _overridden(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    found = config | changes
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        if nested and key.endswith("_config"):
            found[key] = _overridden(config[key], value)
    if "rope_parameters" in changes and "rope_scaling" not in changes:
        found.pop("rope_scaling", None)
    return found


@functools.lru_cache(maxsize=8)
def _with_defaults(text: str) -> dict[str, Any]:
    """The config as the engine's Transformers completes it. A maker's file leaves much out."""
    config = json.loads(text)
    try:
        from transformers import CONFIG_MAPPING

        from qexport.compat.transformers import with_infinities

        return CONFIG_MAPPING[config["model_type"]].from_dict(with_infinities(config)).to_dict()
    except Exception:  # noqa: BLE001  (no Transformers, an unknown family, or any validator)
        return config


def _vllm_fp8(plan: Plan) -> str | None:
    if str(plan.config.get("model_type")).startswith("glm5_next"):
        for module in packed_methods(plan):
            if module.endswith(".q_b_proj"):
                return f'it runs {module} in 16 bits. Use layout="compressed-tensors"'
    return None


def _sglang_modelopt(plan: Plan) -> str | None:
    config = plan.config["quantization_config"]
    layers = {layer["quant_algo"] for layer in config.get("quantized_layers", {}).values()}
    if "FP8_PER_CHANNEL_PER_TOKEN" in (config["quant_algo"], *layers):
        return 'it has no FP8_PER_CHANNEL_PER_TOKEN. Use layout="compressed-tensors"'
    if config["quant_algo"] == "FP8_PB_WO":
        return 'it reads FP8_PB_WO only in mixed checkpoints. Use layout="fp8"'
    if "FP8_PB_WO" in layers:
        return 'it has another name for the scales of FP8_PB_WO. Use layout="compressed-tensors"'
    if layers and not any("NVFP4" in each for each in layers):
        return 'it reads mixed formats only if one is NVFP4. Use layout="compressed-tensors"'
    return None


def _lmdeploy_compressed_tensors(plan: Plan) -> str:
    return (
        "it packs only experts, whose loader takes neither an export's `weight_shape` and `ignore`"
        ' nor a second update. Use layout="folded", or layout="fp8" with an FP8 recipe'
    )


def _swift_packed(plan: Plan) -> str:
    return 'it does not undo vLLM\'s repacking before it loads again. Use layout="folded"'


_RULES: dict[tuple[str, str], Callable[[Plan], str | None]] = {
    ("vLLM", "fp8"): _vllm_fp8,
    ("SGLang", "modelopt"): _sglang_modelopt,
    ("LMDeploy", "modelopt"): lambda plan: 'it has no such loader. Use layout="fp8" or "folded"',
    ("LMDeploy", "compressed-tensors"): _lmdeploy_compressed_tensors,
    ("ms-swift", "compressed-tensors"): _swift_packed,
    ("ms-swift", "modelopt"): _swift_packed,
    ("ms-swift", "fp8"): _swift_packed,
    ("ms-swift", "mxfp4"): _swift_packed,
    ("LMDeploy", "mxfp4"): lambda plan: 'it has not been tried with it. Use layout="folded"',
}
