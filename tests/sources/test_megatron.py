import copy
import json

import modelopt.torch.quantization as mtq
import pytest
import torch
import torch.distributed as dist
import transformers

import qexport
from qexport.compat.megatron import context_parallel_share
from tests.support import megatron_te as te
from tests.support.megatron import checkpoint, mtp_tensor, run, shard, to_megatron, train_step
from tests.support.models import smollm, tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import (
    LAYOUTS,
    assert_same_exports,
    assert_same_tensors,
    exports,
    raw,
    recipes_for,
    weight_only,
    with_recipe,
)
from tests.support.sweeps import slow_but

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
SIZES = {
    "llama": {**WIDE, "head_dim": 128},
    "qwen2": {**WIDE, "head_dim": 128, "tie_word_embeddings": True},
    "qwen3": {**WIDE, "head_dim": 128},
    "qwen3_moe": {**WIDE, "head_dim": 128, "moe_intermediate_size": 256, "num_hidden_layers": 2},
    "deepseek_v3": {
        **WIDE,
        "num_hidden_layers": 2,
        "moe_intermediate_size": 256,
        "q_lora_rank": 256,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 128,
        "v_head_dim": 64,
        "num_nextn_predict_layers": 0,
    },
}
UNEVEN = {"pp": 2, "num_layers_in_first_pipeline_stage": 1}
SHARDINGS = [
    ("llama", 1, {}),
    ("llama", 2, {"tp": 2, "vocabulary": 384}),
    ("llama", 4, {"tp": 2, "cp": 2}),
    ("qwen2", 2, UNEVEN),
    ("qwen2", 4, {"tp": 2, "pp": 2}),
    ("qwen3", 2, {"pp": 2, "vpp": 2}),
    ("qwen3", 4, {"tp": 4}),  # fewer KV groups than ranks
    ("qwen3_moe", 4, {"ep": 2}),  # and two replicas
    ("qwen3_moe", 4, {"ep": 2, "etp": 2}),
    ("deepseek_v3", 2, {"tp": 2}),
    ("deepseek_v3", 4, {"pp": 2, "ep": 2}),
]
QUICK = [("llama", 2), ("qwen2", 4), ("qwen3", 2), ("qwen3_moe", 4), ("deepseek_v3", 4)]


def quantized(model, recipe, **sizes):
    chunks = to_megatron(model, **sizes)
    if "cp" in sizes:  # only Transformer Engine's attention can divide a sequence
        chunks[0].rotary_pos_emb.cp_group = None
    return with_recipe(chunks, recipe)


def assert_as_trained(chunks, config, **options):
    """Each rank's own quantizers give exactly its share of the folded export."""
    tensors = dict(qexport.export_for_rollout(chunks, hf_config=config, **options))
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            owner = chunk.get_submodule(name.rpartition(".")[0])
            if name.endswith(".weight") and hasattr(owner, "weight_quantizer"):
                parameter = owner.weight_quantizer(parameter)
            exported = shard(chunk, name, tensors, config)  # a router's weight is sent in fp32
            assert torch.equal(raw(exported), raw(parameter.to(exported.dtype))), name


@pytest.fixture(scope="module")
def single():
    """A model, and what one process exports of it under a recipe."""
    known = {}

    def find(family, recipe):
        if (family, recipe) not in known:
            model = tiny(family, **SIZES[family])
            for name, buffer in model.named_buffers():
                if name.endswith("e_score_correction_bias"):
                    buffer.data = 1 + 0.001 * torch.arange(len(buffer))  # fp32, as loading gives it
            for parameter in model.parameters():  # Megatron keeps a router's weight in bf16
                parameter.data.copy_(parameter.bfloat16())
            trained = with_recipe(copy.deepcopy(model), recipe)
            known[family, recipe] = model, exports(trained, LAYOUTS[recipe])
        return known[family, recipe]

    return find


