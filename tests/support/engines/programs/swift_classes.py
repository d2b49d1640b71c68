"""Usage: swift_classes LIBRARY --host= --port=

ms-swift's own routes, request classes and worker extension, with vLLM's own process group, around
a model that only records what it is given. `GET /record` tells.

The definitions are taken from the installed source, since their modules import a training stack.
"""

import ast
import asyncio
import ctypes
import multiprocessing
import os
import sys
import threading
import typing
from pathlib import Path
from types import SimpleNamespace

import fastapi
import pydantic
import torch
import uvicorn
from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
from vllm.distributed.utils import StatelessProcessGroup
from without_cuda import Gloo, describe, new_id

record = {"tensors": {}, "events": []}


class PyNcclCommunicator(Gloo):
    def __init__(self, group, device):
        unique_id = ncclUniqueId.from_buffer_copy(new_id())
        group.broadcast_obj(unique_id, src=0)
        super().__init__(ctypes.string_at(ctypes.byref(unique_id), 128), 0, group.world_size)
        self.group, self.device = group, device


class Model:
    def named_parameters(self):
        return [(f"model.layers.{index}.mlp.down_proj.weight", None) for index in range(2)]

    def load_weights(self, weights):
        record["tensors"] |= {name: describe(tensor) for name, tensor in weights}


scope = {
    **vars(typing),
    **{name: getattr(pydantic, name) for name in ("BaseModel", "field_validator")},
    "asyncio": asyncio,
    "os": os,
    "torch": torch,
    "StatelessProcessGroup": StatelessProcessGroup,
    "PyNcclCommunicator": PyNcclCommunicator,
    "get_world_group": lambda: SimpleNamespace(rank=0),
    "get_torch_device": lambda: None,
    "is_vllm_ascend_available": lambda: False,
    "is_torch_npu_available": lambda: False,
    "synchronize": lambda: None,
    "_patch_full_weight_reload_loader": lambda model: None,
    "finish_vllm_weight_reload": lambda *args, **kwargs: record["events"].append("finish"),
    "__name__": __name__,
}


def definitions(file, names, inside=None):
    body = ast.parse((Path(sys.argv[1]) / "swift" / file).read_text()).body
    if inside:
        body = next(node for node in body if getattr(node, "name", None) == inside).body
    found = {}
    for node in body:
        if getattr(node, "name", None) in names:
            exec(compile(ast.Module([node], []), file, "exec"), scope, found)
            scope.update({} if inside else found)
    assert found.keys() == set(names)
    return found


definitions("infer_engine/protocol.py", ["InitCommunicatorRequest"])
definitions(
    "rlhf_trainers/utils.py",
    [
        "FlattenedTensorMetadata",
        "FlattenedTensorBucket",
        "UpdateFlattenedParamsRequest",
        "broadcast_tensor_for_vllm_weight_sync",
    ],
)
SHARED = [
    "init_communicator",
    "update_flattened_params",
    "process_weights_after_loading",
    "close_communicator",
]
GETS, POSTS = (
    ["get_world_size", "get_model_state_keys"],
    [*SHARED, "reset_prefix_cache", "reset_encoder_cache"],
)
ROLLOUT = "pipelines/infer/rollout.py"
worker = type(
    "Worker", (), definitions(ROLLOUT, [*SHARED, "get_state_keys"], "WeightSyncWorkerExtension")
)()
worker.communicator, worker.device = None, "cpu"
worker.model_runner = SimpleNamespace(model=Model(), model_config=None)
server = type("Server", (), definitions(ROLLOUT, GETS + POSTS, "SwiftRolloutDeploy"))()
server.args = SimpleNamespace(vllm_tensor_parallel_size=1, vllm_data_parallel_size=1)
near, far = multiprocessing.Pipe()
server.connections = [near]


def work():
    while command := far.recv():
        if command["method"] == "collective_rpc":
            call = command["kwargs"]
            result = [getattr(worker, call["method"])(*call.get("args", ()))]
        else:
            record["events"].append(command["method"])
            result = True
        if command["type"] == "call":
            far.send(result)


threading.Thread(target=work, daemon=True).start()
app = fastapi.FastAPI()
for name in GETS + POSTS:
    (app.get if name in GETS else app.post)(f"/{name}/")(getattr(server, name))
app.get("/record")(lambda: record)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1].removeprefix("--port=")))
