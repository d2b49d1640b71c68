"""The trainer as people run it. The oracle is Megatron's own forward pass."""

import modelopt.torch.distill as mtd
import pytest
import torch
import torch.distributed as dist
import transformers
from megatron.core import dist_checkpointing
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch.distributed.checkpoint import CheckpointException

import qexport
from tests.support.megatron import run, without_extra_state
from tests.support.megatron_families import config_of, model_of, needs_te, plain_model
from tests.support.megatron_models import build, randomized
from tests.support.megatron_served import (
    IDS,
    assert_serves,
    by_modelopt,
    engine_for,
    error,
    served_logits,
    trained_logits,
)
from tests.support.models import SMOLLM, smollm_folder, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_tensors, weight_only
from tests.support.sweeps import slow_but

CT, PROMPTS = "compressed-tensors", tokens(2, 6)


def distribute(chunk):
    sharing = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    settings = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=10**5, **sharing)
    chunk.config.finalize_model_grads_func = finalize_model_grads
    ddp = DistributedDataParallel(chunk.config, settings, chunk)
    adam = OptimizerConfig(lr=0.02, **sharing)
    return ddp, get_megatron_optimizer(adam, [ddp], use_gloo_process_groups=False)


def step(ddp, optimizer, seed):
    ddp.train().zero_grad_buffer()
    optimizer.zero_grad()
    run([ddp], tokens(seed=seed + dist.get_rank()), backward=True)
    assert optimizer.step()[0]


@pytest.mark.parametrize(
    ("family", "wrapped_first"), slow_but([("llama", True), ("qwen3_moe", False)], ("llama",))
)
def test_weights_that_the_optimizer_has_not_gathered_yet(family, wrapped_first):
    def work():
        (chunk,) = plain_model(family)
        if not wrapped_first:
            qexport.quantize(chunk, "int4_w4a16")
        ddp, optimizer = distribute(chunk)
        if wrapped_first:
            qexport.quantize([ddp], "int4_w4a16")
        export = qexport.export_for_rollout([ddp], layout=CT)
        for seed, recalibrates in enumerate((False, True)):
            before = trained_logits([ddp])
            step(ddp, optimizer, seed)
            if recalibrates:
                qexport.recalibrate([ddp])
            served, trained = served_logits(export, local=True), trained_logits([ddp])
            assert error(trained, before) > 0.1
            assert served is None or error(served, trained) < 2e-5
        ddp.disable_forward_pre_hook()
        ddp.enable_forward_pre_hook()
        step(ddp, optimizer, 2)
        qexport.recalibrate([ddp])
        return {name: it for name, it in chunk.state_dict().items() if name.endswith("_amax")}

    assert_same_tensors(*run_ranks(2, work))


def test_a_group_without_the_replicas_cannot_gather():
    def work():
        ddp, optimizer = distribute(*plain_model("llama"))
        own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        step(ddp, optimizer, 0)
        with pytest.raises(qexport.InputError, match=r"start_param_sync\(force_sync=True\)"):
            qexport.export_for_rollout(ddp, group=own)
        ddp.start_param_sync(force_sync=True)
        return dict(qexport.export_for_rollout(ddp, group=own))

    assert_same_tensors(*run_ranks(2, work))


@pytest.mark.parametrize(
    ("family", "recipe", "saved", "resumed"),
    slow_but(
        [
            ("llama", "fp8_channel", {"tp": 2}, {"pp": 2}),
            ("llama", "int4_w4a16", {"pp": 2}, {"tp": 2}),
            ("llama", "chained", {"tp": 2}, {"pp": 2}),
            ("qwen3_moe", "fp8", {"ep": 2}, {"tp": 2}),
            ("qwen3_moe", "nvfp4", {"pp": 2}, {"ep": 2}),
            ("deepseek_v3", "fp8_channel", {"tp": 2}, {"ep": 2}),
        ],
        ("llama", "chained"),
        ("qwen3_moe", "fp8"),
    ),
    ids=str,
)
def test_a_checkpoint_resumed_at_another_parallelism(tmp_path, family, recipe, saved, resumed):
    assert_resumes(tmp_path, without_extra_state, family, recipe, saved, resumed)


@pytest.mark.parametrize(
    ("family", "recipe", "saved", "resumed"),
    [
        ("llama", "fp8_channel", {"tp": 2}, {"pp": 2}),
        ("qwen3_moe", "nvfp4", {"ep": 2}, {"tp": 2}),
    ],
    ids=str,
)
def test_a_checkpoint_resumed_with_its_extra_state(tmp_path, family, recipe, saved, resumed):
    assert_resumes(tmp_path, lambda it: it.sharded_state_dict(), family, recipe, saved, resumed)


