"""`find_mismatch`."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qexport.arguments import DEFAULT_TIMEOUT, check_timeout, timeout_or
from qexport.engines.connection import Connection
from qexport.engines.sampling import Completion, SamplingEngine
from qexport.errors import InputError
from qexport.export.export import Export, state_of
from qexport.export.state import ExportState
from qexport.export.verification import LayerCheck
from qexport.formats.dtypes import dtype_name
from qexport.mismatch import tensors
from qexport.mismatch.report import REMEDIES, Finding, Layer, Mismatch
from qexport.mismatch.rollouts import Rollouts
from qexport.mismatch.sampling import sample, token_lists
from qexport.sources import read_source
from qexport.sources.megatron.chunks import is_megatron
from qexport.sources.source import ReadOptions, Source
from qexport.sources.wrappers import unwrap
from qexport.training import megatron, megatron_forward
from qexport.training.guards import evaluating
from qexport.transport.ranks import Ranks
from qexport.wire.draft import is_draft
from qexport.wire.plan import Activation, Plan

_ROWS_AT_ONCE = 8
_FP32_NOISE = 1e-5  # scale rounding below this is no more than arithmetic leaves
_UNSEEN = (
    "A server's tensors cannot be read, so none was compared. A LocalEngine that gets the same"
    " updates shows them."
)


def find_mismatch(
    model: nn.Module | Sequence[nn.Module] | Callable[[Tensor], Tensor | None],
    export: Export,
    engine: SamplingEngine | None,
    prompts: Sequence[Sequence[int]] | Tensor,
    *,
    max_tokens: int = 32,
    samples: int = 1,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> Mismatch:
    """Sample from the engine, score that with the trainer, and look for causes layer by layer.

    Call it after a `send` and before the next optimizer step. It changes neither side. With several
    ranks all call it, those without an engine pass `None`, and all get the same report.

    Args:
        model: A Transformers or Megatron-Core model, or a function from token ids [rows, length] to
            logits [rows, length, vocabulary]. A rank that has no logits returns `None`.
        engine: A `LocalEngine`, or a connection to vLLM or SGLang servers.
        prompts: Token ids, without padding.
    """
    if not isinstance(export, Export):
        raise InputError(f"export must come from export_for_rollout, not be {export!r:.100}.")
    state = state_of(export)
    ranks = state.ranks

    def ask_engine() -> Any:
        check_timeout(timeout)
        if not callable(model) and not is_megatron(model):
            raise InputError(f"model must be a module or a function, not {model!r:.100}.")
        if engine is None:
            return None
        rows = token_lists(prompts)
        found = sample(
            engine, rows, max_tokens=max_tokens, samples=samples, seed=seed, timeout=timeout
        )
        return rows, found.rows(), engine.versions(), not isinstance(engine, Connection)

    wait = timeout_or(timeout, state.timeout)
    first, answer = _first_answer(ranks, "the rollouts", wait, ask_engine)
    if answer is None:
        raise InputError(
            "No rank passed an engine to find_mismatch, and at least one must. Only a LocalEngine"
            " or what qexport.connect returns can sample."
        )
    rows, completions, versions, local = answer
    repeated = [row for row in rows for _ in range(len(completions) // len(rows))]
    rollouts = Rollouts.of(repeated, [Completion(*each) for each in completions])

    with _listing_bypasses(state):
        checks = export.verify().layers
    plan, source = state.stream.bound.plan, state.stream.bound.source
    _, scored = _first_answer(ranks, "the scores", wait, lambda: _score(model, rollouts, source))
    if scored is None:
        raise InputError("The model returned no logits, on any rank.")
    kl, max_gap, dtype = scored

    differences: dict[str, tensors.Difference] = {}
    local = local and not plan.is_adapter  # its tensors are none of the model's
    if local:
        with _listing_bypasses(state):
            compared = _compare(export, engine if first else None)
        _, (raw, one_sided) = _first_answer(ranks, "the tensors", wait, lambda: compared)
        differences = {
            name: tensors.Difference(count, error, finding and Finding(*finding))
            for name, (count, error, finding) in raw.items()
        }
    else:
        one_sided = _one_sided(source.activations, plan.activations)
    with ranks.collective("find_mismatch", wait) as call:
        answers = call.all_gather_json("the bypasses", _bypasses(source))
        passes = state.forward_passes(call)
    skipped = {name: by for _, found in answers for name, by in found.items()}
    layers = [_layer(it, differences.get(it.name), skipped.pop(it.name, None)) for it in checks]
    layers += [
        Layer(name, findings=(Finding("skipped quantizer", by),)) for name, by in skipped.items()
    ]
    layers += [
        Layer(name, findings=(Finding("one-sided activations", detail),))
        for name, detail in one_sided.items()
    ]
    notes = _notes(plan, state.version, versions, dtype, layers) + ([] if local else [_UNSEEN])
    if passes.weights and passes.by is None:
        notes.append(str(passes))
    count = int(rollouts.mask.sum())
    return Mismatch(kl, max_gap, count, state.version, versions, tuple(layers), tuple(notes))


@contextlib.contextmanager
def _listing_bypasses(state: ExportState) -> Iterator[None]:
    """Every other use of the export refuses a weight that skips its quantizer."""
    state.refuses_bypasses = False
    try:
        yield
    finally:
        state.refuses_bypasses = True


def _bypasses(source: Source) -> dict[str, str]:
    """What this rank has seen, by the checkpoint's names where it holds the weight."""
    if source.passes is None:
        return {}
    bypasses = source.passes.bypasses()
    source.passes.reported()
    names = defaultdict(list)
    for weight in source.weights if bypasses else ():
        if weight.parts and weight.kind == "parameter":
            for origin in weight.origin.split(" + "):
                names[origin.partition("[")[0]].append(weight.name)
    return {
        name: f"read by {reader}" if reader else "sent unquantized, and quantized by a pass"
        for origin, reader in bypasses
        for name in names.get(origin, [origin])
    }


