"""`export_for_rollout`, and the `Export` that it returns."""

import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qexport.arguments import (
    DEFAULT_TIMEOUT,
    ByteCount,
    Flag,
    Timeout,
    check_choice,
    timeout_or,
    usable_device,
    validated,
)
from qexport.errors import InputError
from qexport.export.state import ExportState
from qexport.export.update import Update
from qexport.export.verification import Verification
from qexport.export.weight_source import WeightSource, weight_source
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.layouts import FOLDED, LAYOUTS
from qexport.planning.planner import bind_plan
from qexport.sources import read_source
from qexport.sources.source import ReadOptions, Source
from qexport.transport.buffers import Buffers, HostPool
from qexport.transport.group_ranks import ranks_of
from qexport.transport.ranks import Ranks
from qexport.wire import checkpoint
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket
from qexport.wire.plan import Plan
from qexport.wire.quantized import QuantizedCheckpoint, open_checkpoint
from qexport.wire.sender import Report, Sender

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from qexport.training.loaders.recipes import RecipeLike
    from qexport.training.types import Calibration, Tokenizer


class _Default(str):
    """Tells an argument that was left out from the same text given."""


_DEFAULT_LAYOUT = _Default(FOLDED)


@validated
def export_for_rollout(
    model: nn.Module | Sequence[nn.Module],
    keep_attrs: Flag = True,
    *,
    layout: str = _DEFAULT_LAYOUT,
    like: "str | os.PathLike[str] | None" = None,
    recipe: "RecipeLike | None" = None,
    calibration: "Calibration | None" = None,
    tokenizer: "Tokenizer | None" = None,
    adapter_only: Flag = False,
    weight_attrs: Flag = True,
    hf_config: "PretrainedConfig | Mapping[str, Any] | str | os.PathLike[str] | None" = None,
    bridge: Any = None,
    dtype: torch.dtype | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> "Export":
    """Plan the export of a model's weights to an inference engine.

    Args:
        model: A Transformers or Megatron-Core model, wrapped or not, or a list of Megatron's
            virtual-pipeline chunks.
        keep_attrs: In the folded layout, send the quantizers' attributes so that the engine can
            quantize activations as the trainer does. Otherwise the export is a plain checkpoint.
        layout: `"folded"`, `"compressed-tensors"`, `"modelopt"`, `"fp8"` or `"mxfp4"`.
        like: A quantized checkpoint, as a folder or a name on the hub. The layout, names, dtypes
            and `quantization_config` are then its own. For a model without quantizers it is the
            `recipe` too.
        recipe: For a model without quantizers: anything that `quantize` takes. Each pass then
            quantizes the current weights on their way out, and the model stays as it is.
        calibration: With `recipe`, the data for a static amax of activations, as for `quantize`.
        tokenizer: For texts in `calibration`. By default, the one saved beside the model.
        adapter_only: Export the LoRA adapter alone, for an engine that holds the base. The layout
            and the recipe are then those of `Export.base`.
        weight_attrs: With `keep_attrs`, also send the weight quantizers' amax, which the folded
            weights already reflect. ModelOpt's fake-quant vLLM server and NeMo RL's need False.
        hf_config: The Transformers config of a Megatron model, which must agree with it. By
            default the bridge's, or else the one that follows from the model.
        bridge: The Megatron-Bridge or mbridge object that names a Megatron model's tensors.
        dtype: What the engine computes in. By default, what the forward pass computes in.
        group: The process group of the ranks that hold this model. By default, all. Each
            of them makes this call, and every later one.
        timeout: The longest that a rank waits for the others, in seconds. `send` has its own.

    Raises:
        UnsupportedError: The layout cannot hold this model exactly.
    """
    check_choice("layout", layout, LAYOUTS)
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise InputError(f"dtype must be one of {COMPUTE_DTYPES}, not {dtype!r}.")
    release = None if like is None else open_checkpoint(like)
    if release is not None:
        layout, dtype = _layout_and_dtype(release, layout, dtype)
        if recipe is None:
            from qexport.export.recipe import has_quantizers  # it loads ModelOpt

            # A folder may have the name of a shipped recipe.
            name = os.path.join(".", release.name) if os.path.isdir(release.name) else release.name
            recipe = None if has_quantizers(model) else name
    layout = str(layout)
    absorb = layout == FOLDED and not keep_attrs
    ranks = ranks_of(group)
    request = ReadOptions(
        absorb, dtype, hf_config, layout != FOLDED, bridge, tuple(ranks.global_ranks), layout
    )
    if release is not None:
        request = dataclasses.replace(request, known=frozenset(release.weight_names()))
    reader = None
    if recipe is not None:
        from qexport.export.recipe import RecipeReader  # it loads ModelOpt

        reader = RecipeReader(model, request, recipe, calibration, tokenizer, group)
    elif calibration is not None or tokenizer is not None:
        raise InputError(
            "calibration= and tokenizer= are for recipe=. For a model that has quantizers, pass"
            " them to qexport.recalibrate."
        )
    read = reader or functools.partial(_read_and_watch, model, request)
    bind = functools.partial(
        bind_plan, layout=layout, keep_attrs=keep_attrs, weight_attrs=weight_attrs, like=release
    )
    options = f"{layout=}, {keep_attrs=}, {weight_attrs=}, {dtype=}"
    if release is not None:
        options += f", like={release.folder.name!r}"
    if reader is not None:
        options += f", recipe={reader.name!r}"

    def export(read: Callable[[], Source]) -> Export:
        return Export(ExportState(ranks, read, bind, options, timeout, reader))

    if adapter_only:
        from qexport.export.adapter import AdapterExport  # it loads Transformers

        return AdapterExport(model, request.dtype, ranks, timeout, read, export)
    return export(read)


class Export:
    """A lazy view of a live model in an engine's layout. Make it once, and use it every step.

    Every use reads the weights and their amax as they are then, and changes nothing in the trainer.
    If quantizers or adapters were added, removed or reconfigured, it plans again first. With
    several ranks, all of them make every call.
    """

    def __init__(self, state: ExportState) -> None:
        self._state = state

    @property
    def plan(self) -> Plan:
        """What will be sent. One of several ranks may read it alone, and `config` too."""
        return self._state.current().plan

    @property
    def config(self) -> dict[str, Any]:
        """The engine's `config.json`."""
        return copy.deepcopy(self.plan.config)

    @property
    def base(self) -> "Export":
        """With `adapter_only`, the export of the model without its adapter. All ranks ask."""
        raise InputError("Only an export with adapter_only=True has a base. This one is whole.")

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor under the engine's name, layer by layer. The tensors are the caller's."""
        state = self._state

        def start(call: Ranks) -> Iterator[tuple[str, Tensor]]:
            state.check(call)
            return state.stream.tensors(call)

        return state.ranks.iterate("the iteration", state.timeout, start)

    def __repr__(self) -> str:
        return f"<Export: {self._state.stream.bound.plan.summary().splitlines()[0]}>"

    def buckets(
        self,
        bucket_size: int = DEFAULT_BUCKET_SIZE,
        *,
        device: torch.device | str | None = None,
        ranks: Sequence[int] | None = None,
    ) -> Iterator[Bucket]:
        """The export as flat buffers. A bucket is valid until the next is asked for.

        Args:
            bucket_size: In bytes. A fusion group above it gets a larger bucket.
            device: Where the buckets are. By default, where the weights are.
            ranks: The ranks that get the buckets. By default, all.
        """

        def start(call: Ranks) -> Iterator[Bucket]:
            receivers = _within_group(call, ranks)
            self._state.check(call, f"bucket_size={bucket_size!r}, ranks={receivers}")
            return self._buckets(call, receivers, bucket_size, device)

        return self._state.ranks.iterate("buckets", self._state.timeout, start)

    def save(
        self, directory: str | os.PathLike[str], *, shard_size: int = checkpoint.DEFAULT_SHARD_SIZE
    ) -> Path:
        """Write a checkpoint that an engine starts from. It appears whole or not at all.

        An earlier export in `directory` is replaced. Any other folder with files is refused.
        """
        state = self._state
        with state.ranks.collective("save", state.timeout) as call:
            path = _save_path(directory, shard_size)
            state.check(call, f"shard_size={shard_size!r}")
            buffers = Buffers(HostPool().lease(torch.device("cpu")).allocate)  # too large to keep
            buckets, bound = (
                state.stream.buckets(call, [0], shard_size, buffers),
                state.stream.bound,
            )
            if call.rank == 0:
                checkpoint.write(path, bound.plan, buckets, bound.source.tokenizer_files())
            else:
                list(buckets)  # it gets none, and encodes its share meanwhile
            call.barrier("the end")
        return path

    def send(
        self,
        sender: Sender | None,
        *,
        bucket_size: int = DEFAULT_BUCKET_SIZE,
        timeout: float = DEFAULT_TIMEOUT,
        version: int | None = None,
        delta: bool = False,
    ) -> Report:
        """Update an engine. The next bucket is encoded while the last one travels.

        Args:
            sender: With several ranks, `None` on those that feed no engine.
            timeout: The longest that any one wait may take, in seconds.
            version: By default, the last one plus one.
            delta: Send only what changed since the version that the engine holds. An engine that
                cannot take that gets everything, and the report's notes say why.
        """
        state, started = self._state, time.perf_counter()
        # The arguments are checked inside, so that one rank's mistake is raised on all.
        with state.ranks.collective("send", timeout_or(timeout, state.timeout)) as call:
            return Update(state, call, sender, bucket_size, timeout, version, delta).run(started)

    def recalibrate(
        self, calibration: "Calibration | None" = None, *, tokenizer: "Tokenizer | None" = None
    ) -> None:
        """With `recipe=`, measure the static amax of activations afresh, on the current weights.

        That of the weights needs no call, since every pass measures it.

        Args:
            calibration: By default, the data that was last given.
        """
        self._state.recalibrate(calibration, tokenizer)

    def as_weight_source(self) -> WeightSource:
        """The export as vLLM's `WeightSource`. Each pass reads the weights as they are then.

        With several ranks, all of them iterate it together, and each gets every tensor.
        """
        return weight_source(self)

    def verify(self, engine: Sender | None = None) -> Verification:
        """Compare the export, and the trainer's kernels, with an independent reference.

        That is ModelOpt's own arithmetic, or the format's plain definition where ModelOpt's needs a
        GPU. Neither the trainer nor the engine is changed.

        Args:
            engine: A `LocalEngine`, or a connection to vLLM's plugin. What each of its layers
                multiplies by is then compared too, so call this before the next optimizer step.
                With several ranks, `None` on those that feed no engine.
        """
        from qexport.export.verify import verify  # it loads ModelOpt, which a send does not need

        state = self._state
        with state.ranks.collective("verify", state.timeout) as call:
            state.check(call)
            everyone = range(call.size)
            routes = state.stream.routes(call, everyone, DEFAULT_BUCKET_SIZE)
            buckets = self._buckets(call, everyone, DEFAULT_BUCKET_SIZE, None)
            report = verify(call, state.stream, routes, buckets, engine, state.timeout)
            recipe = None if state.recipe is None else state.recipe.name
            return dataclasses.replace(report, passes=state.forward_passes(call), recipe=recipe)

    def _buckets(
        self,
        call: Ranks,
        receivers: Sequence[int],
        bucket_size: int,
        device: torch.device | str | None,
    ) -> Iterator[Bucket]:
        stream = self._state.stream
        lease = self._state.pool.lease(
            stream.device(call) if device is None else usable_device(device),
            pinned=stream.encoding_device(call).type == "cuda",
        )
        buckets = stream.buckets(call, receivers, bucket_size, Buffers(lease.allocate))

        def then_release() -> Iterator[Bucket]:
            yield from buckets
            lease.release()

        return then_release()


def _layout_and_dtype(
    like: QuantizedCheckpoint, layout: str, dtype: torch.dtype | None
) -> tuple[str, torch.dtype | None]:
    if layout is not _DEFAULT_LAYOUT and layout != like.layout:
        raise InputError(
            f'layout="{layout}" contradicts like={like.name!r}, whose layout is "{like.layout}".'
            " Leave one of them out."
        )
    return like.layout, dtype or like.dtype


def state_of(export: Export) -> ExportState:
    """For the rest of qexport. It is no method, since those of `Export` are public."""
    return export._state  # noqa: SLF001


def _read_and_watch(model: object, options: ReadOptions) -> Source:
    """A model that ModelOpt quantized or restored has its activations observed from here on."""
    from qexport.sources import peaks

    source = read_source(model, options)
    for quantizer in source.activation_quantizers.values():
        peaks.watch_one(quantizer, source.device())
    return source


@validated
def _save_path(directory: str | os.PathLike[str], shard_size: ByteCount) -> Path:
    """Checks `save`'s arguments once the ranks are in step, so that a mistake is raised on all."""
    return Path(directory)


def _within_group(call: Ranks, global_ranks: Sequence[int] | None) -> list[int]:
    known = call.global_ranks
    if global_ranks is None:
        return list(range(call.size))
    asked = list(global_ranks) if isinstance(global_ranks, Iterable) else []
    if not asked or any(rank not in known for rank in asked):
        raise InputError(
            f"ranks must list some of the global ranks that hold the model, {known}, not"
            f" {global_ranks!r}."
        )
    return sorted({known.index(rank) for rank in asked})