def assert_resumes(tmp_path, state_of, family, recipe, saved, resumed):
    # Their amax has a row for each of linear_fc1's.
    is_misplaced = recipe in ("fp8_channel", "int4_w4a16", "chained")
    layout = "folded" if recipe == "chained" else CT
    if recipe == "chained":
        stages = [{"num_bits": 4, "block_sizes": {-1: 32}}, {"num_bits": (4, 3), "axis": None}]
        recipe = weight_only(stages=stages)

    def work():
        (chunk,) = qexport.quantize(plain_model(family, **saved), recipe, calibration=[IDS])
        expected = dict(qexport.export_for_rollout(chunk, False, layout=layout))
        dist_checkpointing.save(state_of(chunk), str(tmp_path))

        (chunk,) = plain_model(family, **resumed)
        for parameter in chunk.parameters():
            parameter.data.mul_(0.5)
        qexport.quantize(chunk, recipe, calibration=[tokens(seed=1)])
        export = qexport.export_for_rollout(chunk, False, layout=layout)
        chunk.load_state_dict(dist_checkpointing.load(state_of(chunk), str(tmp_path)))
        if is_misplaced:
            with pytest.raises(qexport.UnsupportedError, match=r"each other's.*recalibrate"):
                dict(export)
            qexport.recalibrate(chunk)
        assert_same_tensors(dict(export), expected)

    run_ranks(2, work)


@needs_te
@pytest.mark.parametrize("recipe", ["int4_w4a16", "fp8_channel"])
@pytest.mark.parametrize(("saved", "resumed"), [("tp", "ep"), ("ep", "tp")])
def test_grouped_experts_resume_at_another_etp_without_their_amax(tmp_path, saved, resumed, recipe):
    def work():
        (chunk,) = qexport.quantize(plain_model("qwen3_moe", **{saved: 2}), recipe)
        expected = dict(qexport.export_for_rollout(chunk, False, layout=CT))
        folder = str(tmp_path)
        dist_checkpointing.save(chunk.sharded_state_dict(), folder)

        (chunk,) = qexport.quantize(plain_model("qwen3_moe", **{resumed: 2}), recipe)
        refusal = "size mismatch" if recipe == "fp8_channel" else "Global shape mismatch"
        with pytest.raises((RuntimeError, CheckpointException), match=refusal):
            chunk.load_state_dict(dist_checkpointing.load(chunk.sharded_state_dict(), folder))

        (chunk,) = plain_model("qwen3_moe", **{resumed: 2})
        for parameter in chunk.parameters():
            parameter.data.mul_(0.5)
        qexport.quantize(chunk, recipe)
        state = {
            name: value
            for name, value in chunk.sharded_state_dict().items()
            if "weight_quantizer" not in name and "_extra_state" not in name
        }
        chunk.load_state_dict(dist_checkpointing.load(state, folder), strict=False)
        qexport.recalibrate(chunk)
        assert_same_tensors(dict(qexport.export_for_rollout(chunk, False, layout=CT)), expected)

    run_ranks(2, work)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}], ids=str)
def test_prediction_layers_are_calibrated_and_sent(sizes):
    def work():
        chunks = plain_model("deepseek_v3", mtp=True, **sizes)
        config = weight_only(num_bits=(4, 3), axis=None)
        rule = {"quantizer_name": "*linear_proj.input_quantizer", "cfg": {"num_bits": (4, 3)}}
        config["quant_cfg"].append(rule)
        qexport.quantize(chunks, config, calibration=[IDS])
        export = qexport.export_for_rollout(chunks)
        assert export.config["num_nextn_predict_layers"] == 1
        assert dict(export)["model.layers.2.self_attn.o_proj.input_quantizer._amax"] > 0
        engine = engine_for(export)
        assert export.verify(engine).ok
        return qexport.find_mismatch(chunks, export, engine, PROMPTS, max_tokens=4)

    report = run_ranks(2, work)[0]
    assert report.kl < 1e-3, str(report)
    assert not report.suspects


def test_a_config_promises_no_prediction_layers_that_the_trainer_lacks():
    config = config_of("deepseek_v3")[1] | {"num_nextn_predict_layers": 1}

    def work():
        return assert_serves(model_of("deepseek_v3"), hf_config=config).config

    assert run_ranks(1, work)[0]["num_nextn_predict_layers"] == 0


def test_a_student_is_exported_without_its_teacher():
    def work():
        (teacher,), (student,) = plain_model("llama", num_layers=1), plain_model("llama")
        mode = {"teacher_model": teacher, "criterion": mtd.LogitsDistillationLoss()}
        student = mtd.convert(student, [("kd_loss", mode)])
        qexport.quantize(student, "fp8", calibration=[IDS])
        qexport.recalibrate(student, calibration=[IDS])
        assert not any("quantizer" in name for name, _ in teacher.named_modules())
        assert assert_serves([student], CT).config["num_hidden_layers"] == 2

    run_ranks(1, work)


def test_a_critic_is_quantized_and_not_exported():
    class ValueHead(torch.nn.Linear):
        def forward(self, hidden, **_):
            return super().forward(hidden), None

    def work():
        (chunk,) = plain_model("qwen2", pp=2)
        if chunk.post_process:
            chunk.output_layer = ValueHead(128, 1, bias=False)
        qexport.recalibrate(qexport.quantize(chunk, "int4_w4a16"))
        with pytest.raises(qexport.UnsupportedError, match="ValueHead, as in a critic"):
            qexport.export_for_rollout(chunk)

    run_ranks(2, work)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"tp": 2, "pp": 2}], ids=str)
