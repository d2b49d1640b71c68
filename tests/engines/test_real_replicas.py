"""Two real servers that join, stall and restart."""

import contextlib
import functools
import secrets
import time

import pytest
import torch

import qexport
from tests.support.engines.cases import SMALL_BUCKETS, changed, distance, needs, trainer_logprobs
from tests.support.engines.proxy import Proxy
from tests.support.engines.servers import serve_sglang, serve_vllm
from tests.support.exports import quantized

pytestmark = pytest.mark.slow

KEY = secrets.token_hex(16)
SERVE = {
    "vllm": serve_vllm,
    "sglang": functools.partial(
        serve_sglang, dtype="float32", sleep_on_idle=True, admin_api_key=KEY
    ),
}
STALLS = {
    "vllm": ["pause", "load 2"],
    "sglang": ["pause_generation", "update_weights_from_tensor 2"],
}


@pytest.mark.parametrize("kind", [pytest.param(it, marks=needs(it)) for it in SERVE])
def test_replicas_join_stall_and_restart(kind, tmp_path):
    first = quantized("int4_w4a16", dtype=torch.float32)
    folder = qexport.export_for_rollout(first).save(tmp_path)

    def send(seed):
        model = changed(first, seed=seed)
        report = qexport.export_for_rollout(model).send(engine, bucket_size=SMALL_BUCKETS)
        return report.version, trainer_logprobs(model)

    def serves(server, version, logprobs):
        return server.version == str(version) and distance(server.logprobs(), logprobs) < 2e-3

    def stall(version, request):
        end = time.monotonic() + 60
        while a.version != str(version) and time.monotonic() < end:
            time.sleep(0.1)
        answered.append((a.version, bool(a.logprobs())))
        return request.forward()

    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(SERVE[kind](folder)) for _ in range(2))
        proxy, answered = stack.enter_context(Proxy(b.url)), []
        engine = stack.enter_context(qexport.connect(kind, a.url, keep_copy=True, api_key=KEY))
        sent = send(1)
        assert distance(b.logprobs(), sent[1]) > 1e-2
        engine.add(proxy.url)
        assert serves(b, *sent)

        for version, stage in enumerate(STALLS[kind], 2):
            proxy.at(stage, functools.partial(stall, version))
            sent = send(version)
            assert serves(a, *sent)
            assert serves(b, *sent)
        assert answered == [("2", True), ("3", True)]

        a.stop()
        assert set(qexport.sample(engine, [[1, 2]] * 4).versions) == {3}
        a = stack.enter_context(SERVE[kind](folder, port=a.port))
        engine.remove(f"{proxy.url}/v1/")
        assert set(qexport.sample(engine, [[1, 2]] * 4).versions) == {3}
        assert serves(a, *sent)
        assert (send(4)[0], b.version) == (4, "3")
