"""Quantizing a model, keeping its amax fresh, and folding it."""
