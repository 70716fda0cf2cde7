"""The tables of a scan's SQLite file, and the migrations from its earlier formats."""

import getpass
import json
import os
import sqlite3
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import astuple
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from ..common.settings import build
from ..common.storage import Format, digest, fingerprint, fingerprints_in, read_file_list, read_json, write_file_list
from ..common.window_scores import FLOOR, SPARSE
from ..errors import UserError
from .file_identity import UNHASHED
from .origin import corrected_clock
from .records import FileEntry, Root, Stamp, StoredRecording, in_blocks, packed_scores
from .settings import BASE, ScanSettings
from .sites import Sites, anchors_of

VERSION_2 = (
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
ADDED_IN_VERSION_3 = (
    "ALTER TABLE recordings ADD spans BLOB DEFAULT x''",
    "ALTER TABLE placements ADD gone INT DEFAULT 0",
    "ALTER TABLE verdicts ADD overrules TEXT DEFAULT '[]'",
    "ALTER TABLE verdicts ADD step_s REAL DEFAULT 0",
    "ALTER TABLE verdicts ADD saved TEXT DEFAULT ''",
    "ALTER TABLE rules ADD anchors TEXT DEFAULT '[]'",
)
SCHEMA = VERSION_2 + ADDED_IN_VERSION_3


def insert(table: str, values: int) -> str:
    """Return the SQL that inserts or replaces a row of `values` columns in `table`."""
    return f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * values)})"


def _split_files_into_recordings_and_placements(database: sqlite3.Connection) -> sqlite3.Connection:
    for statement in VERSION_2:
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
        scores = _version_1_scores(blob, windows, species)
        if scores is None:
            recording = StoredRecording(number, content, size, probe, "skipped", "its stored scores were damaged")
        else:
            if message.startswith("its rate of") and "holds nothing above" in message and ";" not in message:
                status = "ok"
            retry = status == "skipped" or "could not be read" in message or "read up to the damage" in message
            dead = windows if "only digital silence" in message else 0
            recording = StoredRecording(
                number, content, size, probe, status, message, seconds, windows, dead, FLOOR, retry=retry
            )
            for block in in_blocks(scores, windows):
                strong, _ = packed_scores(block)
                database.execute(insert("scores", 6), (number, BASE, block.first, block.windows, 0, strong))
        database.execute(insert("recordings", 12), astuple(recording)[:12])
        place = (listed, name, path, os.fsencode(root), "", 1, size, modified_ns, 0, "")
        origin = (corrected_clock(clock, name), None, None, b"")
        database.execute(insert("placements", 16), (*place, number, "", *origin))
    database.execute("DROP TABLE files")
    database.execute("DROP TABLE scan")
    return database


def _version_1_scores(blob: object, windows: object, species: int) -> np.ndarray | None:
    """Decode the SPARSE scores of a row of scan format 1, or return None if the row is damaged."""
    if not isinstance(blob, bytes) or not isinstance(windows, int) or len(blob) % SPARSE.itemsize:
        return None
    scores = np.frombuffer(blob, SPARSE)
    valid = (scores["window"] < windows) & (scores["species"] < species) & (scores["score"] <= 1)
    return scores if valid.all() else None


def _support_several_listeners(database: sqlite3.Connection) -> sqlite3.Connection:
    """Migrate to version 3, which has several listeners. In 2 the last row won, and a rule had only a site name."""
    for statement in ADDED_IN_VERSION_3:
        database.execute(statement)
    for (text,) in database.execute("SELECT json FROM documents WHERE name = 'settings'").fetchall():
        settings = build(ScanSettings, json.loads(text))
        if settings.model.step_s < settings.model.window_s:
            database.execute("UPDATE verdicts SET step_s = ?", [settings.model.step_s])
        _anchor_rules(database, Sites(settings.sites))
    for row, name, clock in database.execute("SELECT rowid, name, clock FROM placements").fetchall():
        if (corrected := corrected_clock(clock, name)) != clock:
            database.execute("UPDATE placements SET clock = ? WHERE rowid = ?", [corrected, row])
    _mark_owner_overrules(database)
    for table in ("verdicts", "rules"):
        _keep_order_within_seconds(database, table)
    return database


def _anchor_rules(database: sqlite3.Connection, site_of: Sites) -> None:
    """Tie each stored rule to a few recordings of its site."""
    sites = [site for (site,) in database.execute("SELECT DISTINCT site FROM rules WHERE site != ''").fetchall()]
    query = """
        SELECT name, root, label, card, content FROM placements JOIN recordings ON id = recording
        WHERE listed AND windows ORDER BY name
    """
    places = []
    for name, root, label, card, content in database.execute(query).fetchall() if sites else ():
        file = FileEntry(name, Path(), Root(Path(os.fsdecode(root)), label, card), Stamp())
        places.append((site_of(file).name, name if "/" in name else f"{file.root.path.name}/{name}", content))
    for site in sites:
        database.execute("UPDATE rules SET anchors = ? WHERE site = ?", [json.dumps(anchors_of(site, places)), site])


def _mark_owner_overrules(database: sqlite3.Connection) -> None:
    """Mark the owner's verdicts as overruling earlier ones that differ, as the page showed those to the owner."""
    owner = None  # the page signs verdicts with the login name
    with suppress(OSError, KeyError, ImportError):
        owner = getpass.getuser()
    by_clip = defaultdict[tuple[object, ...], dict[str, object]](dict)
    query = "SELECT rowid, who, verdict, corrected, content, start_s, end_s, species FROM verdicts ORDER BY rowid"
    for row, who, word, corrected, *clip in database.execute(query).fetchall():
        earlier = by_clip[tuple(clip)]
        earlier[who] = (word, corrected)
        if who == owner and (others := [other for other in earlier if earlier[other] != earlier[who]]):
            database.execute("UPDATE verdicts SET overrules = ? WHERE rowid = ?", [json.dumps(others), row])


def _keep_order_within_seconds(database: sqlite3.Connection, table: str) -> None:
    """Add microseconds to rows with equal times, so that sorting by time keeps their order."""
    seen = Counter[str]()
    for row, time in database.execute(f"SELECT rowid, time FROM {table} ORDER BY rowid").fetchall():
        if seen[time]:
            later = datetime.fromisoformat(time) + timedelta(microseconds=seen[time])
            database.execute(f"UPDATE {table} SET time = ? WHERE rowid = ?", [later.isoformat(), row])
        seen[time] += 1


SCAN_FORMAT = Format("scan", (_split_files_into_recordings_and_placements, _support_several_listeners))


def migrate_record_of_tables(folder: Path) -> None:
    """Turn the `.as-written.json` of earlier releases into file lists, for the tables that still match it."""
    if not (record := folder / ".as-written.json").is_file():
        return
    with suppress(UserError, TypeError):  # without a valid record, every table counts as edited
        digests = read_json(record, Format("as-written"))
        for path in [path for path in folder.iterdir() if path.name in digests]:
            files = [path] if path.is_file() else sorted(file for file in path.rglob("[!.]*") if file.is_file())
            if digest([file.relative_to(path).as_posix() for file in files], fingerprint(files)) in digests[path.name]:
                if path.is_dir():
                    write_file_list(path, fingerprints_in(path))
                else:
                    write_file_list(folder, read_file_list(folder) | {path.name: fingerprint([path])})
    record.unlink()
