"""The handshake with qexport's plugin, and the refusals that follow from what its workers tell."""

import json
from typing import Any, NamedTuple

from qexport.engines.http import RefusedError, Server
from qexport.engines.sglang.layers import (
    DEEPGEMM_REMEDIES,
    Kind,
    check_cache,
    kinds,
    why_shared_expert_stays_apart,
)
from qexport.errors import UnsupportedError
from qexport.formats import FORMATS
from qexport.layouts.base import FP8_TENSOR, UE8M0_PER_GROUP, dynamic
from qexport.wire.layers import WITHOUT_KV_B_PROJ, has_kv_scales
from qexport.wire.messages import Message, Reply
from qexport.wire.plan import Plan
from qexport.wire.versioned import UnreadableError
from qexport.worker.sglang import MARK, handshake
from qexport.worker.sglang.handshake import Greeting, PackedKernel, WorkerState

INSTALL = (
    "Install this release of qexport in SGLang's environment on every node (pip install --no-deps"
    " qexport), name it in SGLANG_PLUGINS if that is set, and restart SGLang"
)


class PluginAnswer(NamedTuple):
    """Either each worker's state, or why the plugin cannot be used."""

    workers: list[WorkerState]
    why_absent: str = ""


def ask(server: Server, **mark: str) -> PluginAnswer:
    try:
        return read_answer(_gather(server, handshake.REQUEST | mark))
    except RefusedError as error:
        if error.status in (401, 403):
            raise
        return read_answer([])


def tell(server: Server, message: Message) -> list[Reply]:
    """One of the lease's messages. Only the rank that decides has something to say."""
    body = handshake.REQUEST | {"skip_tensor_list": [MARK, message.to_json()]}
    replies = map(json.loads, filter(None, _gather(server.within(message.seconds), body)))
    return [next(filter(None, replies), Reply())]


def _gather(server: Server, body: dict[str, Any]) -> list[str | None]:
    reply = server.post(handshake.ROUTE, body)
    ranks = reply.get("ranks") if isinstance(reply, dict) else None
    return [rank["checksums"].get(MARK) for rank in ranks or []]


def read_answer(greetings: list[str | None]) -> PluginAnswer:
    try:
        found = [
            it for text in greetings for it in (Greeting.read(text).stages if text else [None])
        ]
    except UnreadableError as error:
        return PluginAnswer([], f"Its qexport plugin's answer {error}. {INSTALL}")
    workers = [each for each in found if each is not None]
    if not workers or len(workers) < len(found):
        which = f"Only {len(workers)} of its {len(found)} workers run" if workers else "It lacks"
        return PluginAnswer([], f"{which} qexport's plugin. {INSTALL}")
    if problem := next((each.problem for each in workers if each.problem), None):
        return PluginAnswer(
            [], f"qexport's plugin cannot help, since {problem}. Start it otherwise"
        )
    return PluginAnswer(workers)


def check(plan: Plan, workers: list[WorkerState]) -> list[str]:
    """Refuse what a worker would not run as the trainer does. Returns notes for the report."""
    for worker in workers:
        if worker.refusal:
            raise UnsupportedError(f"SGLang takes no update now. {worker.refusal}")
        if worker.never_loaded:
            raise UnsupportedError(
                f"SGLang's loader for this model passes over {worker.never_loaded} in the"
                f" {plan.layout} layout, so it has not served this export since it started. Start"
                " it from an export in another layout."
            )
        if has_kv_scales(plan) and not worker.has_kv_scales:
            raise UnsupportedError(
                "SGLang's attention layers for this model have no KV scales, so its cache would not"
                " be the trainer's. Train with a recipe that leaves K and V alone, such as fp8."
            )
        check_cache(plan, worker.kv_cache_dtype)
        if worker.fuses_shared_expert and (cause := why_shared_expert_stays_apart(plan)):
            raise UnsupportedError(
                f"SGLang runs the shared expert among the routed ones, and {cause}. Start it with"
                " --disable-shared-experts-fusion."
            )
    kernels = {kernel: name for worker in workers for name, kernel in worker.kernels.items()}
    _check_kernels(plan, kernels)
    return [_NARROWS] if any(it.narrows_global_scale for it in kernels) else []


_NARROWS = (
    "SGLang's Marlin kernel keeps NVFP4's global scale in 16 bits, which scales a layer by up to"
    ' 0.4%. layout="folded" has no such rounding.'
)


def _check_kernels(plan: Plan, kernels: dict[PackedKernel, str]) -> None:
    """Each kernel must suit some kind of layer, and each kind must have a kernel that suits it.

    SGLang has its own names for fused layers, so the two are matched by their codes.
    """
    problems = {
        (kind, kernel): _why_not(kind, kernel)
        for kernel in kernels
        for kind in kinds(plan)
        if kind.experts == kernel.experts
        and str(FORMATS[kind.method.weight.format].code_dtype) == f"torch.{kernel.codes}"
    }
    suited = {each for pair, problem in problems.items() if not problem for each in pair}
    for (kind, kernel), problem in problems.items():
        if kernel not in suited or kind not in suited:
            name = kinds(plan)[kind] if kernel in suited else kernels[kernel]
            raise UnsupportedError(f"SGLang runs {name} with {kernel.method}, which {problem}.")


def _why_not(kind: Kind, kernel: PackedKernel) -> str | None:
    weight, inputs = kind.method
    if kernel.requantizes and FORMATS[weight.format].scale_fmt != "ue8m0":
        return f"rounds its weights again, to DeepGEMM's power-of-two scales. {DEEPGEMM_REMEDIES}"
    if kernel.absorbed_in_fp8:
        return f"rounds it again, under one scale of its own, for decoding. {WITHOUT_KV_B_PROJ}"
    if inputs is None and kernel.quantizes_inputs:
        flag = "--moe-runner-backend" if kernel.experts else "--fp4-gemm-backend"
        return (
            f"quantizes its activations, and the trainer does not. Start it with {flag} marlin, or"
            ' use layout="compressed-tensors"'
        )
    if inputs is not None and not kernel.quantizes_inputs:
        return (
            f"leaves its activations unquantized, and the trainer has them in {inputs}. Train with"
            " a weight-only recipe, such as nvfp4_w4a16, or serve on a GPU that has this format,"
            " without Marlin"
        )
    if inputs == dynamic(FP8_TENSOR) and not kernel.experts:
        return (
            "gives each token its own scale, and the trainer has one for the batch. Train with the"
            " recipe fp8_channel or fp8"
        )
    if inputs == UE8M0_PER_GROUP and not kernel.power_of_two_inputs:
        where = "on Blackwell with --moe-runner-backend deep_gemm" if kernel.experts else _DEEPGEMM
        return (
            "does not give activations the trainer's power-of-two scales. Train with the recipe"
            f" fp8_block, or serve {where}"
        )
    if inputs != UE8M0_PER_GROUP and kernel.power_of_two_inputs:
        return (
            f"gives activations power-of-two scales, and the trainer does not. {DEEPGEMM_REMEDIES}"
        )
    return None


_DEEPGEMM = 'with DeepGEMM, which on Hopper takes layout="fp8"'
