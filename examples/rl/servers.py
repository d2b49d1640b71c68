"""The server that a run samples from: its own, or one that the user starts."""

import contextlib
import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import qexport

COMMANDS = {
    "vllm": "VLLM_SERVER_DEV_MODE=1 vllm serve {folder} --host 127.0.0.1 --tokenizer {model}"
    """ --weight-transfer-config '{{"backend": "qexport"}}'""",
    "sglang": "python -m sglang.launch_server --model-path {folder} --tokenizer-path {model}"
    ' --admin-api-key "$QEXPORT_API_KEY"',
}
WAIT_SECONDS = 480
TORCHRUNS = ("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@contextlib.contextmanager
def serve(options: Namespace, folder: Path, longest: int) -> Iterator[qexport.Sender]:
    """A server on 127.0.0.1, started as the tests start theirs. It ends when this process does."""
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support import engines

    name = options.engine
    if reason := engines.why_missing(name):
        raise qexport.InputError(f"--serve: {reason}.")
    print(f"Starting {name} on {folder}", flush=True)
    # With torchrun's variables, the server's workers would wait for the trainer's rendezvous.
    own = {key: value for key, value in os.environ.items() if not key.startswith(TORCHRUNS)}
    if options.server_gpus:
        own["CUDA_VISIBLE_DEVICES"] = options.server_gpus
    with mock.patch.dict(os.environ, own, clear=True):
        server = getattr(engines, f"serve_{name}")(folder, **flags(options, longest))
    with server, qexport.connect(name, server.url, api_key=server.key) as sender:
        yield sender


def flags(options: Namespace, longest: int) -> dict:
    """The server's flags. `None` takes back one of the small limits that the tests set."""
    gpus, memory = len((options.server_gpus or "0").split(",")), options.server_memory
    on_cpu, on_gpus = {
        "vllm": (
            {"max_model_len": longest, "max_num_seqs": 64, "kv_cache_memory_bytes": 512 << 20},
            dict.fromkeys(("enforce_eager", "max_num_seqs", "kv_cache_memory_bytes"))
            | {"gpu_memory_utilization": memory, "tensor_parallel_size": gpus},
        ),
        "sglang": (
            # SGLang keeps a few places of its context for itself.
            {"context_length": longest + 8, "max_total_tokens": max(2048, 4 * longest)},
            dict.fromkeys(("max_total_tokens", "max_running_requests"))
            | {"mem_fraction_static": memory, "tp_size": gpus},
        ),
    }[options.engine]
    own = {key.lstrip("-").replace("-", "_"): it for key, it in options.server_options.items()}
    return on_cpu | (on_gpus if options.device.type == "cuda" else {}) | own


def connect(options: Namespace, folder: Path) -> qexport.Sender:
    try:
        return qexport.connect(options.engine, options.url)
    except qexport.TransferError as error:
        paths = {"folder": shlex.quote(str(folder)), "model": shlex.quote(options.model)}
        command = COMMANDS[options.engine].format(**paths)
        print(f"{error}\nWaiting. Start a server there, as in:\n  {command}", flush=True)
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(2)
        with contextlib.suppress(qexport.TransferError):
            return qexport.connect(options.engine, options.url)
    return qexport.connect(options.engine, options.url)
