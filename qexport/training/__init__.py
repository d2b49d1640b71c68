"""Quantizing a model, keeping its ranges fresh, and folding it."""