def test_a_tied_head_that_is_quantized_in_shards(sizes):
    config = weight_only(num_bits=(4, 3), axis=0)
    config["quant_cfg"].append({"quantizer_name": "lm_head.weight_quantizer", "enable": True})

    def work():
        chunks = qexport.quantize(plain_model("qwen2", **sizes), config)
        assert "lm_head.weight" in assert_serves(chunks, CT).plan.schemes
        qexport.recalibrate(chunks)
        assert_serves(chunks)

    run_ranks(2 ** len(sizes), work)


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen2", {"tp": 2}), ("qwen3_moe", {"pp": 2})], ids=str
)
def test_find_mismatch_runs_megatrons_forward_pass(family, sizes):
    def work():
        chunks = model_of(family, **sizes, arguments={"parallel_output": True}, vocabulary=320)
        export = qexport.export_for_rollout(chunks, hf_config=config_of(family)[1])
        engine = engine_for(export)
        same = qexport.find_mismatch(chunks, export, engine, PROMPTS, max_tokens=5)
        if chunks[0].post_process:
            chunks[0].decoder.layers[-1].self_attention.linear_proj.weight.data.neg_()
        return same, qexport.find_mismatch(chunks, export, engine, PROMPTS, max_tokens=5)

    same, stale = run_ranks(2, work)[0]
    assert not same.suspects
    assert same.kl < 1e-8 < 1e-3 < stale.kl
    assert "model.layers.1.self_attn.o_proj" in str(stale)


def test_hf_config_may_be_a_hub_name():
    config = transformers.AutoConfig.from_pretrained(smollm_folder())

    def work():
        export = qexport.export_for_rollout(randomized(build(config)), hf_config=SMOLLM)
        return export.config

    assert run_ranks(1, work)[0]["eos_token_id"] == config.eos_token_id


def test_a_config_that_one_stage_finds_wrong_is_refused_on_all():
    def work():
        (chunk,) = plain_model("llama", pp=2)
        chunk.config.layernorm_epsilon += dist.get_rank()
        with pytest.raises(qexport.InputError, match="hf_config has rms_norm_eps"):
            qexport.export_for_rollout(chunk, hf_config=config_of("llama")[1])

    run_ranks(2, work)


@needs_te
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3", {"tp": 2}), ("qwen2", {"pp": 2}), ("glm4_moe", {"ep": 2})],
    ids=str,
)
def test_a_hybrid_model_of_attention_and_mlp_layers(family, sizes):
    def work():
        chunks = model_of(family, hybrid=True, **sizes)
        assert type(chunks[0]).__name__.endswith("HybridModel")
        config = assert_serves(chunks, CT).config
        assert (config["model_type"], config["num_hidden_layers"]) == (family, 2)

    run_ranks(2, work)


@needs_te
def test_the_operation_fuser_is_refused():
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    def work():
        (plain,) = plain_model("llama")
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(use_te_op_fuser=True)
        chunk = GPTModel(plain.config, spec, 256, 256, position_embedding_type="rope")
        randomized([chunk])
        message = "decoder.layers.0.mlp runs in Transformer Engine's operation fuser"
        with pytest.raises(qexport.UnsupportedError, match=message):
            qexport.quantize(chunk, "int4_w4a16")
        with pytest.raises(qexport.UnsupportedError, match=message):
            qexport.export_for_rollout(by_modelopt([chunk]))

    run_ranks(1, work)


@needs_te
def test_context_parallel_ranks_calibrate_and_score_whole_sequences():
    """Transformer Engine's ring attention needs a GPU, so the ranks gather their sequences."""
    from transformer_engine.pytorch import DotProductAttention

    def attend(self, query, key, value, *_, **__):
        def whole(part):
            parts = [torch.empty_like(part) for _ in range(2)]
            dist.all_gather(parts, part.contiguous())
            (first, last), (second, third) = (it.chunk(2) for it in parts)
            return torch.cat([first, second, third, last]).permute(1, 2, 0, 3)

        found = torch.nn.functional.scaled_dot_product_attention(
            *map(whole, (query, key, value)), is_causal=True, enable_gqa=True
        )
        quarters, rank = found.permute(2, 0, 1, 3).flatten(2).chunk(4), dist.get_rank()
        return torch.cat([quarters[rank], quarters[3 - rank]])

    def work():
        whole = qexport.quantize(plain_model("llama"), "fp8", calibration=[IDS])
        expected = dict(qexport.export_for_rollout(whole))
        DotProductAttention.forward = attend
        chunks = plain_model("llama", cp=2, context_parallel_size=2)
        export = qexport.export_for_rollout(qexport.quantize(chunks, "fp8", calibration=[IDS]))
        torch.testing.assert_close(dict(export), expected)

        chunks = model_of("llama", cp=2, context_parallel_size=2)
        export = qexport.export_for_rollout(chunks)
        engine = engine_for(export)
        assert qexport.find_mismatch(chunks, export, engine, PROMPTS, max_tokens=5).kl < 1e-8

    run_ranks(2, work)
