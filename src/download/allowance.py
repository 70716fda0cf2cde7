"""Keep under a service's limits. What was used is noted in the user's cache, so it counts across commands."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import ceil, inf

from ..common.logging import log
from ..errors import UserError, first_line, plural
from ..models.cache import cache_folder

HOUR_S = 3600
DAY_S = 24 * HOUR_S
LEDGER = "downloads-1.sqlite"  # the number is the format's version


@dataclass(frozen=True)
class Allowance:
    """So much of `what` in any hour and in any 24 hours."""

    what: str
    per_day: float
    per_hour: float = inf

    def reserve(self, amount: int) -> int:
        """Wait until `amount` fits into the hour, and note it as used. Returns the entry, for `settle`."""
        while True:
            with _ledger() as ledger:
                now = time.time()
                ledger.execute("DELETE FROM used WHERE at <= ?", [now - DAY_S])
                ledger.execute("UPDATE used SET at = ?1 WHERE at > ?1", [now])  # the clock was put back
                rows = ledger.execute("SELECT at, amount FROM used WHERE what = ? ORDER BY at DESC", [self.what])
                used = rows.fetchall()
                if wait_s := _wait_s(used, self.per_day - amount, DAY_S, now):
                    raise UserError(
                        f"The daily limit on {self.what} is reached, and passing it risks a block. What was fetched "
                        f"is kept. The same command resumes in {plural(ceil(wait_s / HOUR_S), 'hour')}."
                    )
                if not (wait_s := _wait_s(used, self.per_hour - amount, HOUR_S, now)):
                    return ledger.execute("INSERT INTO used VALUES (?, ?, ?)", [self.what, now, amount]).lastrowid or 0
            log.info(f"The hourly limit on {self.what} is reached. Waiting {plural(ceil(wait_s / 60), 'minute')}.")
            time.sleep(wait_s)

    def settle(self, entry: int, amount: int) -> None:
        """Replace what was reserved by what was used."""
        with _ledger() as ledger:
            ledger.execute("UPDATE used SET at = ?, amount = ? WHERE rowid = ?", [time.time(), amount, entry])


def _wait_s(newest_first: list[tuple[float, int]], room: float, period_s: float, now: float) -> float:
    """Until what was used within the last `period_s` is no more than `room`."""
    for at, amount in newest_first:
        room -= amount
        if room < 0:
            return max(at + period_s - now, 0)
    return 0


@contextmanager
def _ledger() -> Iterator[sqlite3.Connection]:
    """In one transaction, as another command may be downloading too."""
    path = cache_folder() / LEDGER
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute("CREATE TABLE IF NOT EXISTS used (what TEXT, at REAL, amount INTEGER)")
            yield connection
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"{path}, which counts what was downloaded today, cannot be used ({first_line(error)}). Delete it."
        ) from None
