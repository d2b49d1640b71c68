"""A worker's side of `Export.verify(engine)`: what its layers hold, beside each bucket.

It takes the messages of an update, through a handler whose `Loader` compares and never writes.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from qexport.errors import TransferError
from qexport.layouts.transposed import is_transposed_linear
from qexport.wire.comparison import Gap, Reading, by_weight, compare_exactly
from qexport.wire.decode import decode_weight
from qexport.wire.messages import Reply
from qexport.wire.plan import Plan, Role
from qexport.worker.handler import UpdateHandler
from qexport.worker.loader import ByKind
from qexport.worker.vllm.adapter import AdapterComparison
from qexport.worker.vllm.experts import TOKENS, Experts
from qexport.worker.vllm.kernels import absorbed_layers
from qexport.worker.vllm.linear import Sent, local_weight, read_absorbed, read_linear
from qexport.worker.vllm.placement import Place, Twin, UnreadableLayerError
from qexport.worker.vllm.stacks import Stacks

log = logging.getLogger(__name__)

_INPUT_AMAX = ".input_quantizer._amax"


def handle(backend: Any, check: Callable[[Plan], object], message: str, engine: int) -> Reply:
    """`check` refuses a plan that the model does not serve."""
    if backend.handler is None:
        return Reply(error="The engine restarted.", refused=False)
    if backend.verifier is None:
        loader = ByKind(Comparison(backend, check), AdapterComparison(backend.adapter))
        backend.verifier = UpdateHandler(loader, backend.handler.worker)
    reply, comparison = backend.verifier.handle(message), backend.verifier.loader.chosen
    if comparison.finished is not None:
        readings, comparison.finished = comparison.finished, None
        where = f", on data-parallel engine {engine}" if engine else ""
        reply["readings"] = [
            list(it._replace(detail=it.detail + where) if it.wrong_values else it)
            for it in readings
        ]
    return reply


class Comparison:
    """A `Loader` that leaves the model as it is.

    Attributes:
        finished: The readings of a comparison that has just been sealed.
    """

    def __init__(self, backend: Any, check: Callable[[Plan], object]) -> None:
        self.finished: list[Reading] | None = None
        self._backend, self._check = backend, check
        self._device = torch.device(backend.device)
        self._twin: Twin | None = None
        self._absorbers = absorbed_layers(backend.model)

    def check(self, plan: Plan) -> list[str]:
        self._check(plan)
        self._plan = plan
        self._names = {(spec.weight, spec.role): spec.name for spec in plan.tensors}
        self._twin = self._twin or Twin(self._backend.model)
        return []

    def open(self) -> None:
        self._readings: list[Reading] = []
        self._experts, self._stacks = Experts(self._device), Stacks(self._device)

    @torch.inference_mode()
    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        if self._backend.handler.mixed:
            raise TransferError("It is being updated. Verify it once that has ended.")
        self._backend.adapter.bypass(TOKENS)
        weights = by_weight(self._plan, dict(tensors))
        for name in weights:
            found: list[Reading] = []
            try:
                try:
                    found.extend(self._read(name, weights, self._device))
                except torch.OutOfMemoryError:
                    found.clear()
                    found.extend(self._read(name, weights, torch.device("cpu")))
            except UnreadableLayerError as error:
                found.append(Reading(name, "none", detail=str(error)))
            except Exception as error:  # a family or a kernel that cannot be read so
                log.debug("Reading %s failed.", name, exc_info=True)
                detail = f"reading it raised {type(error).__name__}: {error!s:.200}"
                found.append(Reading(name, "none", detail=detail))
            self._readings += found

    def seal(self) -> None:
        self.finished = [*self._readings, *self._experts.unfinished(), *self._stacks.unfinished()]
        self.open()

    def _read(
        self, name: str, weights: Mapping[str, dict[Role, Tensor]], device: torch.device
    ) -> Iterator[Reading]:
        """`device` is where the sent tensor is decoded."""
        assert self._twin is not None
        plan, tensors = self._plan, weights[name]
        if "input_scale" in tensors:  # it is read with its layer's weight
            return
        if "attr" in tensors:
            yield compare_exactly(name, self._backend.activations.attributes[name], tensors["attr"])
            return
        role: Role = "codes" if "codes" in tensors else next(iter(tensors))
        tensors = {key: tensor.to(device) for key, tensor in tensors.items()}
        wire_name, raw = self._names[name, role], tensors[role]
        places, sent = self._twin.places(wire_name, raw), Sent(name, packed=role == "codes")
        if places and places[0].is_stack:
            for key, tensor in tensors.items():
                for place in self._twin.places(self._names[name, key], tensor):
                    yield from self._stacks.read(place, name)
            return
        if sent.packed and places:
            sent, values = self._described(sent, weights), decode_weight(plan, name, tensors)
            if all(_is_unchanged(place.loaded, raw) for place in places):
                values = values.mT if is_transposed_linear(name, plan.config) else values
                places = [place._replace(loaded=values) for place in places]
            else:
                places = self._twin.places(wire_name, values)
        for place in places:
            yield from _read_kv_scale(name, place) if role == "kv_scale" else self._at(place, sent)

    def _described(self, sent: Sent, weights: Mapping[str, dict[Role, Tensor]]) -> Sent:
        amax_name = sent.name.removesuffix(".weight") + _INPUT_AMAX
        activation = self._plan.activations.get(amax_name.rpartition(".")[0])
        scale = weights.get(amax_name)
        amax = None if scale is None else decode_weight(self._plan, amax_name, scale).cpu()
        scheme = None if activation is None else activation.scheme
        whole = weights[sent.name].get("global_scale", weights[sent.name]["scales"])
        return sent._replace(
            inputs=scheme,
            amax=amax,
            amax_name=amax_name,
            scheme=self._plan.schemes[sent.name],
            scale=float(whole) if whole.numel() == 1 and whole.is_floating_point() else None,
        )

    def _at(self, place: Place, sent: Sent) -> Iterator[Reading]:
        layer = place.layer
        is_matrix = place.loaded.ndim == place.parameter.ndim == 2
        if isinstance(layer, RoutedExperts):
            yield from self._experts.read(place, sent)
            if sent.amax is not None:
                yield Reading(sent.amax_name, "none", detail="an expert's input scale is not read")
        elif isinstance(layer, LinearBase) and is_matrix:
            weight = local_weight(place)
            if layer in self._absorbers:
                yield read_absorbed(self._absorbers[layer], sent, weight)
            yield from read_linear(layer, sent, weight, self._device)
        elif isinstance(layer, VocabParallelEmbedding) and is_matrix:
            yield from self._read_vocabulary(layer, sent, place.loaded)
        else:
            yield _read_parameter(sent.name, place)

    def _read_vocabulary(self, layer: Any, sent: Sent, table: Tensor) -> Iterator[Reading]:
        shard = layer.shard_indices
        rows = table[shard.org_vocab_start_index : shard.org_vocab_end_index]
        if isinstance(layer, ParallelLMHead):
            yield from read_linear(layer, sent, rows, self._device)
            return
        yield compare_exactly(sent.name, layer.weight.data[: len(rows)], rows)
        if sent.name in self._plan.aliases.values():  # a tied head's kernel may keep a copy
            for head in self._backend.model.modules():
                if isinstance(head, ParallelLMHead) and head.embedding_dim == rows.shape[1]:
                    yield from read_linear(head, sent, rows, self._device)


def _read_parameter(name: str, place: Place) -> Reading:
    """A norm, a bias or the like, which its loader may shard, fuse or transform."""
    held, like = getattr(place.layer, place.attr, None), place.parameter
    if not isinstance(held, Tensor) or held.shape != like.shape:
        raise UnreadableLayerError("post-processing has replaced it")
    floats = like.is_floating_point()
    empty = place.loaded.new_zeros(like.shape, dtype=torch.float32 if floats else like.dtype)
    empty = empty.fill_(torch.nan) if floats else empty
    empty.__class__ = type(like)
    vars(empty).update(vars(like))
    sent = place.load_into(empty).to(held.device)
    mine = ~sent.isnan()
    return compare_exactly(name, held.data[mine], sent[mine])


def _read_kv_scale(name: str, place: Place) -> Iterator[Reading]:
    """Backends read it from a tensor, or from a float beside that."""
    layer, key = place.layer, f"_{place.attr}"
    if not str(layer.kv_cache_dtype).startswith("fp8"):
        yield Reading(name, "tensor", 1, 1, f"its KV cache is {layer.kv_cache_dtype}, not FP8")
        return
    held = torch.tensor([*getattr(layer, key).flatten().tolist(), getattr(layer, f"{key}_float")])
    found = Gap().add(held, place.loaded.reshape(1).expand(len(held))).reading(name, "tensor")
    yield found._replace(elements=1, wrong_values=min(1, found.wrong_values))


def _is_unchanged(loaded: Tensor, raw: Tensor) -> bool:
    def view(tensor: Tensor) -> object:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    return view(loaded) == view(raw)
