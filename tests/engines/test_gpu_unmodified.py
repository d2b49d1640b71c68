"""SGLang's and LMDeploy's routes on a GPU.

Neither server has a CPU form of these transports, so a stand-in answers, and torch's own unpickler
opens the handles in a second process.
"""

import base64
import multiprocessing
import pickle

import pytest
import torch
from torch.multiprocessing import reductions

from qexport import TransferError, UnsupportedError
from qexport.engines.base import Settings
from qexport.engines.lmdeploy import LMDeploy
from qexport.engines.outgoing import OutgoingBucket, Transports
from qexport.engines.sglang import plugin, processes
from qexport.engines.sglang.routes import SGLang
from qexport.transport.cuda_ipc import CudaIpc
from qexport.transport.deadline import Deadline
from qexport.wire.bucket import bucket_layouts
from qexport.wire.plan import Plan, TensorSpec
from qexport.worker.sglang.handshake import WorkerState
from tests.support.cuda import simulator
from tests.support.engines.gpu_workers import side_stream

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

GPU = torch.device("cuda", 0)
DTYPES = ["bfloat16", "uint8", "float32", "bfloat16"]
PLAN = Plan(
    layout="folded",
    keep_attrs=False,
    dtype="bfloat16",
    config={},
    tensors=tuple(TensorSpec(f"w{i}", (5,), it, "", f"w{i}", i) for i, it in enumerate(DTYPES)),
)
VALUES = {f"w{i}": [i + 1] * 5 for i in range(len(DTYPES))}


def routes_of(kind, transport="auto"):
    routes = kind(
        "http://127.0.0.1:1", Settings(transport=transport), Transports(GPU, None), Deadline(60)
    )
    routes._server.post = routes._server.get = None  # each test answers in its place
    return routes


@pytest.fixture
def sglang(monkeypatch):
    """Prepares an update of an SGLang on this host, whose one worker has `told` that."""
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def prepared(told, launcher, transport="auto"):
        workers = [WorkerState(environment=told)] if told else []
        monkeypatch.setattr(plugin, "ask", lambda server, **_: (workers, "It lacks the plugin"))
        monkeypatch.setattr(processes, "find", lambda: [] if launcher is None else ["scheduler"])
        monkeypatch.setattr(processes, "environment", lambda scheduler: {"PATH": "", **launcher})
        routes = routes_of(SGLang, transport)
        routes._server.get = lambda route: {"model_path": "", "tp_size": 1, "device": "cuda"}
        routes._check_model, routes._join = lambda plan, info: [], lambda: None
        routes.status()
        return routes, routes.prepare(PLAN)

    return prepared


APART, SAME_NCCL = {"CUDA_VISIBLE_DEVICES": "1"}, {"nccl": "2.28.0", "gpu": "1"}


@pytest.mark.parametrize(
    ("told", "launcher", "chosen", "note"),
    [
        (None, {}, "cuda-ipc", None),
        ({**SAME_NCCL, "gpu": "0"}, {"CUDA_VISIBLE_DEVICES": "0"}, "cuda-ipc", None),
        (SAME_NCCL, APART, "broadcast", None),
        (None, None, "broadcast", None),
        (None, APART, "shared-memory", "tells neither its NCCL nor its GPUs"),
        ({**SAME_NCCL, "nccl": "2.1.0"}, APART, "shared-memory", "it has NCCL 2.1.0"),
        (SAME_NCCL, {**APART, "NCCL_CUMEM_ENABLE": "1"}, "shared-memory", "NCCL_CUMEM_ENABLE=1"),
        ({**SAME_NCCL, "nccl": "2.1.0"}, None, "broadcast", "(gloo)"),
    ],
)
def test_sglang_gets_ipc_and_then_nccl_where_they_are_known_to_work(
    sglang, told, launcher, chosen, note
):
    routes, notes = sglang(told, launcher)
    assert (routes.transport_name, routes.device.type) == (chosen, "cpu" if note else "cuda")
    slower = [each for each in notes if "through host memory" in each]
    assert [note in each for each in slower] == [True] if note else not slower


def test_sglang_on_the_trainers_gpu_is_refused_a_broadcast_before_the_pause(sglang):
    with pytest.raises(UnsupportedError, match="shares a GPU with the trainer"):
        sglang({**SAME_NCCL, "gpu": "0"}, {}, "broadcast")


def _unpickle(text, pipe):
    rebuild = reductions.rebuild_cuda_tensor
    # SGLang's takes a UUID for the device, and on the simulator that is the GPU's number.
    reductions.rebuild_cuda_tensor = lambda *it: rebuild(*it[:6], int(it[6]), *it[7:])
    payload, found = pickle.loads(base64.b64decode(text)), {}
    if not isinstance(flat := payload["flattened_tensor"], torch.Tensor):
        flat = flat[0](*flat[1])
    for each in payload["metadata"]:
        found[each.name] = flat[each.start_idx : each.end_idx].view(each.dtype).tolist()
    pipe.send(found)


def opened_elsewhere(text):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_unpickle, args=(text, theirs))
    process.start()
    theirs.close()
    found = ours.recv()
    process.join()
    return found


@pytest.fixture(params=["sglang", "lmdeploy"])
def over_ipc(request, sglang, monkeypatch):
    on_host = torch._C.StorageBase.device
    where = property(lambda it: it.mark.device if hasattr(it, "mark") else on_host.__get__(it))
    monkeypatch.setattr(torch.UntypedStorage, "device", where, raising=False)
    if request.param == "sglang":
        return sglang(None, {})[0]
    routes = routes_of(LMDeploy)
    routes._state = {"sleeping_tags": [], "is_sleeping": True, "worker_ranks": [0]}
    routes._state["device_uuids"] = ["GPU-0"]
    routes._server.get = lambda route: {"data": []}
    routes.prepare(PLAN)
    return routes


def filled(transport):
    (layout,) = bucket_layouts(PLAN.tensors, 4096)
    buffer = transport.allocate(layout.nbytes)
    for index, view in enumerate(layout.open(buffer)):
        view.fill_(index + 1)
    return OutgoingBucket(layout.bucket(buffer))


def test_a_bucket_is_shared_after_one_wait_and_then_freed(over_ipc):
    routes, texts = over_ipc, []
    routes._server.post = lambda route, body: texts.extend(body["serialized_named_tensors"])
    assert isinstance(routes.transport, CudaIpc)
    torch.empty(1 << 20, dtype=torch.uint8, device=GPU)  # left in the cache, for small tensors
    before = torch.cuda.memory_reserved()
    with side_stream():
        outgoing = filled(routes.transport)
        simulator.counts.clear()
        routes.load(outgoing)
        totals = simulator.totals()
    assert (totals["sync"], totals["d2h"]) == (1, 0)
    assert {k: v for text in texts for k, v in opened_elsewhere(text).items()} == VALUES
    assert torch.cuda.memory_reserved() > before
    del outgoing
    routes.transports.release()
    assert torch.cuda.memory_reserved() == before


def test_a_request_without_an_answer_still_finds_its_bucket(over_ipc):
    routes, texts = over_ipc, []

    def stall(route, body):
        texts.extend(body["serialized_named_tensors"])
        raise TransferError("No answer")

    routes._server.post = stall
    torch.empty(1 << 20, dtype=torch.uint8, device=GPU)
    before = torch.cuda.memory_reserved()
    with pytest.raises(TransferError):
        routes.load(filled(routes.transport))
    routes.transports.release()
    assert opened_elsewhere(texts[0]).items() <= VALUES.items()
    routes.close()
    assert torch.cuda.memory_reserved() == before
