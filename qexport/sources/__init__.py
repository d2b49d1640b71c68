"""A trainer's model, read as logical weights with their quantizer state."""
