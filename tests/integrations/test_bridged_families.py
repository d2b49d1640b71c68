"""slime's and NeMo RL's plug-ins, with a family that only a real Megatron-Bridge knows."""

import pytest

pytest.importorskip("megatron.bridge")

import torch.distributed as dist
import transformers

from qexport import UnsupportedError
from qexport.integrations.nemo_rl import GENERATION_WORKER, POLICY_WORKER
from qexport.integrations.slime.bridge import bridge_for
from tests.integrations.test_nemo_rl import config, new_worker
from tests.integrations.test_slime import new_actor
from tests.support.frameworks import install, nemo_rl, slime, trainer
from tests.support.frameworks.trainer import gap
from tests.support.megatron_bridges import bridge_of, provided
from tests.support.ranks import run_ranks

FAMILY, SETTINGS = "olmoe", {"recipe": "int4_w4a16", "layout": "compressed-tensors"}


@pytest.fixture
def start(tmp_path):
    """A packed export for the engine to start from."""
    model = transformers.AutoModelForCausalLM.from_config(bridge_of(FAMILY).hf_pretrained)
    command = "qexport export MODEL rollout --recipe int4_w4a16 --layout compressed-tensors"
    return trainer.run_export_command(command, model, tmp_path)


def build():
    return trainer.in_ddp(provided(bridge_of(FAMILY), ep=2))


def test_slime_makes_a_bridge_from_the_checkpoint(start, monkeypatch):
    install(monkeypatch, slime.modules())

    def work():
        engines = [(None, 2, 0)]
        actor = new_actor(
            slime.arguments(qexport=SETTINGS, hf_checkpoint=start, build=build, engines=engines)
        )
        for _ in range(2):
            actor.update_weights()
            served, trained = engine.logprobs(), actor.train()[0]["actor"]
            assert gap(served, trained) < 1e-4 or dist.get_rank() == 1

    with trainer.in_process(monkeypatch, start) as engine:
        run_ranks(2, work)


def test_a_family_that_the_bridge_lacks_too(tmp_path):
    transformers.GPTNeoConfig(architectures=["GPTNeoForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="Install a release that has this family"):
        bridge_for("gpt_neo", str(tmp_path))


def test_nemo_rl_uses_its_workers_bridge(start, monkeypatch):
    install(monkeypatch, nemo_rl.modules())
    cfg = config(qexport=SETTINGS, generation__model_name="", generation__qexport_start_from=start)

    def work():
        policy = new_worker(POLICY_WORKER, cfg, build, None, bridge=bridge_of(FAMILY))
        for _ in range(2):
            nemo_rl.refit(policy, generation, colocated=True)
            served, trained = engine.logprobs(), policy.get_logprobs()
            assert gap(served, trained) < 1e-4 or dist.get_rank() == 1
            policy.train()

    with trainer.in_process(monkeypatch, start) as engine:
        generation = new_worker(GENERATION_WORKER, cfg["generation"], lambda **_: engine)
        run_ranks(2, work)
