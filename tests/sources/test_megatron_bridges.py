"""Families that a real Megatron-Bridge builds and names. The oracle is Megatron's forward pass."""

import contextlib
import functools

import pytest

pytest.importorskip("megatron.bridge")

from megatron.core import dist_checkpointing

import qexport
from tests.support.megatron import without_extra_state
from tests.support.megatron_bridges import BRIDGED, SPARSE, bridge_of, provided
from tests.support.megatron_families import SHARDINGS
from tests.support.megatron_moves import MOVES, each, if_it_runs
from tests.support.megatron_served import IDS, assert_serves, by_modelopt
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import assert_same_tensors, weight_only

CT = "compressed-tensors"
CASES = [(f, it) for f in BRIDGED for it in SHARDINGS if "ep" not in it or f in SPARSE]
CASES.remove(("olmoe", {"tp": 2}))  # Megatron-Bridge's own model does not run so


@pytest.mark.parametrize(("family", "sizes"), CASES, ids=str)
def test_a_bridges_family_serves_the_trainers_logits(family, sizes):
    def work():
        bridge = bridge_of(family)
        chunks = by_modelopt(provided(bridge, **sizes))
        assert assert_serves(chunks, bridge=bridge).config["model_type"] == family
        if family == "gpt_oss":  # its checkpoint stacks the experts
            with pytest.raises(qexport.UnsupportedError, match="folded"):
                qexport.export_for_rollout(chunks, layout=CT, bridge=bridge)
        else:
            assert assert_serves(chunks, CT, bridge=bridge).plan.schemes

    run_ranks(2 if sizes else 1, work, timeout=60)


@pytest.mark.parametrize("family", BRIDGED)
def test_without_its_bridge_it_is_refused_or_right(family):
    def work():
        try:
            assert_serves(by_modelopt(provided(bridge_of(family))))
        except qexport.QExportError as error:
            return str(error)

    message = run_ranks(1, work)[0]
    assert message is None or "Pass bridge=" in message


@pytest.mark.slow
@pytest.mark.parametrize(("family", "sizes"), CASES, ids=str)
def test_no_setting_is_served_wrongly(family, sizes):
    def work():
        bridge, ran = bridge_of(family), []

        def check(move):
            fields = {name: it for name, it in move.items() if not isinstance(it, dict)}
            fields |= move.get("arguments", {}) | move.get("attributes", {})
            if (chunks := if_it_runs(functools.partial(provided, bridge, **fields), sizes)) is None:
                return
            ran.append(False)
            with contextlib.suppress(qexport.QExportError):
                ran[-1] = bool(assert_serves(chunks, bridge=bridge))

        each([(it[2],) for it in MOVES], check)
        return ran.count(True), ran.count(False)

    served, refused = run_ranks(2 if sizes else 1, work)[0]
    assert served > 2  # some settings are of layers that the family lacks
    assert refused > 10


def test_an_in_proj_resumed_at_another_tp_is_refused_until_recalibrated(tmp_path):
    config = weight_only(num_bits=(4, 3), axis=0)
    config["quant_cfg"] += [{"quantizer_name": it, "enable": False} for it in ("*mlp*", "*conv1d*")]

    def work():
        bridge = bridge_of("qwen3_5_text")
        (chunk,) = qexport.quantize(provided(bridge, tp=2), config)
        expected = dict(qexport.export_for_rollout(chunk, False, bridge=bridge))
        dist_checkpointing.save(without_extra_state(chunk), str(tmp_path))
        (chunk,) = qexport.quantize(provided(bridge), config)
        chunk.load_state_dict(dist_checkpointing.load(without_extra_state(chunk), str(tmp_path)))
        with pytest.raises(qexport.UnsupportedError, match=r"in_proj is in the order .* of 2"):
            qexport.export_for_rollout(chunk, bridge=bridge)
        export = qexport.export_for_rollout(qexport.recalibrate(chunk), False, bridge=bridge)
        assert_same_tensors(dict(export), expected)

    run_ranks(2, work, timeout=60)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_a_bridge_and_the_plain_call_send_the_same_bytes(family):
    def work():
        bridge = bridge_of(family)
        chunks = qexport.quantize(provided(bridge, tp=2), "fp8", calibration=[IDS], bridge=bridge)
        ours, theirs = (
            qexport.export_for_rollout(chunks, layout=CT, bridge=it) for it in (None, bridge)
        )
        assert_same_tensors(dict(theirs), dict(ours))

    run_ranks(2, work)


def test_rules_take_the_names_that_the_bridge_knows():
    config = weight_only(num_bits=8, axis=0)
    config["quant_cfg"].append({"quantizer_name": "*layers.1.*moe.experts.3.w2*", "enable": False})

    def work():
        bridge = bridge_of("minimax_m2")
        chunks = qexport.quantize(provided(bridge, ep=2), config, bridge=bridge)
        return {*assert_serves(chunks, bridge=bridge).plan.schemes}

    names = {
        f"model.layers.{i}.block_sparse_moe.experts.{e}.w2.weight" for i in (0, 1) for e in range(4)
    }
    assert names - run_ranks(2, work)[0] == {"model.layers.1.block_sparse_moe.experts.3.w2.weight"}


def test_a_model_unlike_the_bridges_is_refused():
    def work():
        bridge = bridge_of("olmoe")
        with pytest.raises(qexport.InputError, match=r"bridge's config has rotary_base=.*=1000000"):
            qexport.export_for_rollout(provided(bridge, rotary_base=10**6), bridge=bridge)
        gemma = bridge_of("gemma3_text", layer_types=["sliding_attention", "full_attention"] * 3)
        with pytest.raises(qexport.InputError, match=r"layer 1's window=None, .* window=8"):
            qexport.export_for_rollout(provided(gemma), bridge=gemma)
        other = bridge_of("olmoe", rms_norm_eps=0.1).hf_pretrained
        with pytest.raises(qexport.InputError, match=r"hf_config has rms_norm_eps=0\.1"):
            qexport.export_for_rollout(provided(bridge), bridge=bridge, hf_config=other)
        with pytest.raises(qexport.InputError, match="bridge must be Megatron-Bridge's"):
            qexport.export_for_rollout(provided(bridge), bridge=other)

    run_ranks(1, work)
