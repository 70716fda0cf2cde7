"""Make each file operation of a job fail in turn."""

import io
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

OPERATIONS = [(os, name) for name in ("rename", "replace", "mkdir", "rmdir", "unlink", "fsync")] + [(io, "open")]
FAULTS = ("error", "ctrl-c", "ctrl-c just after", "kill")


class Killed(BaseException):
    """No file operation works after it, so no handler can tidy up."""


@contextmanager
def failing_at(step, fault):
    """Yields a list that is not empty once the fault has struck."""
    struck = []
    calls = []

    def failing(operation):
        def call(*arguments, **options):
            calls.append(operation)
            if fault == "kill" and len(calls) > step:
                struck.append(step)
                raise Killed
            if len(calls) != step + 1:
                return operation(*arguments, **options)
            struck.append(step)
            if fault == "ctrl-c just after" and operation.__name__ != "open":
                operation(*arguments, **options)
            raise PermissionError(13, "In use") if fault == "error" else KeyboardInterrupt

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in OPERATIONS:
            patch.setattr(module, name, failing(getattr(module, name)))
        try:
            yield struck
        except BaseException:
            if not struck:
                raise


def visible_files(folder):
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    shown = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return {path.as_posix(): Path(folder, path).read_bytes() for path in shown}
