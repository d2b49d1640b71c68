"""What every SGLang process would import on its own."""

import importlib

for module in ("entrypoints.http_server", "managers.scheduler", "managers.tp_worker"):
    importlib.import_module(f"sglang.srt.{module}")
