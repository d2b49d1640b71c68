"""Megatron-Bridge 0.5 to 0.8, and mbridge 0.15. Neither offers these things in public."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn

_COMMON = (
    "GPTModelProvider", "HybridModelProvider", "MambaModelProvider", "GPTModelConfig",
    "HybridModelConfig",
)  # fmt: skip


def is_megatron_bridge(bridge: object) -> bool:
    module = sys.modules.get("megatron.bridge.models.conversion.auto_bridge")
    return module is not None and isinstance(bridge, module.AutoBridge)


def is_mbridge(bridge: object) -> bool:
    module = sys.modules.get("mbridge.core.bridge")
    return module is not None and isinstance(bridge, module.Bridge)


def config_of(bridge: Any) -> Any:
    """The Transformers config that either kind of bridge was made from."""
    if is_mbridge(bridge):
        return bridge.hf_config
    return getattr(bridge.hf_pretrained, "config", bridge.hf_pretrained)


def family_bridge(auto_bridge: Any) -> Any:
    """The object that has the family's mappings, set up as an export sets it up."""
    found = copy.copy(auto_bridge._model_bridge)
    found.hf_pretrained, found.hf_config = auto_bridge.hf_pretrained, config_of(auto_bridge)
    return found


def bridge_build(auto_bridge: Any) -> Any:
    """What it builds a model from: a provider, or in the newest families a builder's config."""
    try:
        built = auto_bridge.to_megatron_provider(load_weights=False)
    except NotImplementedError:
        built = auto_bridge.get_model_config()
    built.finalize()
    return built


def own_fields(built: Any) -> dict[str, bool]:
    """Each field of what `bridge_build` gives, and whether only its family has that."""
    parts = [it for it in (built, vars(built).get("transformer")) if it is not None]
    kinds = (kind for it in parts for kind in type(it).__mro__ if kind.__name__ in _COMMON)
    common = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    return {it.name: it.name not in common for part in parts for it in dataclasses.fields(part)}


def parallelism(mapping: Any, module: nn.Module) -> str:
    """An `AutoMapping`'s `"column"`, `"row"` or `"replicated"`."""
    return mapping._detect_parallelism_type(module)


@contextlib.contextmanager
def without_collectives(gather: Callable[[Tensor], list[Tensor]], config: Any) -> Iterator[None]:
    """Inside, a mapping sees one stage and one expert-parallel rank, and gathers with `gather`.

    It finds the model's `config` on a module that has none, as in the bridge's own export.
    """
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

    with mock.patch.multiple(
        MegatronParamMapping,
        pp_size=1,
        ep_size=1,
        gather_from_tp_ranks=lambda _, tensor: gather(tensor),
        _get_config=lambda _, module, **__: getattr(module, "config", config),
    ):
        yield


def mbridge_names(bridge: Any, name: str) -> list[str] | None:
    try:
        return bridge._weight_name_mapping_mcore_to_hf(name)
    except (NotImplementedError, IndexError):
        return None


def mbridge_rearranges(bridge: Any) -> bool:
    """Whether its family converts tensors in a way of its own."""
    base = sys.modules["mbridge.core.bridge"].Bridge
    methods = ("_weight_to_hf_format", "_weight_merge_across_tp")
    return any(getattr(type(bridge), name) is not getattr(base, name) for name in methods)


def mbridge_convert(bridge: Any, name: str, shards: list[Tensor], own: Tensor) -> dict[str, Tensor]:
    """`own` is the trainer's parameter, whose attributes say how it is divided."""
    whole = shards[0] if len(shards) == 1 else bridge._weight_merge_across_tp(name, shards, own)
    return dict(zip(*bridge._weight_to_hf_format(name, whole), strict=True))


def mbridge_build(bridge: Any) -> tuple[Any, dict[str, Any]]:
    """The config and the model's arguments that it builds, but for its caller's overrides."""
    plain = copy.copy(bridge)
    plain.extra_args = {}
    plain.config = plain._build_config()
    return plain.config, plain._get_gptmodel_args()
