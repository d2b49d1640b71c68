"""`GRPOTrainer` changes its policy and loads a reference, and knows nothing of quantizers."""

import copy
from typing import Any

import modelopt.torch.opt as mto
from modelopt.torch.quantization.nn import QuantModuleRegistry, TensorQuantizer
from torch import nn

from qexport.errors import UnsupportedError
from qexport.sources import lora, quantizers, wrappers
from qexport.sources.training_device import compute_device
from qexport.sources.transformers.config import ROUNDED
from qexport.sources.walk import require_plain_lora
from qexport.training import flattened, sharded
from qexport.training.quiet import quiet

_QUANTIZERS = ("input_quantizer", "weight_quantizer", "output_quantizer")
# ModelOpt's modes that leave the weights, and so the amax that they would get, as they were.
_MEASURING = {"quantize", "max_calibrate", "none_calibrate"}
_FROM_A_FOLDER = (
    "Call enable_checkpointing(), save the model right after `quantize`, and train one that is"
    " loaded from that folder."
)


def quantize_adapters(policy: nn.Module) -> None:
    """Turn `Q(W) + BA` into `Q(W + BA)`, as if LoRA had come before `quantize`."""
    for name, layer in list(policy.named_modules()):
        if not wrappers.is_lora_layer(layer) or hasattr(layer, "weight_quantizer"):
            continue
        base = layer.get_base_layer()
        if lora.adapts_parameter(layer):  # its quantizers stay on the base layer
            if not lora.is_inside_quantizer(layer):
                QuantModuleRegistry.convert(layer)
        elif isinstance(base, nn.Linear) and all(hasattr(base, attr) for attr in _QUANTIZERS):
            require_plain_lora(layer, name, policy)
            QuantModuleRegistry.convert(layer)
            # The base layer keeps its own: with the adapters off, it is the reference.
            for attr in _QUANTIZERS:
                setattr(layer, attr, copy.deepcopy(getattr(base, attr)))


def round_head_on_export(policy: Any) -> None:
    """An engine holds its head in the dtype that it computes in, whatever it is sent."""
    modules = [policy.get_output_embeddings()]
    if policy.config.tie_word_embeddings:
        modules.append(policy.get_input_embeddings())
    for module in modules:
        setattr(wrappers.unwrap(module), ROUNDED, True)


def gather_head_for_backward(policy: Any) -> None:
    """Tell ZeRO-3 that the model reads its head's weight, as TRL's fused log-probs do.

    It notices that only if the weight is not gathered yet. But scoring the rollouts calls the head,
    and teaches it to prefetch that weight.
    """
    for parameter in policy.get_output_embeddings().parameters():
        if hasattr(parameter, "ds_id"):
            from deepspeed.runtime.zero import register_external_parameter

            register_external_parameter(policy, parameter)


def reference_of(trainer: Any) -> Any:
    """The one that TRL loaded from the policy's folder. One that the user put there is theirs.

    So is a maker's checkpoint that Transformers runs packed: it is the policy of step 0 already.
    """
    if trainer.ref_model is None:
        return None
    if getattr(wrappers.unwrap(trainer.ref_model), "is_quantized", False):
        return None
    folders = {wrappers.unwrap(each).name_or_path for each in (trainer.ref_model, trainer.model)}
    return trainer.ref_model if len(folders) == 1 else None


def quantize_reference(reference: nn.Module, policy: nn.Module, resumed: bool) -> None:
    """Give it the policy's quantizers, so that their KL starts at 0. Both may be sharded."""
    if is_quantized(reference) or not is_quantized(policy):
        return
    state = copy.deepcopy(mto.modelopt_state(wrappers.unwrap(policy)))
    searches = [mode for mode, _ in state["modelopt_state_dict"] if mode not in _MEASURING]
    if searches and (resumed or sharded.is_sharded(reference)):
        raise UnsupportedError(
            f"{searches[0]} changed the model that TRL loads the reference from, and a resumed or"
            f" sharded job cannot rebuild it. {_FROM_A_FOLDER}"
        )
    device = compute_device(reference)
    with quiet(), flattened.as_built(reference) as built:
        mto.restore_from_modelopt_state(wrappers.unwrap(built), state)
    # Not the whole model's `state_dict`, for which FSDP1 would gather every weight.
    for own, source in zip(*map(_quantizers, (reference, policy)), strict=True):
        if any(buffer.is_meta for buffer in own.buffers()):
            own.to_empty(device=device)
        own.to(device).load_state_dict(source.state_dict())
    if searches:
        wrappers.unwrap(reference).load_state_dict(wrappers.unwrap(policy).state_dict())
    reference.eval()


def is_quantized(model: nn.Module) -> bool:
    return any(map(quantizers.is_quantizer, model.modules()))


def _quantizers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, TensorQuantizer)]