@pytest.mark.parametrize(("family", "ranks", "sizes"), slow_but(SHARDINGS, *QUICK), ids=str)
def test_every_layout_has_the_bytes_of_one_process(single, family, ranks, sizes):
    cases = {recipe: single(family, recipe) for recipe in recipes_for(ranks)}

    def work():
        for recipe, (model, expected) in cases.items():
            try:
                chunks = quantized(model, recipe, **sizes)
                assert_same_exports(chunks, expected, hf_config=model.config)
                assert_as_trained(chunks, model.config)
            except Exception as error:
                error.add_note(recipe)
                raise

    run_ranks(ranks, work)


FP8, CT = (4, 3), "compressed-tensors"


@pytest.mark.parametrize(
    ("settings", "tp", "message"),
    [
        (
            {"num_bits": FP8, "block_sizes": {-1: 128, -2: 128}},
            1,
            r"q_proj .* splits .*linear_qkv.weight at multiples of 64 rows.* 32 or 64 rows would",
        ),
        (
            {"num_bits": 4, "block_sizes": {-1: 128}},
            2,
            r"o_proj .* multiples of 64 columns, inside its blocks of 128.* 32 or 64 columns would",
        ),
        ({"num_bits": FP8, "axis": None, "type": "dynamic"}, 2, "q_proj .* an amax of its own"),
        ({"num_bits": FP8, "axis": 0, "type": "dynamic"}, 2, "o_proj .* an amax of its own"),
        ({"num_bits": 8, "axis": 1}, 2, "an amax per input column"),
        ({"stages": [{"num_bits": 4, "block_sizes": {-1: 32}}, {"num_bits": FP8}]}, 2, "chains"),
    ],
    ids=["interleave", "shard", "dynamic tensor", "dynamic rows", "columns", "chained"],
)
def test_what_cannot_be_packed_still_folds_exactly(settings, tp, message):
    model = tiny("qwen2")

    def work():
        chunks = quantized(model, weight_only(**settings), tp=tp)
        assert_as_trained(chunks, model.config)
        assert qexport.export_for_rollout(chunks, hf_config=model.config).verify().ok
        with pytest.raises(qexport.UnsupportedError, match=message):
            qexport.export_for_rollout(chunks, layout=CT, hf_config=model.config)

    run_ranks(tp, work)


def test_an_amax_that_drifts_apart_between_shards():
    model = tiny()

    def work():
        chunks = quantized(model, "fp8", tp=2)
        packed = qexport.export_for_rollout(chunks, layout="fp8", hf_config=model.config)
        linear = chunks[0].decoder.layers[1].mlp.linear_fc2
        linear.weight_quantizer._amax *= 1 + dist.get_rank()
        differs = "layers.1.mlp.down_proj.{}_quantizer._amax differs between ranks 0, 1"
        with pytest.raises(qexport.UnsupportedError, match=differs.format("weight")):
            dict(packed)
        assert_as_trained(chunks, model.config)
        qexport.recalibrate(chunks)
        assert packed.verify().ok

        linear.input_quantizer._amax *= 1 + dist.get_rank()
        with pytest.raises(qexport.UnsupportedError, match=differs.format("input")):
            qexport.export_for_rollout(chunks, hf_config=model.config)
        assert_as_trained(chunks, model.config, keep_attrs=False)
        qexport.recalibrate(chunks, calibration=[tokens()])
        assert packed.verify().ok

        chunks = quantized(model, "fp8_channel", tp=2)
        chunks[0].decoder.layers[1].mlp.linear_fc2.weight_quantizer._amax[77] *= 1 + dist.get_rank()
        with pytest.raises(qexport.UnsupportedError, match=differs.format("weight")):
            qexport.export_for_rollout(chunks, layout=CT, hf_config=model.config)

    run_ranks(2, work)


