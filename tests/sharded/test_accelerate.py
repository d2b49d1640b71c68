"""What `accelerator.prepare` and `device_map` return. Expected values are the forward pass's."""

import os

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType
from accelerate import FullyShardedDataParallelPlugin as Fsdp

import qexport
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import (
    amax_of,
    assert_same_exports,
    assert_same_tensors,
    exports,
    logits_of,
)

ONE = {"num_hidden_layers": 1}
BY_LAYER = {
    "auto_wrap_policy": "transformer_based_wrap",
    "transformer_cls_names_to_wrap": ["LlamaDecoderLayer"],
}


def start(kind):
    """An accelerator with bf16 mixed precision, as a launcher would set it up."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    if kind == "DeepSpeedEngine":
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
        config["zero_optimization"]["reduce_bucket_size"] = 1 << 18
        plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
        return Accelerator(mixed_precision="bf16", deepspeed_plugin=plugin)
    compiler = "eager" if kind == "OptimizedModule" else "no"
    accelerator = Accelerator(mixed_precision="bf16", cpu=True, dynamo_backend=compiler)
    if version := {"FullyShardedDataParallel": 1, "FSDPLlamaForCausalLM": 2}.get(kind):
        # Accelerate chooses FSDP by itself only on an accelerator.
        plugin = Fsdp(fsdp_version=version, use_orig_params=version == 1 or None, **BY_LAYER)
        plugin.set_mixed_precision("bf16", buffer_autocast=True)
        accelerator.state.fsdp_plugin = plugin
        for state in (accelerator.state, accelerate.PartialState()):
            state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")
    return accelerator


def multiplied_by(model):
    """The weights that reach the matrix products, which take bf16 under all these wrappers."""
    used, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith("proj.weight_quantizer"):
            key = name[name.index("model.layers") :].replace("_fsdp_wrapped_module.", "")
            hooks.append(
                module.register_forward_hook(
                    lambda _, __, out, key=key: used.update({key[:-10]: out.bfloat16()})
                )
            )
    with torch.compiler.set_stance("force_eager"):
        logits_of(model)
    for hook in hooks:
        hook.remove()
    return used


def check(kind, quantize_first):
    model, accelerator = tiny("llama", torch.float32, **ONE), start(kind)
    if quantize_first:
        qexport.quantize(model, "fp8", calibration=[tokens()])
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    assert type(model).__name__ == kind
    if not quantize_first:
        qexport.quantize(model, "fp8", calibration=[tokens()])
    export, before = qexport.export_for_rollout(model), amax_of(qexport.recalibrate(model))
    with torch.compiler.set_stance("force_eager"):
        accelerator.backward(model(input_ids=tokens(), labels=tokens()).loss)
    optimizer.step()
    after = amax_of(qexport.recalibrate(model))
    assert any(not torch.equal(after[name], it) for name, it in before.items())

    sent, used = dict(export), multiplied_by(model)
    assert len(used) == 7
    assert_same_tensors({name: sent[name] for name in used}, used)
    assert export.config["dtype"] == "bfloat16"
    inner = qexport.export_for_rollout(accelerator.unwrap_model(model))
    assert_same_tensors(dict(inner), sent)
    assert qexport.export_for_rollout(model, layout="modelopt").verify().ok


KINDS = [
    "DistributedDataParallel",
    "OptimizedModule",
    "FullyShardedDataParallel",
    "FSDPLlamaForCausalLM",
    "DeepSpeedEngine",
]


@pytest.mark.parametrize("quantize_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_prepared_models(deepspeed, quantize_first):
    run_ranks(2, lambda: [check(kind, quantize_first) for kind in KINDS])


def test_only_the_first_rank_reads_the_checkpoint(tmp_path):
    """The others lack weights or buffers, until `prepare` broadcasts."""
    tiny(**ONE).save_pretrained(tmp_path)
    alone = qexport.quantize(tiny(**ONE), "fp8", calibration=[tokens()])

    def work():
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"
        accelerator = start("FSDPLlamaForCausalLM")
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        assert accelerator.state.fsdp_plugin.cpu_ram_efficient_loading
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        qexport.quantize(model, "fp8", calibration=[tokens()])
        model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        assert qexport.export_for_rollout(model, layout="modelopt").verify().ok
        found = amax_of(model)
        weights = {name: it for name, it in amax_of(alone).items() if "weight" in name}
        assert_same_tensors({name: found[name] for name in weights}, weights)
        for name, expected in amax_of(alone).items():  # under autocast, activations round apart
            torch.testing.assert_close(found[name], expected, rtol=0.02, atol=0)

    run_ranks(2, work)


def test_layers_that_a_device_map_offloads(tmp_path):
    tiny().save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    alone = qexport.quantize(load(tmp_path), "int4_w4a16")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0"], "disk")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    qexport.recalibrate(qexport.quantize(model, "int4_w4a16"))
    assert torch.equal(logits_of(model), logits_of(alone))
    assert_same_exports(model, exports(alone, ("compressed-tensors",)))
    with pytest.raises(qexport.UnsupportedError, match="cannot be folded in place"):
        qexport.fold_weights(model)
