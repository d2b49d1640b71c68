"""Finds, by running a model, which layer's output channels become which layers' input columns."""

import contextlib
import copy
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

ForwardArgs = tuple[tuple[Any, ...], dict[str, Any]]
_READING_WEIGHTS = ("weight", "gate_up_proj", "up_proj")
"""The parameter that meets the input first, in a linear layer, a router or stacked experts."""


@dataclass(frozen=True, eq=False)
class ChannelLink:
    """Scaling a channel of `producer`'s output scales columns of the readers' input, and no more.

    Attributes:
        producer: A norm or a linear layer.
        readers: Every module that reads the result, with the weight whose columns meet it.
        channels: For each of those columns, the producer's channel.
    """

    producer: Any
    readers: dict[nn.Module, Tensor]
    channels: Tensor


@contextlib.contextmanager
def first_call(model: nn.Module) -> Iterator[list[ForwardArgs]]:
    """Yields a list that receives a copy of the arguments of the model's first forward pass."""
    calls: list[ForwardArgs] = []

    def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not calls:
            calls.append(copy.deepcopy((args, kwargs)))

    with model.register_forward_pre_hook(keep, with_kwargs=True):
        yield calls


@torch.no_grad()
def find_links(model: nn.Module, call: ForwardArgs, wanted: set[nn.Module]) -> list[ChannelLink]:
    """The links that have one of `wanted` as a reader. Quantizers must be switched off.

    Shapes only suggest a link. It holds if the model's output stays the same when half of the
    producer's channels are halved and their columns doubled, which floating point does exactly.
    """

    def run() -> list[Tensor]:
        args, kwargs = copy.deepcopy(call)  # a forward pass fills the cache that it is given
        return [each for each in tree_leaves(model(*args, **kwargs)) if _is_float(each)]

    names = {module: name for name, module in model.named_modules()}
    expected, order, inputs, outputs = _trace(model, run)
    if not expected:
        return []
    # Some GPU kernels sum in a new order on every run, and fp16 loses bits of small halves.
    half = any(each.dtype == torch.float16 for each in model.parameters())
    allowed = 4 * _distance(run(), expected) + (3e-3 if half else 1e-5)

    uses: Counter[Tensor] = Counter(
        each for _, each in model.named_parameters(remove_duplicate=False)
    )
    roles = defaultdict(list)  # the same place in every layer, tried in one pass
    for storage, modules in inputs.items():
        if wanted.isdisjoint(modules):
            continue
        options = [
            link
            for link in _guesses(model, names, order, modules, outputs.get(storage))
            if all(uses[each] == 1 for each in (link.producer.weight, *link.readers.values()))
        ]
        members = (*modules, *(link.producer for link in options))
        roles[tuple(re.sub(r"\d+(?=\.)", "", names[each]) for each in members)].append(options)

    found: list[ChannelLink] = []
    for places in roles.values():
        for links in zip(*places, strict=True):
            with _rescaled(links):
                holds = _distance(run(), expected) <= allowed
            if holds:
                found += links
                break
    return found


def _trace(
    model: nn.Module, run: Callable[[], list[Tensor]]
) -> tuple[list[Tensor], dict[nn.Module, int], dict[Any, list[Any]], dict[Any, Any]]:
    """The output; the order of calls; and each storage's readers and the norm that wrote it."""
    order: dict[nn.Module, int] = {}
    inputs: dict[Any, list[Any]] = defaultdict(list)
    outputs: dict[Any, Any] = {}

    def note(module: Any, args: tuple[Any, ...], output: Any) -> None:
        if module in order:
            return
        order[module] = len(order)
        weight = _reading_weight(module)
        if weight is None:
            if _is_float(output):
                outputs[StorageWeakRef(output.untyped_storage())] = module
        elif args and _is_float(args[0]) and args[0].shape[-1:] == weight.shape[-1:]:
            inputs[StorageWeakRef(args[0].untyped_storage())].append(module)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            own = dict(module.named_parameters(recurse=False))
            if "weight" in own or _reading_weight(module) is not None:
                hooks.enter_context(module.register_forward_hook(note))
        return run(), order, inputs, outputs


def _guesses(
    model: nn.Module,
    names: dict[nn.Module, str],
    order: dict[nn.Module, int],
    modules: list[Any],
    norm: Any,
) -> Iterator[ChannelLink]:
    readers = {each: w for each in modules if (w := _reading_weight(each)) is not None}
    width = next(iter(readers.values())).shape[-1]
    if any(weight.shape[-1] != width for weight in readers.values()):
        return
    if norm is not None:
        if norm.weight.shape == (width,):
            yield ChannelLink(norm, readers, torch.arange(width))
        return
    parent = model.get_submodule(names[modules[0]].rpartition(".")[0])
    earlier = [
        child
        for child in parent.children()
        if isinstance(child, nn.Linear) and order.get(child, len(order)) < order[modules[0]]
    ]
    for producer in sorted(earlier, key=order.__getitem__, reverse=True):
        for channels in _channel_maps(parent, producer.out_features, width):
            yield ChannelLink(producer, readers, channels)


def _channel_maps(parent: nn.Module, rows: int, width: int) -> Iterator[Tensor]:
    """The ways in which `width` columns may come from a layer's `rows` outputs."""
    columns = torch.arange(width)
    if rows >= width:  # all of them, or the last part of a fused layer
        yield rows - width + columns
    size = getattr(parent, "v_head_dim", None) or getattr(parent, "head_dim", None)
    if not isinstance(size, int) or width % size:
        return
    head, within = columns // size, columns % size
    values = rows if rows < width else (rows - width) // 2  # of v_proj, or of a fused qkv_proj
    if 0 < values < width and values % size == 0 and width % values == 0:
        yield rows - values + head // (width // values) * size + within  # heads share their values
    if rows > width and rows % (width // size) == 0:  # each head's values follow its keys
        yield (head + 1) * (rows // (width // size)) - size + within


@contextlib.contextmanager
def _rescaled(links: tuple[ChannelLink, ...]) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as undo:
        for link in links:
            factors = torch.ones(len(link.producer.weight))
            used = link.channels.unique()
            factors[used] = torch.randint(1, 3, used.shape, generator=generator).float()

            def halve(module: Any, args: Any, output: Tensor, factors: Tensor = factors) -> Tensor:
                return output / factors.to(output)

            undo.enter_context(link.producer.register_forward_hook(halve))
            for weight in link.readers.values():
                weight.mul_(columns := factors[link.channels].to(weight))
                undo.callback(weight.div_, columns)
        yield


def _reading_weight(module: nn.Module) -> Tensor | None:
    own = dict(module.named_parameters(recurse=False))
    weight = next((own[name] for name in _READING_WEIGHTS if name in own), None)
    return weight if weight is not None and weight.ndim > 1 else None


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    norm = torch.linalg.vector_norm
    errors = [norm(a - b, dtype=torch.float32) / norm(b, dtype=torch.float32) for a, b in pairs]
    return max(float(error.nan_to_num(torch.inf)) for error in errors)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
