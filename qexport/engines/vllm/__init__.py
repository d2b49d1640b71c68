"""vLLM: the trainer's clients, and the plugin that runs in its workers."""

BACKEND = "qexport"
WORKER_METHOD = "qexport_update"
LABEL_METHOD = "qexport_weight_version"
PLAN_OPTION = "qexport_plan"
"""In `additional_config`: a plan's file, for a vLLM that starts from dummy weights."""


def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:  # a vLLM too old for updates must still start
        return
    WeightTransferEngineFactory.register_engine(BACKEND, "qexport.engines.vllm.plugin", "Backend")
