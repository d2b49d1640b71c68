"""Export fake-quantized weights from an RL trainer to an inference engine, exactly and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from qexport.compat.torchscript import keep_modelopt_importable

if TYPE_CHECKING:
    from qexport.engines.connect import connect
    from qexport.engines.connection import Connection
    from qexport.engines.local.checkpoint import load_dequantized
    from qexport.engines.local.engine import LocalEngine
    from qexport.errors import (
        BadValueError,
        InputError,
        QExportError,
        TransferError,
        UnsupportedError,
    )
    from qexport.export.export import Export
    from qexport.export.for_rollout import export_for_rollout
    from qexport.export.verification import Verification
    from qexport.mismatch.find import find_mismatch
    from qexport.mismatch.report import Mismatch
    from qexport.mismatch.rollouts import Rollouts
    from qexport.mismatch.sampling import sample
    from qexport.training.backend import register_backend
    from qexport.training.fold import fold_weights, folded
    from qexport.training.quantize import quantize, recalibrate
    from qexport.versions.directory import VersionDirectory
    from qexport.versions.history import list_versions, rebuild_version
    from qexport.versions.pruning import prune_versions
    from qexport.wire.bucket import Bucket
    from qexport.wire.plan import Plan
    from qexport.wire.sender import Held, Receipt, Report, Sender
    from qexport.worker.receiver import Receiver

__all__ = [
    "BadValueError",
    "Bucket",
    "Connection",
    "Export",
    "Held",
    "InputError",
    "LocalEngine",
    "Mismatch",
    "Plan",
    "QExportError",
    "Receipt",
    "Receiver",
    "Report",
    "Rollouts",
    "Sender",
    "TransferError",
    "UnsupportedError",
    "Verification",
    "VersionDirectory",
    "connect",
    "export_for_rollout",
    "find_mismatch",
    "fold_weights",
    "folded",
    "list_versions",
    "load_dequantized",
    "prune_versions",
    "quantize",
    "rebuild_version",
    "recalibrate",
    "register_backend",
    "sample",
]

# Names load on first use: an engine's process has no ModelOpt, and the command line starts fast.
_NAMES = {
    "versions.directory": ("VersionDirectory",),
    "versions.history": ("list_versions", "rebuild_version"),
    "versions.pruning": ("prune_versions",),
    "engines.connect": ("connect",),
    "engines.local.checkpoint": ("load_dequantized",),
    "engines.local.engine": ("LocalEngine",),
    "errors": ("BadValueError", "InputError", "QExportError", "TransferError", "UnsupportedError"),
    "export.export": ("Export",),
    "export.for_rollout": ("export_for_rollout",),
    "mismatch.find": ("find_mismatch",),
    "mismatch.report": ("Mismatch",),
    "mismatch.rollouts": ("Rollouts",),
    "mismatch.sampling": ("sample",),
    "wire.plan": ("Plan",),
    "training.backend": ("register_backend",),
    "training.fold": ("fold_weights", "folded"),
    "training.quantize": ("quantize", "recalibrate"),
    "wire.bucket": ("Bucket",),
    "worker.receiver": ("Receiver",),
    "wire.sender": ("Held", "Receipt", "Report", "Sender"),
    "engines.connection": ("Connection",),
    "export.verification": ("Verification",),
}

keep_modelopt_importable()


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
