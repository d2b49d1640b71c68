"""The trainer's side of SGLang, given answers that no server on a CPU gives."""

import contextlib
import functools
import subprocess
import sys

import modelopt.torch.quantization as mtq
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

import qexport
from qexport import UnsupportedError
from qexport.engines.base import Settings
from qexport.engines.http import RefusedError
from qexport.engines.outgoing import Transports
from qexport.engines.replica import Replica
from qexport.engines.sglang import plugin, processes
from qexport.engines.sglang.routes import SGLang
from qexport.transport.deadline import Deadline
from qexport.worker.sglang.handshake import Greeting, PackedKernel, WorkerState
from tests.support.exports import by_modelopt, calibrate, quantized, rule
from tests.support.models import tiny

BLACKWELL, HOPPER = {"attention_backend": "trtllm_mha"}, {"attention_backend": "fa3"}


def greeting(*other_stages, **state):
    return Greeting(stages=[WorkerState(**state), *other_stages]).model_dump_json()


@functools.cache
def plan(recipe, layout):
    model = quantized(recipe, "qwen3", num_key_value_heads=4)
    return qexport.export_for_rollout(model, layout=layout).plan


class Scripted:
    """A server that keeps the state of an update session, and notes the requests."""

    def __init__(self, plan, greetings=(None,), **info):
        self.info = {
            "model_path": "",
            "model_type": plan.config["model_type"],
            "tp_size": 1,
            **info,
        }
        self.greetings, self.routes, self.in_session = greetings, [], False

    def get(self, route):
        return self.info

    def post(self, route, body=None, **query):
        self.routes.append(route)
        if route == "/begin_weight_update":
            if self.in_session:
                raise RefusedError("a weight-update session is already open", 400)
            self.in_session = True
        elif route == "/plugin_weight_update":
            raise RefusedError("no such handler", 400)
        elif route == "/end_weight_update":
            self.in_session = False
        return {"ranks": [{"checksums": {"qexport": it} if it else {}} for it in self.greetings]}

    def is_on_this_host(self):
        return False


def checked(plan, server, directory=None, transport="http"):
    settings = Settings(transport="directory" if directory else transport)
    transports = Transports(torch.device("cpu"), directory)
    routes = SGLang("http://127.0.0.1:1", settings, transports, Deadline(10))
    routes._server = server
    replica = Replica(routes)
    try:
        replica.begin(plan, 1, staged=False, hashed=False)
    finally:
        routes.release()
    return replica


@pytest.mark.parametrize(
    ("greetings", "cause"),
    [
        ([None], "It lacks qexport's plugin. Install"),
        ([greeting(), None], "Only 1 of its 2 workers"),
        ([greeting(None)], "Only 1 of its 2 workers"),
        ([greeting(), '{"protocol": 2}'], "has protocol 2, and this qexport reads 1. Install"),
        ([greeting(), greeting(problem="it broke")], "since it broke"),
    ],
)
def test_the_plugin_is_used_only_if_every_worker_has_a_working_one(greetings, cause):
    packed, folded = plan("int4_w4a16", "compressed-tensors"), plan("int4_w4a16", "folded")
    with pytest.raises(UnsupportedError, match=cause):
        checked(packed, Scripted(packed, greetings))
    assert checked(folded, Scripted(folded, greetings)).notes[1:] == []
    checked(packed, Scripted(packed, [greeting(WorkerState()), greeting(WorkerState())]))


def test_a_server_without_the_handshakes_route_has_no_plugin():
    class Older:
        def post(self, route, body):
            raise RefusedError("Not Found", 404)

    assert "lacks qexport's plugin" in plugin.ask(Older()).why_absent


def test_without_the_plugin_a_session_that_loaded_nothing_is_left_for_the_next():
    nvfp4 = plan("nvfp4", "modelopt")
    server = Scripted(nvfp4, **BLACKWELL)
    for _ in range(2):
        replica = checked(nvfp4, server)
        replica.open()
        assert "untouched" in replica.recover()
        assert server.routes[-1] == "/continue_generation"
    assert "/end_weight_update" not in server.routes
    checked(nvfp4, server).commit(None)
    assert server.routes.count("/end_weight_update") == 1