def _first_answer(
    ranks: Ranks, what: str, timeout: float, ask: Callable[[], Any]
) -> tuple[bool, Any]:
    """The JSON of the first rank that has any, and whether that is this rank."""
    with ranks.collective("find_mismatch", timeout) as call:
        answers = call.all_gather_json(what, ask())
    givers, answer = min(answers, key=lambda each: (each[1] is None, each[0]))
    return givers[0] == ranks.rank, answer


def _score(model: Any, rollouts: Rollouts, source: Source) -> tuple[float, float, str] | None:
    """The KL, the largest gap, and the dtype of the trainer's logits."""
    rollouts = rollouts.to(source.device())
    module, forward = megatron.as_module(model), model
    is_module = isinstance(module, nn.Module)
    if is_megatron(model):
        vocabulary = (source.config.get("text_config") or source.config).get("vocab_size")
        forward = functools.partial(megatron_forward.logits, model, vocabulary=vocabulary)
    elif is_module:
        forward = functools.partial(_call_module, model, rollouts.width)
    scores = []
    mode = evaluating(module) if is_module else contextlib.nullcontext()
    with megatron.student_alone(model), mode, torch.no_grad():
        for start in range(0, len(rollouts), _ROWS_AT_ONCE):
            some = rollouts[start : start + _ROWS_AT_ONCE]
            output = forward(some.inputs)
            if output is not None:
                logits = getattr(output, "logits", output)
                scores.append(some.to(logits.device).score(logits).to(source.device()))
    if not scores:
        return None
    ours = torch.cat(scores)
    gap = (ours - rollouts.logprobs).abs().max()
    return float(rollouts.kl(ours)), float(gap), dtype_name(logits.dtype)


def _call_module(model: Any, width: int, ids: Tensor) -> Any:
    """By keyword where it can be, since some models take their pixels first."""
    parameters = inspect.signature(unwrap(model).forward).parameters
    options = (
        {"logits_to_keep": width, "use_cache": False} if "logits_to_keep" in parameters else {}
    )
    return model(input_ids=ids, **options) if "input_ids" in parameters else model(ids, **options)


def _compare(export: Export, engine: Any) -> Any:
    """Every rank helps to stream the export, and the one with the engine compares."""
    if engine is None:
        for _ in export:
            pass
        return None
    known = frozenset(spec.weight for spec in export.plan.tensors)
    held = read_source(engine.model, ReadOptions(known=known, layout=export.plan.layout))
    with contextlib.closing(iter(export)) as exported:  # type: ignore[type-var]
        differences = tensors.compare(export.plan, exported, held)
    # As planned just now: a quantizer respells its settings in its first pass, as the engine's has.
    trainer = state_of(export).stream.bound.source
    served = {n: it for n, it in trainer.activations.items() if not is_draft(trainer.config, n)}
    return differences, _one_sided(served, held.activations)


def _one_sided(ours: Mapping[str, Activation], theirs: Mapping[str, Activation]) -> dict[str, str]:
    def kind(activation: Activation | None) -> str:
        if activation is None:
            return "unquantized"
        return str(activation.scheme or f"ModelOpt's {activation.config.get('num_bits')}")

    sides = {name: (kind(ours.get(name)), kind(theirs.get(name))) for name in (*ours, *theirs)}
    return {
        name: f"{a} in the trainer, {b} in the engine" for name, (a, b) in sides.items() if a != b
    }


def _layer(check: LayerCheck, difference: tensors.Difference | None, skipped: str | None) -> Layer:
    findings = [difference.finding] if difference and difference.finding else []
    if not check.ok:
        findings.append(Finding("export", check.problem))
    if skipped:
        findings.append(Finding("skipped quantizer", skipped))
    if check.clipped:
        findings.append(Finding("stale range", f"{check.clipped:,} clipped"))
    if check.rounding > _FP32_NOISE:
        findings.append(Finding("scale rounding", ""))
    findings.sort(key=lambda finding: list(REMEDIES).index(finding.cause))
    differing, error = (None, None) if difference is None else difference[:2]
    return Layer(
        check.name, check.elements, differing, error, check.clipped, check.rounding, tuple(findings)
    )


def _notes(
    plan: Plan, version: int, held: Mapping[str, int | None], dtype: str, layers: list[Layer]
) -> list[str]:
    notes = [
        f"{name} holds {'no numbered version' if its is None else f'version {its}'}, and the"
        f" export's last is {version}."
        for name, its in held.items()
        if its != version and (version or its is not None)
    ]
    compared = [layer for layer in layers if layer.differing is not None]
    if not notes and sum(layer.cause == "other version" for layer in compared) > len(compared) / 2:
        notes.append("Most tensors differ: the trainer has probably stepped since the last send.")
    if dtype != plan.dtype:
        notes.append(f"The trainer's logits are {dtype}, and the engine computes in {plan.dtype}.")
    if plan.dtype != "float32":
        notes.append(f"In {plan.dtype}, the order of operations alone leaves some KL.")
    return notes
