"""Quantization-aware RL in an unmodified slime job.

python -m qexport.integrations.slime train.py ... --custom-config-path qexport.yaml
"""

import functools


def plug_in() -> None:
    """Have slime make qexport's actor. Call it before importing `create_training_models`."""
    from slime.ray import placement_group

    from qexport.integrations.slime.actor import QuantizedActor

    placement_group.create_training_models = functools.partial(
        placement_group.create_training_models, actor_cls=QuantizedActor
    )
