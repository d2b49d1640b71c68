"""Finds a Transformers model's heads, towers, routers and convolutions by its structure.

No module's name is read. Only types and shapes are, so the model may be on the meta device.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from qexport.compat.torch import own_modules, own_parameters
from qexport.sources import quantizers, wrappers

ModuleKind = Literal["embedding", "head", "tower", "router", "convolution"]
"""A projector counts with its tower, and a shared expert's gate with the routers."""

_CONVOLUTIONS = (
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d,
)  # fmt: skip
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ROUTED = ("num_experts", "num_local_experts", "n_routed_experts")
_ALSO_SCORED = ("n_shared_experts", "zero_expert_num")


def module_kinds(model: nn.Module) -> dict[nn.Module, ModuleKind]:
    """The modules of each kind, with their wrappers. There are none without a language model."""
    stacks = {it: config for each in _language_models(model) for it, config in _stacks(each)}
    if not stacks:
        return {}
    widths = {_width(config) for config in stacks.values()}
    found: dict[nn.Module, ModuleKind] = {}
    for module in _outside(model, set(stacks)):
        found[module] = _kind_outside(module, widths)
    for stack, config in stacks.items():
        for module in _descendants(stack):
            if _is_convolution(module):
                found[module] = "convolution"
            found |= dict.fromkeys(_routers(module, config), "router")
    return found


def _language_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost Transformers models that embed tokens. A trainer may have put a head on one."""
    bare = _bare(module)
    if isinstance(bare, PreTrainedModel) and _token_embeddings(bare):
        yield bare
    else:
        for child in _children(module):
            yield from _language_models(child)


def _token_embeddings(model: Any) -> list[nn.Module]:
    """Those of the model and of its decoder, which differ if it has a text encoder too."""
    found = []
    for owner in (lambda: model, model.get_decoder):
        with contextlib.suppress(NotImplementedError, AttributeError):
            if isinstance(embedding := owner().get_input_embeddings(), nn.Module):
                found.append(_bare(embedding))
    return [it for it in found if any(isinstance(each, nn.Embedding) for each in it.modules())]


def _stacks(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """The lists of decoder layers, with their config. BLT has them in three submodels."""
    nearest = dict(_nearest_to_embedding(model))
    yield from nearest.items()
    configs = {each: config for stack, config in nearest.items() for each in _layer_types(stack)}
    for part in _outside(model, set(nearest)):
        for stack in filter(_is_layer_list, _descendants(part)):
            yield from ((stack, configs[it]) for it in _layer_types(stack) if it in configs)


def _layer_types(stack: nn.Module) -> list[type]:
    layers = map(_bare, _children(stack))
    return [type(it) for it in layers if not isinstance(it, _CONTAINERS)]


def _nearest_to_embedding(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for embedding in _token_embeddings(model):
        path = _path(model, embedding)
        for depth in reversed(range(len(path))):
            config = next(filter(None, map(_config, path[depth::-1])))
            if found := list(_layer_lists(path[depth], config)):
                yield from ((each, config) for each in found)
                break


def _path(module: nn.Module, target: nn.Module) -> list[nn.Module]:
    """From `module` down to the parent of `target`. Empty if it is not there."""
    for child in _children(module):
        if _bare(child) is target:
            return [module]
        if below := _path(child, target):
            return [module, *below]
    return []


def _layer_lists(module: nn.Module, config: Any) -> Iterator[nn.Module]:
    """Some families keep a tower inside the language model. It has a config of its own."""
    for child in _children(module):
        if _is_layer_list(child):
            yield child
        elif type(_config(child) or config) is type(config):
            yield from _layer_lists(child, config)


def _is_layer_list(module: nn.Module) -> bool:
    layers = _children(module) if isinstance(_bare(module), nn.ModuleList) else []
    return any(_matrices(part) for layer in layers for part in _children(layer))


def _outside(module: nn.Module, stacks: set[nn.Module]) -> Iterator[nn.Module]:
    for child in _children(module):
        if child in stacks:
            continue
        if any(each in stacks for each in _descendants(child)):
            yield from _outside(child, stacks)
        else:
            yield child


def _kind_outside(module: nn.Module, widths: set[int]) -> ModuleKind:
    """A head goes from the language model's width to another. A projector leads to that width."""
    if isinstance(_bare(module), nn.Embedding):
        return "embedding"
    encodes = any(
        isinstance(_bare(each), _CONVOLUTIONS) or _is_layer_list(each)
        for each in _descendants(module)
    )
    matrices = _matrices(module)
    scores = matrices and matrices[0][1] in widths and matrices[-1][0] not in widths
    return "head" if scores and not encodes else "tower"


