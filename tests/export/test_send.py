import dataclasses
import json
import os
import threading
import time

import numpy as np
import pytest
import torch

import qexport
from tests.support.exports import PACKED_LAYOUTS, Recorder, quantized
from tests.support.models import tiny

UP_PROJ = "model.layers.1.mlp.up_proj"


def test_the_report_and_the_versions():
    export, sender = qexport.export_for_rollout(quantized("fp8")), Recorder()
    report = export.send(sender, bucket_size=200_000)
    assert sender.calls == ["begin", *["send"] * (len(sender.calls) - 2), "commit"]
    assert report.bytes_sent == sum(len(bucket.data) for bucket in export.buckets(200_000))
    assert report.stages.keys() == {"check", "begin", "encode", "send", "commit"}
    assert json.loads(json.dumps(dataclasses.asdict(report)))["stages"] == report.stages
    assert 0 < report.stages["encode"] < report.seconds
    versions = [export.send(sender, version=given).version for given in (None, 40, None, 7, None)]
    assert [report.version, *versions] == [1, 2, 40, 41, 7, 8]


@pytest.mark.parametrize("timeout", [9, np.float32(9), np.int64(9), torch.tensor(9.0)], ids=repr)
def test_a_timeout_reaches_the_sender_as_a_plain_number(timeout):
    sender, got = Recorder(), []
    sender.limit_waits = got.append
    qexport.export_for_rollout(tiny()).send(sender, timeout=timeout)
    assert (got, type(got[0])) == ([9], float)


def test_a_new_export_goes_on_from_the_engines_version():
    model = tiny()
    receiver = qexport.Receiver(qexport.export_for_rollout(model).plan, list)
    qexport.export_for_rollout(model).send(receiver, version=12)
    assert qexport.export_for_rollout(model).send(receiver).version == receiver.version == 13


@pytest.mark.parametrize("bucket_size", [1, 70_000, 140_000])
def test_a_slow_reader_still_sees_its_bucket(bucket_size):
    model = tiny()
    for index, parameter in enumerate(model.parameters()):
        parameter.data.fill_(index)
    sender = Recorder(lambda bucket: time.sleep(0.01))
    qexport.export_for_rollout(model).send(sender, bucket_size=bucket_size)
    assert all(torch.equal(sender.tensors[name], it) for name, it in model.named_parameters())
    assert not any(tensor.requires_grad for tensor in sender.tensors.values())


def test_it_needs_two_buckets_and_one_for_the_largest_group():
    sender, sizes = Recorder(), []
    sender.allocate = lambda n: sizes.append(n) or torch.empty(n, dtype=torch.uint8)
    qexport.export_for_rollout(tiny(num_hidden_layers=12)).send(sender, bucket_size=100_000)
    gate_and_up = 2 * 256 * 128 * 2
    assert len(sizes) == 3
    assert sorted(sizes)[1] <= 100_000
    assert max(sizes) == gate_and_up


def test_a_rejected_bucket_aborts_with_the_engines_message_and_a_retry_works():
    export = qexport.export_for_rollout(tiny())

    def reject_second(bucket):
        if sender.calls.count("send") == 2:
            raise ValueError("no room for it")

    sender = Recorder(reject_second)
    with pytest.raises(qexport.TransferError, match="bucket 2: ValueError: no room for it"):
        export.send(sender, bucket_size=250_000)
    assert sender.calls == ["begin", "send", "send", "abort"]
    assert export.send(sender, bucket_size=250_000).version == 1


@pytest.mark.parametrize("stage", ["begin", "send", "commit"])
def test_an_engine_that_never_answers_misses_the_deadline(stage):
    export, sender, release = qexport.export_for_rollout(tiny()), Recorder(), threading.Event()
    setattr(sender, stage, lambda *_: release.wait(60))
    sender.abort = lambda error: release.wait(60)
    with pytest.raises(qexport.TransferError, match=r"did not answer .* within 0\.1 s") as caught:
        export.send(sender, timeout=0.1)
    release.set()
    assert "did not answer the abort" in caught.value.__notes__[0]


def test_a_late_reader_is_safe_from_the_retry():
    model, release, seen = tiny(), threading.Event(), []
    export = qexport.export_for_rollout(model)
    export.send(Recorder())
    expected = next(export.buckets()).data.clone()

    def read_late(bucket):
        release.wait(60)
        seen.append(bucket.data.clone())

    with pytest.raises(qexport.TransferError):
        export.send(Recorder(read_late), timeout=0.1)
    model.lm_head.weight.data.fill_(2)
    export.send(Recorder())
    release.set()
    while not seen:
        time.sleep(0.01)
    assert torch.equal(seen[0], expected)


def test_two_hundred_updates_leak_no_thread_or_descriptor():
    export, buffers = qexport.export_for_rollout(quantized("fp8")), set()
    sender = Recorder(lambda bucket: buffers.add(bucket.data.data_ptr()))
    export.send(sender, bucket_size=200_000)
    threads, files = threading.active_count(), len(os.listdir("/dev/fd"))
    for _ in range(200):
        export.send(sender, bucket_size=200_000)
    assert threading.active_count() <= threads + 1
    assert len(os.listdir("/dev/fd")) <= files
    assert len(buffers) == 2


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("recipe", [r for r in PACKED_LAYOUTS if r != "nvfp4_experts"])
def test_a_bad_weight_or_amax_is_named_and_nothing_is_committed(recipe, value):
    for layout in ("folded", *PACKED_LAYOUTS[recipe]):
        model = quantized(recipe)
        export, layer = (
            qexport.export_for_rollout(model, layout=layout),
            model.get_submodule(UP_PROJ),
        )
        for tensor in (layer.weight.data, *layer.buffers()):
            sender, good = Recorder(), tensor.clone()
            tensor.view(-1)[-1] = value
            with pytest.raises(qexport.BadValueError, match=UP_PROJ):
                export.send(sender, bucket_size=100_000)
            assert "commit" not in sender.calls
            tensor.copy_(good)


def test_a_weight_too_large_for_fp16_is_an_error():
    model = quantized("fp8_channel")
    model.model.norm.weight.data[0] = 1e6
    with pytest.raises(
        qexport.BadValueError, match=r"norm\.weight .* too large for torch\.float16"
    ):
        dict(qexport.export_for_rollout(model, dtype=torch.float16))


def test_an_mtp_head_that_the_trainer_lacks_is_reported():
    def notes(layers):
        model = tiny("deepseek_v3", num_nextn_predict_layers=layers)
        return qexport.export_for_rollout(model).send(Recorder()).notes

    assert "MTP head not updated" in notes(1)[0]
    assert notes(0) == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: qexport.export_for_rollout(m, "fp8"), "keep_attrs must be True or False"),
        (lambda m: qexport.export_for_rollout(m, layout="compressed_tensors"), "Did you mean"),
        (lambda m: qexport.export_for_rollout(m, dtype=torch.int8), "dtype must be one of"),
        (lambda m: qexport.export_for_rollout(m.lm_head), "not a Linear"),
        (lambda m: qexport.export_for_rollout(m).send("http://127.0.0.1"), "needs a Sender"),
        (lambda m: qexport.export_for_rollout(m).send(None), "[Ss]ender"),
        (lambda m: qexport.export_for_rollout(m).send(Recorder(), timeout=0), "timeout must be"),
        (lambda m: qexport.export_for_rollout(m).send(Recorder(), version="2"), "version must be"),
        (lambda m: qexport.export_for_rollout(m).buckets(device="gpu"), "device 'gpu'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(qexport.InputError, match=message):
        call(tiny())
