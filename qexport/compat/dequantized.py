"""What Transformers leaves on a model that it has loaded dequantized."""

from typing import Any


def forget_dequantizing(model: Any) -> None:
    """Drop the rules of such a load, as Transformers 5.27 does itself.

    5.9 keeps them and runs them backwards to save, which fails or gives wrong names.
    """
    rules = vars(model).get("_weight_conversions") or ()
    steps = (step for rule in rules for step in getattr(rule, "operations", None) or ())
    if any(type(step).__name__.endswith("Dequantize") for step in steps):
        del vars(model)["_weight_conversions"]
