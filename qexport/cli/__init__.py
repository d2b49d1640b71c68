"""The `qexport` command. Nothing heavy is imported until a command runs."""

import sys
from collections.abc import Sequence

import typer

from qexport.cli.commands import app
from qexport.errors import safe_to_show


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if it was refused or failed, or 2 if it was mistyped."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return app(arguments, prog_name="qexport", standalone_mode=False) or 0
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        message = " ".join(getattr(error, "format_message", error.__str__)().split())
        print(f"qexport: {safe_to_show(message, 2000)} Try --help.", file=sys.stderr)
        return 2
