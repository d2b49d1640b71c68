"""Quantized rollouts and quantization-aware training with TRL's `GRPOTrainer`."""

from qexport.integrations.trl.checkpoints import enable_checkpointing
from qexport.integrations.trl.rollouts import EngineRollouts

__all__ = ["EngineRollouts", "enable_checkpointing"]
