"""What both frameworks do with Megatron, and the engines that their jobs feed in tests."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.utils import unwrap_model
from modelopt.torch.opt.plugins.mcore_dist_checkpointing import save_sharded_modelopt_state

import qexport
from qexport.cli import main
from tests.support.engines.servers import PROMPT
from tests.support.megatron import run, to_megatron
from tests.support.models import tiny, tokens

IDS = torch.tensor([PROMPT])


def build(model, **sizes):
    return in_ddp(to_megatron(model, **sizes))


def in_ddp(chunks):
    """In Megatron's DDP, with the hooks of `overlap_param_gather` on every module."""
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_param_gather=True, overlap_grad_reduce=True
    )
    return [DistributedDataParallel(it.config, settings, it) for it in chunks]


def logprobs(logits):
    return logits.detach()[0, :-1].float().log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]


def forward(chunks):
    """The log-probs of `PROMPT` by Megatron's own forward pass, on every rank."""
    logits = run(chunks, IDS)
    found = [logits if logits is None else logprobs(logits)]
    last = parallel_state.get_pipeline_model_parallel_last_rank()
    dist.broadcast_object_list(found, last, parallel_state.get_pipeline_model_parallel_group())
    return found[0]


@torch.no_grad()
def step(chunks):
    """Weights outgrow their amax."""
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.mul_(1.25).add_(0.01 * (1000 * parameter).sin())


def plain_and_quantized(build, recipe):
    """The log-probs of two models, one of them quantized, before and after a step."""
    both = build(), qexport.quantize(build(), recipe)
    before = list(map(forward, both))
    assert gap(*before) > 0.02
    for chunks in both:
        step(chunks)
    qexport.recalibrate(both[1])
    return before, list(map(forward, both))


def save(chunks, folder):
    """As Megatron-LM and Megatron-Bridge do, which add ModelOpt's state if there is any."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    (chunk,) = unwrap_model(chunks)
    dist_checkpointing.save(chunk.sharded_state_dict(), str(folder))
    save_sharded_modelopt_state([chunk], str(folder))


def load(chunks, folder):
    """Strictly: the checkpoint must be that of a model without quantizers."""
    assert not Path(folder, "modelopt_state").exists()
    (chunk,) = unwrap_model(chunks)
    state = dist_checkpointing.load(chunk.sharded_state_dict(), str(folder), strict="raise_all")
    chunk.load_state_dict(state)


def gap(ours, theirs):
    return float((torch.as_tensor(ours) - torch.as_tensor(theirs)).abs().mean())


def in_fp32(family):
    """Megatron's router normalizes the chosen experts' probabilities."""
    return tiny(family, torch.float32, **{"norm_topk_prob": True} if "moe" in family else {})


def tolerance(model, settings):
    """For `gap`. An activation that rounds the other way changes all that follows it."""
    if model.dtype == torch.bfloat16:
        return 0.2
    return 5e-3 if settings["recipe"].startswith("fp8") else 1e-4


def calibration_file(folder):
    path = folder / "calibration.jsonl"
    path.write_text("".join(f'{{"input_ids": {row}}}\n' for row in tokens(4).tolist()))
    return str(path)


def run_export_command(command, model, folder):
    """The folder that the command makes, as a refusal words it."""
    model.save_pretrained(folder / "model")
    paths = {"MODEL": str(folder / "model"), "rollout": str(folder / "rollout")}
    assert main([paths.get(word, word) for word in command.split()[1:]]) == 0
    return paths["rollout"]


class InProcess(qexport.LocalEngine):
    """In the place of a server and of the connection to it."""

    url = key = None

    def logprobs(self):
        with torch.no_grad():
            return logprobs(self.model(IDS).logits)

    def close(self):
        pass


def in_process(monkeypatch, folder):
    engine = InProcess(folder)
    monkeypatch.setattr("qexport.integrations.policy.quantized.connect", lambda *_, **__: engine)
    return contextlib.nullcontext(engine)
