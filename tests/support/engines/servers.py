"""Engines that serve a saved export on 127.0.0.1. Each is a context manager that stops it."""

import json
import secrets
from multiprocessing.connection import Client
from pathlib import Path

import httpx

from qexport.worker.vllm import LABEL_METHOD
from tests.support.engines.processes import Process, on_test_bed, vllm_release
from tests.support.ports import free_port

PROMPT = [5, 77, 130, 41, 9, 201, 18, 64, 150, 33, 98, 7, 240, 55, 12, 171]
VLLM_OPTIONS = {
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.1,
    "skip_tokenizer_init": True,
    "weight_transfer_config": {"backend": "qexport"},
}
SMALL_CACHE = {"block_size": 32, "num_gpu_blocks_override": 12, "kv_cache_memory_bytes": 8 << 20}
"""Room for 352 tokens on each engine, so that a few requests at once preempt each other."""
SGLANG_OPTIONS = {
    "skip_server_warmup": True,
    "skip_tokenizer_init": True,
    "context_length": 256,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
}
SGLANG_ON_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
}


class Server(Process):
    def __init__(self, engine, *command, port=None, key=None, ready="/health", environment=None):
        self.port = port or free_port()
        self.url, self.key, self._ready = f"http://127.0.0.1:{self.port}", key, ready
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, limits=limits
        )
        flags = ("--host=127.0.0.1", f"--port={self.port}")
        super().__init__(engine, *command, *flags, environment=environment)

    def __enter__(self):
        try:
            self.wait_until(self._answers)
        except BaseException:
            self.stop()
            raise
        return self

    def get(self, route, **query):
        return _content(self.http.get(route, params=query))

    def post(self, route, body=None, **query):
        return _content(self.http.post(route, json=body or {}, params=query))

    def _answers(self):
        try:
            return self.http.get(self._ready).is_success
        except httpx.TransportError:
            return False


class Vllm(Server):
    def generate(self, prompt=PROMPT, max_tokens=8, **sampling):
        """The sampled tokens, their log-probs, and why it stopped. Greedy by default."""
        sampling = {"temperature": 0, "ignore_eos": True, **sampling}
        body = {"max_tokens": max_tokens, "logprobs": 0, "detokenize": False, **sampling}
        reply = self.post("/inference/v1/generate", {"token_ids": prompt, "sampling_params": body})
        choice = reply["choices"][0]
        content = (choice["logprobs"] or {}).get("content") or []
        return choice["token_ids"], [it["logprob"] for it in content], choice["finish_reason"]

    def logprobs(self, prompt=PROMPT, **request):
        """The log-prob of each token of the prompt but the first."""
        body = {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}
        request |= {"token_ids": prompt, "sampling_params": body}
        reply = self.post("/inference/v1/generate", request)
        rows = zip(reply["prompt_logprobs"][1:], prompt[1:], strict=True)
        return [row[str(token)]["logprob"] for row, token in rows]

    @property
    def paused(self):
        return self.get("/is_paused")["is_paused"]

    @property
    def version(self):
        if vllm_release() < (0, 27):
            body = {"method": LABEL_METHOD, "args": [""]}
            return self.post("/collective_rpc", body)["results"][0]
        return self.get("/weight_info")["weight_version"]


class SGLang(Server):
    def generate(self, prompt=PROMPT, max_tokens=8, **sampling):
        sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **sampling}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        info = self.post("/generate", body)["meta_info"]
        rows = info.get("output_token_logprobs", [])
        return [row[1] for row in rows], [row[0] for row in rows], info["finish_reason"]["type"]

    def logprobs(self, prompt=PROMPT):
        body = {"input_ids": prompt, "return_logprob": True, "logprob_start_len": 0}
        reply = self.post("/generate", {**body, "sampling_params": {"max_new_tokens": 1}})
        return [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]

    @property
    def version(self):
        return self.get("/model_info")["weight_version"]


class HeldVllm(Process):
    """A `vllm.LLM` in vLLM's environment, with the methods that `qexport.connect` calls."""

    _METHODS = (
        "collective_rpc",
        "reset_prefix_cache",
        "sleep",
        "wake_up",
        "get_weight_version",
        "update_weight_version",
        "logprobs",
    )

    def __enter__(self):
        try:
            self.wait_until((self.folder / "ready").exists)
        except BaseException:
            self.stop()
            raise
        self._connection = Client(str(self.folder / "socket"))
        return self

    @property
    def version(self):
        if vllm_release() < (0, 27):
            return self.collective_rpc(LABEL_METHOD, args=("",))[0]
        return self.get_weight_version()

    def __getattr__(self, name):
        if name not in self._METHODS or ("version" in name and vllm_release() < (0, 27)):
            raise AttributeError(name)

        def call(*args, **kwargs):
            self._connection.send((name, args, kwargs))
            failed, result = self._connection.recv()
            if failed:
                raise RuntimeError(result)
            return result

        return call


def serve_vllm(folder, *, port=None, program="vllm.entrypoints.cli.main", env=None, **options):
    """`vllm serve` with qexport's plugin. Options are its flags; `None` leaves one out."""
    flags = _flags({**VLLM_OPTIONS, "dtype": _dtype(folder), **options})
    # Its presence lets data-parallel engines share a NUMA node, and "0" leaves threads unbound.
    environment = _eager(options) | {"VLLM_CPU_SIM_MULTI_NUMA": "0"} | (env or {})
    return Vllm("vllm", program, "serve", folder, *flags, port=port, environment=environment)


def held_vllm(folder, **options):
    arguments = json.dumps(
        {"model": str(folder), "dtype": _dtype(folder), **VLLM_OPTIONS, **options}
    )
    return HeldVllm("vllm", "held_llm", "{folder}", arguments, environment=_eager(options))


def serve_sglang(folder, *, port=None, key=None, plugin=True, **options):
    """Options are its flags. On a CPU it serves folded exports, and `fp8` in `modelopt`."""
    key = key or secrets.token_hex(16)
    device = SGLANG_ON_CPU if on_test_bed("sglang") else {"mem_fraction_static": 0.1}
    flags = _flags({**SGLANG_OPTIONS, **device, "admin_api_key": key, **options})
    # torch's TCP rendezvous listens on every interface, so the workers meet in a file.
    environment = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": "file://{folder}/rendezvous"}
    if any(options.get(f"{kind}_size", 1) > 1 for kind in ("tp", "pp", "dp")):
        environment["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # or each rank needs a NUMA node
    if not plugin:
        environment["SGLANG_PLUGINS"] = "none"
    program = "sglang_on_cpu" if on_test_bed("sglang") else "sglang.launch_server"
    command = (program, f"--model-path={folder}", *flags)
    return SGLang("sglang", *command, port=port, key=key, ready="/ready", environment=environment)


def _dtype(folder):
    """Left to itself, vLLM serves an fp32 checkpoint in 16 bits."""
    return json.loads(Path(folder, "config.json").read_text()).get("dtype", "auto")


def _eager(options):
    return {"TESTBED_EAGER": "1" * bool(options.get("enforce_eager", True))}


def _flags(options):
    return [
        f"--{name.replace('_', '-')}"
        + ("" if value is True else f"={json.dumps(value) if isinstance(value, dict) else value}")
        for name, value in options.items()
        if value is not None and value is not False
    ]


def _content(reply):
    if not reply.is_success:
        raise RuntimeError(f"{reply.url.path}: {reply.status_code} {reply.text}")
    return reply.json() if reply.headers.get("content-type") == "application/json" else reply.text
