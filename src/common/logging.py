"""The package's logger and progress bars. Messages go to the terminal, and during training also to the run's log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm


def _encodable(text: str, stream: TextIO) -> str:
    """Escape the characters that `stream` cannot encode. On Windows, redirected output uses a legacy code page."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        write = tqdm.write if sys.stderr.isatty() else print
        write(_encodable(self.format(record), stream), file=stream)
        stream.flush()


class _LineByLineProgress(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(_encodable(str(self), sys.stderr), file=sys.stderr, flush=True)


log = logging.getLogger("fieldmark")
log.setLevel(logging.INFO)
log.propagate = False
log.addHandler(_ConsoleHandler())
log.handlers[0].setFormatter(_PlainFormatter())


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Append log messages to the file `path` as well, for the duration of the block."""
    handler = logging.FileHandler(path, mode="a", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_PlainFormatter())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def progress(items: Any = None, *, what: str, unit: str, total: int | None = None, **options: Any) -> Any:
    """Return a progress bar. In a file or a notebook, it prints an occasional line instead of redrawing itself."""
    options |= {"desc": what, "unit": unit, "total": total, "leave": False, "disable": log.level > logging.INFO}
    if sys.stderr.isatty():
        return tqdm(items, **options)
    return _LineByLineProgress(items, **{"delay": 30, "mininterval": 30, "maxinterval": 60, **options})


def hours_bar(what: str) -> Any:
    """Return a progress bar that counts hours of audio. The caller keeps its estimated total up to date."""
    layout = "{desc}: {n:,.2f} of about {total:,.2f} hours of audio |{bar}| {elapsed} elapsed, {remaining} left"
    return progress(what=what, unit="h", total=1, bar_format=layout, miniters=0, smoothing=0.05)
