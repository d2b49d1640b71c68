import os

import pytest

from tests.sharded.conftest import deepspeed

__all__ = ["deepspeed"]


@pytest.fixture
def unpatched_peft(monkeypatch):
    """The command line's tests switch on ModelOpt's own checkpointing, for the whole process."""
    from peft import PeftModel

    for name, method in getattr(PeftModel, "_modelopt_cache", {}).items():
        monkeypatch.setattr(PeftModel, name, method)


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its state in the process and in the environment."""
    from accelerate.state import AcceleratorState

    monkeypatch.setattr(os, "environ", {**os.environ, "TRL_EXPERIMENTAL_SILENCE": "1"})
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
