"""Comparisons that the tests of sharded exports share."""

import copy
import tempfile

import modelopt.torch.quantization as mtq
import torch
import transformers
from safetensors.torch import save_file

import qexport
from tests.support.models import tokens

LAYOUTS = {
    "fp8": ("modelopt", "fp8"),
    "fp8_channel": ("compressed-tensors",),
    "fp8_block": ("fp8",),
    "int4_w4a16": ("compressed-tensors",),
    "nvfp4": ("modelopt",),
    "mxfp4": ("compressed-tensors",),
}
"""The packed layouts to try for each recipe."""


def recipes_for(ranks):
    """Fewer for many ranks, which are slow on two cores. Every layout is still among them."""
    return list(LAYOUTS) if ranks < 3 else ["fp8_block", "int4_w4a16", "nvfp4"]


def weight_only(**settings):
    """An `mtq` config for the weights of the attention and the MLPs."""
    rules = [{"quantizer_name": "*", "enable": False}]
    rules.append({"quantizer_name": "*weight_quantizer*", "cfg": settings.pop("stages", settings)})
    rules += [
        {"quantizer_name": f"*{name}*", "enable": False}
        for name in ("lm_head", "output_layer", "embed")
    ]
    return {"quant_cfg": rules, "algorithm": "max"}


def with_recipe(model, recipe, loop=None):
    """Quantize, and pin the amax of activations, since two trainers round it differently."""
    if isinstance(recipe, str):
        qexport.quantize(model, recipe, calibration=loop or [tokens()])
    else:
        for chunk in model if isinstance(model, list) else [model]:
            mtq.quantize(chunk, copy.deepcopy(recipe))
    for chunk in model if isinstance(model, list) else [model]:
        for name, buffer in chunk.named_buffers():
            if name.endswith("input_quantizer._amax"):
                buffer.fill_(3 + (".down_proj" in name or "linear_fc2" in name))
    return model


def exports(model, layouts=(), **options):
    """The tensors and the config, folded and in each packed layout."""
    found = {}
    for layout in ("folded", *layouts):
        export = qexport.export_for_rollout(model, layout=layout, **options)
        found[layout] = dict(export), export.config
    return found


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def assert_same_tensors(found, expected):
    assert list(found) == list(expected), set(found) ^ set(expected) or "another order"
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        # ModelOpt stores the amax of a lone block without axes.
        assert found[name].shape == tensor.shape or tensor.numel() == 1, name
        assert torch.equal(raw(found[name]), raw(tensor)), name


def assert_same_exports(model, expected, **options):
    """`expected` is what `exports` gave in one process. The last layout is verified too."""
    for layout, (tensors, config) in expected.items():
        export = qexport.export_for_rollout(model, layout=layout, **options)
        assert_same_tensors(dict(export), tensors)
        assert export.config == config
    report = export.verify()
    assert report.ok, str(report)


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=tokens()).logits.float()


def served(export):
    """A plain Transformers model with the weights of a folded export."""
    config = transformers.AutoConfig.for_model(**export.config)
    kind = getattr(transformers, config.architectures[0])
    state = {name: tensor for name, tensor in export if "_quantizer" not in name}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(state, f"{folder}/model.safetensors", {"format": "pt"})
        return kind.from_pretrained(folder, config=config, dtype=config.dtype)


def assert_serves_what_it_computes(model):
    """For a recipe that leaves activations alone: the export has the forward pass's weights."""
    export = qexport.export_for_rollout(model)
    assert export.plan.schemes
    assert torch.equal(logits_of(served(export)), logits_of(model))


def amax_of(model):
    """Every static amax, under its name in the model without FSDP1's wrappers."""
    return {
        name.replace("_fsdp_wrapped_module.", "").removeprefix("module."): buffer.float().clone()
        for name, buffer in model.named_buffers()
        if name.endswith("._amax")
    }


class Recorder:
    """A sender that keeps what it gets. `hooks` run before a call: `begin`, `send 2`, `commit`."""

    def __init__(self, **hooks):
        self.hooks, self.calls, self.tensors, self.version = hooks, [], {}, None

    def begin(self, plan, version):
        self._called("begin")
        self.tensors, self._coming, self._buckets = {}, version, 0

    def send(self, bucket):
        self._buckets += 1
        self._called(f"send{self._buckets}")
        self.tensors |= {name: view.clone() for name, view in bucket.tensors()}

    def commit(self):
        self._called("commit")
        self.version = self._coming

    def abort(self, error):
        self._called("abort")

    def _called(self, name):
        self.calls.append(name)
        self.hooks.pop(name, lambda: None)()
