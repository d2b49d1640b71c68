"""Fused CPU kernels, compiled by Numba."""
