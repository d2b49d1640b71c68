"""Measures all of a model's static weight amax into one buffer, by a table that is planned once.

A shard is measured where it is, and the ranks' results are all-reduced. Only a weight that has to
be computed first, as under LoRA, or that no format describes, is read and measured by itself.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qexport.compat.torch import own_modules, own_parameters
from qexport.formats import FORMATS, Scheme, StoredScheme, codec
from qexport.kernels import new_batch
from qexport.kernels.addresses import Addresses
from qexport.kernels.amax import measure_amax
from qexport.kernels.fused import FusedBatch
from qexport.kernels.table import Operand, can_read
from qexport.sources import quantizers
from qexport.sources.devices import computing_on
from qexport.sources.live import ParamTensors
from qexport.sources.megatron.groups import device_of
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam
from qexport.sources.training_device import training_device
from qexport.sources.walk import Param, join
from qexport.training import amax, sharded, weights

_CPU = torch.device("cpu")


class _Matrix(NamedTuple):
    """Rows of what `stage` sees in `dtype`. The first block is number `first` of its amax."""

    stage: Quantizer
    first: int
    shape: tuple[int, ...]
    block: tuple[int, int]
    dtype: torch.dtype


class _Finish(NamedTuple):
    """What a measured amax still needs.

    Attributes:
        groups: It is all-reduced over each of these.
        rounding: The format that rounds it, and the dtype that it must then fit.
    """

    groups: tuple[dist.ProcessGroup, ...]
    rounding: tuple[str, torch.dtype] | None


class AmaxReader:
    """Making one is no collective, so ranks need not plan at the same time.

    Args:
        wanted: Which of the enabled weight quantizers to measure for.

    Attributes:
        spans: Where each quantizer's amax is in what `read` returns.
    """

    def __init__(
        self, model: nn.Module, wanted: Callable[[Quantizer], bool] = amax.is_static
    ) -> None:
        self._wanted = wanted
        shards = sharded.quantized_params(model)
        modules = _with_enabled_quantizers(model, shards)
        shards = [each for each in shards if _stages(each)]
        own = [
            Param(join(name, attr), module, attr, False, tuple(tensor.shape), tensor.dtype)
            for module, name in modules.items()
            for attr, tensor in own_parameters(module).items()
            if tensor is not None
        ]
        self._tensors = ParamTensors([*own, *shards])
        self._tensors.require_storage()
        devices = [it.device for it in self._tensors() if not it.is_meta]
        self._device = next((it for it in devices if it != _CPU), _CPU)
        addresses, batch = Addresses(self._tensors(), self._device), new_batch(self._device, 0)
        self._table = batch.new_table() if isinstance(batch, FusedBatch) else None
        self._layout = addresses.layout

        self._finishes: dict[Quantizer, _Finish] = {}
        self._located: list[tuple[_Matrix, Operand]] = []
        self._pieces: list[tuple[_Matrix, Callable[[], Tensor]]] = []
        self._gathered: list[ShardedParam] = []
        self._computed: list[nn.Module] = []
        self._owners: dict[Quantizer, nn.Module] = {}
        for param in shards:
            self._add_shard(param, addresses)
        found = weights.of_modules(model, list(modules), self._owners)
        for module, seen in itertools.groupby(found, itemgetter(0)):
            self._add_module(module, seen, addresses)
        if not self._computed:
            self._owners.clear()

        self.spans, self._runs = _lay_out(self._finishes)
        self._size = sum(span.stop - span.start for span in self.spans.values())
        for matrix, source in self._located:
            assert self._table is not None
            first = self.spans[matrix.stage].start + matrix.first
            out = Operand(len(addresses.values), 4 * first, torch.float32)
            self._table.measure(None, source, matrix.shape, matrix.block, matrix.dtype, out)
        del self._located, self._finishes

    def locate(self) -> Addresses | None:
        """Where the weights are now, for `read`. `None` if the plan no longer fits them."""
        addresses = Addresses(self._tensors(), self._device)
        return addresses if addresses.layout == self._layout else None

    def read(self, model: nn.Module, addresses: Addresses) -> Tensor:
        """fp32 [all amax values], without waiting for the device. Every rank calls this."""
        self._tensors.require_storage()
        values = torch.zeros(self._size, dtype=torch.float32, device=self._device)
        if self._table is not None:
            batch: Any = new_batch(self._device, 0)
            batch.run(self._table, amax.with_addresses(addresses, values))
        for matrix, read in self._pieces:
            found = measure_amax(read(), Scheme("", matrix.block)).to(matrix.dtype)
            first = self.spans[matrix.stage].start + matrix.first
            _raise_to(values[first : first + found.numel()], found)
        if self._gathered or self._computed:
            with computing_on(training_device(model)):  # LoRA's BA is not the same everywhere
                self._read_one_by_one(model, values)
        by_group = defaultdict(list)
        for finish, span in self._runs.items():
            for group in finish.groups:
                by_group[group].append(values[span])
        for group, runs in by_group.items():
            _all_reduce(runs, group)
        for finish, span in self._runs.items():
            if finish.rounding is not None:
                number, dtype = finish.rounding
                values[span] = FORMATS[number].rounded_amax(values[span]).to(dtype)
        return values

    def _read_one_by_one(self, model: nn.Module, values: Tensor) -> None:
        for found in (
            weights.of_shards(self._gathered),
            weights.of_modules(model, self._computed, self._owners),
        ):
            for _, weight, stage in found:
                if (span := self.spans.get(stage)) is not None:
                    _raise_to(values[span], amax.measure(stage, weight))

    def _add_module(
        self, module: nn.Module, seen: Iterator[tuple[Any, Tensor, Quantizer]], addresses: Addresses
    ) -> None:
        found = []
        for _, weight, stage in seen:
            if self._wanted(stage):
                shape, group = tuple(weight.shape), amax.tensor_parallel_group(module, stage)
                groups = () if group is None else (group,)
                self._finishes[stage] = _Finish(groups, _rounding(stage, shape, weight.dtype))
                block = _block(stage, shape)
                matrix = block and _Matrix(stage, 0, shape, block, weight.dtype)
                found.append((matrix, matrix and self._source(matrix, weight, addresses)))
        if all(source for _, source in found):
            self._located += found  # type: ignore[arg-type]
        else:
            self._computed.append(module)

    def _add_shard(self, param: ShardedParam, addresses: Addresses) -> None:
        """Every rank must decide alike whether it is gathered."""
        shape = param.shard.shape_of(0 if param.stacked else None)
        static = [(expert, it) for expert, it in _stages(param) if self._wanted(it)]
        if not static:
            return
        blocks = [_block(stage, shape) for _, stage in static]
        in_place = all(blocks) and not param.factors and sharded.holds_runs(param.shard)
        groups = defaultdict(list)
        for quantizer, group in sharded.amax_groups(param):
            groups[quantizer].append(group)
        shard_groups = sharded.shard_groups(param.shard) if in_place else []
        for _, stage in static:
            parallel = amax.tensor_parallel_group(param.module, stage)
            found = [*shard_groups, *([] if parallel is None else [parallel]), *groups[stage]]
            rounding = _rounding(stage, shape, param.dtype)
            self._finishes[stage] = _Finish(tuple(dict.fromkeys(found)), rounding)
        if not in_place:
            self._gathered.append(param)
            return
        for (expert, stage), block in zip(static, blocks, strict=True):
            assert block is not None
            box = param.shard.box(expert)
            start = box.start[0] * (shape[1] if param.flat is None else 1)
            for skip, size, first in _cut(start, math.prod(box.shape), shape, block):
                matrix = _Matrix(stage, first, size, block, param.dtype)
                read = functools.partial(_piece, box.read, skip, size)
                if (source := self._source(matrix, read(), addresses)) is None:
                    self._pieces.append((matrix, read))
                else:
                    self._located.append((matrix, source))

    def _source(self, matrix: _Matrix, view: Tensor, addresses: Addresses) -> Operand | None:
        readable = can_read(matrix.shape, matrix.block, view.dtype, matrix.dtype)
        plain = type(view) in (Tensor, nn.Parameter)
        return addresses.locate(view) if self._table is not None and readable and plain else None


def _with_enabled_quantizers(model: nn.Module, shards: list[ShardedParam]) -> dict[nn.Module, str]:
    """The modules whose unsharded weights may have an amax, with their names."""

    def has_any(module: nn.Module) -> bool:
        children = own_modules(module).items()
        holders = (it for name, it in children if it is not None and "weight_quantizer" in name)
        return any(quantizers.is_enabled_stage(each) for it in holders for each in it.modules())

    def base(module: nn.Module) -> nn.Module:
        """An adapter on a stack of experts leaves the quantizers on its base layer."""
        return module if (inner := own_modules(module).get("base_layer")) is None else base(inner)

    names = {module: name for name, module in model.named_modules()}
    found = weights.unsharded_modules(model, shards)
    return {it: names[it] for it in found if has_any(it) or has_any(base(it))}


def _stages(param: ShardedParam) -> list[tuple[int | None, Quantizer]]:
    """Each enabled quantizer of it, with its expert."""
    held = [(e if param.stacked else None, it.quantizer) for e, it in enumerate(param.weight_refs)]
    if param.adapted_first and "weight_quantizer" in own_modules(param.module):
        held.append((None, param.module.weight_quantizer))
    return [(e, stage) for e, it in held for stage in quantizers.stages(it) if stage.is_enabled]


def _block(stage: Quantizer, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """What one value of its amax covers, if it has one for each such block of a matrix."""
    scheme, stored = quantizers.weight_scheme(stage), quantizers.stored_amax(stage)
    if not isinstance(scheme, Scheme) or len(shape) != 2 or stored is None:
        return None
    block = codec.amax_block(scheme)
    return block if math.prod(Scheme("", block).grid(*shape)) == stored.numel() else None


def _rounding(
    stage: Quantizer, shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[str, torch.dtype] | None:
    if quantizers.scale_fmt(stage) is None or len(shape) != 2:
        return None
    scheme = quantizers.weight_scheme(stage)
    if not isinstance(scheme, Scheme) or isinstance(scheme, StoredScheme):
        return None
    return scheme.format, dtype


def _lay_out(
    finishes: dict[Quantizer, _Finish],
) -> tuple[dict[Quantizer, slice], dict[_Finish, slice]]:
    """Those that need the same lie together, in the model's order, which all ranks share."""
    alike = defaultdict(list)
    for stage, finish in finishes.items():
        alike[finish].append(stage)
    spans, runs, end = {}, {}, 0
    for finish, stages in alike.items():
        start = end
        for stage in stages:
            stored: Any = quantizers.stored_amax(stage)
            spans[stage] = slice(end, end := end + stored.numel())
        runs[finish] = slice(start, end)
    return spans, runs


