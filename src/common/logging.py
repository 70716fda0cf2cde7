"""Where messages and progress go: the terminal, and a run's log file while it trains."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm


def _encodable(text: str, stream: TextIO) -> str:
    """With escapes for what the stream cannot hold, as output that is redirected on Windows is in a code page."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        write = tqdm.write if sys.stderr.isatty() else print
        write(_encodable(self.format(record), stream), file=stream)
        stream.flush()


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(_encodable(str(self), sys.stderr), file=sys.stderr, flush=True)


log = logging.getLogger("fieldmark")
log.setLevel(logging.INFO)
log.propagate = False
log.addHandler(_AboveProgressBars())
log.handlers[0].setFormatter(_Plain())


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, mode="a", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Plain())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def progress(items: Any = None, *, what: str, unit: str, total: int | None = None, **options: Any) -> Any:
    """A progress bar on a terminal. In a file or a notebook, a line now and then."""
    options |= {"desc": what, "unit": unit, "total": total, "leave": False, "disable": log.level > logging.INFO}
    if sys.stderr.isatty():
        return tqdm(items, **options)
    return _Lines(items, **{"delay": 30, "mininterval": 30, "maxinterval": 60, **options})


def hours_bar(what: str) -> Any:
    """For hours of audio, whose total is an estimate that the caller keeps up to date."""
    layout = "{desc}: {n:,.2f} of about {total:,.2f} hours of audio |{bar}| {elapsed} gone, {remaining} left"
    return progress(what=what, unit="h", total=1, bar_format=layout, miniters=0, smoothing=0.05)