def test_pre_quant_scales_are_joined_or_folded_in(tmp_path):
    model = tiny(dtype=torch.float32)
    config = {**weight_only(num_bits=4, block_sizes={-1: 32}), "algorithm": "awq_lite"}

    def work():
        (chunk,) = to_megatron(model, tp=2)
        mtq.quantize(chunk, config, lambda it: run([it], tokens()))
        for keep in (True, False):
            export = qexport.export_for_rollout(chunk, keep, hf_config=model.config)
            export.save(tmp_path / str(keep))
            scales = [it.shape for it in export.plan.tensors if "down_proj.input_q" in it.name]
            assert scales == [(256,)] * 2 * keep
        return run([chunk], tokens())

    logits = run_ranks(2, work)[0]
    for keep in (True, False):
        served = qexport.LocalEngine(tmp_path / str(keep)).model(tokens()).logits
        torch.testing.assert_close(served, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_rows_go_where_the_forward_pass_takes_them(tp):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "vocab_size": 10}
    model = tiny("qwen2", torch.float32, num_hidden_layers=1, **sizes)

    def numbered(tensor):
        rows = 1 + dist.get_rank() * len(tensor) + torch.arange(len(tensor))
        tensor.data.copy_(rows.view(-1, *[1] * (tensor.ndim - 1)))

    def work():
        (chunk,) = to_megatron(model, tp=tp, vocabulary=16)
        layer = chunk.decoder.layers[0]
        qkv = layer.self_attention.linear_qkv
        for tensor in (
            qkv.weight,
            qkv.bias,
            layer.mlp.linear_fc1.weight,
            chunk.output_layer.weight,
        ):
            numbered(tensor)
        with_recipe(chunk, weight_only(num_bits=8, axis=0))
        tensors = dict(qexport.export_for_rollout(chunk, hf_config=model.config))
        return {
            name: (it.view(len(it), -1)[:, 0] - 1).round().tolist() for name, it in tensors.items()
        }

    found = run_ranks(tp, work)[-1]
    rows = {"q": [0, 1, 2, 3, 8, 9, 10, 11], "k": [4, 5, 12, 13], "v": [6, 7, 14, 15]}
    for name, expected in rows.items():
        for leaf in ("weight", "bias", "weight_quantizer._amax"):
            assert found[f"model.layers.0.self_attn.{name}_proj.{leaf}"] == expected
    gate = {
        1: [0, 1, 2, 3, 4, 5, 6, 7],
        2: [0, 1, 2, 3, 8, 9, 10, 11],
        4: [0, 1, 4, 5, 8, 9, 12, 13],
    }
    assert found["model.layers.0.mlp.gate_proj.weight"] == gate[tp]
    assert found["model.layers.0.mlp.up_proj.weight"] == [row + 8 // tp for row in gate[tp]]
    assert found["lm_head.weight"] == list(range(10))


@pytest.mark.parametrize("sizes", [{"pp": 2, "vpp": 2, "ep": 2}, {**UNEVEN, "ep": 2}], ids=str)
def test_each_layer_and_expert_arrives_once_with_its_own_scale(sizes):
    model = tiny("qwen3_moe", num_hidden_layers=4)
    for i, layer in enumerate(model.model.layers):
        for e, matrix in enumerate(layer.mlp.experts.down_proj.data):
            matrix.fill_(1 + 10 * i + e)

    def work():
        # Few tokens, so that calibration never reaches some of the experts.
        chunks = qexport.quantize(to_megatron(model, **sizes), "fp8", calibration=[tokens(1, 1)])
        return list(qexport.export_for_rollout(chunks, layout="fp8", hf_config=model.config))

    found = run_ranks(4, work)[0]
    scales = [float(it) * 448 for name, it in found if name.endswith("down_proj.weight_scale")]
    assert scales == pytest.approx([1 + 10 * i + e for i in range(4) for e in range(4)])
    assert sum(name.endswith("down_proj.input_scale") and 0 < it < 1 for name, it in found) == 16


def test_gaps_and_duplicates_are_refused():
    model = tiny("qwen3_moe", num_hidden_layers=4)

    def work():
        def refused(chunks, message, **options):
            with pytest.raises(qexport.QExportError, match=message):
                qexport.export_for_rollout(chunks, hf_config=model.config, **options)

        chunks = to_megatron(model, pp=2, vpp=2)
        refused(chunks[0], r"No rank holds model.layers.2.* Pass every virtual-pipeline chunk")
        refused([*chunks, chunks[1]], r"layers.[23].* is in two of this rank's chunks")
        chunks[0].decoder.layers[0].layer_number = 1
        refused(chunks, "Layer 0 is in pipeline stage 0, chunk 0 on rank 0 and in pipeline stage 1")

        chunks = to_megatron(model, ep=2)
        own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        refused(chunks, r"No rank holds model.layers.0.mlp.experts.[02].gate_proj", group=own)
        chunks[0].decoder.layers[0].mlp.local_expert_indices = [0, 1]
        refused(chunks, "Expert 0 of layer 0 is in expert-parallel rank 0 on rank 0 and in")

        chunks = to_megatron(model)
        if dist.get_rank():
            chunks[0].decoder.layers[1].mlp.router.gain = torch.nn.Parameter(torch.ones(2))
        refused(chunks, "decoder.layers.1.mlp.router.gain has no place in the checkpoint")

    run_ranks(2, work)


def test_wrapped_chunks_and_offloading(single):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer.module import Float16Module

    model, expected = single("qwen3", "fp8")

    def work():
        (chunk,) = to_megatron(model)
        settings = DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True
        )
        ddp = DistributedDataParallel(chunk.config, settings, Float16Module(chunk.config, chunk))
        with_recipe([ddp], "fp8")
        assert_same_exports([torch.compile(ddp)], expected, hf_config=model.config)

        export = qexport.export_for_rollout([ddp], layout="fp8", hf_config=model.config)
        flat = ddp.buffers[0].param_data
        saved = flat.clone()
        flat.untyped_storage().resize_(0)
        with pytest.raises(qexport.UnsupportedError, match="has no storage"):
            dict(export)
        flat.untyped_storage().resize_(saved.nbytes)
        flat.copy_(saved)
        for parameter in chunk.parameters():
            parameter.data = parameter.data.clone()
        flat.zero_()
        assert_same_tensors(dict(export), expected["fp8"][0])

    run_ranks(2, work)


