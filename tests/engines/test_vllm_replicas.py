"""Two real vLLM servers that join, stall and restart."""

import contextlib
import time

import pytest
import torch

import qexport
from tests.support.engines import serve_vllm
from tests.support.engines.cases import SMALL_BUCKETS, changed, distance, needs, trainer_logprobs
from tests.support.engines.proxy import Proxy
from tests.support.exports import quantized

pytestmark = [*needs("vllm"), pytest.mark.slow]


def test_replicas_join_stall_and_restart(tmp_path):
    first = quantized("int4_w4a16", dtype=torch.float32)
    folder = qexport.export_for_rollout(first).save(tmp_path)

    def send(seed, engine):
        model = changed(first, seed=seed)
        report = qexport.export_for_rollout(model).send(engine, bucket_size=SMALL_BUCKETS)
        return report.version, trainer_logprobs(model)

    def serves(server, version, logprobs):
        return server.version == str(version) and distance(server.logprobs(), logprobs) < 1e-3

    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(serve_vllm(folder)) for _ in range(2))
        proxy = stack.enter_context(Proxy(b.url))
        engine = stack.enter_context(qexport.connect("vllm", a.url, keep_copy=True))
        sent = send(1, engine)
        engine.add(proxy.url)
        assert serves(b, *sent)

        for version, stage in enumerate(["pause", "load 2"], 2):

            def stall(request, version=version):
                end = time.monotonic() + 60
                while a.version != str(version) or a.paused:
                    assert time.monotonic() < end, "the sound replica was held"
                    time.sleep(0.1)
                return request.forward()

            proxy.at(stage, stall)
            sent = send(version, engine)
            assert serves(a, *sent)
            assert serves(b, *sent)

        a.stop()
        assert set(qexport.sample(engine, [[1, 2]] * 4).versions) == {3}
        a = stack.enter_context(serve_vllm(folder, port=a.port))
        engine.remove(f"{proxy.url}/v1/")
        assert set(qexport.sample(engine, [[1, 2]] * 4).versions) == {3}
        assert serves(a, *sent)
        assert send(4, engine)[0] == 4
        assert b.version == "3"
