"""The embedded engine: a Transformers model in the trainer's process."""
