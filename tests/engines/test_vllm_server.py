"""A real vLLM server with the plugin: transports, requests in flight, and faults at every stage."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import qexport
from qexport import TransferError, UnsupportedError
from qexport.cli import main
from qexport.engines import lease
from tests.support.doctor import finding
from tests.support.engines import serve_vllm
from tests.support.engines.cases import (
    SMALL_BUCKETS,
    changed,
    distance,
    needs,
    trainer_logprobs,
    watching,
)
from tests.support.engines.processes import interpreter, vllm_release
from tests.support.engines.proxy import REFUSAL, Proxy
from tests.support.engines.trainers import held_at
from tests.support.exports import quantized
from tests.support.models import tiny, tokens

pytestmark = needs("vllm")

BEFORE_WRITING = ["weight_info", "check", "attach", "pause", "start", "load 1"]
AFTER_WRITING = ["load 2", "finish", "reset_prefix_cache", "update_weight_version", "resume"]
STAGES = BEFORE_WRITING + AFTER_WRITING


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Versions A and B. In fp32, an engine's log-probs tell them and any mix of them apart."""
    a = quantized("int4_w4a16", dtype=torch.float32)
    models = {"A": a, "B": changed(a)}
    logprobs = {name: trainer_logprobs(model) for name, model in models.items()}

    def send(name, sender, **options):
        export = qexport.export_for_rollout(models[name])  # one that has counted no versions
        return export.send(sender, **{"bucket_size": SMALL_BUCKETS, **options})

    def which(found):
        return next((name for name, it in logprobs.items() if distance(found, it) < 1e-3), "a mix")

    folder = qexport.export_for_rollout(a).save(tmp_path_factory.mktemp("A"))
    return SimpleNamespace(folder=folder, send=send, which=which, models=models)


@pytest.fixture(scope="module")
def started(pair):
    with serve_vllm(pair.folder) as server:
        yield server


@pytest.fixture
def server(started, pair):
    """The shared server, holding A as version 1."""
    with qexport.connect("vllm", started.url) as sender:
        pair.send("A", sender, version=1, bucket_size=1 << 30)
    return started


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as proxy:
        yield proxy


def running(server):
    return re.search(r"^vllm:num_requests_running\{.*\} 1", server.get("/metrics"), re.MULTILINE)


@pytest.mark.parametrize("transport", ["auto", "broadcast", "directory"])
def test_each_transport(transport, server, proxy, pair, tmp_path):
    directory = tmp_path if transport == "directory" else None
    with qexport.connect("vllm", proxy.url, transport=transport, directory=directory) as sender:
        for version, name in enumerate("BAB", 2):
            proxy.stages.clear()
            report = pair.send(name, sender)
            assert pair.which(server.logprobs()) == name
            assert (report.version, server.version) == (version, str(version))
            assert 0 < report.paused_seconds < report.seconds
            once = ("pause", "start", "finish", "reset_prefix_cache", "resume")
            assert tuple(stage for stage in proxy.stages if stage in once) == once
        on_this_host = "cuda-ipc" if torch.cuda.is_initialized() else "shared-memory"
        assert sender.transports == {proxy.url: transport.replace("auto", on_this_host)}
    assert not any(tmp_path.iterdir())


def test_the_command_line_sends_a_saved_export(server, pair, tmp_path, capsys):
    folder = qexport.export_for_rollout(pair.models["B"]).save(tmp_path)
    assert main(["send", str(folder), "--engine", "vllm", "--url", server.url]) == 0
    assert capsys.readouterr().out.startswith("version 2: ")
    assert pair.which(server.logprobs()) == "B"


