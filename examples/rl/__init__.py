"""What the GRPO examples share."""