def _is_convolution(module: nn.Module) -> bool:
    """Also one with a single linear layer, which makes its kernel. A mixer has two or more."""
    bare, parts = _bare(module), [_bare(each) for each in _children(module)]
    if isinstance(bare, _CONVOLUTIONS):
        return True
    holds_one = any(isinstance(each, _CONVOLUTIONS) for each in parts)
    convolves = holds_one or "Convolution" in type(bare).__name__
    return convolves and sum(len(_matrices(each)) for each in parts) == 1


def _routers(block: nn.Module, config: Any) -> Iterator[nn.Module]:
    """Beside a layer's experts, what ends in a score for each of them, or in fewer."""
    held = max(map(_experts_in, _children(block)), default=0)
    if not held:
        return
    # A rank may hold only some experts, and a router may have one more score, for none of them.
    most = max([held, *_stated(config, _ROUTED)]) + sum(_stated(config, _ALSO_SCORED)) + 1
    for child in _children(block):
        if _ends_in_scores(child, most) and not any(map(_experts_in, _descendants(child))):
            yield child


def _ends_in_scores(module: nn.Module, most: int) -> bool:
    """A shared expert may be as narrow as a router, but one of its matrices reads that width."""
    *others, (outputs, _) = _matrices(module) or [(most + 1, 0)]
    return outputs <= most and all(inputs != outputs for _, inputs in others)


def _stated(config: Any, names: tuple[str, ...]) -> list[int]:
    return [it for name in names if isinstance(it := getattr(config, name, None), int)]


def _experts_in(module: nn.Module) -> int:
    """How many experts it consists of, as a list or in stacked weights. Otherwise 0."""
    bare = _bare(module)
    if isinstance(bare, nn.ModuleList):
        return len(bare) if _matrices(bare) else 0
    if isinstance(bare, _CONVOLUTIONS):
        return 0
    if stacked := [shape[0] for shape in _shapes(bare) if len(shape) == 3]:
        return max(stacked)
    return min((_experts_in(each) for each in _children(bare) if _has_weights(each)), default=0)


def _has_weights(module: nn.Module) -> bool:
    return any(len(shape) > 1 for each in _descendants(module) for shape in _shapes(each))


def _matrices(module: nn.Module) -> list[tuple[int, ...]]:
    """The outputs and inputs of each matrix in it, in order."""
    return [shape for each in _descendants(module) for shape in _shapes(each) if len(shape) == 2]


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(it.shape) for it in own_parameters(_bare(module)).values() if it is not None]


def _width(config: Any) -> int:
    return getattr(config.get_text_config(), "hidden_size", 0)


def _config(module: nn.Module) -> Any:
    config = vars(_bare(module)).get("config")
    return config if isinstance(config, PretrainedConfig) else None


def _descendants(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in _children(module):
        yield from _descendants(child)


def _children(module: nn.Module) -> list[nn.Module]:
    children = own_modules(_bare(module)).values()
    return [each for each in children if each is not None and not quantizers.is_quantizer(each)]


def _bare(module: nn.Module) -> nn.Module:
    """Without wrappers, and without an adapter's own layers."""
    bare = wrappers.unwrap(module)
    base = own_modules(bare).get("base_layer") if wrappers.is_peft_layer(bare) else None
    return bare if base is None else _bare(base)
