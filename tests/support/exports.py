"""Quantized models, and what their forward passes really use, found without qexport's exporter."""

import contextlib
import copy
import functools
import io

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.nn import TensorQuantizer

import qexport
from tests.support.models import tiny, tokens
from tests.support.numbers import same_bits

PACKED_LAYOUTS = {
    "fp8": ("compressed-tensors", "modelopt", "fp8"),
    "fp8_channel": ("compressed-tensors", "modelopt"),
    "fp8_block": ("compressed-tensors", "modelopt", "fp8"),
    "fp8_block_ue8m0": ("compressed-tensors", "modelopt", "fp8"),
    "int8_w8a8": ("compressed-tensors",),
    "int4_w4a16": ("compressed-tensors",),
    "int4_awq": ("compressed-tensors",),
    "nvfp4": ("compressed-tensors", "modelopt"),
    "nvfp4_w4a16": ("compressed-tensors", "modelopt"),
    "nvfp4_experts": ("compressed-tensors", "modelopt"),
    "mxfp4": ("compressed-tensors",),
    "mxfp8": ("compressed-tensors", "modelopt"),
    "fp8_kv": ("compressed-tensors", "modelopt", "fp8"),
}


def calibrate(model):
    model(input_ids=tokens(4, 32))


def quantized(recipe, family="llama", dtype=torch.bfloat16, **changes):
    return copy.deepcopy(_quantized(recipe, family, dtype, **changes))


@functools.cache
def _quantized(recipe, family, dtype, **changes):
    return qexport.quantize(tiny(family, dtype, **changes), recipe, calibration=calibrate)


def by_modelopt(model, config, *rules):
    """Quantize with ModelOpt alone. `config` names one of its configs, or is a list of rules."""
    if isinstance(config, str):
        config = copy.deepcopy(getattr(mtq, config))
    else:
        config = {
            "quant_cfg": [{"quantizer_name": "*", "enable": False}, *config],
            "algorithm": "max",
        }
    config["quant_cfg"] = [*config["quant_cfg"], *rules]
    with contextlib.redirect_stdout(io.StringIO()):
        return mtq.quantize(model, config, calibrate)


def rule(pattern, **settings):
    return {"quantizer_name": pattern, **({"cfg": settings} if settings else {"enable": False})}


@torch.no_grad()
def trained_weights(model):
    """The output of each linear layer's weight quantizer during a real forward pass."""
    seen, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".weight_quantizer") and module.is_enabled:
            key = name.removesuffix("_quantizer")
            hooks.append(module.register_forward_hook(lambda _, __, y, k=key: seen.update({k: y})))
    model(input_ids=tokens())
    for hook in hooks:
        hook.remove()
    return seen


@torch.no_grad()
def trained_experts(model, names=("gate_proj", "up_proj", "down_proj")):
    """Each expert's projections, through its own quantizer."""
    seen = {}
    for name, module in model.named_modules():
        for e, quantizer in enumerate(getattr(module, "gate_up_proj_weight_quantizers", ())):
            down = module.down_proj_weight_quantizers[e](module.down_proj[e])
            weights = (*quantizer(module.gate_up_proj[e]).chunk(2), down)
            seen |= {f"{name}.{e}.{n}.weight": w for n, w in zip(names, weights, strict=True)}
    return seen


@torch.no_grad()
def logits(model):
    return model(input_ids=tokens(seed=5)).logits.float()


def served(export, folder):
    export.save(folder)
    return qexport.LocalEngine(folder)


def snapshot(model):
    """Everything that an export must leave alone."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    state = {"rng": torch.get_rng_state()}
    for name, tensor in tensors.items():
        state[name] = tensor.detach().clone()
        state[f"{name} is"] = (id(tensor), tensor.data_ptr(), tensor.requires_grad, tensor._version)
        state[f"{name} grad"] = None if tensor.grad is None else tensor.grad.clone()
    for name, module in model.named_modules():
        state[f"{name} module"] = (id(module), module.training)
        if isinstance(module, TensorQuantizer):
            state[f"{name} flags"] = repr(sorted(module.get_modelopt_state(True).items()))
    return state


def differences(before, after):
    def same(a, b):
        return same_bits(a, b) if torch.is_tensor(a) and torch.is_tensor(b) else a == b

    keys = before.keys() | after.keys()
    return sorted(
        k for k in keys if k not in before or k not in after or not same(before[k], after[k])
    )


class Recorder:
    """A sender that keeps a copy of all it gets, and can be made to fail or stall."""

    def __init__(self, on_send=lambda bucket: None):
        self.calls, self.tensors, self.on_send = [], {}, on_send

    def begin(self, plan, version):
        self.calls.append("begin")
        self.tensors = {}

    def send(self, bucket):
        self.calls.append("send")
        self.on_send(bucket)
        self.tensors |= {name: tensor.clone() for name, tensor in bucket.tensors()}

    def commit(self):
        self.calls.append("commit")

    def abort(self, error):
        self.calls.append("abort")
