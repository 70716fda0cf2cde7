"""Open, lock, check and migrate the SQLite file of a scan.

The file uses SQLite's rollback journal, because a write-ahead log fails on network drives and in read-only folders.
Readers and writers wait for each other only briefly, as long as no statement or transaction is left open.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..common.logging import log
from ..errors import UserError, first_line
from .migrations import SCAN_FORMAT, SCHEMA

DATABASE = "scan.sqlite"
LOCK = ".scan.lock"
WAIT_S = 60
PAGE_BYTES = 16384  # embeddings are read faster than with SQLite's default page size
STORAGE_CLASSES = {"INT": "integer", "INTEGER": "integer", "REAL": "real", "TEXT": "text", "BLOB": "blob"}
MAY_BE_NULL = ("recording", "latitude", "longitude")
GAP_BYTES = 16


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


@contextmanager
def open_database(folder: Path, *, create: bool, exclusive: bool) -> Iterator[sqlite3.Connection]:
    """Open a scan's database, migrating it if needed. `exclusive` locks out other exclusive commands."""
    path = folder / DATABASE
    if not create and not path.is_file():
        raise UserError(f"There is no scan in {folder} (it has no {DATABASE}). Name the folder that scan wrote.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            if exclusive:  # an SQLite lock works on any drive that the scan works on, and ends with its process
                lock = stack.enter_context(closing(sqlite3.connect(folder / LOCK, timeout=0)))
                lock.executescript("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE")
            database = stack.enter_context(_connect(path))
            if _format_version(database) != SCAN_FORMAT.version:
                if not (os.access(folder, os.W_OK) and os.access(path, os.W_OK)):
                    original = database
                    database = stack.enter_context(_connect(""))  # a temporary copy
                    original.backup(database)
                    _bring_up_to_date(database, path)
                    database.execute("PRAGMA query_only = ON")
                else:
                    _bring_up_to_date(database, path)
            if exclusive:
                _check_rows(database, path)
            yield database
    except sqlite3.Error as error:
        raise UserError(_error_message(error, path)) from None


def damaged(path: Path, cause: str) -> UserError:
    """Return the error to raise for a damaged database."""
    return UserError(f"{path} is damaged ({cause}). Restore it from a backup, or scan into a new folder.")


def _check_rows(database: sqlite3.Connection, path: Path) -> None:
    """Check the types in the recordings and placements tables, as SQLite does not. Score blocks have checksums."""
    for table in ("recordings", "placements"):
        faults = []
        for _, column, kind, *_ in database.execute(f"PRAGMA table_info({table})").fetchall():
            if kind in STORAGE_CLASSES and column.isidentifier():
                other = "null" if column in MAY_BE_NULL else STORAGE_CLASSES[kind]
                faults.append(f"typeof({column}) NOT IN ('{STORAGE_CLASSES[kind]}', '{other}')")
        if table == "placements":
            faults.append(f"length(gaps) % {GAP_BYTES}")
            faults.append("recording NOTNULL AND recording NOT IN (SELECT id FROM recordings)")
        if rows := database.execute(f"SELECT rowid FROM {table} WHERE {' OR '.join(faults)} LIMIT 1").fetchall():
            raise damaged(path, f"row {rows[0][0]} of its {table} cannot be read")


def _connect(path: Path | str) -> closing[sqlite3.Connection]:
    database = sqlite3.connect(path, timeout=WAIT_S, isolation_level=None)
    database.execute("PRAGMA trusted_schema = OFF")
    return closing(database)


def _format_version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _bring_up_to_date(database: sqlite3.Connection, path: Path) -> None:
    """Create the tables, or migrate them to the current format, in a single transaction."""
    database.execute(f"PRAGMA page_size = {PAGE_BYTES}")
    with transaction(database):
        if version := _format_version(database):
            if version < SCAN_FORMAT.version:
                log.info(f"Upgrading {path} to the current format")
            try:
                SCAN_FORMAT.migrated(path, version, database)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise damaged(path, first_line(error)) from None
        else:
            for statement in SCHEMA:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {SCAN_FORMAT.version}")


def _error_message(error: sqlite3.Error, path: Path) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"Another command is using the scan in {path.parent}. Wait for it, or choose another --out."
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
        return (
            f"{path} cannot be written: the disk is full or read-only, or you lack permission. "
            "Fix that, then run the same command to resume."
        )
    return str(damaged(path, first_line(error)))
