"""The trainer's side of an SGLang server."""
