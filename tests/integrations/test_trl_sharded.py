"""TRL under ZeRO-3 and FSDP, in two processes. Expected values are the forward pass's."""

import contextlib
import os

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from peft import LoraConfig
from torch.distributed.fsdp._flat_param import FlatParamHandle
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

import qexport
from qexport.integrations.trl import enable_checkpointing
from tests.support.grpo import logged, make_config, make_trainer
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import logits_of

pytestmark = pytest.mark.usefixtures("deepspeed")

ZERO3 = {
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1 << 18,
        "stage3_param_persistence_threshold": 1000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def under_fsdp(version):
    # To save, FSDP1 moves what it has gathered to the CPU and frees the original, here the same.
    FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()

    class Trainer(GRPOTrainer):
        def create_accelerator_and_postprocess(self):
            """Accelerate chooses FSDP by itself only on an accelerator."""
            super().create_accelerator_and_postprocess()
            self.is_fsdp_enabled = True
            self.accelerator.state.fsdp_plugin = plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=version,
                use_orig_params=version == 1 or None,
                auto_wrap_policy="transformer_based_wrap",
                state_dict_type="FULL_STATE_DICT",
            )
            if self.args.bf16:
                plugin.set_mixed_precision("bf16")
            for state in (self.accelerator.state, accelerate.PartialState()):
                state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")

    return Trainer


def start(folder, sharding, recipe="int4_w4a16", lora=False, export_options=None, **changes):
    """In the order of a user's script, in which ZeRO-3 partitions each model as it is loaded."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", TRL_EXPERIMENTAL_SILENCE="1")
    if sharding == "ZeRO-3":
        changes |= {"deepspeed": ZERO3, "use_cpu": False, "optim": "adamw_torch"}
        # Without a GPU, Accelerate would see one process, and Transformers would refuse bf16.
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    config = make_config(folder, per_device_train_batch_size=8, beta=0.04, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    assert hasattr(model.lm_head.weight, "ds_tensor") == (sharding == "ZeRO-3")
    if recipe:
        qexport.quantize(model, recipe, calibration=[tokens()])
    kind = GRPOTrainer if sharding == "ZeRO-3" else under_fsdp(int(sharding[-1]))
    options = {"peft_config": LoraConfig(target_modules=["q_proj", "down_proj"])} if lora else {}
    return make_trainer(
        folder,
        model,
        config=config,
        kind=kind,
        trainer_options=options,
        export_options=export_options,
    )


def train(trainer, checkpoint=None, mismatch=1e-9):
    trainer.train(checkpoint)
    first, second = logged(trainer, "kl")
    assert first < 1e-9 < 1e-5 < second
    assert max(logged(trainer, "qexport/mismatch_kl")) < mismatch
    return second, logged(trainer, "grad_norm")


def base(dtype=torch.float32):
    return tiny(dtype=dtype, num_hidden_layers=1)


def each(*always):
    """The other shardings are slow."""
    names = ("ZeRO-3", "FSDP1", "FSDP2")
    cases = [it if it in always else pytest.param(it, marks=pytest.mark.slow) for it in names]
    return pytest.mark.parametrize("sharding", cases)


@each("ZeRO-3", "FSDP2")
def test_with_a_reference_saved_and_resumed(tmp_path, sharding):
    base().save_pretrained(tmp_path / "base")

    def work():
        trainer, _ = start(tmp_path, sharding, save_strategy="steps", save_steps=1)
        unbroken, end = train(trainer), logits_of(trainer.model.eval())
        trainer.save_model(tmp_path / "saved")
        resumed, _ = start(tmp_path, sharding)
        assert train(resumed, str(tmp_path / "trl/checkpoint-1")) == unbroken
        return end

    def load():
        enable_checkpointing()
        return logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))

    end, _ = run_ranks(2, work)
    assert torch.equal(*run_ranks(1, load), end)


@each("FSDP1")
def test_peft_config(tmp_path, sharding):
    base().save_pretrained(tmp_path / "base")
    run_ranks(2, lambda: train(start(tmp_path, sharding, lora=True, learning_rate=0.02)[0]))


@each("FSDP2")
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bf16(tmp_path, sharding, lora):
    """Under FSDP, Accelerate turns the weights into fp32 masters after the export was made."""
    base(torch.bfloat16).save_pretrained(tmp_path / "base")

    def work():
        trainer, _ = start(tmp_path, sharding, lora=lora, bf16=True, learning_rate=0.005)
        train(trainer, mismatch=1e-3)

    run_ranks(2, work)


@each("ZeRO-3")
def test_only_the_rollouts_are_quantized(tmp_path, sharding):
    base().save_pretrained(tmp_path / "base")

    def work():
        trainer, engine = start(tmp_path, sharding, None, export_options={"recipe": "int4_w4a16"})
        train(trainer, mismatch=0.1)
        trainer.rollout_func(["13 14"], trainer)
        trainer.save_model(tmp_path / "saved")
        return engine and logits_of(engine.model)

    served, _ = run_ranks(2, work)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert (served - logits_of(saved)).abs().max() > 0.01
    assert (served - logits_of(qexport.quantize(saved, "int4_w4a16"))).abs().max() < 1e-4


@each("FSDP1")
def test_a_search_is_made_beforehand(tmp_path, sharding):
    base().save_pretrained(tmp_path / "base")

    def search():
        enable_checkpointing()
        model = qexport.quantize(base(), "int4_awq", calibration=[tokens()])
        model.save_pretrained(tmp_path / "awq/base")

    def work():
        with pytest.raises(qexport.UnsupportedError, match=r"right after `quantize`|before shard"):
            start(tmp_path, sharding, "int4_awq")[0].train()
        enable_checkpointing()
        train(start(tmp_path / "awq", sharding, recipe=None)[0])

    run_ranks(1, search)
    run_ranks(2, work)
