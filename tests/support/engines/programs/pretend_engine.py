"""vLLM's GPU worker and model, without a scheduler, as an engine that `qexport.connect` takes."""

import enum
import gc
import tempfile
import types

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, parallel_state
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.v1.worker.gpu_worker import Worker

_FOLDER = tempfile.TemporaryDirectory()
registry._run_in_subprocess = lambda function: function()
Worker._validate_triton = lambda self: None
torch.compiler.set_stance("force_eager")
torch.use_deterministic_algorithms(True)  # which fills what is allocated and never written
gc.collect = lambda: 0  # vLLM collects several times for each model, which takes seconds


class Engine:
    def __init__(self, folder, **options):
        options = {
            "max_model_len": 256,
            "compilation_config": {"mode": 0},
            "skip_tokenizer_init": True,
            "weight_transfer_config": {"backend": "qexport"},
            **options,
        }
        rotary_embedding._ROPE_DICT.clear()  # or engines would share those layers
        config = EngineArgs(model=str(folder), **options).create_engine_config()
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                store = f"file://{_FOLDER.name}/store"
                init_distributed_environment(1, 0, store, 0, "gloo")
            if parallel_state._EP is None:  # only a mixture makes that group
                parallel_state.destroy_model_parallel()
            parallel_state.ensure_model_parallel_initialized(1, 1)
            self.worker = Worker(config, 0, 0, "")
            self.model = get_model(vllm_config=config)
        self.worker.device = torch.device("cpu")
        self.worker.model_runner = types.SimpleNamespace(
            model=self.model, get_model=lambda: self.model, on_target_weights_replaced=lambda: None
        )
        self.worker.weight_transfer_engine = _backend(self.worker, self.model)

    def collective_rpc(self, method, args=()):
        return [getattr(self.worker, method)(*args)]

    def reset_prefix_cache(self, *_):
        return True

    def reset_encoder_cache(self):
        return None

    def wake_up(self, tags):
        return True


def _backend(self, model):
    """`self` is the worker: vLLM 0.24's backend looks for it among its callers."""
    config, create = self.vllm_config, WeightTransferEngineFactory.create_engine
    if hasattr(Worker, "_start_weight_update"):
        return create(config.weight_transfer_config, config, self.device, model)
    return create(config.weight_transfer_config, config.parallel_config, model)


_PLAIN = (bool, int, float, str, enum.Enum, torch.dtype, type(None))
_NOT_STATE = {*vars(torch.nn.Module()), "weight_loader", "_ckpt_modules", "name_or_path"} - {
    "_parameters",
    "_buffers",
    "_modules",
}


def state(value, path="", above=()):
    """Every tensor and plain attribute that the model's layers and their kernels can reach."""
    if isinstance(value, torch.Tensor):
        return {path: value.detach()}
    if isinstance(value, _PLAIN):
        return {path: value}
    home = type(value).__module__
    if id(value) in above or home.startswith(("vllm.config", "vllm.distributed")):
        return {}
    if isinstance(value, list | tuple):
        members = enumerate(value)
    elif isinstance(value, dict):
        members = value.items()
    elif isinstance(value, torch.nn.Module) or home.startswith(("vllm.", "humming.")):
        names = (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
        members = ((name, getattr(value, name, None)) for name in names if name not in _NOT_STATE)
    else:
        return {}
    found = {}
    for key, member in members:
        inner = path if key in ("_parameters", "_buffers", "_modules") else f"{path}.{key}"
        found |= state(member, inner.lstrip("."), (*above, id(value)))
    return found


def same(ours, theirs):
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return type(ours) is type(theirs) and ours == theirs
    if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
        return False
    as_bytes = (it.flatten().clone().contiguous().view(torch.uint8) for it in (ours, theirs))
    return ours.is_meta or not ours.numel() or torch.equal(*as_bytes)
