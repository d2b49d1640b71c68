"""LMDeploy has no CPU device, so its own routes and deserializers run around a recording model."""

import pytest

import qexport
from qexport import TransferError, UnsupportedError
from qexport.engines import lmdeploy
from tests.support.engines.cases import SMALL_BUCKETS, needs_classes, saved_tensors
from tests.support.engines.processes import LIBRARIES
from tests.support.engines.programs import without_cuda
from tests.support.engines.proxy import Proxy
from tests.support.engines.servers import Server
from tests.support.exports import quantized

pytestmark = needs_classes()


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(lmdeploy, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(lmdeploy.reductions, "reduce_tensor", without_cuda.reduce_tensor)


def serve(folder, *flags):
    return Server("vllm", "lmdeploy_classes", LIBRARIES, folder, *flags, ready="/record")


def test_both_transports_and_a_failure(tmp_path):
    export = qexport.export_for_rollout(quantized("fp8_block"), layout="fp8")
    with serve(export.save(tmp_path)) as server, Proxy(server.url) as proxy:
        with qexport.connect("lmdeploy", proxy.url, transport="cuda-ipc", device="cpu") as sender:
            export.send(sender, bucket_size=SMALL_BUCKETS)
            assert server.get("/record") == {
                "tensors": saved_tensors(tmp_path),
                "events": ["sleep 1", "wake weights", "finish", "wake kv_cache"],
            }
            with pytest.raises(UnsupportedError, match="cannot serve this modelopt export"):
                qexport.export_for_rollout(quantized("fp8"), layout="modelopt").send(sender)
            with pytest.raises(UnsupportedError, match="dynamic activations' in the engine"):
                qexport.export_for_rollout(quantized("fp8"), layout="fp8").send(sender)

        with qexport.connect("lmdeploy", proxy.url, device="cpu") as sender:
            proxy.at("update_weights_from_distributed 2", proxy.refuse)
            with pytest.raises(TransferError, match="left paused"):
                export.send(sender, bucket_size=SMALL_BUCKETS)
            assert server.get("/is_sleeping")["is_sleeping"]
            for _ in range(2):
                export.send(sender, bucket_size=SMALL_BUCKETS)
            assert sender.transports == {proxy.url: "broadcast"}
        assert server.get("/record")["tensors"] == saved_tensors(tmp_path)
        assert not server.get("/is_sleeping")["is_sleeping"]


def test_an_engine_started_empty_gets_its_first_weights(tmp_path):
    export = qexport.export_for_rollout(quantized("int4_w4a16"))
    with serve(export.save(tmp_path), "empty") as server:
        with qexport.connect("lmdeploy", server.url, device="cpu") as sender:
            export.send(sender, bucket_size=SMALL_BUCKETS)
        assert server.get("/record") == {
            "tensors": saved_tensors(tmp_path),
            "events": ["sleep 2", "wake weights", "finish", "wake kv_cache"],
        }
        assert not server.get("/is_sleeping")["is_sleeping"]


def test_the_default_executor_is_refused_before_it_sleeps(tmp_path):
    with serve(tmp_path, "uni") as server:
        with pytest.raises(UnsupportedError, match="--distributed-executor-backend ray"):
            qexport.connect("lmdeploy", server.url, device="cpu")
        server.wait_until(lambda: "NotImplementedError" in server.log(), 30)
        assert server.get("/record")["events"] == []
