"""vLLM: the trainer's clients, and the plugin that runs in its workers."""

BACKEND = "qexport"
WORKER_METHOD = "qexport_update"


def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(BACKEND, "qexport.engines.vllm.plugin", "Backend")
