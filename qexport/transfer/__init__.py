"""Buckets, and the way they take from an export to an engine."""
