"""What every vLLM process would import on its own."""

import importlib

from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

load_general_plugins()
for module in (
    "entrypoints.cli.serve",
    "entrypoints.cli.benchmark.main",
    "entrypoints.llm",
    "v1.engine.async_llm",
    "v1.engine.core",
    "v1.executor.multiproc_executor",
    "model_executor.models.llama",
    "model_executor.models.transformers",
):
    importlib.import_module(f"vllm.{module}")
importlib.import_module("transformers.models.llama.modeling_llama")

if current_platform.is_cpu():
    importlib.import_module("vllm.v1.worker.cpu_worker")
    get_quantization_config("fp8")  # imports every format

# A server takes seconds to describe its host, the first time that it is asked.
from vllm.entrypoints.serve.dev.server_info import api_router  # noqa: E402

api_router._get_system_env_info_cached()
