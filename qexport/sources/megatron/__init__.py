"""Megatron-Core's `GPTModel`, at any parallelism."""
