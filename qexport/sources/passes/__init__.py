"""What the trainer's forward passes do with the weights that have quantizers."""
