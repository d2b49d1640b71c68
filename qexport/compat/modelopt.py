"""ModelOpt 0.44 to 0.49, behind the behaviour of 0.49."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from modelopt.torch.quantization import config, extensions, mode, nn, tensor_quant, utils
from modelopt.torch.quantization.plugins import huggingface
from torch import Tensor
from torch import nn as torch_nn

from qexport.compat.releases import release, warn_if_untested

warn_if_untested("torch", "modelopt", "transformers", "peft", "megatron.core")
RELEASE = release("modelopt")

StaticBlockScaleQuantizer = (
    nn.StaticBlockScaleQuantizer if RELEASE >= (0, 46) else nn.NVFP4StaticQuantizer
)

CALIBRATES_UNREACHED_WEIGHTS = RELEASE >= (0, 49)
"""Whether every algorithm gives an amax to the weights of an expert that got no token."""

KERNEL_HAS_SCALE_FLOOR = RELEASE < (0, 48)
"""Whether the Triton kernel for NVFP4 takes a block scale under 1e-5 as 1, and so gives zeros."""

DROPS_SMALL_NVFP4_BLOCKS = KERNEL_HAS_SCALE_FLOOR and hasattr(
    tensor_quant.triton_kernel, "fp4_fake_quant_block"
)
"""Whether this machine's GPU gets that kernel, as it does from compute capability 8.9."""

_ATTRIBUTES = config.QuantizerAttributeConfig.model_fields
_COMMENTS = ("effective_bits",)
"""Settings that only a search for formats reads, and that releases before 0.46 refuse."""


def has_cuda_extension(for_integers: bool) -> bool:
    """Whether the extension for integers, or for FP8, is built. The first call builds it."""
    load = extensions.get_cuda_ext if for_integers else extensions.get_cuda_ext_fp8
    if not hasattr(load, "extension"):
        with contextlib.redirect_stdout(io.StringIO()):
            load()
    return load() is not None


def has_nvfp4_triton_kernel() -> bool:
    """Whether a GPU rounds NVFP4 in Triton, as from compute capability 8.9, or by the extension."""
    kernels = tensor_quant.triton_kernel
    built = kernels.IS_AVAILABLE and hasattr(kernels, "fp4_fake_quant_block")
    return built and not tensor_quant.DISABLE_TRITON_KERNEL


def mx_extension_failure() -> str | None:
    """Why the extension for microscaled formats is missing, if it is. The first call builds it."""
    if getattr(extensions.get_cuda_ext_mx, "extension", None) is not None:
        return None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            loaded = extensions.get_cuda_ext_mx(raise_if_failed=True)
    except RuntimeError as error:
        lines = str(error).splitlines()
        # A build's whole log comes first, and the compiler's complaint is inside it.
        told = (line for line in lines[1:] if re.search("error|not found", line))
        return next(told, lines[0]).strip().rstrip(".")[:300]
    return "an earlier build failed" if loaded is None else None


def calibration_device(quantizer: Any) -> torch.device | None:
    """Where max calibration ran. Its result is no buffer, and so stays when the model moves."""
    amax = getattr(quantizer._calibrator, "_calib_amax", None)
    return amax.device if isinstance(amax, Tensor) else None


def unquantized_rows(linear: torch_nn.Module) -> range:
    """The output rows that a layer computes without its quantizers: a gated delta net's gates."""
    rows = vars(linear).get("_modelopt_unquantized_output_rows")
    return range(0) if rows is None else range(rows.start, rows.stop)


def keys_of(schema: Any) -> list[str]:
    """The keys of a config class. In 0.44 a rule is a `TypedDict`."""
    return list(getattr(schema, "model_fields", None) or schema.__annotations__)


def readable(value: Any) -> Any:
    """A config without the settings that change no number and that this release lacks."""
    if isinstance(value, dict):
        return {
            key: readable(each)
            for key, each in value.items()
            if key not in _COMMENTS or key in _ATTRIBUTES
        }
    return [readable(each) for each in value] if isinstance(value, list) else value


