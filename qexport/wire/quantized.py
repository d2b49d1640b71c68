"""A maker's quantized checkpoint: which layers it packs, how, and in which tensors."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qexport.errors import InputError, UnsupportedError
from qexport.formats import FORMATS, Scheme
from qexport.formats.dtypes import COMPUTE_DTYPES, dtype_name
from qexport.layouts import PACKED
from qexport.layouts.base import FP8_TENSOR, Method, Role
from qexport.layouts.declared import declares_kv_cache
from qexport.wire import quantized_config, quantized_files
from qexport.wire.quantized_config import SUPPORTED
from qexport.wire.quantized_files import CONFIG_FILE, StoredTensor, TensorReader

CheckpointName = str | os.PathLike[str]

# What makers call each tensor, after the layer's name. GPT-OSS's have no dot.
_ENDINGS: dict[Role, tuple[str, ...]] = {
    "codes": (".weight_packed", ".weight", "_blocks"),
    "scales": (".weight_scale_inv", ".weight_scale", ".scale", "_scales"),
    "global_scale": (".weight_scale_2", ".weight_global_scale"),
    "shape": (".weight_shape",),
    "input_scale": (".input_scale", ".input_global_scale", ".activation_scale"),
}
_REFUSED = (".weight_g_idx", ".pre_quant_scale")
_KV_SCALE = re.compile(r"(.*?)(?:\.[kv]_proj)?\.([kv])_scale")
_NO_VALUES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8, torch.int8, torch.int32)
_EXPONENTS = torch.float8_e8m0fnu


class ReleasedLayer(NamedTuple):
    """One quantized weight.

    Attributes:
        module: Its name without `.weight`.
        shape: Rows and columns. A stack of experts has the rows of all.
        tensors: The name of each of its tensors.
    """

    module: str
    method: Method
    shape: tuple[int, int]
    tensors: dict[Role, str]


@dataclass(frozen=True)
class QuantizedCheckpoint:
    """It holds no tensor.

    Attributes:
        name: As the user gave it.
        dtype: What an engine that starts from it computes in, if its config says.
        layers: By the name that the weight has when it is not quantized.
        kv_scales: The tensor for each `<attention>.k_bmm_quantizer`, and for `v`.
    """

    name: str
    folder: Path
    config: dict[str, Any]
    quantization: dict[str, Any]
    layout: str
    dtype: torch.dtype | None
    tensors: dict[str, StoredTensor]
    layers: dict[str, ReleasedLayer]
    has_kv_cache: bool
    kv_scales: dict[str, str]

    def __repr__(self) -> str:
        return f"<QuantizedCheckpoint {self.name!r}>"

    def weight_names(self) -> set[str]:
        """The names that its tensors have when none is quantized."""
        packed = {name for layer in self.layers.values() for name in layer.tensors.values()}
        return self.tensors.keys() - packed - set(self.kv_scales.values()) | self.layers.keys()

    def reader(self) -> TensorReader:
        return TensorReader(self.folder, self.tensors)

    def scale_reader(self) -> Callable[[str], Tensor]:
        """It gives a copy, in fp32 or 16 bits, and refuses what is no scale."""
        read = self.reader()

        def scales(name: str) -> Tensor:
            found = read(name)
            if found.element_size() == 1:
                found = found.view(_EXPONENTS) if found.dtype == torch.uint8 else found
                found = found.to(torch.bfloat16)
            if not (found.isfinite() & (found >= 0)).all():
                raise InputError(
                    f"{self.name}: {name} holds a negative number, NaN or infinity, and qexport"
                    " takes no such scale. If the file is damaged, download it again."
                )
            return found.clone()

        return scales

    def activation_amax(self) -> dict[str, Tensor]:
        """For each of `activation_scales`."""
        read = self.scale_reader()
        return {
            quantizer: self._amax(read(name), scheme, quantizer not in self.kv_scales)
            for quantizer, name, scheme in self.activation_scales()
        }

    def _amax(self, scale: Tensor, scheme: Scheme, is_input: bool) -> Tensor:
        """The 0-d fp32 amax that gives a stored scale back, or comes nearest to that."""
        number, scale = FORMATS[scheme.format], scale.reshape(())
        inverted = is_input and PACKED[self.layout].input_field(scheme).inverted
        guess = (number.span / scale.double() if inverted else scale.double() * number.span).float()
        steps = torch.tensor([0, 1, -1, 2, -2], dtype=torch.int32, device="cpu")
        near = (guess.view(torch.int32) + steps).view(torch.float32)
        near = near.nan_to_num(0.0)  # the neighbours of 0
        again = number.tensor_scale(near)
        exact = (again.reciprocal() if inverted else again).to(scale.dtype) == scale
        return near[exact.int().argmax()].clone()

    def activation_scales(self) -> Iterator[tuple[str, str, Scheme]]:
        """Each quantizer of activations that has a scale: its name, the tensor and the scheme."""
        for layer in self.layers.values():
            if (name := layer.tensors.get("input_scale")) and layer.method.inputs:
                yield f"{layer.module}.input_quantizer", name, layer.method.inputs
        yield from ((quantizer, name, FP8_TENSOR) for quantizer, name in self.kv_scales.items())


def open_checkpoint(checkpoint: CheckpointName | QuantizedCheckpoint) -> QuantizedCheckpoint:
    """Read the config and the shards' headers of a folder, or of a name on the hub."""
    if isinstance(checkpoint, QuantizedCheckpoint):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not (name := os.fspath(checkpoint)):
        raise InputError(f"A checkpoint is a folder or a name on the hub, not {checkpoint!r:.80}.")
    folder = quantized_files.find_folder(name).resolve()
    config = quantized_files.read_json(folder / CONFIG_FILE)
    with _reading_config(name):
        quantization = quantized_config.quantization_of(name, folder, config)
        layout = quantized_config.layout_of(name, quantization)
        find = quantized_config.method_finder(name, layout, quantization)
        has_cache, dtype = declares_kv_cache(quantization) is not None, _dtype(config)
    tensors = quantized_files.read_headers(folder)
    layers = {}
    for module, names in _packed_modules(name, tensors):
        with _reading_config(name):
            method = find(module, tensors[names["scales"]].dtype == _EXPONENTS)
        layer = _checked(name, layout, module, method, names, tensors)
        layers[module if names["codes"].endswith("_blocks") else f"{module}.weight"] = layer
    if not layers and not has_cache:
        raise UnsupportedError(
            f"{name} has a quantization_config, and holds no packed weight with its scales."
            " Give a checkpoint that was saved compressed."
        )
    matches = filter(None, map(_KV_SCALE.fullmatch, tensors if has_cache else ()))
    kv_scales = {f"{it[1]}.{it[2]}_bmm_quantizer": it[0] for it in matches}
    for scale in kv_scales.values():
        _require(name, scale, tensors[scale], 1, COMPUTE_DTYPES)
    return QuantizedCheckpoint(
        name, folder, config, quantization, layout, dtype, tensors, layers, has_cache, kv_scales
    )


