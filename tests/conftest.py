import gc
import os
import signal
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import transformer_engine_cpu
from tests.support.cuda import simulator

if "--simulate-gpu" in sys.argv:  # too early for pytest's options: it precedes Triton's import
    simulator.install()

if find_spec("transformer_engine") and not find_spec("transformer_engine_torch"):
    transformer_engine_cpu.install()  # Megatron and ModelOpt look for it as they are imported

import qexport  # noqa: F401  (before any test imports ModelOpt, which torch 2.16 needs)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores Ctrl-C

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="run on simulated CUDA devices")


def pytest_configure(config):
    if config.getoption("--simulate-gpu") and not simulator.installed():
        raise pytest.UsageError("Give --simulate-gpu on the command line itself.")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that is imported


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report their objects as leaks


def pytest_runtest_teardown():
    simulator.finish_everything()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulated") and not simulator.installed():
            item.add_marker(pytest.mark.skip(reason="needs --simulate-gpu"))
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, or --simulate-gpu"))
