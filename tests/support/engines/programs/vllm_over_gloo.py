"""vLLM's command line, with gloo under its built-in `nccl` backend."""

import torch
from vllm.distributed.weight_transfer import nccl_common
from vllm.entrypoints.cli.main import main
from without_cuda import Gloo

nccl_common.uid_init_process_group = lambda unique_id, rank, size, device: Gloo(
    unique_id, rank, size
)
torch.accelerator.current_device_index = lambda: 0
torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: None
torch.cuda.current_stream = lambda: None
main()
