"""`sglang.launch_server`, with the one kernel that ModelOpt's FP8 layers lack on a CPU.

It is the quantizer of their inputs. Their matmul is torch's own, and the workers are forked.
"""

import runpy

import torch
from sglang.srt.layers.quantization import fp8_utils


def static_quant_fp8(values, scale, repeat_scale=False):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


fp8_utils.static_quant_fp8 = static_quant_fp8
runpy.run_module("sglang.launch_server", run_name="__main__")
