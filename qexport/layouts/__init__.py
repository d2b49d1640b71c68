"""Packed layouts: an engine's names, shapes and config for codes and scales."""

from qexport.layouts.base import Layout
from qexport.layouts.compressed_tensors import CompressedTensorsLayout
from qexport.layouts.fp8 import Fp8Layout
from qexport.layouts.modelopt import ModelOptLayout
from qexport.layouts.mxfp4 import Mxfp4Layout

FOLDED = "folded"
PACKED: dict[str, Layout] = {
    each.name: each
    for each in (CompressedTensorsLayout(), ModelOptLayout(), Fp8Layout(), Mxfp4Layout())
}
LAYOUTS = (FOLDED, *PACKED)
