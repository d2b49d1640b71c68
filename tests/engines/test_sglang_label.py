"""Which `weight_version` counts. The replies follow the source of SGLang 1.0.1."""

import pytest
import torch

from qexport.engines.base import Settings, Status
from qexport.engines.distribution import Sampling
from qexport.engines.http import Server
from qexport.engines.outgoing import Transports
from qexport.engines.sampling import SamplingRequest
from qexport.engines.sglang.routes import SGLang
from qexport.transport.deadline import Deadline


@pytest.mark.parametrize(
    ("front_end", "scheduler", "expected"),
    [
        ("default", "3", Status(3)),
        ("incomplete after 2", "3", Status(3)),
        ("3", "incomplete after 3", Status(3, halted=True)),
    ],
)
def test_a_tokenizer_worker_that_missed_a_label(front_end, scheduler, expected, monkeypatch):
    replies = {
        "/model_info": {"model_path": "model", "weight_version": front_end},
        "/server_info": {
            "tokenizer_worker_num": 2,
            "weight_version": "default",
            "internal_states": [{"weight_version": scheduler}],
        },
    }
    monkeypatch.setattr(Server, "get", lambda self, route: replies[route])
    transports = Transports(torch.device("cpu"), None)
    routes = SGLang("http://127.0.0.1:1", Settings(), transports, Deadline(60))
    assert routes.status() == expected
    assert routes.sampler(SamplingRequest(1, 1, 0, 60, Sampling(), [])).version() == 3
