"""A bridge for the families that qexport does not know itself. slime's actor holds none."""

from typing import Any

from qexport.errors import UnsupportedError
from qexport.sources.megatron.families import FAMILIES


def bridge_for(model_type: str, checkpoint: str) -> Any:
    """Megatron-Bridge's `AutoBridge`, or `None` for a family that needs none."""
    if model_type in FAMILIES:
        return None
    cause = f"qexport knows Megatron's names for {', '.join(FAMILIES)}, and not for {model_type}."
    try:
        from megatron.bridge import AutoBridge
    except ImportError as error:
        raise UnsupportedError(
            f"{cause} Megatron-Bridge could supply them, but cannot be imported ({error}). On every"
            " trainer's node, install the release of megatron-bridge, 0.5 or later, that goes with"
            " its Megatron-Core."
        ) from error
    try:
        # slime has already run this checkpoint's code, to read its config.
        return AutoBridge.from_hf_pretrained(checkpoint, trust_remote_code=True)
    except ValueError as error:
        raise UnsupportedError(
            f"{cause} Megatron-Bridge refuses {checkpoint} too. Install a release that has this"
            f" family, or train another. It says: {error}"
        ) from error
