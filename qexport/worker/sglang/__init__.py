"""The plugin that runs in SGLang's workers. Importing this file loads neither torch nor SGLang."""

import sys

MARK = "qexport"
"""Tells qexport's requests from another client's, which the plugin leaves to SGLang."""


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    # A hook imports its target. A process without the scheduler holds no model, and the launcher
    # has yet to set the variables that those modules read.
    if "sglang.srt.managers.scheduler" in sys.modules:
        from qexport.worker.sglang import hooks

        hooks.register()
