"""Protocol 1, as the first release spoke it, with today's code at either end.

The transcript has a full update, a failed one, a staged one, a delta, and a delta that is undone.
"""

import base64
import hashlib
import json
from pathlib import Path

import pytest
import torch

import qexport
from qexport.export.saved import export_of
from qexport.transport.base import WorkerInfo
from qexport.wire import checkpoint
from qexport.worker.handler import UpdateHandler
from tests.first_release import FILES, digests, lines
from tests.support.adapters import with_lora
from tests.support.engines.workers import Workers
from tests.support.models import tiny


class Loader:
    def __init__(self):
        self.weights, self.fails, self.serves = {}, False, None

    def check(self, plan):
        return ["A note."]

    def open(self):
        self.serves = None

    def load(self, tensors):
        if self.fails:
            raise MemoryError("out of memory")
        self.weights |= {name: it.clone() for name, it in tensors}

    def seal(self):
        self.serves = hashlib.sha256(json.dumps(digests(self.weights)).encode()).hexdigest()[:16]


def test_todays_worker_answers_the_first_releases_trainer(tmp_path):
    loader = Loader()
    handler = UpdateHandler(loader, WorkerInfo(0, torch.device("cpu")), alone=True)
    for line in lines("protocol.jsonl"):
        message, loader.fails = line["message"], line["fails"]
        if address := message.get("address"):
            (folder := tmp_path / address["folder"]).mkdir()
            address["folder"] = str(folder)
        if shipment := message.get("shipment"):
            (folder / shipment["ticket"]["file"]).write_bytes(base64.b64decode(line["data"]))
        reply = handler.handle(json.dumps(message))
        assert {key: reply[key] for key in line["reply"]} == line["reply"], message["op"]
        assert loader.serves == line["serves"], message["op"]


class Transcript(Workers):
    """Gives the recorded replies, and keeps each message beside the recorded one."""

    def __init__(self):
        super().__init__()
        self.left, self.sent, self.expected = lines("protocol.jsonl"), [], []

    def collective_rpc(self, method, args):
        line, message = self.left.pop(0), json.loads(args[0])
        if address := message.get("address"):
            self.folder = Path(address["folder"])
        shipment = message.get("shipment")
        data = shipment and (self.folder / shipment["ticket"]["file"]).read_bytes()
        self.sent.append(comparable(method, message, data))
        self.expected.append(
            comparable(line["method"], line["message"], shipment and base64.b64decode(line["data"]))
        )
        return [line["reply"]]


def comparable(method, message, data):
    """Without what is random, and without a patch's changes, which depend on zstd's release."""
    message |= {key: type(message[key]) for key in ("sender", "seconds")}
    if message["op"] == "attach":
        message["address"] = list(message["address"])
        data = message["shipment"]["hash"] = message["shipment"]["hash"][:5]
    elif message["op"] == "load" and not message["shipment"]["entries"]:
        data = message["shipment"]["hash"] = message["shipment"]["nbytes"] = data[:48]
    return method, message, data


def test_todays_trainer_says_what_the_first_releases_did(tmp_path):
    plan, engine = checkpoint.read_plan(FILES / "protocol/0"), Transcript()
    export = export_of(plan, lambda spec: weights[spec.name])
    updates = [(False, ""), (False, "mixed"), (True, ""), (True, ""), (True, "its old version")]
    with qexport.connect("vllm", engine, directory=tmp_path) as sender:
        for number, (delta, outcome) in enumerate(updates):
            weights = dict(checkpoint.read_tensors(FILES / f"protocol/{number}", plan))
            if outcome:
                with pytest.raises(qexport.TransferError, match=f"out of memory.*{outcome}"):
                    export.send(sender, delta=delta, bucket_size=20_000)
            else:
                assert "A note." in export.send(sender, delta=delta, bucket_size=20_000).notes
    assert engine.sent == engine.expected
    assert (engine.left, engine.version) == ([], "3")


def test_the_first_releases_worker_is_sent_no_adapter(tmp_path):
    export, engine = qexport.export_for_rollout(with_lora(tiny()), adapter_only=True), Transcript()
    with (
        qexport.connect("vllm", engine, directory=tmp_path) as sender,
        pytest.raises(qexport.UnsupportedError, match=r"older qexport.*no adapter.*Install this"),
    ):
        export.send(sender)
    assert {message["op"] for _, message, _ in engine.sent} == {"status"}
