"""A scan's own record, in SQLite: every file's outcome and scores. All tables are made from it."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ..common.settings import build
from ..common.species import Species
from ..common.storage import Format
from ..common.window_scores import SPARSE
from ..errors import UserError, first_line
from .sites import Site

SCAN_FORMAT = Format("scan")
DATABASE = "scan.sqlite"
COMMIT_EVERY_S = 2.0
PROBE_BYTES = 8192
COLUMNS = "name, path, size, modified_ns, probe, status, seconds, message, clock, windows, scores"
SCHEMA = f"""
BEGIN;
CREATE TABLE scan (settings TEXT);
CREATE TABLE files (
    listed INT, name TEXT, path BLOB PRIMARY KEY, size INT, modified_ns INT, probe TEXT, status TEXT, seconds REAL,
    message TEXT, clock TEXT, windows INT, scores BLOB
);
CREATE INDEX by_name ON files (name);
PRAGMA user_version = {SCAN_FORMAT.version};
COMMIT;
"""


@dataclass(frozen=True, kw_only=True)
class ScanModel:
    """The model and its windows. `thresholds` has the species that `tune` gave one of their own."""

    name: str
    fingerprint: str
    terms: str
    species: tuple[Species, ...]
    rate_hz: int
    window_s: float
    step_s: float
    smoothing: float
    threshold: float
    thresholds: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which scores the tables count as detections. Species are given by code."""

    min_score: float | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    species: tuple[str, ...] | None = None
    merge: bool = False


@dataclass(frozen=True, kw_only=True)
class ScanSettings:
    """`archive` stands for the names of all files before they were split into shards."""

    model: ScanModel
    root: str
    finished: bool = False
    shard: tuple[int, int] | None = None
    archive: str = ""
    sites: tuple[Site, ...] = ()
    selection: Selection = Selection()


@dataclass(frozen=True)
class ScannedFile:
    name: str
    path: Path
    size: int
    modified_ns: int
    probe: str
    status: str
    seconds: float
    message: str
    clock: str  # ISO 8601, or empty
    windows: int
    scores: np.ndarray  # of SPARSE


def stamp(path: Path) -> tuple[int, int]:
    """Size and time of change; zeros for a file that is gone, which reading it will report."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return 0, 0


def probe(path: Path) -> str:
    """Recorders on one schedule write files of the same name, size and time. This tells those apart."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(PROBE_BYTES)
        file.seek(path.stat().st_size // 2)
        return hashlib.sha256(head + file.read(PROBE_BYTES)).hexdigest()[:20]
    return ""


class ScanStore:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self._database = database
        self._committed = time.monotonic()

    @property
    def is_new(self) -> bool:
        return self._database.execute("SELECT 1 FROM scan").fetchone() is None

    def read_settings(self) -> ScanSettings:
        if self.is_new:
            raise UserError(f"The scan in {self.folder} has not begun. Run its command again.")
        return build(ScanSettings, json.loads(self._database.execute("SELECT settings FROM scan").fetchone()[0]))

    def write_settings(self, settings: ScanSettings) -> None:
        self._database.execute("DELETE FROM scan")
        self._database.execute("INSERT INTO scan VALUES (?)", [json.dumps(asdict(settings))])
        self._database.commit()

    def plan(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """List the results that still hold for `files`, and no others. Returns the files that are left to scan."""
        query = "SELECT path, name, size, modified_ns, probe FROM files WHERE status != 'skipped'"
        rows = self._database.execute(query).fetchall()
        present = set(map(os.fsencode, files.values()))
        stamps = {path: (size, modified) for path, _, size, modified, _ in rows}
        elsewhere: dict[tuple[object, ...], dict[str, bytes]] = {}
        for path, name, size, modified, probed in rows:
            if path not in present:
                elsewhere.setdefault((name.rpartition("/")[2], size, modified), {})[probed] = path
        self._database.execute("DELETE FROM files WHERE status = 'skipped'")
        self._database.execute("UPDATE files SET listed = 0")
        left = {}
        for name, file in files.items():
            path = os.fsencode(file)
            now = stamp(file)
            moved = elsewhere.get((name.rpartition("/")[2], *now))  # such as a drive under another letter
            stored = path if stamps.get(path) == now else moved.pop(probe(file), None) if moved else None
            if stored != path:
                self._database.execute("DELETE FROM files WHERE path = ?", [path])
            if stored:
                change = "UPDATE files SET listed = 1, name = ?, path = ? WHERE path = ?"
                self._database.execute(change, [name, path, stored])
            else:
                left[name] = file
        return left

    def add(self, file: ScannedFile) -> None:
        row = vars(file) | {"path": os.fsencode(file.path), "scores": file.scores.tobytes()}
        self._database.execute(f"INSERT OR REPLACE INTO files VALUES (1{', ?' * len(row)})", list(row.values()))
        self.save_if_due()

    def save_if_due(self) -> None:
        if time.monotonic() - self._committed > COMMIT_EVERY_S:
            self._database.commit()
            self._committed = time.monotonic()

    def files(self) -> Iterator[ScannedFile]:
        """Those that the last command named, in the order of their names."""
        return map(_file, self._database.execute(f"SELECT {COLUMNS} FROM files WHERE listed ORDER BY name"))

    def names(self) -> list[str]:
        return [name for (name,) in self._database.execute("SELECT name FROM files WHERE listed")]

    def find(self, name: str) -> ScannedFile | None:
        query = f"SELECT {COLUMNS} FROM files WHERE name = ? ORDER BY listed DESC"
        row = self._database.execute(query, [name]).fetchone()
        return _file(row) if row else None

    def count_unlisted(self) -> int:
        return self._database.execute("SELECT count(*) FROM files WHERE NOT listed").fetchone()[0]


@contextmanager
def open_store(folder: Path, *, create: bool = False) -> Iterator[ScanStore]:
    """One command at a time has a scan open. What it added is kept, however it ends."""
    path = folder / DATABASE
    if not create and not path.is_file():
        raise UserError(f"There is no scan in {folder} (it has no {DATABASE}). Name the folder that scan wrote.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(
                "PRAGMA trusted_schema = OFF; PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;"
            )
            if version := database.execute("PRAGMA user_version").fetchone()[0]:
                SCAN_FORMAT.migrated(path, version, database)
            else:
                database.executescript(SCHEMA)
            try:
                yield ScanStore(folder, database)
            finally:
                database.commit()
    except sqlite3.Error as error:
        raise UserError(_explained(error, path)) from None


def _explained(error: sqlite3.Error, path: Path) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"Another command is using the scan in {path.parent}. Wait for it, or choose another --out."
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
        return (
            f"{path} cannot be written: the disk is full, or does not allow it. "
            "Mend that, and the same command resumes where it stopped."
        )
    return f"{path} is damaged ({first_line(error)}). Scan into a new folder."


def _file(row: tuple) -> ScannedFile:
    name, path, size, modified_ns, probed, status, seconds, message, clock, windows, scores = row
    path = Path(os.fsdecode(path))
    scores = np.frombuffer(scores, SPARSE)
    return ScannedFile(name, path, size, modified_ns, probed, status, seconds, message, clock, windows, scores)