def test_experts_that_a_session_has_reshaped_are_not_called_untouched():
    int4 = rule("*experts*weight_quantizer*", num_bits=4, block_sizes={-1: 32})
    model = by_modelopt(tiny("qwen3_moe"), [int4])
    experts = qexport.export_for_rollout(model, layout="compressed-tensors").plan
    replica = checked(experts, server := Scripted(experts, **HOPPER))
    replica.open()
    assert "left paused" in replica.recover()
    assert "/continue_generation" not in server.routes


def test_ending_another_clients_session_is_not_called_untouched():
    nvfp4 = plan("nvfp4", "modelopt")
    replica = checked(nvfp4, server := Scripted(nvfp4, [greeting()]))
    server.in_session = True
    replica.open()
    assert "left paused" in replica.recover()


def test_a_draft_is_kept_from_the_route_that_has_no_selector(tmp_path):
    folded, eagle = plan("int4_w4a16", "folded"), {"speculative_algorithm": "EAGLE3"}
    with pytest.raises(UnsupportedError, match=r"draft model too.*without `directory`"):
        checked(folded, Scripted(folded, **eagle), tmp_path)
    for greetings, directory in (([greeting()], tmp_path), ([None], None)):
        notes = checked(folded, Scripted(folded, greetings, **eagle), directory).notes
        assert "draft model was not updated" in notes[-1]


