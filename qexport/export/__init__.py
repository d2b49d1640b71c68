"""Runs in the trainer: reads its weights, encodes them, and sends them."""
