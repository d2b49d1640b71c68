"""Models of the Transformers library."""
