"""Whether vLLM would apply all of an adapter. By itself it drops what it has no place for."""

from typing import Any

from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.models.utils import is_pp_missing_parameter

from qexport.errors import UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.wire.adapter import SEND_WHOLE, module_of, pairs
from qexport.wire.plan import Plan
from qexport.worker.vllm import releases
from qexport.worker.vllm.kernels import absorbed_layers

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What --max-lora-rank takes."""
_ADAPTS_ABSORBED = "apply_mla_absorbed_kv_b_lora"


def check_settings(plan: Plan, manager: Any) -> None:
    if manager is None:
        raise UnsupportedError(
            f"It was started without --enable-lora, so it takes no adapter. Add that, or"
            f" {SEND_WHOLE}."
        )
    if (dtype := manager.lora_config.lora_dtype) != dtype_named(plan.dtype):
        raise UnsupportedError(
            f"It holds adapters in {dtype}, and this one is in {plan.dtype}. Start it with --dtype"
            f" {plan.dtype}, and without --lora-dtype."
        )


def check_layers(plan: Plan, manager: Any) -> dict[str, str]:
    """Returns vLLM's layer for each of the adapter's modules that this pipeline stage has."""
    model, takers, found = manager.model, _takers(manager), {}
    renamer, needed = releases.renamer(model), dict[str, int]()
    for a, _ in pairs(plan):
        module = module_of(a.name)
        name = parse_fine_tuned_lora_name(a.name, renamer)[0]
        if name not in takers:
            if is_pp_missing_parameter(f"{name}.", model):
                continue
            raise _no_place(module, name, manager)
        found[module] = takers[name]
        layer, rank, flag = manager.modules[takers[name]], a.shape[0], "max_lora_rank"
        if isinstance(layer, FusedMoEWithLoRA):
            if name.removesuffix(".base_layer").endswith(".experts"):  # all of them in one
                rank //= layer.global_num_experts
            if getattr(manager.lora_config, "max_expert_lora_rank", None):
                flag = "max_expert_lora_rank"
        needed[flag] = max(needed.get(flag, 0), rank)
    for flag, rank in needed.items():
        if rank > (limit := getattr(manager.lora_config, flag)):
            enough = next((it for it in _RANKS if it >= rank), rank)
            raise UnsupportedError(
                f"The adapter has a rank of {rank}, and vLLM has room for {limit}. Start it with"
                f" --{flag.replace('_', '-')} {enough}."
            )
    return found


def _takers(manager: Any) -> dict[str, str]:
    """For each name that an adapter may have, the layer that would take it."""
    takers, bypassed = dict[str, str](), _read_directly(manager.model)
    mixed = manager.lora_config.enable_mixed_moe_lora_format
    for name, layer in manager.modules.items():
        if getattr(layer, "base_layer", None) in bypassed:
            continue
        names = list(manager.packed_modules.get(name, ()))
        if not isinstance(layer, FusedMoEWithLoRA):
            names.append(name)
        elif isinstance(layer, FusedMoE3DWithLoRA):
            names = [name, f"{name}.base_layer"]
        elif mixed:
            names += [name, f"{name}.base_layer"]
        # A text model's names, in the multimodal model that has it inside.
        others = getattr(manager, "_get_text_lora_names", lambda name: ())
        takers |= {each: name for it in names for each in (it, *others(it))}
    return takers


def _read_directly(model: Any) -> set[Any]:
    """Layers that vLLM wraps for LoRA, and whose weight it then uses without calling them."""
    gates = (it.gate for it in model.modules() if getattr(it, "_fse_fuse_gate", False))
    absorbed = absorbed_layers(model).items()
    found = {it for it, mla in absorbed if not hasattr(mla.kv_b_proj, _ADAPTS_ABSORBED)}
    return found | {getattr(it, "base_layer", it) for it in gates}


def _no_place(module: str, name: str, manager: Any) -> UnsupportedError:
    config, leaf = manager.lora_config, name.rpartition(".")[2]
    mapping = getattr(manager, "mm_mapping", None)
    towers = () if mapping is None else (*mapping.tower_model, *mapping.connector)
    flag = None
    if leaf in getattr(manager, "disabled_embedding_modules", ()):
        flag = "with --enable-lora-embedding-modules"
    elif name.startswith(towers) and not config.enable_tower_connector_lora:
        flag = "with --enable-tower-connector-lora"
    elif config.target_modules is not None:
        flag = "without --lora-target-modules"
    elif ".experts" in name and not config.enable_mixed_moe_lora_format:
        flag = "with --enable-mixed-moe-lora-format"
    start = f"Start it {flag}, or leave" if flag else "Leave"
    return UnsupportedError(
        f"vLLM has no place for the adapter of {module}, and would answer without it. {start} that"
        f" layer out of the LoRA config, or {SEND_WHOLE}."
    )