def applicable(rules: list[Any]) -> list[Any]:
    """Without the rules that disable a torch layer to which this release gives no quantizer."""

    def idle(rule: Any) -> bool:
        name = rule.get("parent_class") or ""
        is_layer = name.startswith("nn.") and hasattr(torch_nn, name.removeprefix("nn."))
        return is_layer and not rule["enable"] and name not in nn.QuantModuleRegistry

    return [rule for rule in rules if not idle(rule)]


def calibration_algorithms() -> list[str]:
    """The names that a recipe's `algorithm` may give."""
    return [
        name.removesuffix("_calibrate")
        for name in mode.CalibrateModeRegistry._name2descriptor
        if name.endswith("_calibrate") and not name.startswith("_")
    ]


def current_recipe_name(name: str) -> str:
    """Where ModelOpt has moved one of its recipes, as from `huggingface/` to `model_type/`."""
    loader = sys.modules.get("modelopt.torch.opt.config_loader")  # 0.44 has none
    alias = getattr(loader, "_alias_builtin_recipe_prefix", None)
    return name if alias is None else alias(name)


def usual_exclusions() -> list[Any]:
    """The rules with which ModelOpt's own configs end."""
    return config._default_disabled_quantizer_cfg


def layerwise(step: dict[str, Any]) -> dict[str, Any]:
    """An algorithm's options for calibrating layer by layer. Up to 0.45 they are one flag."""
    options = step.get("layerwise") or {}
    return {"enable": True} if options is True else dict(options)


def attribute_config(quantizer: Any) -> dict[str, Any]:
    """A quantizer's settings as they are now, under the names that a recipe gives them."""
    state = quantizer.get_modelopt_state(properties_only=True)
    found = {key.removeprefix("_"): value for key, value in state.items()}
    found |= {"enable": not found["disabled"], "type": "dynamic" if found["dynamic"] else "static"}
    return {key: value for key, value in found.items() if key in _ATTRIBUTES}


def consumed_block_sizes(quantizer: Any) -> dict[Any, Any] | None:
    """The `block_sizes` without a size that the first forward pass turned into an axis."""
    if RELEASE >= (0, 49):
        return quantizer.__dict__.get("_consumed_block_sizes")
    # Only the axis is left. That of `{-1: None}` is a tuple of every axis but the last.
    axis = quantizer._axis
    by_rows = isinstance(axis, tuple) and axis == tuple(range(len(axis)))
    return {-1: None} if by_rows and quantizer._dynamic and not quantizer._block_sizes else None


def is_nvfp4_static(quantizer: Any) -> bool:
    if RELEASE >= (0, 45):
        return quantizer.is_nvfp4_static
    blocks = quantizer.block_sizes if quantizer.is_static_block_quant else {}
    return quantizer.num_bits == (2, 1) and blocks.get("scale_bits") == (4, 3)


def has_constant_amax(quantizer: Any) -> bool:
    return quantizer._use_constant_amax or getattr(quantizer, "_constant_amax", None) is not None


def module_names(model: torch_nn.Module) -> Any:
    """What `reading_weights` needs, which is slow to make."""
    return utils.module_name_maps(model) if RELEASE >= (0, 48) else dict(model.named_modules())


def reading_weights(
    module: torch_nn.Module, model: torch_nn.Module, names: Any
) -> contextlib.AbstractContextManager[None]:
    """Bring in the weights of a module that Accelerate has offloaded."""
    options = {"writeback": False} if RELEASE >= (0, 46) else {}
    return utils.enable_weight_access_and_writeback(module, model, names, **options)


def run_experts_as_if_quantized(model: torch_nn.Module) -> None:
    """Up to 0.48 a quantized model runs its experts one by one, which sums in another order."""
    if RELEASE < (0, 49):
        huggingface.force_eager_experts_impl_on_the_fly(model)


