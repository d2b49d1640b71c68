"""The trainer's side of vLLM."""

from qexport.worker.vllm import register

__all__ = ["register"]  # installed entry points name it here