@pytest.mark.parametrize("fault", ["refuse", "lose_reply", "stall"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failed_request(stage, fault, server, proxy, pair):
    # A request whose reply is lost has had its effect.
    written = stage in AFTER_WRITING or (stage, fault) == ("load 1", "lose_reply")
    timeout = 2 if fault == "stall" else 60
    message = {"refuse": REFUSAL, "lose_reply": "did not get through", "stall": "No answer"}[fault]
    with (
        watching(server) as seen,
        qexport.connect("vllm", proxy.url, transport="shared-memory") as sender,
    ):
        proxy.at(stage, getattr(proxy, fault))
        with pytest.raises(TransferError, match=message) as caught:
            pair.send("B", sender, timeout=timeout, bucket_size=1 << 20)
        held = written and stage != "resume"  # which is asked for once more
        assert ("paused" in str(caught.value), server.paused) == (held, held)
        assert f"version {1 + written}" in str(caught.value)
        if stage != "pause":
            proxy.release()  # a request that arrives late must do no harm
        if not written:
            assert (pair.which(server.logprobs()), server.version) == ("A", "1")
        proxy.release()
        pair.send("B", sender)
        assert (pair.which(server.logprobs()), server.paused) == ("B", False)
    assert set(map(pair.which, seen)) <= {"A", "B"}


@pytest.mark.parametrize("stage", ["load 1", "load 2"])
def test_a_damaged_bucket(stage, server, proxy, pair, tmp_path):
    def damage(request):
        path = next(tmp_path.glob(f"*/{request.message['shipment']['ticket']['file']}"))
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        return request.forward()

    with watching(server) as seen, qexport.connect("vllm", proxy.url, directory=tmp_path) as sender:
        proxy.at(stage, damage)
        with pytest.raises(TransferError, match="does not match its hash"):
            pair.send("B", sender)
        assert (server.paused, server.version) == (stage == "load 2", "1")
        pair.send("B", sender)
    assert set(map(pair.which, [*seen, server.logprobs()])) <= {"A", "B"}


def test_a_broadcast_that_is_refused_does_not_wait_for_its_timeout(server, proxy, pair):
    with qexport.connect("vllm", proxy.url, transport="broadcast") as sender:
        proxy.at("load 2", proxy.refuse)
        with pytest.raises(TransferError, match=f"{REFUSAL}.*left paused"):
            pair.send("B", sender, timeout=3600)
        pair.send("B", sender)
    assert pair.which(server.logprobs()) == "B"


def test_an_early_failure_does_not_resume_what_an_earlier_one_left_mixed(server, proxy, pair):
    for stage in ("load 2", "load 1"):
        with qexport.connect("vllm", proxy.url) as sender:
            proxy.at(stage, proxy.refuse)
            with pytest.raises(TransferError, match="paused"):
                pair.send("B", sender)
        assert server.paused


def test_a_tensor_that_never_came_is_missed(server, pair):
    export = qexport.export_for_rollout(pair.models["B"])
    with qexport.connect("vllm", server.url) as sender:
        sender.begin(export.plan, 2)
        for bucket in export.buckets(1):
            if not any("1.self_attn.k_proj" in entry["name"] for entry in bucket.entries):
                sender.send(bucket)
        with pytest.raises(TransferError, match=r"lacks .*layers\.1\.self_attn.*left paused"):
            sender.commit()
    assert (server.paused, server.version) == (True, "1")


def test_a_bad_value_in_a_late_layer_is_never_committed(server, pair):
    model = changed(pair.models["A"])
    export = qexport.export_for_rollout(model)
    model.lm_head.weight.data[0, 0] = torch.nan
    with qexport.connect("vllm", server.url) as sender:
        with pytest.raises(qexport.BadValueError, match="left paused"):
            export.send(sender, bucket_size=SMALL_BUCKETS)
        assert (server.paused, server.version) == (True, "1")


@pytest.mark.parametrize("stage", STAGES[2:])
def test_a_trainer_that_is_killed(stage, server, proxy, pair, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 0.5)

    def train():
        torch.set_num_threads(1)
        pair.send("B", qexport.connect("vllm", proxy.url))

    def kill(request):
        maps = Path(f"/proc/{trainer.pid}/maps").read_text()
        kept.update(map(Path, re.findall(r"/dev/shm/qexport-[\w-]+", maps)))
        trainer.kill()
        return request.forward()

    kept = set()
    trainer = multiprocessing.get_context("fork").Process(target=train)
    proxy.at(stage, kill)
    trainer.start()
    with watching(server) as seen:
        trainer.join(60)
        assert trainer.exitcode == -signal.SIGKILL
        assert kept
        server.wait_until(lambda: not any(folder.exists() for folder in kept), 20)
        with qexport.connect("vllm", server.url) as sender:
            pair.send("B", sender)
    assert set(map(pair.which, seen)) <= {"A", "B"}
    assert pair.which(server.logprobs()) == "B"


def test_a_second_trainer_is_refused_until_the_first_freezes(server, proxy, pair):
    def train(url):
        pair.send("A", qexport.connect("vllm", url), version=41)

    def wake(request):
        first.wake()
        outcomes.append(first.outcome())
        return request.forward()

    outcomes = []
    with (
        watching(server) as seen,
        held_at("update_weight_version", server.url, train) as (first, go, _),
        qexport.connect("vllm", proxy.url) as second,
    ):
        with pytest.raises(TransferError, match=rf"Process {first.pid} .*version 41"):
            pair.send("B", second)
        assert not {"check", "attach", "pause", "resume"} & set(proxy.stages)
        first.freeze()  # with only its resume to go
        go.set()
        proxy.at("load 2", wake)
        pair.send("B", second, version=42)
        assert "another trainer took it over" in outcomes[0]
    assert set(map(pair.which, seen)) <= {"A", "B"}
    assert (pair.which(server.logprobs()), server.version) == ("B", "42")


def test_a_resume_that_arrives_in_a_later_update_is_refused(server, proxy, pair):
    def keep(request):
        late.append(request)
        return request.forward()

    def deliver(request):
        found.extend([late[0].forward().text, server.paused])
        return request.forward()

    late, found = [], []
    with qexport.connect("vllm", proxy.url) as sender:
        proxy.at("resume", keep)
        pair.send("A", sender)
        proxy.at("load 2", deliver)
        pair.send("B", sender)
    assert ("another trainer took it over" in found[0], found[1]) == (True, True)
    assert pair.which(server.logprobs()) == "B"


def test_an_engine_that_stalls_at_the_pause_is_resumed(server, proxy, pair, monkeypatch):
    def stall(request):
        for each in cores:
            each.suspend()
        return request.forward()

    monkeypatch.setattr(lease, "TERM", 0.5)
    cores = [psutil.Process(pid) for pid in server.members() if pid != server.pid]
    with qexport.connect("vllm", proxy.url, in_flight="keep") as sender:
        pair.send("A", sender)
        proxy.at("pause", stall)
        try:
            with pytest.raises(TransferError, match="No answer to /sleep"):
                pair.send("B", sender, timeout=4)
        finally:
            for each in cores:
                each.resume()
        assert (pair.which(server.logprobs()), server.paused) == ("A", False)


@pytest.mark.parametrize("stage", ["pause", "load 2", "finish"])
def test_a_replica_that_is_killed(stage, server, pair):
    def kill(request):
        doomed.stop()
        return request.forward()

    with (
        serve_vllm(pair.folder) as doomed,
        Proxy(doomed.url) as proxy,
        qexport.connect("vllm", [proxy.url, server.url]) as sender,
    ):
        proxy.at(stage, kill)
        with pytest.raises(TransferError, match=f"Version 2 was committed on {server.url}"):
            pair.send("B", sender, timeout=60)
        assert (sender.committed, list(sender.failed)) == ([server.url], [proxy.url])
        assert pair.which(server.logprobs()) == "B"
        if stage == "finish":
            with serve_vllm(pair.folder, port=doomed.port) as restarted:
                assert pair.send("B", sender).version == 3
                assert (pair.which(restarted.logprobs()), restarted.version) == ("B", "3")


def test_an_engine_that_freezes(server, proxy, pair):
    def freeze(request):
        server.signal(signal.SIGSTOP)
        return request.forward()

    with qexport.connect("vllm", proxy.url) as sender:
        proxy.at("load 2", freeze)
        try:
            with pytest.raises(TransferError, match=r"No answer.*left paused"):
                pair.send("B", sender, timeout=2)
        finally:
            server.signal(signal.SIGCONT)
        assert server.paused
        pair.send("B", sender)
    assert pair.which(server.logprobs()) == "B"


@pytest.mark.parametrize("flush", [True, False])
def test_the_prefix_cache(flush, server, pair):
    prompt = tokens(1, 200, seed=int(flush))[0].tolist()
    server.generate(prompt, 1)
    with qexport.connect("vllm", server.url, flush_cache=flush) as sender:
        pair.send("B", sender)
    token, logprob, _ = server.generate(prompt, 1)
    fresh = trainer_logprobs(pair.models["B"], prompt + token)[-1:]
    assert (distance(logprob, fresh) < 1e-3) == flush


@pytest.mark.parametrize("in_flight", ["wait", "abort", "keep"])
def test_requests_in_flight(in_flight, server, pair):
    prompt, length = [5, 6, 7], 250
    with qexport.connect("vllm", server.url, in_flight=in_flight) as sender:
        pair.send("A", sender)
        with ThreadPoolExecutor(1) as pool:
            request = pool.submit(server.generate, prompt, length)
            server.wait_until(lambda: running(server))
            pair.send("B", sender)
        generated, logprobs, reason = request.result()
    old, new = (trainer_logprobs(pair.models[name], prompt + generated)[2:] for name in "AB")
    assert reason == ("abort" if in_flight == "abort" else "length")
    assert distance(logprobs[:1], old[:1]) < 1e-3
    assert distance(logprobs[-1:], (new if in_flight == "keep" else old)[-1:]) < 1e-3


def test_a_server_that_is_still_draining_is_stopped_before_it_is_written(server, pair):
    with qexport.connect("vllm", server.url) as sender, ThreadPoolExecutor(2) as pool:
        request = pool.submit(server.generate, [5, 6, 7], 250)
        server.wait_until(lambda: running(server))
        pool.submit(server.post, "/pause", mode="wait")  # as a trainer that then died would
        server.wait_until(lambda: server.paused)
        pair.send("B", sender)
        assert request.result()[2] == "length"
    assert pair.which(server.logprobs()) == "B"


def test_a_caller_may_pause_and_resume(server, proxy, pair):
    server.post("/pause")
    with qexport.connect("vllm", proxy.url, pause=False) as sender:
        assert pair.send("B", sender).paused_seconds is None
    assert server.paused
    assert not {"pause", "resume", "wake_up"} & set(proxy.stages)
    server.post("/resume")
    assert pair.which(server.logprobs()) == "B"


def test_a_sleeping_server_is_woken_for_its_weights_only(server, proxy, pair):
    server.post("/sleep", level=1)
    try:
        with qexport.connect("vllm", proxy.url) as sender:
            assert "asleep" in pair.send("B", sender).notes[0]
        assert proxy.stages.index("wake_up") < proxy.stages.index("load")
        assert server.paused
    finally:
        server.post("/wake_up")
    assert pair.which(server.logprobs()) == "B"


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: tiny(dtype=torch.float32, num_hidden_layers=3), {}, "layers.2"),
        (lambda: quantized("int4_w4a16"), {}, "computes in float32"),
        (lambda: quantized("fp8", dtype=torch.float32), {}, "input_quantizer"),
        (lambda: quantized("fp8", dtype=torch.float32), {"layout": "fp8"}, "quantization method"),
    ],
)
def test_another_model_or_format_is_refused_before_pausing(make, options, cause, server, proxy):
    with qexport.connect("vllm", proxy.url) as sender, pytest.raises(UnsupportedError, match=cause):
        qexport.export_for_rollout(make(), **options).send(sender)
    assert "pause" not in proxy.stages


