"""Turns what the trainer's ranks hold into one plan, and refuses what cannot work."""
