"""The command line."""

import io
import sys

from . import commands
from .commands import app

__all__ = ["app", "main"]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that its encoding lacks is escaped, as on stderr
        sys.stdout.reconfigure(errors="backslashreplace")
    commands.main()
