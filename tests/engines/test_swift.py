"""ms-swift's own routes and worker extension, around a recording model and with gloo for NCCL."""

import pytest
import transformers

import qexport
from qexport import UnsupportedError
from qexport.transport import nccl
from tests.support.engines.cases import SMALL_BUCKETS, changed, needs_classes, saved_tensors
from tests.support.engines.processes import LIBRARIES
from tests.support.engines.programs.without_cuda import TrainerCommunicator
from tests.support.engines.servers import Server
from tests.support.exports import quantized
from tests.support.models import tiny, tiny_config
from tests.support.ports import free_port

pytestmark = needs_classes()


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config())
    return transformers.AutoModelForImageTextToText.from_config(config)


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

        with (
            qexport.connect("ms-swift", server.url, port=port) as earlier,
            qexport.connect("ms-swift", server.url, port=port) as sender,
        ):
            export.send(earlier)
            sender.begin(export.plan, 2)
            with pytest.raises(qexport.TransferError, match=r"version 2, .* is updating it"):
                export.send(earlier)
            earlier.close()
            for bucket in qexport.export_for_rollout(first).buckets(SMALL_BUCKETS):
                sender.send(bucket)
            sender.commit()
        expected = saved_tensors(qexport.export_for_rollout(first).save(tmp_path))
        assert server.get("/record")["tensors"] == expected

        with qexport.connect("ms-swift", server.url, port=port) as sender:
            with pytest.raises(UnsupportedError, match='layout="folded"'):
                qexport.export_for_rollout(first, layout="compressed-tensors").send(sender)
            with pytest.raises(UnsupportedError, match="num_hidden_layers is 2 in the engine"):
                qexport.export_for_rollout(tiny(num_hidden_layers=3)).send(sender)
            notes = qexport.export_for_rollout(tiny("qwen3_moe")).send(sender).notes
            assert "balances the experts' load" in notes[-1]
            qexport.export_for_rollout(llava()).send(sender)
            events = server.get("/record")["events"]
            assert events.index("reset_encoder_cache") == len(events) - 1
