"""Quantized on the meta device. The expected amax is that of ModelOpt on the loaded model."""

import copy
import os

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import qexport
from tests.support.models import tiny, tokens, train
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import amax_of, assert_same_tensors, logits_of, weight_only

ROWS = weight_only(num_bits=(4, 3), axis=0)
STATIC = copy.deepcopy(ROWS)
STATIC["quant_cfg"].append({"quantizer_name": "*o_proj.input_quantizer", "cfg": {"num_bits": 8}})
DATA = [tokens(seed=5)]


def real(family="llama"):
    return tiny(family, num_hidden_layers=1)


def on_meta(family="llama"):
    with torch.device("meta"):
        return real(family)


def emptied(model, like):
    """`to_empty`, with garbage that looks like an amax, and the buffers that no checkpoint has."""
    empty_like = torch.empty_like
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_like", lambda *a, **k: empty_like(*a, **k).fill_(0.75))
        model.to_empty(device="cpu")
    for name, buffer in like.model.rotary_emb.named_buffers():
        setattr(model.model.rotary_emb, name, buffer)
    return model


def by_modelopt(config, family="llama"):
    return mtq.quantize(real(family), copy.deepcopy(config), lambda it: it(DATA[0]))


def test_a_quantizer_may_be_replaced_before_the_first_use():
    source, model = real(), qexport.quantize(on_meta(), "int4_w4a16")
    emptied(model, source).load_state_dict(source.state_dict())
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight_quantizer = mtq.nn.TensorQuantizer()
    mlp.up_proj.weight_quantizer.disable()
    qexport.recalibrate(model)
    assert mlp.up_proj.weight_quantizer.amax is None
    assert mlp.down_proj.weight_quantizer.amax.max() == mlp.down_proj.weight.abs().max()


USES = {
    "forward": logits_of,
    "inference mode": lambda model: torch.inference_mode()(logits_of)(model),
    "export": lambda model: dict(qexport.export_for_rollout(model)),
    "recalibrate": qexport.recalibrate,
}


@pytest.mark.parametrize("use", USES)
def test_the_first_use_calibrates(use):
    plain, expected = real(), by_modelopt(STATIC)
    model = emptied(qexport.quantize(on_meta(), STATIC, calibration=DATA), plain)
    model.load_state_dict(plain.state_dict())
    USES[use](model)
    assert_same_tensors(amax_of(model), amax_of(expected))
    assert torch.equal(logits_of(model), logits_of(expected))
    qexport.recalibrate(train(model), calibration=DATA)


def test_an_export_made_before_the_weights_arrive_waits_for_them():
    plain, expected = real("qwen3_moe"), amax_of(by_modelopt(ROWS, "qwen3_moe"))
    model = qexport.quantize(on_meta("qwen3_moe"), ROWS)
    export = qexport.export_for_rollout(model)
    with pytest.raises(qexport.UnsupportedError, match="meta device"):
        dict(export)
    later = qexport.export_for_rollout(emptied(model, plain))
    model.load_state_dict(plain.state_dict(), assign=True)
    assert later.verify().ok
    assert_same_tensors(amax_of(model), expected)
    assert_same_tensors(dict(export), dict(later))


def test_a_restored_amax_is_kept_and_the_others_measured():
    trained = by_modelopt(STATIC)
    expected, state = amax_of(trained), trained.state_dict()
    for name in expected:
        if "mlp" in name:
            del state[name]
        else:
            state[name] = state[name] * 2
            expected[name] *= 2
    model = emptied(qexport.quantize(on_meta(), STATIC), trained)
    model.load_state_dict(state)
    logits_of(model.to("cpu"))
    assert_same_tensors(amax_of(model), expected)


def test_a_copy_is_calibrated_apart_and_modelopt_restores_it(tmp_path):
    plain, expected = real(), by_modelopt(ROWS)
    model = emptied(qexport.quantize(on_meta(), ROWS), plain)
    duplicate = copy.deepcopy(model)
    duplicate.load_state_dict(plain.state_dict())
    assert torch.equal(logits_of(duplicate), logits_of(expected))
    assert all(each.isnan().all() for each in amax_of(model).values())
    mto.save(duplicate, tmp_path / "model.pt")
    assert torch.equal(logits_of(mto.restore(real(), tmp_path / "model.pt")), logits_of(expected))


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(qexport.UnsupportedError, match=r"awq_lite needs the weights.*Load them"):
        qexport.quantize(on_meta(), "int4_awq", calibration=DATA)
    plain = real()
    model = emptied(qexport.quantize(on_meta(), STATIC), plain)
    model.load_state_dict(plain.state_dict())
    for use in USES.values():
        with pytest.raises(qexport.InputError, match=r"o_proj.input_quantizer.*calibration="):
            use(model)
    qexport.recalibrate(model, calibration=DATA)
    assert_same_tensors(amax_of(model), amax_of(by_modelopt(STATIC)))