@contextlib.contextmanager
def _reading_config(name: str) -> Iterator[None]:
    """A file may hold a value of any type under any key."""
    try:
        yield
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{name}: its quantization config is damaged ({type(error).__name__}: {error})."
            " Download or copy the checkpoint again."
        ) from None


def _dtype(config: dict[str, Any]) -> torch.dtype | None:
    """Engines do not compute in fp32 by default, whatever a config says."""
    sections = (config, config.get("text_config") or {})
    stated = next(filter(None, (it.get("dtype") or it.get("torch_dtype") for it in sections)), None)
    return next((each for each in COMPUTE_DTYPES if dtype_name(each) == stated), None)


def _packed_modules(
    name: str, tensors: dict[str, StoredTensor]
) -> Iterator[tuple[str, dict[Role, str]]]:
    for key, tensor in tensors.items():
        ending = next(filter(key.endswith, _ENDINGS["codes"]), None)
        if ending is None or tensor.dtype not in _NO_VALUES:
            continue
        module, names = key.removesuffix(ending), dict[Role, str]()
        for role, endings in _ENDINGS.items():
            if found := next((module + it for it in endings if module + it in tensors), None):
                names[role] = found
        if "scales" not in names:
            raise InputError(f"{name} is damaged: {key} is {tensor}, and has no scales.")
        if other := next((module + it for it in _REFUSED if module + it in tensors), None):
            raise UnsupportedError(f"{name} has {other}, which changes its inputs. {SUPPORTED}")
        yield module, names


def _checked(
    name: str,
    layout: str,
    module: str,
    method: Method,
    names: dict[Role, str],
    tensors: dict[str, StoredTensor],
) -> ReleasedLayer:
    number, codes = FORMATS[method.weight.format], tensors[names["codes"]]
    stacked = names["codes"].endswith("_blocks")
    if len(codes.shape) != (4 if stacked else 2) or codes.dtype != number.code_dtype:
        raise UnsupportedError(
            f"{name}: {names['codes']} is {codes}, which is no matrix of {method.weight} as the"
            f' layout "{layout}" holds one. {SUPPORTED}'
        )
    rows = math.prod(codes.shape[: 2 if stacked else 1])
    cols = math.prod(codes.shape[2 if stacked else 1 :]) * number.codes_per_element
    floats = (*COMPUTE_DTYPES, *([_EXPONENTS] if number.scale_fmt else []))
    grid = math.prod(method.weight.grid(rows, cols))
    needed: dict[Role, tuple[int, tuple[torch.dtype, ...]]] = {
        "scales": (grid, (number.scale_dtype,) if number.scale_dtype else floats)
    }
    if number.has_global_scale:
        needed["global_scale"] = 1, (torch.float32,)
    if method.inputs is not None and not method.inputs.dynamic:
        needed["input_scale"] = 1, COMPUTE_DTYPES
    if "shape" in names:
        needed["shape"] = 2, (torch.int32, torch.int64)
    for role, (count, dtypes) in needed.items():
        if role not in names:
            raise InputError(
                f"{name} is damaged: {module} has {method}, and lacks its {role.replace('_', ' ')}."
            )
        _require(name, names[role], tensors[names[role]], count, dtypes)
    kept = {role: key for role, key in names.items() if role == "codes" or role in needed}
    return ReleasedLayer(module, method, (rows, cols), kept)


def _require(
    name: str, key: str, tensor: StoredTensor, count: int, dtypes: tuple[torch.dtype, ...]
) -> None:
    if math.prod(tensor.shape) != count or tensor.dtype not in dtypes:
        raise InputError(
            f"{name}: {key} is {tensor}, and by the quantization_config it is {count:,} of"
            f" {' or '.join(map(dtype_name, dtypes))}. Check that both are from one release."
        )
