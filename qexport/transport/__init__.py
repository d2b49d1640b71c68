"""Moves bytes between processes. It knows no plan."""
