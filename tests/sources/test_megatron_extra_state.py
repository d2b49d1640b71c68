import io
import pickle

import modelopt.torch.opt as mto
import pytest
import torch
from megatron.core import dist_checkpointing
from modelopt.torch.opt.plugins import mcore_dist_checkpointing as modelopt_checkpointing

import qexport
from tests.support.megatron import to_megatron, train_step
from tests.support.models import tiny, tokens
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_exports, exports

EMPTY = torch.empty(0, dtype=torch.uint8)


def as_bytes(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def archive():
    buffer = io.BytesIO()
    torch.save({"scale": torch.ones(1)}, buffer)
    return buffer


def test_extra_state_of_any_kind_is_never_read_or_sent():
    model = tiny()
    kinds = [None, EMPTY, as_bytes(archive().getvalue()), as_bytes(pickle.dumps({})), archive()]

    def work():
        (chunk,) = qexport.quantize(to_megatron(model, tp=2), "fp8_channel")
        expected, asked = exports(chunk, ("modelopt",), hf_config=model.config), []
        linears = [it for it in chunk.modules() if hasattr(it, "weight_quantizer")]
        for state in kinds:
            for linear in linears:
                linear.get_extra_state = lambda state=state: asked.append(state) or state
            assert_same_exports(chunk, expected, hf_config=model.config)
        assert not asked
        assert chunk.state_dict()["decoder.layers.0.mlp.linear_fc1._extra_state"] is kinds[-1]
        plan = qexport.export_for_rollout(chunk, hf_config=model.config).plan
        assert "never read" in plan.skips["decoder.layers.0.mlp.linear_fc1._extra_state"]

    run_ranks(2, work)


def through_state_dict(chunk, fresh, folder):
    state = chunk.state_dict()
    state |= {name: EMPTY for name in state if name.endswith("_extra_state") and "layers.0" in name}
    mto.restore_from_modelopt_state(fresh, mto.modelopt_state(chunk))
    fresh.load_state_dict(state)


def through_distributed_checkpoint(chunk, fresh, folder):
    # Transformer Engine's norms and unquantized layers save an empty tensor.
    for model in (chunk, fresh):
        for layer in model.decoder.layers:
            norm = layer.input_layernorm
            hooks = {"get_extra_state": lambda _: EMPTY, "set_extra_state": lambda *_: None}
            norm.__class__ = type("TENorm", (type(norm),), hooks)
    state = chunk.sharded_state_dict()
    assert state["decoder.layers.0.input_layernorm._extra_state"].data is EMPTY
    dist_checkpointing.save(state, str(folder))
    modelopt_checkpointing.save_sharded_modelopt_state([chunk], str(folder))
    modelopt_checkpointing.restore_sharded_modelopt_state([fresh], str(folder))
    fresh.load_state_dict(dist_checkpointing.load(fresh.sharded_state_dict(), str(folder)))


@pytest.mark.parametrize("restore", [through_state_dict, through_distributed_checkpoint])
def test_a_checkpoint_with_empty_extra_states_exports_the_same_bytes(tmp_path, restore):
    model = tiny()

    def work():
        chunks = qexport.quantize(to_megatron(model, tp=2), "fp8", calibration=[tokens()])
        train_step(chunks, tokens())
        expected = exports(chunks, ("fp8",), hf_config=model.config)
        (fresh,) = to_megatron(tiny(seed=1), tp=2)
        restore(chunks[0], fresh, tmp_path)
        assert_same_exports(fresh, expected, hf_config=model.config)

    run_ranks(2, work)
