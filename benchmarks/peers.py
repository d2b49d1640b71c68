"""Other exporters. Each gives a function that packs a list of linear layers, or `None`.

They get every advantage: the amax is found beforehand where the peer allows it, and nothing is
copied into a bucket afterwards.
"""

import contextlib
import importlib.util

import torch

COMPRESSED_TENSORS = {
    "fp8": "FP8",
    "fp8_channel": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "int8_w8a8": "W8A8",
    "int4_w4a16": "W4A16",
    "nvfp4_w4a16": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "mxfp8": "MXFP8A16",
}


def linear_layers(model):
    """The quantized matrices of a model. Each expert's becomes a layer that shares its memory."""
    layers = [m for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)]
    for experts in (m for m in model.modules() if hasattr(m, "down_proj_weight_quantizers")):
        for name in ("gate_up_proj", "down_proj"):
            quantizers = getattr(experts, f"{name}_weight_quantizers")
            for weight, quantizer in zip(getattr(experts, name).data, quantizers, strict=True):
                layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
                layer.weight, layer.weight_quantizer = torch.nn.Parameter(weight), quantizer
                layer.input_quantizer = getattr(experts, f"{name}_input_quantizer")
                layers.append(layer)
    return layers


@contextlib.contextmanager
def stock_quantizers(layers):
    """ModelOpt's exporter refuses a quantizer that has a backend."""
    quantizers = [q for layer in layers for q in (layer.weight_quantizer, layer.input_quantizer)]
    backends = [quantizer.backend for quantizer in quantizers]
    for quantizer in quantizers:
        quantizer.backend = None
    try:
        yield
    finally:
        for quantizer, backend in zip(quantizers, backends, strict=True):
            quantizer.backend = backend


def modelopt(recipe, layers, folded):
    from modelopt.torch.export import quantized_weight_export as exporter

    def fold():
        with stock_quantizers(layers):
            for layer in layers:
                layer.weight_quantizer(layer.weight)

    def pack():
        with stock_quantizers(layers):
            for layer in layers:
                state = exporter.capture_quantized_weight_export_state(layer, cpu=False)
                exporter.export_quantized_weight_tensors(layer.weight, state, torch.bfloat16)

    if folded:
        needs_cuda = recipe.startswith(("nvfp4", "mx"))
        return None if needs_cuda and not layers[0].weight.is_cuda else fold
    return None if recipe.startswith("int") else pack


def compressed_tensors(recipe, layers, folded):
    if importlib.util.find_spec("compressed_tensors") is None:
        return None
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(COMPRESSED_TENSORS[recipe], ["Linear"])
    arguments = scheme.weights
    if recipe == "int4_w4a16":
        arguments.group_size = 32
    compressor = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme).value
    )

    def state_of(weight):
        rows, cols = weight.shape
        height, width = arguments.block_structure or (1, arguments.group_size or cols)
        amax = weight.view(rows // height, height, cols // width, width).abs().amax((1, 3))
        amax = amax.max().reshape(1) if recipe == "fp8" else amax
        top = generate_gparam(-amax.max(), amax.max()) if recipe.startswith("nvfp4") else None
        scale, _ = calculate_qparams(-amax, amax, arguments, global_scale=top)
        state = {"weight": weight, "weight_scale": scale}
        return state if top is None else state | {"weight_global_scale": top}

    states = [state_of(layer.weight.data) for layer in layers]

    def run():
        for state in states:
            if folded:
                top = state.get("weight_global_scale")
                fake_quantize(
                    state["weight"], state["weight_scale"], None, arguments, global_scale=top
                )
            else:
                compressor.compress(state, scheme)

    return run


def torchao(recipe, layers, folded):
    if importlib.util.find_spec("torchao") is None or recipe == "int4_w4a16":
        return None  # its packed INT4 needs a GPU library
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization import Float8Tensor, Int8Tensor, PerBlock, PerRow, PerTensor

    def mx(element):
        return lambda w: MXTensor.to_mx(w, element, 32, ScaleCalculationMode.RCEIL)

    pack = {
        "fp8": lambda w: Float8Tensor.from_hp(w, granularity=PerTensor()),
        "fp8_channel": lambda w: Float8Tensor.from_hp(w, granularity=PerRow()),
        "fp8_block": lambda w: Float8Tensor.from_hp(w, granularity=PerBlock([128, 128])),
        "int8_w8a8": lambda w: Int8Tensor.from_hp(w, PerRow()),
        "nvfp4_w4a16": NVFP4Tensor.to_nvfp4,
        "mxfp4": mx(torch.float4_e2m1fn_x2),
        "mxfp8": mx(torch.float8_e4m3fn),
    }[recipe]

    def run():
        for layer in layers:
            packed = pack(layer.weight.data)
            if folded:
                packed.dequantize(torch.bfloat16)

    return run


PEERS = {"ModelOpt": modelopt, "compressed-tensors": compressed_tensors, "torchao": torchao}
