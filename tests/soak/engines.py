"""The engines of the soak: each has a small KV cache, and starts again on the same port."""

import re
import secrets

import httpx

from tests.soak.load import BLOCK, PATIENCE
from tests.support.engines import serve_sglang, serve_vllm
from tests.support.ports import free_port

_VLLM = {"block_size": BLOCK, "num_gpu_blocks_override": 10}
_SGLANG = {
    "key": secrets.token_hex(16),
    "dtype": "float32",
    "max_total_tokens": 8 * BLOCK,
    "max_running_requests": 8,
    "schedule_conservativeness": 0.01,  # or it keeps room for the tokens to come
    "sleep_on_idle": True,
}
ENGINES = {
    "vllm": ("vllm", serve_vllm, _VLLM),
    "vllm-dp2": ("vllm", serve_vllm, {**_VLLM, "data_parallel_size": 2, "api_server_count": 1}),
    "sglang": ("sglang", serve_sglang, _SGLANG),
}
_PREEMPTIONS = re.compile(r"^vllm:num_preemptions_total\S* (\S+)$", re.MULTILINE)


class Engine:
    def __init__(self, name, folder):
        self.kind, self._serve, self._options = ENGINES[name]
        self._folder, self.port, self.server = folder, free_port(), None

    def start(self):
        server = self._serve(self._folder, port=self.port, **self._options)
        server.http.timeout = httpx.Timeout(PATIENCE)
        self.server = server.__enter__()

    def preemptions(self):
        """Since it last started."""
        if self.kind == "sglang":
            return self.server.log().count("Retract requests")
        return int(sum(map(float, _PREEMPTIONS.findall(self.server.get("/metrics")))))
