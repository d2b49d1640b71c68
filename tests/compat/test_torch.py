import subprocess
import sys

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qexport
from tests.support.models import tiny
from tests.support.ranks import run_ranks


@pytest.mark.skipif(
    "param_dtype_override_fn" not in MixedPrecisionPolicy.__dataclass_fields__,
    reason="this torch gives all the parameters of a group one dtype",
)
def test_a_parameter_that_fsdp2_leaves_in_fp32_is_not_rounded():
    model = tiny(dtype=torch.float32, num_hidden_layers=1)
    kept, rounded = model.model.norm.weight, model.model.layers[0].input_layernorm.weight

    def work():
        policy = MixedPrecisionPolicy(
            torch.bfloat16, param_dtype_override_fn=lambda it: it.dtype if it is kept else None
        )
        return dict(qexport.export_for_rollout(fully_shard(model, mp_policy=policy)))

    tensors = run_ranks(2, work)[0]
    assert torch.equal(tensors["model.norm.weight"], kept)
    assert torch.equal(tensors["model.layers.0.input_layernorm.weight"], rounded.bfloat16())


def test_modelopt_is_imported_on_a_torch_without_torchscript():
    code = """
import torch, qexport
vars(torch.jit).pop("script", None)
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.config import QuantizerAttributeConfig as Config
values = torch.tensor([0.5, 2.0], requires_grad=True)
TensorQuantizer(Config(pass_through_bwd=False), amax=1.0)(values).sum().backward()
assert values.grad.tolist() == [1, 0]
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