def test_the_standard_route_takes_no_unchecked_tensors(pair):
    with serve_vllm(pair.folder) as other:
        other.post("/pause")
        other.post("/start_weight_update")
        with pytest.raises(RuntimeError, match=r"from qexport\.connect only"):
            other.post("/update_weights", {"update_info": {"tensors": [["lm_head.weight", 0]]}})
        with qexport.connect("vllm", other.url) as sender:
            pair.send("B", sender)
        assert pair.which(other.logprobs()) == "B"


@pytest.mark.slow
def test_200_updates_leak_nothing(server, pair):
    def held():
        processes = [psutil.Process(pid) for pid in (os.getpid(), *server.members())]
        files = len(list(Path(sender._replicas[0].routes.transport.address()["folder"]).iterdir()))
        counts = [each.num_fds() for each in processes], files, threading.active_count()
        return counts, [each.memory_info().rss for each in processes]

    with qexport.connect("vllm", server.url, transport="shared-memory") as sender:
        for step in range(210):
            pair.send("AB"[step % 2], sender, bucket_size=1 << 20)
            if step == 9:
                counts, memory = held()
        time.sleep(0.1)  # the last call's thread ends after the call does
        (descriptors, files, threads), later = held()
    assert all(now <= then + 1 for now, then in zip(descriptors, counts[0], strict=True))
    assert (files, threads <= counts[2]) == (counts[1], True)
    # One leaked bucket an update would be 200 MB.
    assert all(now - then < 20e6 for now, then in zip(later, memory, strict=True))
    assert pair.which(server.logprobs()) == "B"


def test_doctor_leaves_the_engine_to_its_trainer(server, proxy, pair, tmp_path):
    with qexport.connect("vllm", server.url) as sender:
        pair.send("A", sender, version=2)
        for transport in ("auto", "broadcast", "directory"):
            options = {"transport": transport, "directory": str(tmp_path)}
            assert finding("engine.transport", proxy.url, **options).status == "passed"
        # From vLLM's own environment, which may lack ModelOpt.
        command = ["-m", "qexport", "doctor", "--engine=vllm", f"--url={proxy.url}", "--json"]
        checks = json.loads(subprocess.check_output([interpreter("vllm"), *command]))["checks"]
        found = {it["name"].replace(proxy.url, "URL"): it for it in checks}
        assert f"vllm {'.'.join(map(str, vllm_release()))}." in found["vllm at URL"]["detail"]
        assert found["vllm at URL, transport"]["status"] == "passed"
        reads = {"version", "server_info", "weight_info", "is_sleeping", "get_world_size"}
        assert set(proxy.stages) == {*reads, "status", "probe"}
        assert (pair.which(server.logprobs()), server.version) == ("A", "2")
        pair.send("B", sender, version=3)
    assert pair.which(server.logprobs()) == "B"
