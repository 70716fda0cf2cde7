"""Make a scan's tables follow its verdicts."""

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

QUIET_S = 5.0  # without a verdict, before the tables are written
REST_FACTOR = 10  # so a large scan is locked for a tenth of the time at most
RETRY_S = 30.0


def update_tables(scan: Path) -> None:
    with open_store(scan, exclusive=True) as store:
        write_tables(store, store.read_settings(), only_if_changed=True)


def try_to_update_tables(scan: Path) -> None:
    """The verdicts are safe whatever happens here, so a failure is only a warning."""
    try:
        update_tables(scan)
    except (UserError, OSError) as error:
        log.warning(f"the verdicts are stored, but are not in the tables until `fieldmark tables {scan}` runs. {error}")


class Follower:
    """Writes the tables during a pause in the listening. `turn` is held by whatever writes them."""

    def __init__(self, scan: Path, revision: int) -> None:
        self.scan = scan
        self.turn = threading.Lock()
        self.problem = ""
        self._wanted = revision
        self._written = 0  # a page that was killed may have left the tables behind
        self._warnings: set[str] = set()
        self._not_before = 0.0
        self._due = time.monotonic() + QUIET_S

    @property
    def is_behind(self) -> bool:
        return self._written != self._wanted

    def notice(self, revision: int) -> None:
        if revision > self._wanted:
            self._wanted = revision
            self._due = time.monotonic() + QUIET_S

    def write_if_due(self) -> None:
        if self.is_behind and time.monotonic() >= max(self._due, self._not_before):
            self.write()

    def write(self) -> None:
        """In a process of its own, since millions of rows would keep this one from answering."""
        with self.turn:
            revision = self._wanted
            began = time.monotonic()
            command = [sys.executable, "-P", "-m", __name__, str(self.scan.absolute())]
            ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
            lines = ended.stderr.strip().splitlines()
            for line in lines:
                if line.startswith("Warning: ") and line not in self._warnings:
                    self._warnings.add(line)
                    log.warning(line.removeprefix("Warning: "))
            if ended.returncode:
                self.problem = lines[-1] if lines else "They could not be written."
                self._not_before = time.monotonic() + RETRY_S
            else:
                self.problem = ""
                self._written = revision
                self._not_before = time.monotonic() + REST_FACTOR * (time.monotonic() - began)

    def finish(self) -> None:
        if self.is_behind or self.turn.locked():
            log.info("The verdicts are stored. Bringing the tables up to date")
        with self.turn:
            if self.is_behind:
                try_to_update_tables(self.scan)


if __name__ == "__main__":
    log.setLevel(logging.WARNING)
    try:
        update_tables(Path(sys.argv[1]))
    except (UserError, OSError) as failure:
        sys.exit(first_line(failure))
