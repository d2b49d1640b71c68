"""ms-swift's own routes and worker extension, around a recording model and with gloo for NCCL."""

import pytest

import qexport
from qexport import UnsupportedError
from qexport.transport import nccl
from tests.support.engines.cases import SMALL_BUCKETS, changed, needs_classes, saved_tensors
from tests.support.engines.processes import LIBRARIES, free_port
from tests.support.engines.programs.without_cuda import TrainerCommunicator
from tests.support.engines.servers import Server
from tests.support.exports import quantized
from tests.support.models import tiny

pytestmark = needs_classes()


def test_updates_from_one_trainer_after_another(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "Communicator", TrainerCommunicator)
    first, port = quantized("int4_w4a16"), free_port()
    with Server("vllm", "swift_classes", LIBRARIES, ready="/record") as server:
        for model in (first, changed(first)):
            export = qexport.export_for_rollout(model)
            with qexport.connect("ms-swift", server.url, port=port) as sender:
                assert "no pause" in export.send(sender, bucket_size=SMALL_BUCKETS).notes[0]
            assert server.get("/record")["tensors"] == saved_tensors(export.save(tmp_path))
        assert server.get("/record")["events"] == ["finish", "reset_prefix_cache"] * 2

        with qexport.connect("ms-swift", server.url, port=port) as sender:
            with pytest.raises(UnsupportedError, match='layout="folded"'):
                qexport.export_for_rollout(first, layout="compressed-tensors").send(sender)
            with pytest.raises(UnsupportedError, match="num_hidden_layers is 2 in the engine"):
                qexport.export_for_rollout(tiny(num_hidden_layers=3)).send(sender)
