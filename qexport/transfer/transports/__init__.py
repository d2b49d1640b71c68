"""Ways to get a bucket's bytes from the trainer to an engine's workers."""
