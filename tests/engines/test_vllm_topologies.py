"""vLLM in other arrangements: two ranks on either side, held in Python, or without the plugin."""

import copy
import functools
import json

import pytest
import torch
import torch.distributed as dist

import qexport
from qexport import TransferError, UnsupportedError
from qexport.engines.vllm import control
from qexport.transport import nccl
from tests.support.engines import serve_vllm
from tests.support.engines.cases import (
    SMALL_BUCKETS,
    changed,
    distance,
    needs,
    needs_release,
    packed_for_two_workers,
    trainer_logprobs,
)
from tests.support.engines.processes import on_test_bed, run_program, vllm_release
from tests.support.engines.programs.without_cuda import TrainerCommunicator
from tests.support.engines.proxy import Proxy
from tests.support.engines.servers import PROMPT, VLLM_OPTIONS
from tests.support.exports import quantized
from tests.support.megatron import to_megatron
from tests.support.models import smollm, smollm_folder, tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import with_recipe

pytestmark = needs("vllm")


# What `qexport.engines.vllm.inferred` reads.
SERVER_INFO = {
    ("system_env",): {"nvidia_gpu_models"},
    ("vllm_env",): {
        "VLLM_USE_DEEP_GEMM",
        "VLLM_USE_DEEP_GEMM_E8M0",
        "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER",
    },
    ("vllm_config",): {"additional_config"},
    ("vllm_config", "attention_config"): {"backend"},
    ("vllm_config", "cache_config"): {"cache_dtype"},
    ("vllm_config", "device_config"): {"device"},
    ("vllm_config", "kernel_config"): {"linear_backend", "moe_backend"},
    ("vllm_config", "model_config"): {"multimodal_config"},
    ("vllm_config", "parallel_config"): {"enable_eplb"},
}


def test_an_engine_at_tp_2(tmp_path):
    a = quantized(packed_for_two_workers())
    exports = [
        qexport.export_for_rollout(it, layout="compressed-tensors") for it in (a, changed(a))
    ]
    folders = [export.save(tmp_path / str(index)) for index, export in enumerate(exports)]
    with serve_vllm(folders[1], tensor_parallel_size=2) as server:
        cold_b = server.logprobs()
    with serve_vllm(folders[0], tensor_parallel_size=2) as server, Proxy(server.url) as proxy:
        cold = [server.logprobs(), cold_b]
        assert distance(cold[0], trainer_logprobs(a)) < distance(*cold) / 5
        for transport in ("auto", "broadcast"):
            with qexport.connect("vllm", proxy.url, transport=transport) as sender:
                proxy.at("load 2", proxy.lose_reply)
                with pytest.raises(TransferError, match="left paused"):
                    exports[1].send(sender, bucket_size=SMALL_BUCKETS)
                for which in (0, 1, 0):
                    exports[which].send(sender, bucket_size=SMALL_BUCKETS)
                    assert server.logprobs() == cold[which]


def test_two_megatron_ranks_send_to_one_server(tmp_path):
    a = tiny()
    models, layout = [a, changed(a, quantized=False)], "compressed-tensors"
    singles = [with_recipe(copy.deepcopy(model), "int4_w4a16") for model in models]
    folders = [
        qexport.export_for_rollout(model, layout=layout).save(tmp_path / str(index))
        for index, model in enumerate(singles)
    ]
    with serve_vllm(folders[1]) as server:
        cold_b = server.logprobs()

    def work():
        chunks = [with_recipe(to_megatron(model, tp=2), "int4_w4a16") for model in models]
        exports = [
            qexport.export_for_rollout(it, layout=layout, hf_config=a.config) for it in chunks
        ]
        sender = qexport.connect("vllm", server.url) if dist.get_rank() == 0 else None
        found = []
        for which in (0, 1, 0):
            version = exports[which].send(sender, bucket_size=SMALL_BUCKETS).version
            found.append((version, sender and server.logprobs()))
        return found

    with serve_vllm(folders[0]) as server:
        cold_a = server.logprobs()
        first, second = run_ranks(2, work)
    assert first == [(1, cold_a), (2, cold_b), (3, cold_a)]
    assert second == [(1, None), (2, None), (3, None)]
    assert distance(cold_b, trainer_logprobs(singles[1])) < distance(cold_a, cold_b) / 5


