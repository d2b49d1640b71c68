import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import transformer_engine_cpu

if find_spec("transformer_engine") and not find_spec("transformer_engine_torch"):
    transformer_engine_cpu.install()  # Megatron and ModelOpt look for it as they are imported

import qexport  # noqa: F401  (before any test imports ModelOpt, which torch 2.16 needs)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