def enable_transformers_checkpointing() -> None:
    """ModelOpt's own switch also patches peft, which then cannot resume a quantized model."""
    from modelopt.torch.opt.plugins import huggingface as checkpointing

    patches = checkpointing._LIBRARY_CLASSES_FOR_PATCHING["transformers"]
    for owner, methods in zip(*patches, strict=True):
        checkpointing.patch_pretrained_methods(owner, methods)


def _expert_weights(experts: Any) -> Iterator[tuple[Tensor, Any]]:
    for name in ("gate_up_proj", "down_proj"):
        yield from zip(
            getattr(experts, name), getattr(experts, f"{name}_weight_quantizers"), strict=True
        )


def _transposed_weights(experts: Any) -> Iterator[tuple[Tensor, Any]]:
    for name in ("gate_up_proj", "down_proj"):
        yield getattr(experts, name).mT, getattr(experts, f"{name}_weight_quantizer")


@contextlib.contextmanager
def _replace_function(
    package: Any, name: str, new_func: Any, og_func_cache_name: str | None = None
) -> Iterator[None]:
    """ModelOpt's own, made to clean up after an exception too."""
    replaced = _REPLACE_FUNCTION(package, name, new_func, og_func_cache_name)
    replaced.__enter__()
    try:
        yield
    finally:
        replaced.__exit__(None, None, None)


_REPLACE_FUNCTION = utils.replace_function
if RELEASE < (0, 49):
    # Activation checkpointing ends a recomputation by raising. That would leave one layer's
    # quantizers in `F.linear`, for every model of the process.
    for _name, _module in list(sys.modules.items()):
        if _name.startswith("modelopt.") and "replace_function" in getattr(_module, "__dict__", ()):
            vars(_module)["replace_function"] = _replace_function


def _ending_cleanly(quantize_weight: Any) -> Any:
    """That exception also leaves GPT-OSS's experts quantizing, and caching, whatever reads them.

    The next pass would multiply by that cache, which has no adapter in it and no later step.
    """

    @contextlib.contextmanager
    def mended(experts: Any) -> Iterator[None]:
        try:
            with quantize_weight(experts):
                yield
        finally:
            experts._enable_weight_quantization = experts._down_proj_mul = False

    return mended


for _wrapper in set(nn.QuantModuleRegistry._registry.values()):
    if _wrapper.__name__ == "_QuantGptOssExperts":
        _wrapper.quantize_weight = _ending_cleanly(_wrapper.quantize_weight)

if RELEASE < (0, 45):
    # The method that stacked experts inherit raises, or measures them along the wrong axis.
    huggingface._QuantFusedExperts.iter_weights_for_calibration = _expert_weights
    huggingface._QuantGptOssExperts.iter_weights_for_calibration = _transposed_weights
    huggingface._QuantLlama4TextExperts.iter_weights_for_calibration = _transposed_weights

# Up to 0.45, ModelOpt registers vLLM's `FusedMoE` as a layer. It is a function since vLLM 0.24,
# which makes every look-up in the registry raise, and so no model could be quantized beside it.
for _entry in [each for each in nn.QuantModuleRegistry._registry if not isinstance(each, type)]:
    del nn.QuantModuleRegistry._registry[_entry], nn.QuantModuleRegistry._key_registry[_entry]


MODELOPT = "modelopt."
QUANTIZER_MODULES = (nn.TensorQuantizer.__module__,)
"""Where quantizers run, and the kernel that stands in for those of a stack of experts."""
CALIBRATION_MODULES = frozenset(
    f"modelopt.torch.quantization.{name}" for name in ("model_quant", "model_calib", "algorithms")
)


def held_by_layer(module: torch_nn.Module, name: str) -> list[Tensor]:
    """The tensors behind a layer's attribute, before ModelOpt quantizes them on their way out."""
    state = vars(module)
    manager = state.get("_dm_attribute_manager")
    found = state["_parameters"].get(name), state.get(name), getattr(manager, "_da", {}).get(name)
    return [each for each in found if isinstance(each, Tensor)]
