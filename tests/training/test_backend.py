import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

import qexport
from qexport.formats import Scheme, codec
from qexport.sources import quantizers
from qexport.training import backend
from qexport.training.loaders.recipes import load_recipe
from tests.support.models import tiny, tokens
from tests.support.numbers import DTYPES, awkward, same_bits

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
LAYOUTS = [
    {"axis": None},
    {"axis": 0},
    {"axis": 1},  # no scheme, so ModelOpt keeps it
    {"axis": 0, "type": "dynamic"},
    {"block_sizes": {-1: None}},
    {"block_sizes": {-1: 32}},
    {"block_sizes": {-1: 128}},
    {"block_sizes": {-1: 128, -2: 128}},
]


def quantizer(**config):
    return TensorQuantizer(QuantizerAttributeConfig(**config))


def served(original, device=CPU, is_weight=True):
    ours = copy.deepcopy(original)
    backend.install(ours, device, is_weight=is_weight)
    return ours


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("bits", [(4, 3), 8, 4], ids=str)
@pytest.mark.parametrize("passes", [True, False])
def test_values_and_gradients_are_modelopts(bits, layout, passes):
    for dtype, shape in zip(DTYPES, [(256, 256), (130, 129), (3, 5, 160)], strict=True):
        weight = awkward(torch.Size(shape[:-1]).numel(), shape[-1], dtype).view(shape)
        theirs = quantizer(num_bits=bits, pass_through_bwd=passes, **layout)
        ours = served(theirs)
        assert ours.backend == "qexport"
        results = []
        for each in (ours, theirs):
            mtq.model_calib.max_calibrate(each, lambda each, stale=weight * 0.75: each(stale))
            inputs = weight.clone().requires_grad_()
            outputs = each(inputs)
            outputs.backward(weight + 9)
            results.append((outputs, inputs.grad))
        assert same_bits(results[0][0], results[1][0])
        assert torch.equal(results[0][1], results[1][1])


@pytest.mark.parametrize("passes", [True, False])
def test_nvfp4_has_a_straight_through_gradient(passes):
    ours = served(quantizer(**NVFP4, pass_through_bwd=passes))
    ours.amax = torch.tensor(6.0)
    inputs = torch.tensor([9.0, 2.4, -0.3, *[0] * 13], requires_grad=True)
    outputs = ours(inputs)
    torch.testing.assert_close(outputs[:3], torch.tensor([6, 2, -0.5]))
    outputs.mul_(2).sum().backward()
    assert inputs.grad[:3].tolist() == [2 * passes, 2, 2]


@pytest.mark.parametrize("device", [CPU, CUDA], ids=str)
@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"num_bits": (4, 3), "type": "dynamic", "block_sizes": {-1: None}}, None),
        ({"num_bits": (4, 3), "block_sizes": {-1: None, "type": "dynamic"}}, None),
        ({"num_bits": 8, "type": "dynamic", "block_sizes": {-1: None}}, None),
        ({"num_bits": (4, 3), "type": "dynamic", "block_sizes": {-1: 128}}, 128),
    ],
)
def test_dynamic_activations_take_any_shape_and_rank(config, size, device):
    ours = served(quantizer(**config), device, is_weight=False)
    assert (ours.backend_extra_args, ours.block_sizes) == ({"group_size": size or 0}, None)
    for shape in [(2, 7, 256), (5, 256), (1, 1, 256), (256,), (2, 3, 2, 200), (0, 256)]:
        inputs = torch.randn(shape).bfloat16()
        # ModelOpt's own quantizer is right on the first shape that it meets.
        fresh = quantizer(num_bits=config["num_bits"], type="dynamic", block_sizes={-1: size})
        assert same_bits(ours(inputs), fresh(inputs.reshape(-1, shape[-1])).reshape(shape))


def test_on_cuda_modelopt_keeps_weights_and_static_activations():
    for config in (NVFP4, {"num_bits": (4, 3)}, {"num_bits": 4, "block_sizes": {-1: 32}}):
        for is_weight in (True, False):
            assert served(quantizer(**config), CUDA, is_weight).backend is None


def test_nan_and_infinity_pass_as_in_modelopt():
    theirs = quantizer(num_bits=(4, 3))
    theirs.amax = torch.tensor(2.0)
    inputs = torch.tensor([torch.nan, torch.inf, *[1.3] * 30])
    torch.testing.assert_close(served(theirs)(inputs), theirs(inputs), equal_nan=True)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_stacked_experts_compute_with_the_backends_weights(experts):
    model, plain = tiny("qwen3_moe"), tiny("qwen3_moe")
    for each in (model, plain):
        each.set_experts_implementation(experts)
    qexport.quantize(model, "nvfp4_experts")
    for layer in plain.model.layers:
        for weight in (*layer.mlp.experts.gate_up_proj.data, *layer.mlp.experts.down_proj.data):
            weight.copy_(codec.fold(weight, Scheme("nvfp4", (1, 16)), None))
    for each in (model, plain):
        each(tokens(), labels=tokens()).loss.backward()
    assert model.config._experts_implementation == experts
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    with torch.no_grad():
        assert torch.equal(model(tokens()).logits, plain(tokens()).logits)


@pytest.mark.parametrize("recipe", ["fp8", "int4_w4a16"])
def test_a_whole_model_computes_what_modelopt_alone_does(recipe):
    ours = qexport.quantize(tiny("deepseek_v3"), recipe, calibration=tokens())
    config = {"quant_cfg": load_recipe(recipe).rules, "algorithm": "max"}
    theirs = mtq.quantize(tiny("deepseek_v3"), config, lambda model: model(tokens()))
    qexport.recalibrate(theirs)  # shares the amax of fused layers
    assert torch.equal(ours(tokens(seed=1)).logits, theirs(tokens(seed=1)).logits)


@pytest.mark.parametrize("recipe", ["fp8_block", "nvfp4"])
def test_a_compiled_layer_is_one_graph_with_the_same_numbers(recipe):
    model = nn.Sequential(nn.Linear(256, 256, bias=False, dtype=torch.bfloat16))
    qexport.quantize(model, recipe, calibration=lambda model: model(torch.randn(9, 256).bfloat16()))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for shape in [(5, 256), (2, 3, 256)]:
        inputs = torch.randn(shape).bfloat16()
        results = []
        for each in (model, compiled):
            outputs = each(inputs)
            results.append((outputs, *torch.autograd.grad(outputs.sum(), model[0].weight)))
        assert all(map(torch.equal, *results))
        model[0].weight.data *= 0.5
        qexport.recalibrate(model)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", "fp8_block", "int4_w4a16", "nvfp4", "mxfp8"])
def test_a_model_moved_to_a_gpu_computes_as_one_quantized_there(recipe):
    moved = qexport.quantize(tiny(), recipe, calibration=tokens()).cuda()
    native = qexport.quantize(tiny().cuda(), recipe, calibration=tokens())
    native.cuda()  # at any `Module.to`, ModelOpt gives fused integer layers an unused buffer
    native.load_state_dict(moved.state_dict())
    for each in native.modules():
        if isinstance(each, TensorQuantizer) and each.backend is not None:
            assert quantizers.needs_backend(each)
    assert torch.equal(moved(tokens().cuda()).logits, native(tokens().cuda()).logits)
