"""The plugin that runs in vLLM's workers. Importing this file loads neither torch nor vLLM."""

import functools
from importlib.metadata import version

BACKEND = "qexport"
WORKER_METHOD = "qexport_update"
LABEL_METHOD = "qexport_weight_version"
VERIFY_METHOD = "qexport_verify"
VERSION_FIELD = "qexport_version"
"""In a request's `vllm_xargs`: each choice's `stop_reason` is to be this, "=" and its version."""
LEASE_TAG = "qexport_lease="
"""Followed by a `renew` message, it is the last of a resume's tags."""
PLAN_OPTION = "qexport_plan"
"""In `additional_config`: a plan's file, for a vLLM that starts from dummy weights."""
MISMATCH_OPTION = "qexport_allow_activation_mismatch"
"""In `additional_config`: activations that differ from the trainer's are noted, not refused."""
DRAFT_NOTE = "vLLM's draft model was not updated."


def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:  # a vLLM too old for updates must still start
        return
    WeightTransferEngineFactory.register_engine(BACKEND, "qexport.worker.vllm.plugin", "Backend")
    if version("vllm").startswith("0.24."):
        _allow_tied_heads()
    from qexport.worker.vllm.humming import keep_integer_codes

    keep_integer_codes()
    extend_engine()


@functools.cache
def extend_engine() -> bool:
    """Adds to the engine core and the API server. False for a vLLM whose classes are unknown."""
    try:
        from qexport.worker.vllm import answers, data_parallel, drain, late_resume

        for part in (drain, data_parallel, answers, late_resume):
            part.install()
    except (ImportError, AttributeError):  # it must still start; the trainer is told, and adapts
        return False
    return True


def _allow_tied_heads() -> None:
    """0.24 cannot tie a head that a ModelOpt config excludes, so such a model would not start."""
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    QuantizeMethodBase.tie_weights = UnquantizedEmbeddingMethod.tie_weights
