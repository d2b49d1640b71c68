"""The manual's code for ms-swift, slime and NeMo RL."""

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
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks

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


def test_slime_and_nemo_rl(expected, monkeypatch):
    config = tiny().config

    def named(args, chunks):
        return chunks[0].named_parameters()

    def slime():
        backups = {}

        class Actor:
            def init(self, args, role):
                self.args, self.hf_config = args, config
                self.model = qexport.quantize(to_megatron(tiny(seed=1)), "int4_w4a16")
                for name, loaded in named(args, to_megatron(tiny())):  # the checkpoint comes later
                    self.model[0].get_parameter(name).data.copy_(loaded)
                self.weight_updater = SimpleNamespace(_hf_weight_iterator=SimpleNamespace())
                self.sleep()

            def train_actor(self):
                layer = self.model[0].decoder.layers[0].mlp.linear_fc2
                used = layer.weight_quantizer(layer.weight)
                assert torch.equal(2 * used, expected["model.layers.0.mlp.down_proj.weight"])
                step(*self.model)

            def wake_up(self):
                for tensor, backup in backups.items():
                    tensor.data.copy_(backup)

            def sleep(self):
                """NaN stands for unmapped memory."""
                for tensor in (*self.model[0].parameters(), *self.model[0].buffers()):
                    backups[tensor] = tensor.detach().clone()
                    tensor.data.fill_(torch.nan)

        saver = SimpleNamespace(get_cpu_backup=lambda tensor, zero_copy: backups[tensor])
        modules = {
            "slime.backends.megatron_utils.actor": {"MegatronTrainRayActor": Actor},
            "slime.backends.megatron_utils.update_weight.common": {
                "named_params_and_buffers": named
            },
            "torch_memory_saver": {"torch_memory_saver": saver},
        }
        actor = run_snippet("slime", monkeypatch, modules).QuantizedActor()
        actor.init(SimpleNamespace(offload_train=True, update_weight_buffer_size=100_000), "actor")

        def update():
            weights = {name: backups[tensor] for name, tensor in named(None, actor.model)}
            iterator = actor.weight_updater._hf_weight_iterator
            chunks = list(iterator.get_hf_weight_chunks(weights, param_info_buckets=None))
            assert all(each.isnan().all() for each in backups)
            return [pair for chunk in chunks for pair in chunk]

        assert_same(update(), {name: tensor / 2 for name, tensor in expected.items()})
        actor.wake_up()
        actor.train_actor()
        actor.sleep()
        assert_same(update(), expected)

    def nemo_rl():
        class Worker:
            (model,) = qexport.quantize(to_megatron(tiny()), "int4_w4a16")
            megatron_bridge = SimpleNamespace(hf_pretrained=SimpleNamespace(config=config))

            def _iter_params_with_optional_kv_scales(self, kv_scales=None, conversion_tasks=None):
                yield from self.model.named_parameters() if conversion_tasks is None else ()
                yield from {"draft.fc.weight": torch.ones(1), **kv_scales}.items()

        worker = type(
            "Quantized", (run_snippet("NeMo RL", monkeypatch).QuantizedRefit, Worker), {}
        )()
        step(worker.model)
        worker.model.draft_model = draft = torch.nn.Linear(2, 2)  # where NeMo RL hangs it
        scales = {"model.layers.0.self_attn.k_scale": torch.ones(1)}
        found = list(worker._iter_params_with_optional_kv_scales(kv_scales=scales))
        assert_same(found, expected | scales | {"draft.fc.weight": torch.ones(1)})
        assert worker.model.draft_model is draft
        with pytest.raises(ValueError, match="nccl_reshard"):
            next(worker._iter_params_with_optional_kv_scales(conversion_tasks=["some"]))

    run_ranks(1, lambda: (slime(), nemo_rl()))
