"""An update that would not fit is found out before the pause. The file systems are really full."""

import os
import shutil
import socket
import threading

import pytest
import torch

import qexport
from qexport import TransferError
from qexport.transport import pinned, room
from qexport.transport.buffers import HostPool
from qexport.transport.directory import Directory
from tests.support.engines.namespaces import Serving, constant, isolated, ramfs, tmpfs
from tests.support.engines.workers import Workers

BUCKET = 1 << 18
SIZES = (BUCKET, BUCKET, BUCKET, 4 * BUCKET, BUCKET)
NEEDED = 6 * BUCKET  # two buckets, and the tensor that exceeds one
SLACK = 1 << 15


def send(value, sender, **options):
    return constant(value, *SIZES).send(sender, **{"bucket_size": BUCKET, **options})


def fill(folder):
    with open(folder / "filler", "ab") as file:
        if free := shutil.disk_usage(folder).free:
            os.posix_fallocate(file.fileno(), file.tell(), free)


@pytest.mark.parametrize(("size", "delta"), [(1.5, False), (5.5, False), (3.5, True)])
@isolated
def test_shared_memory_with_room_for_the_probe_only(size, delta, tmp_path):
    shared, engine = tmpfs("/dev/shm", int(size * BUCKET)), Serving()
    os.environ["QEXPORT_STAGING_DIR"] = str(tmp_path)
    sizes = "1,048,576" if delta else r"262,144 \+ 262,144 \+ 1,048,576"
    with qexport.connect("vllm", engine, transport="shared-memory") as sender:
        for _ in range(2):
            with pytest.raises(TransferError, match=f"take {sizes} bytes.*are free. Enlarge it"):
                send(1, sender, delta=delta)
        assert shutil.disk_usage(shared).used < SLACK
    assert not {"pause", "load"} & set(engine.steps)
    with qexport.connect("vllm", engine) as sender:
        for value in (2, 3):
            report = send(value, sender, delta=delta)
            assert any("/dev/shm has no room" in note for note in report.notes)
            assert (list(sender.transports.values()), engine.values()) == (["broadcast"], {value})
        assert shutil.disk_usage(shared).used < SLACK


@isolated
def test_auto_leaves_shared_memory_when_the_buckets_outgrow_it():
    tmpfs("/dev/shm", NEEDED + SLACK)
    engine, chosen = Serving(), []
    with qexport.connect("vllm", engine) as sender:
        for value, buckets in enumerate((3, 1, 4)):  # the second fits only in place of the first
            sizes = (3 * BUCKET,) * 2 if buckets == 3 else SIZES
            constant(value, *sizes).send(sender, bucket_size=buckets * BUCKET)
            chosen += sender.transports.values()
            assert engine.values() == {value}
    assert chosen == ["shared-memory", "shared-memory", "broadcast"]


@pytest.mark.parametrize("transport", ["shared-memory", "directory"])
@isolated
def test_room_that_others_take_after_the_pause_is_not_missed(transport, tmp_path):
    folder = tmpfs(tmp_path if transport == "directory" else "/dev/shm", 2 * NEEDED)
    engine, options = Serving(), {"directory": folder} if transport == "directory" else {}
    engine.tamper = lambda message: message["op"] in ("start", "load") and fill(folder)
    with qexport.connect("vllm", engine, transport=transport, **options) as sender:
        send(1, sender)
        assert engine.values() == {1}
        assert not list(folder.glob("*/reserved"))


@isolated
def test_a_directory_on_a_disk_that_is_nearly_full(tmp_path):
    engine = Serving()
    with qexport.connect("vllm", engine, directory=tmpfs(tmp_path, 3 * BUCKET)) as sender:
        with pytest.raises(TransferError, match=r"1,048,576 bytes.*bytes free\. Make room there"):
            send(1, sender)
        assert "pause" not in engine.steps
        constant(2, BUCKET, BUCKET).send(sender, bucket_size=BUCKET)
        fill(tmp_path)
        with pytest.raises(TransferError, match="No space left"):
            constant(3, BUCKET, BUCKET).send(sender, bucket_size=BUCKET)
    assert (engine.steps.count("pause"), engine.values()) == (1, {2})


