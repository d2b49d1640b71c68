"""What runs in the engine's process. It needs torch and small libraries only."""
