"""Exports for programs that expect what ModelOpt's own exporters write."""

import fnmatch
import json

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export.plugins.vllm_fakequant_hf import export_hf_vllm_fq_checkpoint
from modelopt.torch.export.quant_utils import get_quant_config
from modelopt.torch.quantization.utils import set_quantizer_state_dict
from safetensors.torch import load_file

import qexport
from qexport.cli import main
from tests.support.exports import by_modelopt, logits, quantized, rule, served
from tests.support.models import tiny

FILE = "hf_quant_config.json"
FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
RULES = {
    "mixed": [
        *(rule(f"*self_attn.*{it}_quantizer", **FP8) for it in ("weight", "input")),
        *(rule(f"*mlp.*{it}_quantizer", **NVFP4) for it in ("weight", "input")),
    ],
    "cache": [rule("*[kv]_bmm_quantizer", **FP8)],
}


@pytest.mark.parametrize("recipe", ["fp8", "fp8_kv", "fp8_channel", "nvfp4", "mxfp8", *RULES])
def test_the_quantization_file_says_what_modelopts_says(recipe, tmp_path):
    is_ours = recipe not in RULES
    model = (
        quantized(recipe) if is_ours else qexport.recalibrate(by_modelopt(tiny(), RULES[recipe]))
    )
    qexport.export_for_rollout(model, layout="modelopt").save(tmp_path)
    ours, theirs = json.loads((tmp_path / FILE).read_text()), get_quant_config(model)
    assert ours["producer"]["name"] == theirs["producer"]["name"]
    ours, theirs = ours["quantization"], theirs["quantization"]
    for key in ("quant_algo", "kv_cache_quant_algo", "group_size", "quantized_layers"):
        assert ours.get(key) == (theirs.get(key) or None)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            excluded = any(fnmatch.fnmatch(name, it) for it in ours["exclude_modules"])
            assert excluded != module.weight_quantizer.is_enabled


def test_the_quantization_file_follows_the_export(tmp_path):
    model, folder = quantized("fp8"), tmp_path / "saved"
    export = qexport.export_for_rollout(model, layout="modelopt")
    saved = (export.save(folder) / FILE).read_text()
    export.send(qexport.VersionDirectory(tmp_path / "versions"))
    qexport.rebuild_version(tmp_path / "versions", tmp_path / "rebuilt", 1)
    assert (tmp_path / "rebuilt" / FILE).read_text() == saved
    # vLLM would read the file of the export before, and take the folded weights for packed ones.
    assert not (qexport.export_for_rollout(model).save(folder) / FILE).exists()


@pytest.mark.parametrize("recipe", ["fp8_kv", "nvfp4"])
def test_without_weight_attrs_an_export_is_modelopts_for_fake_quant_servers(recipe, tmp_path):
    model = quantized(recipe)
    export = qexport.export_for_rollout(model, weight_attrs=False)
    export_hf_vllm_fq_checkpoint(quantized(recipe), tmp_path / "theirs")
    state = torch.load(tmp_path / "theirs/vllm_fq_modelopt_state.pth", weights_only=False)
    expected = load_file(tmp_path / "theirs/model.safetensors")
    for quantizer, attributes in state["modelopt_state_weights"].items():
        expected |= {f"{quantizer}.{name}": it for name, it in attributes.items()}
    found = dict(export)
    assert found.keys() == expected.keys()
    assert all(torch.equal(it.float(), expected[name].float()) for name, it in found.items())

    # As those servers do: quantizers of their own, with the weights' switched off.
    server = qexport.quantize(tiny(seed=1), recipe, calibration=lambda it: logits(it))
    mtq.disable_quantizer(server, "*weight_quantizer")
    server.load_state_dict({k: v for k, v in found.items() if "quantizer" not in k}, strict=False)
    amax = {k.removesuffix("._amax"): {"_amax": v} for k, v in found.items() if "quantizer" in k}
    set_quantizer_state_dict(server, amax)
    assert torch.equal(logits(server), logits(model))
    assert torch.equal(logits(served(export, tmp_path / "ours").model), logits(model))
    assert main(["verify", str(tmp_path / "ours")]) == 0
