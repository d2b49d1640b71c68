"""An export through verl's own sender and receiver, in two processes, over shared memory."""

import ast
import asyncio
import importlib
import multiprocessing
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qexport
from tests.support.exports import logits, quantized
from tests.support.models import train
from tests.support.numbers import same_bits

VERL = Path(sys.prefix) / "verl" / "verl"  # where `make setup` puts it, without its dependencies
PACKAGES = ("", "utils", "workers", "workers.rollout", "workers.rollout.vllm_rollout")

pytestmark = pytest.mark.skipif(not VERL.is_dir(), reason="verl is not installed; run `make setup`")


@pytest.fixture
def transfer(monkeypatch):
    """verl's module, without the packages above it, which import Ray and vLLM."""
    for package in PACKAGES:
        module = types.ModuleType(f"verl.{package}".rstrip("."))
        module.__path__ = [str(VERL.joinpath(*package.split(".")))]
        monkeypatch.setitem(sys.modules, module.__name__, module)
    utils = types.ModuleType("verl.workers.rollout.utils")
    tree = ast.parse((VERL / "workers/rollout/utils.py").read_text())
    tree.body = [it for it in tree.body if getattr(it, "name", "") == "ensure_async_iterator"]
    exec(compile(tree, utils.__name__, "exec"), vars(utils))
    monkeypatch.setitem(sys.modules, utils.__name__, utils)
    module = importlib.import_module("verl.workers.rollout.vllm_rollout.bucketed_weight_transfer")
    if not torch.cuda.is_available():  # it synchronizes a GPU even when it uses shared memory
        monkeypatch.setattr(module, "get_torch_device", mock.Mock)
    return module


def through_verl(transfer, export, folder):
    """What verl's receiver hands to the engine."""
    with tempfile.TemporaryDirectory() as short:  # a socket's path has few characters
        address = f"ipc://{short}/socket"

        def receive():
            buckets = []
            receiver = transfer.BucketedWeightReceiver(address, torch.device("cpu"), use_shm=True)
            receiver.receive_weights(
                lambda pairs, _: buckets.append([(n, t.clone()) for n, t in pairs])
            )
            tensors = {name: tensor for pairs in buckets for name, tensor in pairs}
            assert len(buckets) > 1
            assert len(tensors) == sum(map(len, buckets))
            save_file(tensors, folder / "received.safetensors")
            receiver.zmq_context.term()  # so that its last reply leaves

        def send():
            sender = transfer.BucketedWeightSender(address, bucket_size_mb=1, use_shm=True)
            asyncio.run(sender.async_send_weights(export))

        def alone(work):
            torch.set_num_threads(1)
            work()

        fork = multiprocessing.get_context("fork")
        sides = [fork.Process(target=alone, args=(work,)) for work in (receive, send)]
        for side in sides:
            side.start()
        for side in sides:
            side.join(60)
            side.kill()
        assert [side.exitcode for side in sides] == [0, 0]
    return load_file(folder / "received.safetensors")


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("int4_w4a16", "folded"),
        ("int4_w4a16", "compressed-tensors"),
        ("nvfp4", "modelopt"),
        ("fp8_block", "fp8"),
    ],
)
def test_an_export_goes_into_verls_sender_as_it_is(transfer, tmp_path, recipe, layout):
    model = quantized(recipe, vocab_size=2048)
    export = qexport.export_for_rollout(model, keep_attrs=False, layout=layout)
    train(model)
    folder = export.save(tmp_path / "saved")
    saved = {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}

    received = through_verl(transfer, export, tmp_path)

    assert received.keys() == saved.keys()
    assert [name for name in saved if not same_bits(saved[name], received[name])] == []
    if layout == "folded":
        engine = AutoModelForCausalLM.from_config(model.config, dtype=model.dtype)
        engine.load_state_dict(received)
        assert torch.equal(logits(engine), logits(model))