def _cut(
    start: int, count: int, shape: tuple[int, ...], block: tuple[int, int]
) -> Iterator[tuple[int, tuple[int, int], int]]:
    """Divide `count` elements of a matrix, from number `start`, into matrices whose blocks line up.

    Yields the elements that come before each, its shape, and the number of its first block.
    """
    tiles, cols = Scheme("", block), shape[1]
    (height, width), across = tiles.block_in(*shape), tiles.grid(*shape)[1]
    done = 0
    while (left := count - done) > 0:
        row, col = divmod(start + done, cols)
        if col or left < cols:
            size = 1, min(left, cols - col, -col % width or cols)
        else:
            size = min(left // cols, -row % height or left), cols
        yield done, size, row // height * across + col // width
        done += math.prod(size)


def _piece(read: Callable[[], Tensor], skip: int, shape: tuple[int, int]) -> Tensor:
    return read().reshape(-1)[skip : skip + math.prod(shape)].view(shape)


def _raise_to(out: Tensor, found: Tensor) -> None:
    """Magnitudes order as their bits do, with NaN above them all."""
    bits = found.reshape(out.shape).to(out).view(torch.int32) & 0x7FFFFFFF
    out.view(torch.int32).clamp_(min=bits)


def _all_reduce(runs: list[Tensor], group: dist.ProcessGroup) -> None:
    """As bits, since a backend's maximum of floats may drop a NaN."""
    joined = runs[0] if len(runs) == 1 else torch.cat(runs)
    if joined.is_cpu:  # the weights may be offloaded
        joined = joined.to(device_of(group))
    dist.all_reduce(joined.view(torch.int32), dist.ReduceOp.MAX, group)
    if joined is not runs[0]:
        for run, reduced in zip(runs, joined.split(list(map(len, runs))), strict=True):
            run.copy_(reduced)