def test_block_fp8_without_the_plugin_is_judged_by_what_is_known(monkeypatch):
    blocks = plan("fp8_block", "fp8")
    assert "GPU and kernels are not known" in checked(blocks, Scripted(blocks)).notes[-1]
    assert "inferred" in checked(blocks, Scripted(blocks, **HOPPER)).notes[-1]
    server = Scripted(blocks, **BLACKWELL)
    with pytest.raises(UnsupportedError, match=r"fp8_block_ue8m0.*--fp8-gemm-backend triton"):
        checked(blocks, server)
    monkeypatch.setattr(server, "is_on_this_host", lambda: True)
    monkeypatch.setattr(processes, "find", lambda: ["scheduler"])
    monkeypatch.setattr(processes, "environment", lambda _: {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"})
    assert "inferred" in checked(blocks, server).notes[-1]


def test_pipeline_stages_get_no_memory_that_is_written_again(monkeypatch):
    folded = plan("int4_w4a16", "folded")
    monkeypatch.setattr(Scripted, "is_on_this_host", lambda _: True)
    monkeypatch.setattr(processes, "find", lambda: ["scheduler"])
    monkeypatch.setattr(processes, "sees_our_gpus", lambda _: True)
    for stages, expected in ((1, "shared-memory"), (2, "http")):
        replica = checked(folded, Scripted(folded, pp_size=stages), transport="auto")
        assert replica.routes.transport_name == expected
    with pytest.raises(UnsupportedError, match="Use one of: http"):
        checked(folded, Scripted(folded, pp_size=2), transport="shared-memory")


def notes(model):
    packed = qexport.export_for_rollout(model, layout="compressed-tensors").plan
    return " ".join(checked(packed, Scripted(packed, [greeting()])).notes)


def test_mlas_skipped_activation_quantizer_is_noted():
    fp8 = [
        rule("*proj*weight_quantizer*", num_bits=(4, 3), axis=0),
        rule("*proj*input_quantizer*", num_bits=(4, 3), type="dynamic", block_sizes={-1: None}),
    ]
    assert "'*kv_b_proj*', enable: false" in notes(by_modelopt(tiny("deepseek_v3"), fp8))
    assert "kv_b_proj" not in notes(by_modelopt(tiny("deepseek_v3"), [*fp8, rule("*kv_b_proj*")]))


class SeparateExperts(torch.nn.ModuleList):
    """As in models that bring their own code."""

    def forward(self, hidden, chosen, weights):
        shares = ((weights * (chosen == it)).sum(-1, keepdim=True) for it in range(len(self)))
        return sum(expert(hidden) * share for expert, share in zip(self, shares, strict=True))


def test_experts_with_an_input_scale_each_are_noted():
    assert "largest" not in notes(quantized("fp8", "qwen3_moe"))
    model = tiny("qwen3_moe")
    config = model.config
    # ModelOpt registers the block's class for good, so it must not be the one that others use.
    block = type("SeparateMoeBlock", (type(model.model.layers[0].mlp),), {})
    for layer in model.model.layers:
        layer.mlp.__class__ = block
        experts = (Qwen3MoeMLP(config, 128) for _ in range(config.num_experts))
        layer.mlp.experts = SeparateExperts(experts).to(model.dtype)
    qexport.quantize(model, "fp8", calibration=calibrate)
    assert "largest static input scale" in notes(model)


def kernel(codes, **changes):
    flags = dict.fromkeys(PackedKernel.model_fields.keys() - {"method", "codes"}, False)
    return PackedKernel(method="Method", codes=codes, **flags | changes)


def test_each_format_of_a_mixed_recipe_needs_its_kernel():
    model = quantized("nvfp4")
    mtq.disable_quantizer(model, "*self_attn*input_quantizer")
    mixed = qexport.export_for_rollout(model, layout="compressed-tensors").plan
    marlin = {"attention": kernel("uint8")}
    with pytest.raises(UnsupportedError, match=r"mlp.* leaves its activations unquantized"):
        plugin.check(mixed, [WorkerState(kernels=marlin)])
    both = marlin | {"mlp": kernel("uint8", quantizes_inputs=True)}
    assert plugin.check(mixed, [WorkerState(kernels=both)]) == []


def test_one_dynamic_scale_for_the_batch_is_refused():
    fp8 = [
        rule("*proj*weight_quantizer*", num_bits=(4, 3), axis=0),
        rule("*proj*input_quantizer*", num_bits=(4, 3), axis=None, type="dynamic"),
    ]
    packed = qexport.export_for_rollout(by_modelopt(tiny(), fp8), layout="compressed-tensors").plan
    worker = WorkerState(kernels={"qkv_proj": kernel("float8_e4m3fn", quantizes_inputs=True)})
    with pytest.raises(UnsupportedError, match="each token its own scale"):
        plugin.check(packed, [worker])


@pytest.mark.parametrize(
    ("recipe", "plain", "cause"),
    [("fp8", "", "input scale"), ("fp8_channel", "*shared*", "format"), ("fp8_channel", "", None)],
)
def test_a_shared_expert_is_fused_only_with_its_like(recipe, plain, cause):
    model = quantized(recipe, "deepseek_v3")
    mtq.disable_quantizer(model, plain)
    packed = qexport.export_for_rollout(model, layout="compressed-tensors").plan
    assert plugin.check(packed, [WorkerState()]) == []
    refused = pytest.raises(UnsupportedError, match=f"{cause}.*--disable-shared-experts-fusion")
    with refused if cause else contextlib.nullcontext():
        plugin.check(packed, [WorkerState(fuses_shared_expert=True)])


def test_a_quantized_cache_can_be_accepted():
    model, workers = tiny(), [WorkerState(kv_cache_dtype="fp8_e4m3")]
    with pytest.raises(UnsupportedError, match=r"qexport_unchecked = \['kv_cache_dtype'\]"):
        plugin.check(qexport.export_for_rollout(model).plan, workers)
    model.config.qexport_unchecked = ["kv_cache_dtype"]
    assert plugin.check(qexport.export_for_rollout(model).plan, workers) == []


def test_the_entry_point_imports_nothing_in_a_process_without_a_model():
    code = "import sys, qexport.worker.sglang as it; it.register(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
