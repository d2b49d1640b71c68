"""The check for a framework that fuses the LM head into its log-probs."""

from qexport.errors import UnsupportedError
from qexport.wire.plan import Plan


def require_unquantized_head(plan: Plan, setting: str) -> None:
    """`setting` turns the fusion on. The plan is the same on every stage, so all ranks raise."""
    if any("lm_head." in name for name in (*plan.schemes, *plan.activations)):
        raise UnsupportedError(
            "The fused log-probs multiply by the head's weight without its quantizers. Set"
            f" {setting}=False, or choose a recipe that leaves lm_head alone."
        )
