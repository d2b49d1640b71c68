"""`GRPOTrainer` changes its policy and loads a reference, and knows nothing of quantizers."""

import copy
from typing import Any

import modelopt.torch.opt as mto
from modelopt.torch.quantization.nn import QuantModuleRegistry
from torch import nn

from qexport.errors import UnsupportedError
from qexport.sources import quantizers, wrappers
from qexport.sources.transformers.config import ROUNDED
from qexport.training.quiet import quiet
from qexport.training.sites import is_adapter

_SLOTS = ("input_quantizer", "weight_quantizer", "output_quantizer")
# ModelOpt's modes that leave the weights, and so the ranges that they would get, as they were.
_MEASURING = {"quantize", "max_calibrate", "none_calibrate"}
_FROM_A_FOLDER = (
    "Call enable_checkpointing(), save the model right after `quantize`, and train one that is"
    " loaded from that folder."
)


def quantize_adapters(policy: nn.Module) -> None:
    """Turn `Q(W) + BA` into `Q(W + BA)`, as if LoRA had come before `quantize`."""
    for name, layer in list(policy.named_modules()):
        if not is_adapter(layer) or hasattr(layer, "weight_quantizer"):
            continue
        base = layer.get_base_layer()
        if isinstance(base, nn.Linear) and all(hasattr(base, slot) for slot in _SLOTS):
            wrappers.live_adapters(layer, name)  # refuses what is no plain LoRA
            QuantModuleRegistry.convert(layer)
            # The base layer keeps its own: with the adapters off, it is the reference.
            for slot in _SLOTS:
                setattr(layer, slot, copy.deepcopy(getattr(base, slot)))


def round_head_on_export(policy: Any) -> None:
    """An engine holds its head in the dtype that it computes in, whatever it is sent."""
    modules = [policy.get_output_embeddings()]
    if policy.config.tie_word_embeddings:
        modules.append(policy.get_input_embeddings())
    for module in modules:
        setattr(wrappers.unwrap(module), ROUNDED, True)


def reference_of(trainer: Any) -> Any:
    """The one that TRL loaded from the policy's folder. One that the user put there is theirs."""
    if trainer.ref_model is None:
        return None
    reference = trainer.accelerator.unwrap_model(trainer.ref_model)
    return reference if reference.name_or_path == trainer.model.name_or_path else None


def quantize_reference(reference: Any, policy: Any, resumed: bool) -> None:
    """Give it the policy's quantizers, so that their KL starts at 0."""
    if is_quantized(reference) or not is_quantized(policy):
        return
    state = copy.deepcopy(mto.modelopt_state(policy))
    searches = [mode for mode, _ in state["modelopt_state_dict"] if mode not in _MEASURING]
    if searches and resumed:
        raise UnsupportedError(
            f"The reference cannot be rebuilt on resuming, since {searches[0]} changed the model"
            f" that TRL loads it from. {_FROM_A_FOLDER}"
        )
    with quiet():
        mto.restore_from_modelopt_state(reference, state)
    values = policy.state_dict()
    wanted = {name: value for name, value in values.items() if searches or "quantizer" in name}
    if lost := reference.load_state_dict(wanted, strict=False).unexpected_keys:
        raise UnsupportedError(
            f"The reference has no {lost[0]}, so it cannot be quantized like the policy."
            f" {_FROM_A_FOLDER}"
        )
    reference.eval()


def is_quantized(model: nn.Module) -> bool:
    return any(map(quantizers.is_quantizer, model.modules()))
