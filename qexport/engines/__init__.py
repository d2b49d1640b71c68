"""What takes an export: the embedded engine, and clients of inference servers."""
