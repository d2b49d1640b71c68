import importlib

import pytest


@pytest.fixture
def deepspeed(monkeypatch):
    """Imported before the ranks are forked, and without compiling its shared-memory all-reduce."""
    backend = importlib.import_module("deepspeed.comm.torch")
    monkeypatch.setattr(backend, "build_shm_op", lambda: None)
    return importlib.import_module("deepspeed")
