import json

import pytest
import torch

import qexport
from tests.support.exports import PACKED_LAYOUTS, quantized
from tests.support.models import tiny


@pytest.mark.parametrize("recipe", ["fp8_kv", "fp8_block", "nvfp4", "int4_w4a16"])
def test_it_round_trips_and_describes_what_is_sent(recipe):
    for layout in ("folded", *PACKED_LAYOUTS[recipe]):
        export = qexport.export_for_rollout(quantized(recipe, "deepseek_v3"), layout=layout)
        plan = export.plan
        assert qexport.Plan.from_json(plan.to_json()) == plan
        sent = [(name, tuple(it.shape), str(it.dtype)[6:]) for name, it in export]
        assert sent == [(spec.name, spec.shape, spec.dtype) for spec in plan.tensors]
        assert plan.total_bytes == sum(tensor.nbytes for _, tensor in export)
        assert all(name in str(plan) for name in (*plan.by_name, *plan.skips, *plan.activations))


@pytest.mark.parametrize("keep_attrs", [True, False])
@pytest.mark.parametrize("layout", ["folded", "modelopt"])
def test_every_tensor_is_sent_aliased_or_skipped(layout, keep_attrs):
    model = quantized("fp8_kv", tie_word_embeddings=True)
    plan = qexport.export_for_rollout(model, keep_attrs, layout=layout).plan
    accounted = [*{spec.weight for spec in plan.tensors}, *plan.aliases, *plan.skips]
    assert sorted(accounted) == sorted(model.state_dict())


def test_extra_state_is_skipped_unread():
    class Stateful(torch.nn.Linear):
        def get_extra_state(self):
            raise AssertionError("it was read")

    model = tiny()
    model.lm_head.__class__ = Stateful
    export = qexport.export_for_rollout(model)
    assert list(export.plan.skips) == ["lm_head._extra_state"]
    assert "lm_head.weight" in dict(export)


def changed(**fields):
    return lambda plan: json.dumps(plan | fields)


def with_tensor(**fields):
    return lambda plan: json.dumps(plan | {"tensors": [plan["tensors"][0] | fields]})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda plan: json.dumps(plan)[:-9], "not valid JSON"),
        (lambda plan: "[" * 100_000, "not valid JSON"),
        (lambda plan: "[]", "format version None"),
        (changed(tensors=7), "malformed at tensors"),
        (changed(schemes={"w": {"format": "fp3"}}), "lacks"),
        (changed(layout="gguf"), "gguf"),
        (lambda plan: json.dumps(plan | {"tensors": plan["tensors"] * 2}), "twice"),
        (with_tensor(dtype="os.system"), "not a torch dtype"),
        (with_tensor(shape=[-1, 4]), r"the shape \[-1, 4\]"),
        (with_tensor(role="pickle"), "malformed at tensors.0.role"),
    ],
)
def test_a_damaged_plan_is_a_named_error(spoil, message):
    plan = json.loads(qexport.export_for_rollout(tiny()).plan.to_json())
    with pytest.raises(qexport.InputError, match=message):
        qexport.Plan.from_json(spoil(plan))


def test_in_one_process_reading_the_plan_plans_again():
    model = quantized("int4_w4a16")
    export = qexport.export_for_rollout(model)
    before = export.plan
    assert export.plan is before
    model.model.layers[0].mlp.up_proj.weight_quantizer.disable()
    assert before.schemes.keys() - export.plan.schemes.keys() == {
        "model.layers.0.mlp.up_proj.weight"
    }
