"""Usage: lmdeploy_classes LIBRARY MODEL [empty] [uni] --host= --port=

LMDeploy's own routes, request classes, sleep states and weight-update methods, around a model
that only records what it is given. `GET /record` tells.
"""

import contextlib
import sys
import types
from types import SimpleNamespace

import fastapi
import torch
import torch.distributed as dist
import uvicorn
from without_cuda import describe

library, folder, *flags = sys.argv[1:]
sys.path.append(library)

from lmdeploy.pytorch.engine.executor.uni_executor import UniExecutor  # noqa: E402
from lmdeploy.pytorch.engine.model_agent import agent  # noqa: E402
from lmdeploy.serve.core.async_engine import AsyncEngine  # noqa: E402
from lmdeploy.serve.openai.endpoints import management  # noqa: E402

empty = "empty" in flags
record = {"tensors": {}, "events": []}


class Model(torch.nn.Module):
    place = "gpu"

    def load_weights(self, weights):
        assert self.place == "gpu"
        assert front.is_sleeping
        record["tensors"] |= {name: describe(tensor) for name, tensor in weights}


class Agent(agent.BaseModelAgent):
    def __init__(self):
        self.patched_model = SimpleNamespace(get_model=lambda: model)
        self.spec_agent = SimpleNamespace(is_enabled=lambda: False, get_model=lambda: None)
        self.dist_ctx = SimpleNamespace(tp_group=SimpleNamespace(rank=0))
        self.state = SimpleNamespace(is_sleeping=True)
        self.memdecode_agent, self.rank, self._model_update_group = None, 0, {}
        self._update_params_ipc_tensor = self._update_params_ipc_event = None

    all_context = staticmethod(contextlib.nullcontext)

    def reset_graph_runner(self):
        pass


class Engine:
    """What lies between the routes and the agent."""

    def __getattr__(self, name):
        async def call(*arguments):
            executor = UniExecutor.__new__(UniExecutor) if "uni" in flags else worker
            return getattr(executor, name)(*arguments)

        return call

    def update_params(self, request):
        worker.update_params(request)

    async def get_checkpoint_engine_status(self):
        return [worker.get_checkpoint_engine_status()]

    async def sleep(self, level):
        model.place = "host"
        record["events"].append(f"sleep {level}")

    def wakeup(self, tags):
        if "weights" in tags:
            assert model.place == "host"  # as in the agent's own `wakeup`
            model.place = "gpu"
        record["events"].append(f"wake {' '.join(tags)}")


async def stop_all_session():
    pass


model, worker = Model(), Agent()
front = SimpleNamespace(
    engine=Engine(),
    backend="pytorch",
    backend_config=SimpleNamespace(device_type="cuda"),
    is_sleeping=empty,
    sleeping_tags={"weights", "kv_cache"} if empty else set(),
    stop_all_session=stop_all_session,
)
front.sleep, front.wakeup = (
    types.MethodType(f, front) for f in (AsyncEngine.sleep, AsyncEngine.wakeup)
)

agent.process_weights_after_loading = lambda model: record["events"].append("finish")
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = torch.cuda.empty_cache = lambda: None
torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid="none")
broadcast = dist.broadcast  # gloo, unlike NCCL, knows no FP8
agent.dist.broadcast = lambda tensor, **options: broadcast(tensor.view(torch.uint8), **options)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

app, router = fastapi.FastAPI(), fastapi.APIRouter()
management.register(router, SimpleNamespace(async_engine=front))
app.include_router(router)
app.get("/v1/models")(lambda: {"data": [{"id": folder}]})
app.get("/record")(lambda: record)
uvicorn.run(app, host="127.0.0.1", port=int(flags[-1].removeprefix("--port=")))