@isolated
def test_a_host_copy_that_does_not_fit_is_refused_before_any_bucket_travels(tmp_path):
    os.environ["QEXPORT_STAGING_DIR"] = str(tmpfs(tmp_path, sum(SIZES) * 3 // 2))
    engine = Serving(2)
    with qexport.connect("vllm", engine, staged=True) as sender:
        send(1, sender)
        engine.steps.clear()
        with pytest.raises(
            TransferError, match=r"2,097,152 more bytes.*without deltas and staging"
        ):
            send(2, sender)
    assert not {"pause", "load"} & set(engine.steps)
    assert engine.values() == {1}


@isolated
def test_a_replica_that_falls_behind_catches_up_in_the_same_buffers():
    def stall(message):
        if message["op"] == "load":
            assert served.wait(60)

    tmpfs("/dev/shm", NEEDED + SLACK)
    quick, slow, served = Serving(), Serving(), threading.Event()
    quick.tamper, slow.tamper = lambda message: message["op"] == "finish" and served.set(), stall
    with qexport.connect("vllm", [quick, slow], transport="shared-memory") as sender:
        export = constant(1, *SIZES)
        export.send(sender, bucket_size=BUCKET)
    assert (slow.steps.count("start"), quick.values(), slow.values()) == (2, {1}, {1})


@isolated
def test_a_file_system_that_tells_no_size_and_sets_no_room_aside(tmp_path):
    """Like many on a network. glibc would write the room full of zeros, at every bucket."""
    os.environ["QEXPORT_STAGING_DIR"] = str(ramfs(tmp_path))
    engine = Serving(2)
    with qexport.connect("vllm", engine, directory=tmp_path, staged=True) as sender:
        send(1, sender)
    assert engine.values() == {1}
    directory = Directory(tmp_path)
    directory.reserve([BUCKET])
    assert not sum(each.stat().st_size for each in tmp_path.glob("*/reserved"))


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Files as the kernel's cgroup v2 has them, with a limit on the parent of this process's."""
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job/step\n")
    for folder, limit in (("job", 1 << 30), ("job/step", "max")):
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
        (tmp_path / folder / "memory.current").write_text(f"{(1 << 30) - 1000}\n")
        (tmp_path / folder / "memory.stat").write_text(
            "anon 9\nactive_file 200\ninactive_file 30\nslab_reclaimable 4\nslab 50\n"
        )
    monkeypatch.setattr(room, "_CGROUPS", tmp_path)
    monkeypatch.setattr(room, "_MEMBERSHIP", tmp_path / "membership")
    swap = room.psutil.swap_memory()._replace(free=0)
    monkeypatch.setattr(room.psutil, "swap_memory", lambda: swap)


@pytest.mark.parametrize(
    ("options", "what"),
    [
        ({"transport": "shared-memory"}, "A bucket in /dev/shm takes 1,048,576"),
        ({"transport": "broadcast"}, "no room to receive .* A bucket takes 1,048,576"),
        ({"transport": "direct"}, "Room for the buckets takes 524,288"),
        ({"transport": "direct", "staged": True}, "A copy of the weights takes 2,097,152"),
    ],
)
def test_a_containers_memory_limit(options, what, cgroup, monkeypatch):
    monkeypatch.setattr(room, "_UNCHECKED", NEEDED if "staged" in options else BUCKET)
    engine = Workers()
    engine.handlers[0]._alone = True
    with (
        qexport.connect("vllm", engine, **options) as sender,
        pytest.raises(TransferError, match=f"{what} bytes of host memory, and 1,234 are free"),
    ):
        send(1, sender)
    assert engine.models[0].events == []


def test_pinned_memory_that_torch_has_kept_need_not_be_free_again(monkeypatch):
    pool, nbytes, cpu = HostPool(), (32 << 20) + 1, torch.device("cpu")
    monkeypatch.setattr(pinned, "empty", lambda nbytes: torch.empty(nbytes, dtype=torch.uint8))
    pool.lease(cpu, pinned=True).allocate(nbytes)
    monkeypatch.setattr(room, "free_host_memory", lambda: 0)
    assert len(pool.lease(cpu, pinned=True).allocate(nbytes)) == nbytes
    with pytest.raises(TransferError, match="0 are free"):
        pool.lease(cpu, pinned=True).allocate(nbytes + 1)


def test_zfs_gives_up_its_cache_though_linux_counts_it_as_used(tmp_path, monkeypatch):
    (tmp_path / "arcstats").write_text(
        "9 1 0x01 147 39984 1 2\nname type data\nc_min 4 1000\nsize 4 5000\ndata_size 4 7\n"
    )
    monkeypatch.setattr(room, "_ZFS_CACHE", tmp_path / "arcstats")
    monkeypatch.setattr(room, "_MEMBERSHIP", tmp_path / "none")
    ram, swap = room.psutil.virtual_memory(), room.psutil.swap_memory()
    monkeypatch.setattr(room.psutil, "virtual_memory", lambda: ram._replace(available=30))
    monkeypatch.setattr(room.psutil, "swap_memory", lambda: swap._replace(free=2))
    assert room.free_host_memory() == 4032


def test_a_trainer_with_no_memory_for_a_deltas_base(cgroup, monkeypatch):
    monkeypatch.setattr(room, "_UNCHECKED", 4 * BUCKET)
    ops = []
    with (
        qexport.connect("vllm", Workers(tamper=lambda it: ops.append(it["op"]))) as sender,
        pytest.raises(TransferError, match="A copy of the weights takes 2,097,152 bytes"),
    ):
        send(1, sender, delta=True)
    assert "check" not in ops


def test_a_senders_buffers_are_all_taken_before_its_first_bucket():
    calls = []

    class Sender:
        begin = commit = abort = lambda *arguments: None

        def expect_buffers(self, sizes):
            calls.append(sizes)

        def allocate(self, nbytes):
            calls.append(nbytes)
            return torch.empty(nbytes, dtype=torch.uint8)

        def send(self, bucket):
            calls.append("send")

    send(1, Sender())
    assert calls == [[BUCKET, BUCKET, 4 * BUCKET], BUCKET, BUCKET, 4 * BUCKET, *["send"] * 5]


@pytest.mark.parametrize("staged", [False, True])
@isolated
def test_a_fixed_port_serves_the_retry_after_a_refused_bucket(staged):
    def refuse(message):
        if message["op"] == "load" and engine.steps.count("load") in (2, 4):
            message["update"] = -1

    engine = Serving(2)
    engine.tamper = refuse
    options = {"transport": "broadcast", "port": 29500, "staged": staged}
    with qexport.connect("vllm", engine, **options) as sender:
        with pytest.raises(TransferError, match="given up"):
            send(1, sender)
        with pytest.raises(TransferError, match="given up"):
            send(2, sender)
    with qexport.connect("vllm", engine, **options) as sender:
        send(3, sender)
    assert (engine.values(), engine.steps.count("resume") > 0) == ({3}, True)


@isolated
def test_a_port_that_is_taken_is_refused_before_the_engine_hears_of_it():
    engine = Serving()
    with qexport.connect("vllm", engine, transport="broadcast", port=29500) as sender:
        with (
            socket.create_server(("127.0.0.1", 29500)),
            pytest.raises(
                TransferError, match=r"29500.*already in use.*another `address` or `port`"
            ),
        ):
            send(1, sender, timeout=3600)
        assert not {"attach", "pause"} & set(engine.steps)
        send(1, sender)
    assert engine.values() == {1}