def test_loaded_after_fully_shard(tmp_path):
    plain, expected = real(), by_modelopt(STATIC)

    def shard(model):
        fully_shard(model.model.layers[0])
        return fully_shard(model, reshard_after_forward=True)

    def work():
        # As verl loads it: the first rank has the weights, and broadcasts them.
        first = dist.get_rank() == 0
        model = qexport.quantize(real() if first else on_meta(), STATIC, calibration=DATA)
        state = model.state_dict() if first else {}
        model = shard(model) if first else emptied(shard(model), plain)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state, options=options)
        assert torch.equal(logits_of(model), logits_of(expected))
        assert_same_tensors(amax_of(model), amax_of(expected))

        # Training moves the weights away from their amax, and a resumed job keeps that.
        dcp.save(train(model).state_dict(), checkpoint_id=tmp_path)
        resumed = emptied(qexport.quantize(shard(on_meta()), STATIC), plain)
        dcp.load(resumed.state_dict(), checkpoint_id=tmp_path)
        sent = dict(qexport.export_for_rollout(resumed))
        assert_same_tensors(amax_of(resumed), amax_of(expected))
        assert_same_tensors(sent, dict(qexport.export_for_rollout(model)))

        # A checkpoint of the unquantized model, which only the first rank reads.
        fresh = emptied(shard(qexport.quantize(on_meta(), STATIC, calibration=DATA)), plain)
        set_model_state_dict(fresh, plain.state_dict() if first else {}, options=options)
        assert qexport.export_for_rollout(fresh).verify().ok
        assert_same_tensors(amax_of(fresh), amax_of(expected))

    run_ranks(2, work)


def loaded(config, **options):
    plain = real()
    model = emptied(qexport.quantize(on_meta(), config, **options), plain)
    model.load_state_dict(plain.state_dict())
    return model


def test_a_model_that_is_compiled_before_its_first_pass():
    model, expected = loaded(ROWS), logits_of(by_modelopt(ROWS))
    model.compile(backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert all(torch.equal(logits_of(model), expected) for _ in range(2))


def test_adapters_that_are_added_before_the_first_pass():
    model = get_peft_model(loaded(STATIC, calibration=DATA), LoraConfig(target_modules=["q_proj"]))
    qexport.recalibrate(model)
    assert torch.equal(logits_of(model), logits_of(by_modelopt(STATIC)))


def test_ranks_whose_data_takes_more_passes_or_fewer():
    rows = [tokens(seed=seed) for seed in range(3)]
    expected = amax_of(qexport.quantize(real(), STATIC, calibration=rows))

    def work():
        model = real()
        fully_shard(model.model.layers[0])
        fully_shard(model)
        qexport.quantize(model, STATIC, calibration=rows[1:] if dist.get_rank() else rows[:1])
        assert_same_tensors(amax_of(model), expected)

    run_ranks(2, work)


def test_before_fsdp_broadcasts_what_the_first_rank_has_read(tmp_path):
    real().save_pretrained(tmp_path)

    def work():
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = os.environ["ACCELERATE_USE_FSDP"] = "true"
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        searched, plain = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
        zeros = torch.tensor(int(not plain.lm_head.weight.any()))
        dist.all_reduce(zeros)
        qexport.quantize(plain, "fp8", calibration=DATA)
        if not zeros:  # which it is depends on Transformers' release
            qexport.quantize(searched, "int4_awq", calibration=DATA)
            assert qexport.export_for_rollout(plain, layout="modelopt").verify().ok
            return
        with pytest.raises(qexport.UnsupportedError, match="fsdp_cpu_ram_efficient_loading off"):
            qexport.quantize(searched, "int4_awq", calibration=DATA)
        with pytest.raises(qexport.InputError, match="fsdp_cpu_ram_efficient_loading: false"):
            qexport.export_for_rollout(plain, layout="modelopt").save(tmp_path / "saved")

    run_ranks(2, work)
