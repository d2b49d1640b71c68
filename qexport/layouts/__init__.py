"""Packed layouts: an engine's names, shapes and config for codes and scales."""

from qexport.layouts.base import Layout
from qexport.layouts.compressed_tensors import CompressedTensors
from qexport.layouts.fp8 import Fp8
from qexport.layouts.modelopt import ModelOpt

FOLDED = "folded"
PACKED: dict[str, Layout] = {each.name: each for each in (CompressedTensors(), ModelOpt(), Fp8())}
LAYOUTS = (FOLDED, *PACKED)
