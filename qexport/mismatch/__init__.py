"""Finds out how far, where and why an engine disagrees with its trainer."""