def test_smollm_started_from_its_original_checkpoint():
    model = qexport.quantize(smollm(), "int4_w4a16")
    trained = trainer_logprobs(model)
    with serve_vllm(smollm_folder()) as server, qexport.connect("vllm", server.url) as sender:
        before = distance(server.logprobs(), trained)
        qexport.export_for_rollout(model).send(sender)
        assert distance(server.logprobs(), trained) < before / 5
        with pytest.raises(UnsupportedError, match="head_dim is 64 in the engine and 32"):
            qexport.export_for_rollout(quantized("int4_w4a16")).send(sender)


@pytest.mark.parametrize(("where", "transports"), [("process", "direct"), ("ray", "shared-memory")])
def test_an_engine_that_a_framework_holds(where, transports, tmp_path):
    a = quantized("int4_w4a16", dtype=torch.float32)
    b = changed(a)
    start, update = (
        qexport.export_for_rollout(model).save(tmp_path / name)
        for name, model in (("a", a), ("b", b))
    )
    arguments = {**VLLM_OPTIONS, "model": str(start), "dtype": "float32"}
    arguments |= {"prompt": PROMPT, "where": where}
    found = run_program("vllm", "colocated", json.dumps(arguments), update)
    assert distance(found["before"], trainer_logprobs(a)) < 1e-3
    assert distance(found["after"], trainer_logprobs(b)) < 1e-3
    assert (found["version"], found["transport"]) == ("7", transports)
    if where == "process" or vllm_release() >= (0, 32):  # an older actor does not say
        assert "asleep" in found["notes"][0]
    assert "unfinished requests" in found["busy"]
    assert "asleep" in found["verify"]
    assert "holds part of an update" in found["mixed"]
    assert found["images"] == [["image"], []]


@pytest.mark.skipif(not on_test_bed("vllm"), reason="gloo stands in for NCCL on a CPU only")
def test_the_builtin_nccl_backend_over_gloo(tmp_path, monkeypatch):
    needs_release(0, 30)
    monkeypatch.setattr(nccl, "Communicator", TrainerCommunicator)
    a = quantized("fp8")
    b = changed(a)
    exports = [qexport.export_for_rollout(it, layout="compressed-tensors") for it in (a, b)]
    options = {"program": "vllm_over_gloo", "weight_transfer_config": {"backend": "nccl"}}
    with (
        serve_vllm(exports[0].save(tmp_path), **options) as server,
        Proxy(server.url) as proxy,
        qexport.connect("vllm", proxy.url) as sender,
    ):
        cold = server.logprobs()
        assert "GPU is not known" in exports[1].send(sender, bucket_size=SMALL_BUCKETS).notes[0]
        assert "reset_encoder_cache" not in proxy.stages
        monkeypatch.setattr(control, "has_encoder", lambda plan: True)
        assert (
            distance(server.logprobs(), trainer_logprobs(b))
            < distance(cold, trainer_logprobs(b)) / 3
        )
        proxy.at("update_weights 2", proxy.refuse)
        with pytest.raises(TransferError, match="left paused"):
            exports[0].send(sender, bucket_size=SMALL_BUCKETS)
        assert (server.paused, server.version) == (True, "incomplete after 1")
        exports[0].send(sender, bucket_size=SMALL_BUCKETS)
        assert (server.logprobs(), server.version) == (cold, "2")
        assert proxy.stages.count("reset_encoder_cache") == 1
        info = server.get("/server_info", config_format="json")
        assert info["vllm_config"]["device_config"]["device"] == "cpu"
        for section, keys in SERVER_INFO.items():
            assert keys <= functools.reduce(dict.get, section, info).keys()
        with pytest.raises(UnsupportedError, match=r"cannot apply .*input_quantizer.*keep_attrs"):
            qexport.export_for_rollout(a).send(sender)


def test_an_older_builtin_backend_is_refused_at_connect(tmp_path):
    if vllm_release() >= (0, 30):
        pytest.skip("this vLLM's own backend works")
    folder = qexport.export_for_rollout(tiny()).save(tmp_path)
    with (
        serve_vllm(folder, weight_transfer_config={"backend": "nccl"}) as server,
        pytest.raises(UnsupportedError, match=r"take vLLM 0\.30 or later.*this one will do"),
    ):
        qexport.connect("vllm", server.url)


def test_nccl_is_declared_as_vllm_declares_it():
    found = run_program("vllm", "nccl_interface")
    assert found["ours"] == found["theirs"]
