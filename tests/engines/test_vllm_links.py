"""A real vLLM server in another network namespace than its trainer."""

import threading
import time

import pytest
import torch

import qexport
from qexport import TransferError
from tests.support.engines import processes, serve_vllm
from tests.support.engines.cases import changed, distance, needs, trainer_logprobs
from tests.support.engines.namespaces import Link, client, isolated
from tests.support.engines.proxy import Proxy
from tests.support.exports import quantized

pytestmark = [*needs("vllm"), pytest.mark.slow]


@isolated(seconds=600)
def test_vllm_serves_on_while_its_link_is_slow_cut_or_one_way(tmp_path):
    processes._forker.cache_clear()  # one that is running is in another network
    first = quantized("int4_w4a16", dtype=torch.float32)
    models = [first, changed(first)]
    exports = [qexport.export_for_rollout(model) for model in models]
    nbytes, options = exports[0].plan.total_bytes, {"staged": True, "transport": "broadcast"}
    with serve_vllm(exports[0].save(tmp_path / "first")) as server:
        server.logprobs()
        with client(server.logprobs) as waits:
            link = Link()
            url = link.on_engines_host(Proxy, server.url, Link.ENGINE).url
            with qexport.connect("vllm", url, address=Link.UNREACHABLE, **options) as sender:
                started = time.monotonic()
                with pytest.raises(TransferError, match="Pass an `address`"):
                    exports[1].send(sender)
                found_in = time.monotonic() - started
            with qexport.connect("vllm", url, **options) as sender:
                exports[0].send(sender)
                link.slow(nbytes // 7)
                report = exports[1].send(sender)
                threading.Timer(3, link.cut).start()
                with pytest.raises(TransferError, match="No answer"):
                    exports[0].send(sender, timeout=20)
                served = link.on_engines_host(server.logprobs)
                link.mend()
                exports[0].send(sender)
        print(f"{found_in=} {report.seconds=} {report.paused_seconds=} {max(waits)=}")
        assert distance(served, trainer_logprobs(models[1])) < 1e-3
        assert distance(link.on_engines_host(server.logprobs), trainer_logprobs(first)) < 1e-3
    assert found_in < 60
    assert report.seconds > 6
    assert max(*waits, report.paused_seconds) < 4
