"""The `lit-rlhf` command. `command` defines its subcommands, and `parser` reads its options and configs."""

import sys
from pathlib import Path

from lit_rlhf._patches.console import quiet_console
from lit_rlhf._patches.imports import importable
from lit_rlhf.cli.command import CLI
from lit_rlhf.cli.mistakes import explain
from lit_rlhf.core.text import for_display

__all__ = ["CLI", "main"]


def main(args: list[str] | None = None) -> None:
    """Run the command. A user's mistake ends it with one message, and any other error with its traceback."""
    try:
        # A config may name classes in the working folder, as it could under `python -m`.
        with quiet_console(), importable(Path.cwd()):
            CLI(args)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        sys.exit(f"lit-rlhf: error: {for_display(message)}")
