"""Fused GPU kernels, compiled by Triton."""
