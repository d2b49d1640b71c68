import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qexport
from qexport import TransferError, UnsupportedError
from tests.support.engines.workers import Workers, send


def on_load(change, layouts=False):
    def tamper(message):
        if message["op"] == "load":
            change(message["shipment"])

    return Workers(tamper=tamper, layouts=layouts)


def assert_rejected(engine, cause, **options):
    with (
        qexport.connect("vllm", engine, **options) as sender,
        pytest.raises(TransferError, match=f"{cause}.*untouched"),
    ):
        send(sender)
    assert (engine.models[0].events, engine.models[0].weights) == ([], {})
    assert not engine.handlers[0].mixed


@pytest.mark.parametrize("transport", ["shared-memory", "directory"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda it: it["ticket"].update(file="../bucket-0"),
            "not a bucket in the temporary folder",
        ),
        (lambda it: it["ticket"].update(file="/bucket-0"), "not a bucket in the temporary folder"),
        (lambda it: it["ticket"].update(file="lock"), "not a bucket in the temporary folder"),
        (lambda it: it["ticket"].update(file="bucket-99"), "cannot open"),
        (lambda it: it["ticket"].update(offset=-1), "at offset -1"),
        (lambda it: it["ticket"].update(offset=64), "at offset 64"),
        (lambda it: it.update(nbytes=4000), "hash"),
        (lambda it: it.update(nbytes=1 << 40), "exceeds the whole plan"),
        (lambda it: it.update(nbytes=-1), "malformed at shipment.nbytes"),
        (lambda it: it.update(hash="none:"), "hash"),
        (lambda it: it["entries"][0].update(offset=64), "ends at byte"),
        (lambda it: it["entries"][0].update(name="other"), "not in the plan"),
    ],
)
def test_a_bad_bucket_leaves_the_weights_untouched(change, cause, transport, tmp_path):
    directory = tmp_path if transport == "directory" else None
    assert_rejected(on_load(change), cause, transport=transport, directory=directory)


@pytest.mark.parametrize("kind", ["link", "pipe", "short", "pickle"])
def test_a_bucket_file_that_is_something_else(kind, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    def replace(shipment):
        path = next(tmp_path.glob(f"*/{shipment['ticket']['file']}"))
        outside = path.rename(tmp_path / "outside")
        {
            "link": lambda: path.symlink_to(outside),
            "pipe": lambda: os.mkfifo(path),
            "short": lambda: path.write_bytes(outside.read_bytes()[:-1]),
            "pickle": lambda: path.write_bytes(pickle.dumps(Payload()).ljust(4096)),
        }[kind]()

    cause = {"link": "cannot open", "pickle": "hash"}.get(kind, "has no 4,096 bytes")
    assert_rejected(on_load(replace), cause, directory=tmp_path)
    assert not (tmp_path / "unpickled").exists()


def test_a_folder_that_is_no_staging_folder(tmp_path):
    def tamper(message):
        message.get("address", {})["folder"] = str(tmp_path)

    assert_rejected(Workers(tamper=tamper), "not a temporary folder", directory=tmp_path)


def test_a_bucket_that_comes_twice():
    def again(shipment):
        shipment["entries"][0]["name"] = "w0"

    engine = on_load(again)
    with qexport.connect("vllm", engine) as sender:
        with pytest.raises(TransferError, match=r"w0 came twice.*mixed"):
            send(sender)
        engine.tamper = lambda message: None
        send(sender)
    assert engine.models[0].events == ["open", "open", "seal"]


def test_another_protocol_version():
    with pytest.raises(UnsupportedError, match="same qexport release"):
        qexport.connect("vllm", Workers(tamper=lambda message: message.update(protocol=2)))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.sampled_from(["ticket", "nbytes", "hash", "entries"]), JSON)
def test_any_value_in_a_shipment_is_an_error_that_writes_nothing(field, value):
    engine = on_load(lambda shipment: shipment.update({field: value}))
    with qexport.connect("vllm", engine) as sender, pytest.raises(TransferError):
        send(sender)
    assert not engine.models[0].weights


@pytest.mark.parametrize(
    "text", ["", "[]", "[" * 100_000, pickle.dumps({}), json.dumps({"protocol": 1})], ids=range(5)
)
def test_what_is_no_message_gets_an_error_reply(text):
    reply = Workers().handlers[0].handle(text)
    assert reply["error"]
    assert not reply["mixed"]
