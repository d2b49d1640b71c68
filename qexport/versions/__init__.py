"""Versions on disk, as snapshots and deltas."""
