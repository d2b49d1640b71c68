"""Usage: weight_source FOLDER EXPORT URL

Has vLLM's own trainer-side engine send a saved export, as a `WeightSource`, to a server that
`vllm_over_gloo` runs.
"""

import base64
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from results import hand_back
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLTrainerInitInfo,
    NCCLTrainerWeightTransferEngine,
)
from without_cuda import Gloo, new_id

from qexport.export.weight_source import weight_source
from qexport.wire import checkpoint

saved, url, unique_id = Path(sys.argv[2]), sys.argv[3], new_id()
torch.cuda.current_stream = lambda: SimpleNamespace(synchronize=lambda: None)


class Saved:
    """vLLM's environment has no ModelOpt to make an export with."""

    plan = checkpoint.read_plan(saved)

    def __iter__(self):
        return checkpoint.read_tensors(saved, self.plan)


class OverGloo(NCCLTrainerWeightTransferEngine):
    @classmethod
    def _build_worker_init_payload(cls, init_info):
        encoded = base64.b64encode(unique_id).decode()
        return {"nccl_unique_id_b64": encoded, "world_size": 2, "packed": False}

    def _open_trainer_endpoint(self, init_info):
        self.model_update_group = Gloo(unique_id, 0, 2)
        self.model_update_group.rank = 0


source = weight_source(Saved())
info = NCCLTrainerInitInfo("127.0.0.1", 0, world_size=2, packed=False, rank=0)
engine = OverGloo.trainer_init(info, client=HTTPVLLMWeightSyncClient(url), source=source)
for _ in range(2):
    engine.send_weights()
names = [each.name for each in source.metadata]
hand_back(
    {
        "is one": isinstance(source, base.WeightSource),
        "modes": [source.implements_iter_full(), source.implements_iter_local()],
        "grouped": [name for group in base.layerwise_groups(names) for name in group] == names,
    }
)
