"""The SQLite file of a scan: its tables, its earlier formats, and who may use it when.

It keeps SQLite's rollback journal, since a write-ahead log fails on network drives and in read-only folders.
Readers and writers still take turns unnoticed, as long as no statement or transaction is left open.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.storage import Format, digest
from ..common.window_scores import FLOOR, SPARSE
from ..errors import UserError, first_line
from .clock import corrected_clock
from .packing import in_blocks, packed_scores
from .records import UNHASHED, Recording
from .settings import BASE

DATABASE = "scan.sqlite"
LOCK = ".scan.lock"
WAIT_S = 60
PAGE_BYTES = 16384  # larger pages than SQLite's own read embeddings faster
SCHEMA = (
    "CREATE TABLE documents (name TEXT PRIMARY KEY, json TEXT)",
    """CREATE TABLE recordings (
        id INTEGER PRIMARY KEY, content TEXT UNIQUE, size INT, probe TEXT, status TEXT, message TEXT, seconds REAL,
        windows INT, dead_windows INT, floor REAL, embedded INT, retry INT
    )""",
    """CREATE TABLE placements (
        listed INT, name TEXT, path BLOB, root BLOB, label TEXT, card INT, size INT, modified_ns INT, changed_ns INT,
        inode TEXT, recording INT, message TEXT, clock TEXT, latitude REAL, longitude REAL, gaps BLOB
    )""",
    "CREATE INDEX placements_by_name ON placements (name)",
    """CREATE TABLE scores (
        recording INT, layer INT, first INT, windows INT, dead_windows INT, data BLOB, UNIQUE (recording, layer, first)
    )""",
    "CREATE TABLE faint_scores (recording INT, layer INT, first INT, data BLOB, UNIQUE (recording, layer, first))",
    "CREATE TABLE embeddings (recording INT, first INT, windows INT, data BLOB, UNIQUE (recording, first))",
    """CREATE TABLE verdicts (
        content TEXT, start_s REAL, end_s REAL, species TEXT, verdict TEXT, corrected TEXT, note TEXT, who TEXT,
        time TEXT, sought INT
    )""",
    "CREATE INDEX verdicts_by_content ON verdicts (content)",
    "CREATE TABLE rules (species TEXT, site TEXT, active INT, who TEXT, time TEXT)",
)
STORAGE_CLASSES = {"INT": "integer", "INTEGER": "integer", "REAL": "real", "TEXT": "text", "BLOB": "blob"}
MAY_BE_NULL = ("recording", "latitude", "longitude")
GAP_BYTES = 16


def insert(table: str, values: int) -> str:
    return f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * values)})"


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _split_files_into_recordings_and_placements(database: sqlite3.Connection) -> sqlite3.Connection:
    for statement in SCHEMA:
        database.execute(statement)
    root = Path()
    species = 0
    for (text,) in database.execute("SELECT settings FROM scan").fetchall():
        database.execute(insert("documents", 2), ("settings", text))
        settings = json.loads(text)
        root = Path(settings["root"])
        species = len(settings["model"]["species"])
    for number, row in enumerate(database.execute("SELECT * FROM files"), 1):
        listed, name, path, size, modified_ns, probe, status, seconds, message, clock, windows, blob = row
        content = UNHASHED + digest(path, size, modified_ns, probe)
        scores = _first_scores(blob, windows, species)
        if scores is None:
            recording = Recording(number, content, size, probe, "skipped", "its stored scores were damaged")
        else:
            if message.startswith("its rate of") and "holds nothing above" in message and ";" not in message:
                status = "ok"
            retry = status == "skipped" or "could not be read" in message or "read up to the damage" in message
            dead = windows if "only digital silence" in message else 0
            recording = Recording(
                number, content, size, probe, status, message, seconds, windows, dead, FLOOR, retry=retry
            )
            for block in in_blocks(scores, windows):
                strong, _ = packed_scores(block)
                database.execute(insert("scores", 6), (number, BASE, block.first, block.windows, 0, strong))
        database.execute(insert("recordings", 12), astuple(recording))
        place = (listed, name, path, os.fsencode(root), "", 1, size, modified_ns, 0, "")
        origin = (corrected_clock(clock, name), None, None, b"")
        database.execute(insert("placements", 16), (*place, number, "", *origin))
    database.execute("DROP TABLE files")
    database.execute("DROP TABLE scan")
    return database


def _first_scores(blob: object, windows: object, species: int) -> np.ndarray | None:
    """None if the row is damaged."""
    if not isinstance(blob, bytes) or not isinstance(windows, int) or len(blob) % SPARSE.itemsize:
        return None
    scores = np.frombuffer(blob, SPARSE)
    sound = (scores["window"] < windows) & (scores["species"] < species) & (scores["score"] <= 1)
    return scores if sound.all() else None


SCAN_FORMAT = Format("scan", (_split_files_into_recordings_and_placements,))


@contextmanager
def open_database(folder: Path, *, create: bool, exclusive: bool) -> Iterator[sqlite3.Connection]:
    path = folder / DATABASE
    if not create and not path.is_file():
        raise UserError(f"There is no scan in {folder} (it has no {DATABASE}). Name the folder that scan wrote.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            if exclusive:  # SQLite's lock works wherever the scan does, and ends with its process
                lock = stack.enter_context(closing(sqlite3.connect(folder / LOCK, timeout=0)))
                lock.executescript("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE")
            database = stack.enter_context(_connected(path))
            if _version(database) != SCAN_FORMAT.version:
                if not (os.access(folder, os.W_OK) and os.access(path, os.W_OK)):
                    original = database
                    database = stack.enter_context(_connected(""))  # a temporary copy
                    original.backup(database)
                    _bring_up_to_date(database, path)
                    database.execute("PRAGMA query_only = ON")
                else:
                    _bring_up_to_date(database, path)
            if exclusive:
                _check_rows(database, path)
            yield database
    except sqlite3.Error as error:
        raise UserError(_explained(error, path)) from None


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Restore it from a backup, or scan into a new folder.")


def _check_rows(database: sqlite3.Connection, path: Path) -> None:
    """SQLite lets any column hold anything. Scores and embeddings have checksums instead."""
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


def _connected(path: Path | str) -> closing[sqlite3.Connection]:
    database = sqlite3.connect(path, timeout=WAIT_S, isolation_level=None)
    database.execute("PRAGMA trusted_schema = OFF")
    return closing(database)


def _version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _bring_up_to_date(database: sqlite3.Connection, path: Path) -> None:
    """All or nothing."""
    database.execute(f"PRAGMA page_size = {PAGE_BYTES}")
    with transaction(database):
        if version := _version(database):
            if version < SCAN_FORMAT.version:
                log.info(f"Bringing {path} up to today's format")
            try:
                SCAN_FORMAT.migrated(path, version, database)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise damaged(path, first_line(error)) from None
        else:
            for statement in SCHEMA:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {SCAN_FORMAT.version}")


def _explained(error: sqlite3.Error, path: Path) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"Another command is using the scan in {path.parent}. Wait for it, or choose another --out."
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
        return (
            f"{path} cannot be written: the disk is full, or does not allow it. "
            "Mend that, and the same command resumes where it stopped."
        )
    return str(damaged(path, first_line(error)))