@pytest.mark.parametrize("pp", [1, 2])
def test_a_tied_head_is_sent_only_if_it_is_quantized(pp):
    model = tiny(tie_word_embeddings=True)
    config = weight_only(num_bits=FP8, axis=0)
    for name in ("lm_head", "output_layer"):
        config["quant_cfg"].append({"quantizer_name": f"{name}.weight_quantizer", "enable": True})
    expected = exports(with_recipe(copy.deepcopy(model), config))["folded"][0]["lm_head.weight"]

    def work():
        chunks = to_megatron(model, pp=pp)
        export = qexport.export_for_rollout(chunks, hf_config=model.config)
        assert export.plan.aliases == {"lm_head.weight": "model.embed_tokens.weight"}
        assert "lm_head.weight" not in dict(export)
        mtq.quantize(chunks[0], config, lambda _: run(chunks, tokens()))
        tensors = dict(export)
        assert torch.equal(tensors["lm_head.weight"], expected)
        assert torch.equal(tensors["model.embed_tokens.weight"], model.lm_head.weight)
        assert export.config["tie_word_embeddings"] is False
        logits = run(chunks, tokens())
        with qexport.folded(chunks):
            again = run(chunks, tokens())
        assert logits is None or torch.equal(again, logits)

    run_ranks(pp, work)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}], ids=str)
