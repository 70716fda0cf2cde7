"""Rewriting of a scan's tables after its verdicts change, either at once or while someone is listening."""

import logging
import subprocess
import sys
import threading
import time
from pathlib import Path

from ..common.logging import log
from ..errors import UserError, first_line
from ..scan.store import open_store
from ..scan.tables import write_tables

QUIET_S = 5.0  # the tables are written after this long without a new verdict
REST_FACTOR = 10  # wait this many times as long as a write took, so a large scan is locked 10% of the time at most
RETRY_S = 30.0


def update_tables(scan: Path) -> None:
    with open_store(scan, exclusive=True) as store:
        write_tables(store, store.read_settings(), only_if_changed=True)


def try_to_update_tables(scan: Path) -> None:
    """Update the scan's tables, and only warn on failure, because the verdicts are already stored."""
    try:
        update_tables(scan)
    except (UserError, OSError) as error:
        log.warning(f"the verdicts are stored, but are not in the tables until `fieldmark tables {scan}` runs. {error}")


class TableRefresher:
    """A scheduler that rewrites the tables during pauses in listening. Whatever writes them must hold `lock`."""

    def __init__(self, scan: Path, revision: int) -> None:
        self.scan = scan
        self.lock = threading.Lock()
        self.problem = ""
        self._wanted = revision
        self._written = 0  # a page that was killed may have left the tables out of date
        self._warnings: set[str] = set()
        self._not_before = 0.0
        self._due = time.monotonic() + QUIET_S

    @property
    def is_behind(self) -> bool:
        return self._written != self._wanted

    def note_revision(self, revision: int) -> None:
        """Record the verdicts' latest revision, and postpone the next write if it is a new one."""
        if revision > self._wanted:
            self._wanted = revision
            self._due = time.monotonic() + QUIET_S

    def write_if_due(self) -> None:
        if self.is_behind and time.monotonic() >= max(self._due, self._not_before):
            self.write()

    def write(self) -> None:
        """Rewrite the tables in a subprocess, because millions of rows would stall the server in this one."""
        with self.lock:
            revision = self._wanted
            began = time.monotonic()
            command = [sys.executable, "-P", "-m", __name__, str(self.scan.absolute())]
            process = subprocess.run(command, capture_output=True, text=True, errors="replace")
            lines = process.stderr.strip().splitlines()
            for line in lines:
                if line.startswith("Warning: ") and line not in self._warnings:
                    self._warnings.add(line)
                    log.warning(line.removeprefix("Warning: "))
            if process.returncode:
                self.problem = lines[-1] if lines else "The tables could not be written."
                self._not_before = time.monotonic() + RETRY_S
            else:
                self.problem = ""
                self._written = revision
                self._not_before = time.monotonic() + REST_FACTOR * (time.monotonic() - began)

    def finish(self) -> None:
        """Wait for any write in progress, then update the tables if they are still out of date."""
        if self.is_behind or self.lock.locked():
            log.info("The verdicts are stored. Bringing the tables up to date")
        with self.lock:
            if self.is_behind:
                try_to_update_tables(self.scan)


if __name__ == "__main__":
    log.setLevel(logging.WARNING)
    try:
        update_tables(Path(sys.argv[1]))
    except (UserError, OSError) as failure:
        sys.exit(first_line(failure))
