"""The control: an INT4 trainer whose unquantized weights go through verl's own transport."""

import os

from verl.utils.device import get_vendor
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

import qexport


@EngineRegistry.register("language_model", "fsdp2", os.environ["VERL_ENGINE_DEVICE"], get_vendor())
class Engine(FSDPEngineWithLMHead):
    def _build_fsdp_module(self, module):
        return qexport.quantize(super()._build_fsdp_module(module), "int4_w4a16")

    def get_per_tensor_param(self, **kwargs):
        qexport.recalibrate(self.module)
        tensors, _ = super().get_per_tensor_param(**kwargs)
        return (each for each in tensors if "_quantizer." not in each[0]), None