def test_prediction_layers_follow_the_others(single, sizes):
    model, config = single("deepseek_v3", "fp8_block")[0], weight_only(num_bits=FP8, axis=0)
    tensors = dict(qexport.export_for_rollout(with_recipe(copy.deepcopy(model), config), layout=CT))

    def work():
        chunks = quantized(model, config, mtp=True, **sizes)
        mtq.disable_quantizer(chunks[0], "*eh_proj*")
        export = qexport.export_for_rollout(chunks, layout=CT, hf_config=model.config)
        assert export.config["num_nextn_predict_layers"] == 1
        assert "mtp" not in export.plan.skips
        return dict(export)

    found, prefix = run_ranks(2, work)[0], "model.layers.2."
    extra = {name.removeprefix(prefix): found.pop(name) for name in list(found) if prefix in name}
    assert_same_tensors(found, tensors)
    own = {name.split(".", 3)[3]: it for name, it in tensors.items() if "layers.1." in name}
    own |= {
        f"{x}.weight": mtp_tensor(f"{x}.weight", model.config)
        for x in ("enorm", "hnorm", "eh_proj")
    }
    own["shared_head.norm.weight"] = mtp_tensor("final_layernorm.weight", model.config)
    own["shared_head.head.weight"] = tensors["lm_head.weight"]
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    assert_same_tensors(dict(sorted(extra.items())), dict(sorted(own.items())))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen2", {"tp": 2}), ("qwen3_moe", {"ep": 2, "etp": 2}), ("deepseek_v3", {"tp": 2})],
    ids=str,
)
def test_transformer_engine_names(single, family, sizes):
    if family != "qwen2" and not hasattr(mtq.nn, "GroupedQuantizer"):
        pytest.skip("this ModelOpt gives a grouped layer's experts one quantizer")
    model, expected = single(family, "nvfp4")

    def work():
        (chunk,) = quantized(model, "nvfp4", **sizes)
        te.to_transformer_engine(chunk)
        if family == "deepseek_v3":
            te.duplicate_down_projections(chunk, checkpoint(model))
        assert_same_exports(chunk, expected, hf_config=model.config)
        plain = dict(qexport.export_for_rollout(chunk, False, hf_config=model.config))
        export = qexport.export_for_rollout(qexport.fold_weights(chunk), hf_config=model.config)
        assert not export.plan.schemes
        assert_same_tensors(dict(export), plain)

    run_ranks(4 if "ep" in sizes else 2, work)


@pytest.mark.parametrize("recipe", ["fp8_channel", "nvfp4_experts"])
def test_grouped_experts_that_share_one_quantizer(recipe):
    model = tiny("qwen3_moe", num_hidden_layers=1)

    def work():
        chunk = te.to_transformer_engine(quantized(model, recipe)[0], shared=True)
        down = chunk.decoder.layers[0].mlp.experts.linear_fc2
        trained = {
            f"model.layers.0.mlp.experts.{name[6:]}.down_proj.weight": down.weight_quantizer(weight)
            for name, weight in down.named_parameters()
        }
        assert len(trained) == 4
        for _ in ("quantized", "folded in place"):
            tensors = dict(qexport.export_for_rollout(chunk, hf_config=model.config))
            assert_same_tensors({name: tensors[name] for name in trained}, trained)
            qexport.fold_weights(chunk)

    run_ranks(1, work)


def test_the_amax_of_the_kv_cache_becomes_its_scale():
    model = tiny()

    def work():
        (chunk,) = quantized(model, "fp8", pp=2)
        te.add_cache_quantizers(chunk, (448.0, 896.0))
        export = qexport.export_for_rollout(chunk, layout=CT, hf_config=model.config)
        return {name: float(it) for name, it in export if name.endswith(("k_scale", "v_scale"))}

    assert run_ranks(2, work)[0] == {
        f"model.layers.{i}.self_attn.{x}_scale": (i + 1.0) * n
        for i in range(2)
        for x, n in (("k", 1), ("v", 2))
    }


def test_experts_that_modelopt_leaves_out_are_named():
    model = tiny("qwen3_moe")

    def work():
        chunk = te.to_legacy_experts(to_megatron(model, ep=2, etp=2)[0])
        message = "no quantizer on decoder.layers.0.mlp.experts.*no quantized form of GroupedMLP"
        with pytest.warns(UserWarning, match=message):
            qexport.quantize(chunk, "int4_w4a16")
        with pytest.warns(UserWarning, match=message):
            tensors = dict(qexport.export_for_rollout(chunk, hf_config=model.config))
        experts = {name: it for name, it in checkpoint(model).items() if ".experts." in name}
        assert_same_tensors({name: tensors[name] for name in experts}, experts)

    run_ranks(4, work)


