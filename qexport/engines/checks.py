"""Whether a server has a loader for a plan, and which config it was started from."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qexport.errors import UnsupportedError
from qexport.wire.config import check_config
from qexport.wire.plan import Plan


def check_layout(plan: Plan, engine: str) -> None:
    """Refuse a layout, or a format in it, that the engine has no loader for."""
    rule = _RULES.get((engine, plan.layout))
    if problem := rule and rule(plan):
        raise UnsupportedError(f"{engine} cannot serve this {plan.layout} export: {problem}.")


def check_folder(plan: Plan, folders: Iterable[object]) -> list[str]:
    """For an engine that tells only where its model came from. Returns notes for the report."""
    config = next(filter(None, map(read_config, folders)), None)
    if config is None:
        return ["The engine's model folder is not on this host, so its shapes were not checked."]
    check_config(plan, config)
    return []


def read_config(folder: object) -> dict[str, Any] | None:
    """The `config.json` in an engine's model folder, if this host has that folder."""
    path = Path(str(folder)) / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.is_absolute() and path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    nested = ("text_config", "quantization_config")
    sound = isinstance(config, dict) and all(isinstance(config.get(k) or {}, dict) for k in nested)
    return config if sound else None


def _sglang_modelopt(plan: Plan) -> str | None:
    config = plan.config["quantization_config"]
    layers = {layer["quant_algo"] for layer in config.get("quantized_layers", {}).values()}
    if "FP8_PER_CHANNEL_PER_TOKEN" in (config["quant_algo"], *layers):
        return 'it has no FP8_PER_CHANNEL_PER_TOKEN. Use layout="compressed-tensors"'
    if config["quant_algo"] == "FP8_PB_WO":
        return 'it reads FP8_PB_WO only in mixed checkpoints. Use layout="fp8"'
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
    ("SGLang", "modelopt"): _sglang_modelopt,
    ("LMDeploy", "modelopt"): lambda plan: 'it has no such loader. Use layout="fp8" or "folded"',
    ("LMDeploy", "compressed-tensors"): _lmdeploy_compressed_tensors,
    ("ms-swift", "compressed-tensors"): _swift_packed,
    ("ms-swift", "modelopt"): _swift_packed,
    ("ms-swift", "fp8"): _swift_packed,
}
