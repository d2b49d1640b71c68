"""The manual's code for ms-swift."""

import ast
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

import qexport
from tests.support.engines.processes import LIBRARIES
from tests.support.exports import trained_weights
from tests.support.models import tiny

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()


def run_snippet(heading, monkeypatch, modules=None):
    """`modules` stand in for those that it imports, and it becomes the module `plugin`."""
    for name, contents in (modules or {}).items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
    plugin = ModuleType("plugin")
    monkeypatch.setitem(sys.modules, "plugin", plugin)
    code = re.search(rf"### {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    exec(code, vars(plugin))
    return plugin


@torch.no_grad()
def step(*models):
    """Weights outgrow their amax."""
    for model in models:
        for parameter in model.parameters():
            parameter.mul_(2)


@pytest.fixture(scope="module")
def expected():
    """What a forward pass uses after `step`."""
    model = tiny()
    step(model)
    plain = model.state_dict()
    return plain | trained_weights(qexport.quantize(model, "int4_w4a16"))


def assert_same(pairs, expected):
    assert sorted(name for name, _ in pairs) == sorted(expected)
    assert [name for name, tensor in pairs if not torch.equal(tensor, expected[name])] == []


def swifts(file, *names, **scope):
    """Definitions from ms-swift's source, whose modules import a whole training stack."""
    for node in ast.walk(ast.parse((LIBRARIES / "swift" / file).read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
            exec(compile(ast.Module([node], []), file, "exec"), scope)
    return {name: scope[name] for name in names}


@pytest.mark.engine
@pytest.mark.skipif(not LIBRARIES.is_dir(), reason="ms-swift comes with `make engines`")
@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_ms_swift(mode, expected, monkeypatch):
    loaded, events = [], []

    def load(pairs):
        loaded.extend((name, tensor.clone()) for name, tensor in pairs)
        events.append("load")

    class Base:
        def __init__(self, model, ref_model):
            self.model, self.ref_model, self.vllm_mode = model, ref_model, mode
            self.args = SimpleNamespace(
                async_generate=False, tuner_type="full", enable_flattened_weight_sync=False
            )
            self.rollout_enable_lora = False
            self.accelerator = SimpleNamespace(is_main_process=True, device="cpu")
            self.vllm_client = core = SimpleNamespace(
                model_config="config",
                update_named_param=lambda *pair: load([pair]),
                process_weights_after_loading=lambda: events.append("finish"),
                reset_prefix_cache=lambda: events.append("flush"),
            )
            self.engine = SimpleNamespace(
                inner_model=SimpleNamespace(load_weights=load), engine=core
            )

    methods = swifts(
        "rlhf_trainers/rollout_mixin.py",
        *("_move_model_to_vllm", "_load_state_dict_to_vllm", "_reset_vllm_cache"),
        profiling_decorator=lambda method: method,
        check_vllm_version_ge=lambda version: False,
    )
    helpers = ("finish_vllm_weight_reload", "patch_vllm_moe_model_weight_loader")
    factory = swifts(
        "trainers/trainer_factory.py", "TrainerFactory", importlib=importlib, Dict=dict
    )
    loader = SimpleNamespace(process_weights_after_loading=lambda *_: events.append("finish"))
    modules = {
        "swift.rlhf_trainers": {"GRPOTrainer": type("GRPOTrainer", (Base,), methods)},
        "swift.rlhf_trainers.utils": swifts("rlhf_trainers/utils.py", *helpers, torch=torch),
        "swift.trainers": factory,
        "vllm.model_executor.model_loader": {"utils": loader},
    }
    modules["swift.rlhf_trainers.utils"][helpers[1]] = lambda model: (
        None
    )  # it imports vLLM's models
    run_snippet("ms-swift", monkeypatch, modules)
    kind = factory["TrainerFactory"].get_trainer_cls(SimpleNamespace(rlhf_type="grpo"))
    trainer = kind(model=tiny(), ref_model=tiny())
    assert_same(trained_weights(trainer.ref_model).items(), trained_weights(trainer.model))
    step(trainer.model)
    trainer._move_model_to_vllm()
    assert_same(loaded, expected)
    assert events[-3:] == ["load", "finish", "flush"]