def test_a_plugin_that_failed_to_load_is_explained():
    import sys

    from modelopt.torch.quantization.nn import QuantModuleRegistry

    model, plugins = tiny(), "modelopt.torch.quantization.plugins"
    if f"{plugins}.transformer_engine" not in sys.modules:
        pytest.skip("this ModelOpt's plugin loads without Transformer Engine")

    def work():
        (chunk,) = to_megatron(model)
        del sys.modules[f"{plugins}.megatron"], sys.modules[f"{plugins}.transformer_engine"]
        for kind in [it for it in QuantModuleRegistry._registry if "megatron" in it.__module__]:
            QuantModuleRegistry.unregister(kind)
        message = "Megatron plugin failed to load .*transformer_engine"
        with pytest.raises(qexport.UnsupportedError, match=message):
            qexport.quantize(chunk, "fp8_channel")
        mtq.quantize(chunk, {"quant_cfg": [], "algorithm": None})
        with pytest.warns(UserWarning, match=f"no quantizer on .*linear_.*{message}"):
            qexport.export_for_rollout(chunk, hf_config=model.config)

    run_ranks(1, work)


def test_hf_config_may_be_a_folder_or_a_dict_and_must_match(tmp_path):
    model = tiny("qwen3")
    model.config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    fields = json.loads((tmp_path / "config.json").read_text())
    expected = exports(model)
    wrong = [
        (tmp_path / "absent", "cannot be read as JSON"),
        (7, "not a int"),
        (fields | {"model_type": "gemma"}, "knows Megatron's names for llama"),
        (fields | {"model_type": "llama"}, "qk_layernorm=None, .* qk_layernorm=True"),
        (fields | {"hidden_size": "wide"}, "not a valid qwen3 config"),
        (fields | {"num_key_value_heads": 4}, "num_key_value_heads=4.* num_query_groups=2"),
        (fields | {"intermediate_size": 64}, "intermediate_size=64, .* ffn_hidden_size=256"),
        (fields | {"rope_parameters": {"rope_theta": "1e4"}}, "rope_parameters=.*'1e4'"),
        (fields | {"vocab_size": 300}, r"\[256, 128\], and .* has the shape \[300, 128\]"),
        (fields | {"attention_bias": True}, "No rank holds model.layers.0.self_attn.q_proj.bias"),
    ]

    def work():
        chunks = to_megatron(model)
        assert_same_exports(chunks, expected, hf_config=fields)
        saved = qexport.export_for_rollout(chunks, hf_config=tmp_path).save(tmp_path / "out")
        assert (saved / "tokenizer.json").exists()
        for config, message in wrong:
            with pytest.raises(qexport.QExportError, match=message):
                qexport.export_for_rollout(chunks, hf_config=config)
        chunks[0].config.layernorm_zero_centered_gamma = True
        with pytest.raises(qexport.UnsupportedError, match="zero_centered_gamma=True"):
            qexport.export_for_rollout(chunks, hf_config=fields)

    run_ranks(1, work)


def test_training_recalibrating_and_folding_a_virtual_pipeline():
    model = tiny("qwen3", num_hidden_layers=4)

    def work():
        chunks = to_megatron(model, tp=2, pp=2, vpp=2)
        with pytest.raises(qexport.UnsupportedError, match="one chunk at a time"):
            qexport.quantize(chunks, "int4_awq", calibration=[tokens()])
        given = []
        qexport.quantize(
            chunks, "fp8", calibration=lambda it: given.append(it) or run(it, tokens())
        )
        assert given == [chunks]
        export = qexport.export_for_rollout(chunks, layout="fp8", hf_config=model.config)
        train_step(chunks, tokens(), lr=0.02)
        receiver = qexport.Receiver(export.plan, lambda tensors: None)
        assert export.send(receiver).clipped > 0
        qexport.recalibrate(chunks, calibration=[tokens()])
        assert export.send(receiver).clipped == 0
        assert_as_trained(chunks, model.config)

        logits, before = run(chunks, tokens()), dict(export)
        with qexport.folded(chunks):
            inside = run(chunks, tokens())
        assert_same_tensors(dict(export), before)
        after = run(qexport.fold_weights(chunks, keep_attrs=True), tokens())
        assert logits is None or (torch.equal(inside, logits) and torch.equal(after, logits))
        with pytest.raises(qexport.UnsupportedError, match="fold_weights"):
            dict(export)
        qexport.quantize(chunks, "fp8")
        assert_same_tensors(dict(export), before)

    run_ranks(4, work)


