"""Compares the logits that an export is served with, and those of Megatron's own forward pass."""

import json
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch.distributed as dist
import transformers

import qexport
from tests.support.megatron import run
from tests.support.models import tokens

INT4 = {
    "quant_cfg": [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": 4, "block_sizes": {-1: 32}}},
        {"quantizer_name": "*output_layer*", "enable": False},
        {"quantizer_name": "*embedding*", "enable": False},
        {"quantizer_name": "*conv1d*", "enable": False},
        {"quantizer_name": "*mtp.*", "enable": False},
    ],
    "algorithm": "max",
}
IDS = tokens(2, 24)


def by_modelopt(chunks, config=INT4):
    """Quantized without qexport."""
    loop = None if config is INT4 else lambda _: run(chunks, IDS)
    (chunk,) = chunks
    return [mtq.quantize(chunk, config, loop).eval()]


def trained_logits(chunks):
    """On every rank."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, run(chunks, IDS))
    return next(it for it in gathered if it is not None)


def engine_for(export, load=qexport.LocalEngine):
    """On rank 0, from the saved export."""
    with tempfile.TemporaryDirectory() as folder:
        saved = export.save(Path(folder) / "export")
        return None if dist.get_rank() else load(saved)


def served_logits(export, local=False):
    """By Transformers alone, or by a `LocalEngine`. Rank 0 gets them."""
    model = engine_for(export, (lambda it: qexport.LocalEngine(it).model) if local else _load)
    return None if model is None else model(IDS).logits.detach()


def _load(folder):
    fields = json.loads((folder / "config.json").read_text())
    if fields["model_type"] == "mimo":  # its own class is Qwen2's with MTP layers
        (folder / "config.json").write_text(json.dumps(fields | {"model_type": "qwen2"}))
    kind = getattr(transformers, fields["architectures"][0], transformers.AutoModelForCausalLM)
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):  # engines use the config's, and Transformers 1e-6
            module.variance_epsilon = model.config.rms_norm_eps
    return model


def error(served, trained):
    trained = trained[..., : served.shape[-1]]
    return float((served - trained).norm() / trained.norm())


def assert_serves(chunks, layout="folded", **options):
    """Returns the export, whose folded weights give the trainer's logits."""
    export = qexport.export_for_rollout(chunks, keep_attrs=True, layout=layout, **options)
    trained = trained_logits(chunks)
    served = served_logits(export, local=layout != "folded" or bool(export.plan.activations))
    if served is not None:
        # The last bit of a sum can round an activation the other way, which moves the logits of
        # that one sequence by some 3e-3.
        errors = list(map(error, served, trained))
        assert all(it < (1e-2 if export.plan.activations else 2e-5) for it in errors), errors
        assert min(errors) < 2e-5, errors
    return export
