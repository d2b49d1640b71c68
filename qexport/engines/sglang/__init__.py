"""The trainer's side of an unmodified SGLang server."""
