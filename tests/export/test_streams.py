"""A user's own `Sender`, which queues its copies and never waits, under any current stream."""

import contextlib

import pytest
import torch

import qexport
from qexport.transport.deadline import in_background
from qexport.wire.bucket import with_data
from tests.support.engines.gpu_workers import side_stream
from tests.support.models import tiny
from tests.support.ranks_checks import assert_same_tensors

pytestmark = pytest.mark.gpu


class Queuing:
    def __init__(self, device):
        self.device, self.tensors = device, {}

    def begin(self, plan, version):
        pass

    def send(self, bucket):
        copy = torch.empty(len(bucket.data), dtype=torch.uint8, device="cuda")
        self.tensors |= with_data(bucket, copy.copy_(bucket.data, non_blocking=True)).tensors()

    def commit(self):
        pass

    def abort(self, error):
        pass


@pytest.mark.parametrize("device", [None, "cpu", "cuda:1"])
def test_a_sender_that_queues_its_copies(device):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = qexport.quantize(tiny(num_hidden_layers=1).cuda(), "fp8_channel")
    export, sender = qexport.export_for_rollout(model), Queuing(device)
    layer = model.model.layers[0].mlp.down_proj
    with side_stream():
        layer.weight.data.mul_(0.5)  # an optimizer's step, which is only queued too
        export.send(sender, bucket_size=1 << 16)
        trained = layer.weight_quantizer(layer.weight)
        assert torch.equal(sender.tensors["model.layers.0.mlp.down_proj.weight"], trained)
        assert_same_tensors(sender.tensors, dict(export))


def test_a_background_call_has_the_callers_gpu_and_streams():
    def current():
        streams = map(torch.cuda.current_stream, range(torch.cuda.device_count()))
        return torch.cuda.current_device(), list(streams)

    with contextlib.ExitStack() as stack:
        for index in reversed(range(min(torch.cuda.device_count(), 2))):
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(index)))
            assert in_background(current).result(60) == current()
