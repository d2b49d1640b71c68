"""A trainer and an engine in two network namespaces, with a link that is slow, cut or one-way."""

import socket
import threading
import time

import pytest
import torch

import qexport
from qexport import TransferError
from qexport.engines import group
from qexport.engines.base import Settings
from qexport.transport import broadcast
from qexport.transport.deadline import Deadline
from qexport.transport.directory import DirectoryReader
from tests.support.engines.namespaces import Link, Serving, client, constant, isolated

BUCKET = 1 << 18


def connect(engine, address=Link.TRAINER, **options):
    return qexport.connect("vllm", engine, transport="broadcast", address=address, **options)


def send(value, sender, **options):
    return constant(value, *[BUCKET] * 3).send(sender, bucket_size=BUCKET, **options)


@pytest.mark.parametrize("older", [False, True])
@isolated
def test_paused_seconds_on_a_slow_link_is_what_a_client_saw(older):
    engine, link = Serving(2, older=older), Link()
    with connect(engine, staged=True) as sender:
        send(1, sender)
        link.slow(4 * BUCKET)  # 1.5 s, for three buckets to each of two workers
        with client(engine.answer_a_client) as waits:
            report = send(2, sender)
    assert engine.values() == {2}
    assert report.seconds > 1.2
    waited = sum(each for each in waits if each > 0.2)
    if older:
        assert min(waited, report.paused_seconds) > 1
    else:
        assert max(waited, report.paused_seconds) < report.seconds / 2


@pytest.mark.parametrize("delta", [False, True])
@isolated
def test_a_link_that_dies_in_a_staged_update_leaves_the_engine_serving(delta):
    def fault(message):
        if message["op"] == "receive" and engine.steps.count("receive") == 2:
            link.cut()
        if message["op"] == "poll" and engine.steps.count("receive") == 2:
            engine.answer_a_client()
            served.append(engine.values())
            raise ConnectionError("no route to host")

    engine, link, served = Serving(2), Link(), []
    with connect(engine, staged=True) as sender:
        send(1, sender, delta=delta)
        engine.steps.clear()
        engine.tamper = fault
        with pytest.raises(TransferError, match=r"no route to host.*untouched"):
            send(2, sender, delta=delta)
        assert (served, "pause" in engine.steps) == ([{1}], False)
        engine.tamper = lambda message: None
        link.mend()
        send(3, sender, delta=delta)  # while the workers' threads still wait for the last
    assert engine.values() == {3}


@isolated
def test_a_trainer_that_is_lost_in_the_pause_holds_up_no_successor():
    def fault(message):
        if message["op"] == "receive":
            link.cut()
        if message["op"] == "poll" and "receive" in engine.steps:
            engine.tamper = lambda message: None
            raise ConnectionError("no route to host")

    engine, link = Serving(), Link()
    engine.tamper = fault
    with connect(engine) as lost, pytest.raises(TransferError, match="no route to host"):
        send(1, lost, timeout=3600)
    with qexport.connect("vllm", engine, transport="shared-memory") as successor:
        send(2, successor)
    assert engine.values() == {2}


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1", "Connection refused"), (Link.UNREACHABLE, "timed out")]
)
@isolated
def test_an_engine_that_cannot_connect_back(address, cause, older):
    broadcast._REACH_SECONDS = 0.5
    engine, _, attached = Serving(older=older), Link(), []
    engine.tamper = lambda message: message["op"] == "attach" and attached.append(message)
    with (
        connect(engine, address) as sender,
        pytest.raises(TransferError, match=f"trainer at {address}:.*{cause}.*Pass an `address`"),
    ):
        send(1, sender, timeout=3600)
    assert "pause" not in engine.steps
    # The first release's worker tries for as long as it is told to, and serves nothing meanwhile.
    assert attached[0]["seconds"] <= 20 if older else "poll" in engine.steps


@isolated
def test_a_link_that_has_died_since_the_last_update_is_found_before_the_pause():
    engine, link = Serving(), Link()
    with connect(engine) as sender:
        send(1, sender)
        link.cut()
        broadcast._REACH_SECONDS = 0.25
        with pytest.raises(TransferError, match=r"cannot connect to the trainer.*`address`"):
            send(2, sender, timeout=3600)
        assert (engine.steps.count("pause"), engine.values()) == (1, {1})
        link.mend()
        broadcast._REACH_SECONDS = 30
        send(3, sender)
    assert engine.values() == {3}


@isolated
def test_an_unmodified_engine_that_never_arrives():
    group._ARRIVAL_SECONDS = 0.1
    joined = group.WeightUpdateGroup(
        Settings(), Deadline(3600), lambda: "127.0.0.1", lambda address: time.sleep(3600)
    )
    with pytest.raises(TransferError, match=r"No worker connected.*Pass an `address`"):
        joined.join(1, torch.device("cpu"))


@isolated
def test_a_slow_worker_is_not_missed_because_its_last_connection_has_closed():
    def come_back(address):
        old.close()
        with socket.create_connection(store):
            time.sleep(1)  # past the first two checks
            raise TransferError("It has arrived")

    def refuse(address):
        raise TransferError("It refuses")

    group._ARRIVAL_SECONDS, requests = 0.2, [come_back, refuse]
    joined = group.WeightUpdateGroup(
        Settings(port=29500), Deadline(3600), lambda: "127.0.0.1", lambda it: requests.pop()(it)
    )
    with pytest.raises(TransferError, match="It refuses"):
        joined.join(1, torch.device("cpu"))
    old = socket.create_connection(store := ("127.0.0.1", 29500))
    time.sleep(0.1)  # until it is accepted
    with pytest.raises(TransferError, match="It has arrived"):
        joined.join(1, torch.device("cpu"))


def test_a_collective_that_ends_while_a_busy_engine_is_polled_is_in_time():
    def poll():
        polled.set()
        deadline.restart(0)
        time.sleep(0.5)

    deadline, polled = Deadline(3600), threading.Event()
    assert broadcast.with_collective(deadline, lambda: "answer", polled.wait, poll) == "answer"


@isolated
def test_a_staged_bucket_is_read_from_a_slow_directory_while_the_engine_serves(tmp_path):
    def slowly(*arguments):
        engine.answer_a_client()
        reads.append(arguments)
        return read(*arguments)

    engine, read, reads = Serving(), DirectoryReader._read, []
    with qexport.connect("vllm", engine, directory=tmp_path, staged=True) as sender:
        send(1, sender)
        DirectoryReader._read = slowly
        send(2, sender)
    assert (engine.values(), len(reads)) == ({2}, 3)
