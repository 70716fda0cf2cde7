"""Polite requests to a web service: paced, retried, and kept within its limits.

Usage is recorded in the user's cache, so that it counts across commands. No error shows a URL, which may hold a key.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from math import ceil, inf
from pathlib import Path
from typing import Any, TypeVar

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..common.logging import log
from ..errors import UserError, first_line, plural
from ..models.download import cache_folder

HOUR_S = 3600
DAY_S = 24 * HOUR_S
LEDGER = "downloads-1.sqlite"  # the number is the format's version

Result = TypeVar("Result")
TRIES = 5
FIRST_WAIT_S = 2.0
LONGEST_WAIT_S = 900.0
TIMEOUT_S = 60.0
CHUNK_BYTES = 1 << 16
MAX_FILE_BYTES = 500_000_000
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
CONNECTION_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


@dataclass(frozen=True)
class Allowance:
    """A service's limits on `what` (requests or bytes) in any hour and in any 24 hours."""

    what: str
    per_day: float
    per_hour: float = inf

    def reserve(self, amount: int) -> int:
        """Record `amount` as used, and return the row id for `settle`. Wait at the hourly limit; fail at the daily."""
        while True:
            with _ledger() as ledger:
                now = time.time()
                ledger.execute("DELETE FROM used WHERE at <= ?", [now - DAY_S])
                ledger.execute("UPDATE used SET at = ?1 WHERE at > ?1", [now])  # the clock was put back
                rows = ledger.execute("SELECT at, amount FROM used WHERE what = ? ORDER BY at DESC", [self.what])
                used = rows.fetchall()
                if wait_s := _wait_s(used, self.per_day - amount, DAY_S, now):
                    raise UserError(
                        f"The daily limit on {self.what} is reached, and exceeding it risks a block. What was fetched "
                        f"is kept. The same command resumes in {plural(ceil(wait_s / HOUR_S), 'hour')}."
                    )
                if not (wait_s := _wait_s(used, self.per_hour - amount, HOUR_S, now)):
                    return ledger.execute("INSERT INTO used VALUES (?, ?, ?)", [self.what, now, amount]).lastrowid or 0
            log.info(f"The hourly limit on {self.what} is reached. Waiting {plural(ceil(wait_s / 60), 'minute')}.")
            time.sleep(wait_s)

    def settle(self, entry: int, amount: int) -> None:
        """Replace the amount reserved in `entry` with the amount that was really used."""
        with _ledger() as ledger:
            ledger.execute("UPDATE used SET at = ?, amount = ? WHERE rowid = ?", [time.time(), amount, entry])


def _wait_s(newest_first: list[tuple[float, int]], room: float, period_s: float, now: float) -> float:
    """Return the seconds until the usage within the last `period_s` has fallen to `room` or less."""
    for used_at, amount in newest_first:
        room -= amount
        if room < 0:
            return max(used_at + period_s - now, 0)
    return 0


@contextmanager
def _ledger() -> Iterator[sqlite3.Connection]:
    """Open the usage database in a write transaction, as another command may be downloading too."""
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


class Refused(Exception):
    """A request that the service will not fulfil. The message gives the cause in plain words."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Unreachable(Refused):
    """A request that failed on every attempt, or for which the service asks for too long a pause."""


class Client:
    """An HTTP client whose requests start `pause_s` or more apart. `allowance` counts API requests or fetched bytes."""

    def __init__(self, name: str, pause_s: float, allowance: Allowance | None = None) -> None:
        self.name = name
        self.pause_s = pause_s
        self._allowance = allowance
        self._used = 0  # what the current request has used
        self._next_at = 0.0
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"fieldmark/{version('fieldmark')}"

    def get_json(self, url: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
        answer = self._get(url, parameters, lambda response: response.json(), least=1, most=1)
        if not isinstance(answer, dict):
            raise Refused("its answer has an unexpected format")
        return answer

    def fetch(self, url: str, path: Path) -> None:
        """Download `url` to `path`, and refuse a file larger than MAX_FILE_BYTES."""

        def store(response: requests.Response) -> None:
            with path.open("wb") as file:
                for chunk in response.iter_content(CHUNK_BYTES):
                    self._used += len(chunk)
                    file.write(chunk)
                    if file.tell() > MAX_FILE_BYTES:
                        raise Refused(f"it is larger than {MAX_FILE_BYTES // 10**6} MB, the limit")

        self._get(url, {}, store, least=0, most=MAX_FILE_BYTES + CHUNK_BYTES)

    @contextmanager
    def _count_usage(self, least: int, most: int) -> Iterator[None]:
        """Count a request against the allowance. Reserve `most` first, so a large file or a kill cannot exceed it."""
        self._used = least
        entry = self._allowance.reserve(most) if self._allowance else 0
        try:
            yield
        finally:
            if self._allowance and self._used != most:
                self._allowance.settle(entry, self._used)

    def _get(
        self,
        url: str,
        parameters: Mapping[str, Any],
        read: Callable[[requests.Response], Result],
        *,
        least: int,
        most: int,
    ) -> Result:
        """Send a paced GET request, retry temporary failures with backoff, and return `read(response)`."""
        for attempt in range(1, TRIES + 1):
            time.sleep(max(self._next_at - time.monotonic(), 0))
            self._next_at = time.monotonic() + self.pause_s
            wait_s = FIRST_WAIT_S * 2 ** (attempt - 1)
            try:
                with (
                    self._count_usage(least, most),
                    self._session.get(url, params=parameters, timeout=TIMEOUT_S, stream=True) as response,
                ):
                    if response.ok:
                        return read(response)
                    cause = f"it answers with status {response.status_code}"
                    if response.status_code not in WORTH_RETRYING:
                        raise Refused(cause, response.status_code)
                    wait_s = max(wait_s, _retry_after_s(response))
            except requests.JSONDecodeError:
                cause = "its answer is not JSON"
            except CONNECTION_ERRORS:
                cause = "the connection failed"
            except (requests.RequestException, ValueError) as error:
                raise Refused(f"the request cannot be made ({type(error).__name__})") from None
            if wait_s > LONGEST_WAIT_S:
                raise Unreachable(f"it asks for a pause of {wait_s / 60:.0f} minutes")
            if attempt < TRIES:
                log.info(f"{self.name}: {cause}; trying again in {wait_s:.0f} s")
                self._next_at = max(self._next_at, time.monotonic() + wait_s)
        raise Unreachable(f"{cause} (tried {TRIES} times)")


def _retry_after_s(response: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0