def test_a_stage_without_the_layers_that_a_recipe_is_for():
    model = tiny("deepseek_v3")

    def work():
        chunks = qexport.quantize(to_megatron(model, pp=2), "nvfp4_experts", calibration=[tokens()])
        qexport.recalibrate(chunks, calibration=[tokens()])
        export = qexport.export_for_rollout(chunks, layout="modelopt", hf_config=model.config)
        return list(export.plan.schemes)

    packed = run_ranks(2, work)[0]
    assert len(packed) >= 12
    assert all("layers.1.mlp" in name for name in packed)


@pytest.mark.parametrize(
    ("sizes", "recipe", "layout"),
    slow_but([({"tp": 3}, "int4_w4a16", CT), ({"pp": 2}, "nvfp4_w4a16", "modelopt")], ({"pp": 2},)),
    ids=str,
)
def test_smollm_gives_the_same_logits_after_a_step(tmp_path, sizes, recipe, layout):
    model, ids = smollm(torch.float32), tokens(1, 12)
    untrained = model(ids).logits

    def work():
        chunks = qexport.quantize(to_megatron(model, **sizes), recipe)
        export = qexport.export_for_rollout(chunks, keep_attrs=False, hf_config=model.config)
        train_step(chunks, ids, lr=1e-4)
        export.save(tmp_path / "folded")
        packed = qexport.export_for_rollout(chunks, layout=layout, hf_config=model.config)
        packed.save(tmp_path / "packed")
        return run(chunks, ids)

    logits = run_ranks(sum(sizes.values()), work)[-1]
    assert (logits - untrained).abs().max() > 1
    folded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folded")
    for served in (folded, qexport.LocalEngine(tmp_path / "packed").model):
        torch.testing.assert_close(served(ids).logits, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"])
def test_mbridge_agrees_on_the_names(family):
    from mbridge.core.bridge import _MODEL_REGISTRY

    model = tiny(family)

    def work():
        (chunk,) = quantized(model, "int4_w4a16")
        te.to_transformer_engine(chunk)
        plan = qexport.export_for_rollout(chunk, False, hf_config=model.config).plan
        ours = {}
        for spec in plan.tensors:
            ours.setdefault(spec.source, []).append(spec.name)
        bridge = object.__new__(_MODEL_REGISTRY[family])  # its name tables need no config
        bridge.hf_config, bridge.config = model.config, chunk.config
        assert ours == {name: bridge._weight_name_mapping_mcore_to_hf(name) for name in ours}
        assert set(ours) >= {name for name, _ in chunk.named_parameters()}

    run_ranks(1, work)


def test_settings_that_change_what_the_weights_mean_are_refused_by_name():
    model = tiny("qwen3_moe", num_hidden_layers=1)
    settings = {
        "moe_mlp_glu_interleave_size": 32,
        "moe_shared_expert_glu_interleave_size": 32,
        "moe_single_grouped_weight": True,
        "fp4_param": True,
        "mla_down_proj_fusion": True,
        "gtp_weight_remat_size": 2,
    }

    def work():
        (chunk,) = to_megatron(model)
        for name, value in settings.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(chunk.config, name, value, raising=False)
                with pytest.raises(qexport.UnsupportedError, match=f"{name}={value}"):
                    qexport.export_for_rollout(chunk, hf_config=model.config)

    run_ranks(1, work)


def test_context_parallel_ranks_calibrate_on_a_chunk_from_each_end():
    def work():
        (chunk,) = to_megatron(tiny(num_hidden_layers=1), cp=2)
        share = context_parallel_share({"ids": torch.arange(8)[None]}, chunk.pg_collection.cp)
        return share["ids"].tolist()

    assert run_ranks(2, work) == [[[0, 1, 6, 7]], [[2, 3, 4, 5]]]
