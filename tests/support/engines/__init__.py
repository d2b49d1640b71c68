"""Real vLLM and SGLang for tests, benchmarks and examples.

    with serve_vllm("rollout/") as server, qexport.connect("vllm", server.url) as engine:
        export.send(engine)

`make engines` installs them for the CPU into `.engines/`, or into `QEXPORT_ENGINES`. To use an
engine that is installed already, name its interpreter in `QEXPORT_VLLM_PYTHON` or
`QEXPORT_SGLANG_PYTHON`.
"""

from tests.support.engines.processes import interpreter, why_missing
from tests.support.engines.servers import held_vllm, serve_sglang, serve_vllm

__all__ = ["held_vllm", "interpreter", "serve_sglang", "serve_vllm", "why_missing"]
