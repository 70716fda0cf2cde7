"""Read and write a scan's database: its settings, files, recordings, scores and embeddings."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..common.remote import as_path
from ..common.settings import build
from ..common.window_scores import FLOOR, SPARSE
from ..errors import UserError, first_line
from .database import DATABASE, damaged, open_database, transaction
from .migrations import insert
from .records import (
    BLOCK_WINDOWS,
    FAINT,
    STRONG,
    Block,
    FileEntry,
    QuantisedEmbeddings,
    Root,
    ScannedFile,
    Stamp,
    StoredRecording,
    packed_scores,
    unpacked_scores,
)
from .settings import BASE, ScanSettings
from .verdicts import Verdicts

COMMIT_EVERY_S = 2.0
SPAN_BYTES = 16
FILES_QUERY = """
SELECT name, path, root, label, card, clock, latitude, longitude, gaps, gone, p.message, id, content, r.size,
    probe, status, r.message, seconds, windows, dead_windows, floor, embedded, spans
FROM placements p LEFT JOIN recordings r ON id = recording WHERE (status != '' OR p.message != '')
"""
UNREAD = (0, "", 0, "", "skipped")


class DamagedScores(UserError):
    """The error raised when the stored scores or embeddings of one recording cannot be read."""


class ScanStore:
    """The contents of a scan's database. Writes wait in memory until `save`, so that locks are held only briefly."""

    def __init__(self, folder: Path, database: sqlite3.Connection, *, exclusive: bool) -> None:
        self.folder = folder
        self.exclusive = exclusive
        self.verdicts = Verdicts(database)
        self._database = database
        self._unsaved: list[tuple[str, Sequence[object]]] = []
        self._saved = time.monotonic()

    def save(self) -> None:
        unsaved = self._unsaved
        self._unsaved = []
        if unsaved:
            with transaction(self._database):
                for statement, values in unsaved:
                    self._database.execute(statement, values)
        self._saved = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved > COMMIT_EVERY_S:
            self.save()

    # --- Settings

    @property
    def is_new(self) -> bool:
        return not self._fetch("SELECT 1 FROM documents WHERE name = 'settings'")

    @property
    def has_scores(self) -> bool:
        return bool(self._fetch("SELECT 1 FROM scores LIMIT 1"))

    def read_settings(self) -> ScanSettings:
        if self.is_new:
            raise UserError(f"The scan in {self.folder} has not begun. Run its command again.")
        try:
            return build(ScanSettings, self.read_document("settings"))
        except (UserError, AttributeError):
            raise damaged(self.folder / DATABASE, "its settings cannot be read") from None

    def write_settings(self, settings: ScanSettings) -> None:
        self.write_document("settings", asdict(settings))

    def read_document(self, name: str) -> Any:
        """Return the JSON value that is stored with the scan under `name`, or None."""
        rows = self._fetch("SELECT json FROM documents WHERE name = ?", name)
        with self._reporting_damaged_rows():
            return json.loads(rows[0][0]) if rows else None

    def write_document(self, name: str, values: object) -> None:
        self._queue_insert("documents", name, json.dumps(values))
        self.save()

    # --- Files

    def files(self, *, listed: bool = True) -> list[ScannedFile]:
        """List the files that are in the tables, sorted by name. With `listed` False, list those that were dropped."""
        with self._reporting_damaged_rows():
            return list(map(_file_from_row, self._fetch(f"{FILES_QUERY} AND listed = ? ORDER BY name", listed)))

    def find(self, name: str) -> ScannedFile | None:
        """Return the file called `name`, preferring one that is in the tables, or None."""
        rows = self._fetch(f"{FILES_QUERY} AND name = ? ORDER BY listed DESC", name)
        with self._reporting_damaged_rows():
            return _file_from_row(rows[0]) if rows else None

    def recordings(self) -> list[StoredRecording]:
        return [StoredRecording(*row) for row in self._fetch("SELECT * FROM recordings")]

    def placements(self) -> list[FileEntry]:
        """Return every file entry, including those that are not yet scanned or no longer listed."""
        with self._reporting_damaged_rows():
            return list(map(_file_entry_from_row, self._fetch("SELECT * FROM placements")))

    def put_recording(self, recording: StoredRecording) -> None:
        self._queue_insert("recordings", *astuple(recording))

    def put_file_entry(self, placement: FileEntry) -> None:
        """Add a file entry, replacing any listed entry with the same name."""
        self._unsaved.append(("DELETE FROM placements WHERE listed AND name = ?", [placement.name]))
        self._queue_insert("placements", *_file_entry_to_row(placement))

    def replace_file_entries(self, placements: Iterable[FileEntry]) -> None:
        self._unsaved.append(("DELETE FROM placements", ()))
        for placement in placements:
            self._queue_insert("placements", *_file_entry_to_row(placement))
        self.save()

    # --- Scores and embeddings

    def scores(self, file: ScannedFile, lowest: float = 0.0, layer: int = BASE) -> np.ndarray:
        """Return a file's SPARSE scores in `layer`, or else in the base layer, sorted by window and species.

        `lowest` only avoids reading the faint scores, so the result may include scores below it.
        """
        query = "SELECT first, data FROM {} WHERE recording = ? AND layer = ? ORDER BY first"
        strong = self._fetch(query.format("scores"), file.recording, layer)
        if not strong and layer != BASE:
            return self.scores(file, lowest)
        faint = self._fetch(query.format("faint_scores"), file.recording, layer) if lowest < FLOOR else []
        with self._checking_scores(file):
            if len(strong) * BLOCK_WINDOWS < file.windows:
                raise ValueError("a block is missing")
            parts = [unpacked_scores(data, STRONG, first) for first, data in strong]
            parts += [unpacked_scores(data, FAINT, first) for first, data in faint]
        scores = parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, SPARSE), *parts])
        if faint:
            scores = scores.take(np.argsort(scores["window"].astype(np.int64) << 16 | scores["species"], kind="stable"))
        return scores[: np.searchsorted(scores["window"], file.windows)]

    def embedded_blocks(
        self, file: ScannedFile, firsts: Iterable[int] | None = None
    ) -> Iterator[tuple[int, QuantisedEmbeddings]]:
        """Yield (first window, embeddings) for each block, or for those that start at `firsts`. Skip dead blocks."""
        stored = range(0, file.windows if file.embedded else 0, BLOCK_WINDOWS)
        for first in stored if firsts is None else (first for first in firsts if first in stored):
            embedded = self._read_embeddings(file, first)
            if embedded.codes.size:
                yield first, embedded

    def put_block(self, recording: int, block: Block, layer: int = BASE) -> None:
        strong, faint = packed_scores(block)
        if layer == BASE:  # adapted scores that were computed from the old ones are stale
            for table in ("scores", "faint_scores"):
                self._unsaved.append((f"DELETE FROM {table} WHERE recording = ? AND layer > {BASE}", [recording]))
        self._queue_insert("scores", recording, layer, block.first, block.windows, block.dead_windows, strong)
        self._queue_insert("faint_scores", recording, layer, block.first, faint)
        if block.embedded is not None:
            self._queue_insert("embeddings", recording, block.first, block.windows, block.embedded.to_bytes())

    def whole_blocks(self, recording: int, *, embedded: bool) -> list[int]:
        """Return the number of dead windows in each complete stored block, which need not be scored again."""
        query = f"""
            SELECT first, dead_windows FROM scores s LEFT JOIN embeddings e USING (recording, first)
            WHERE recording = ? AND layer = {BASE} AND s.windows = {BLOCK_WINDOWS} AND (NOT ? OR e.windows = s.windows)
            ORDER BY first
        """
        rows = self._fetch(query, recording, embedded)
        return [dead for number, (first, dead) in enumerate(rows) if first == number * BLOCK_WINDOWS]

    def recordings_in(self, layer: int) -> set[int]:
        """Return the ids of the recordings that have scores in `layer`."""
        return {row[0] for row in self._fetch("SELECT recording FROM scores WHERE layer = ? AND first = 0", layer)}

    def drop_layers_except(self, layer: int) -> None:
        """Delete all scores but those of `layer` and the base, in small transactions so that others need not wait."""
        for recording, other in self._fetch(
            f"SELECT recording, layer FROM scores WHERE layer NOT IN ({BASE}, ?) AND first = 0", layer
        ):
            for table in ("scores", "faint_scores"):
                self._unsaved.append((f"DELETE FROM {table} WHERE recording = ? AND layer = ?", [recording, other]))
            if len(self._unsaved) >= 1000:
                self.save()
        self.save()

    def discard_scores(self, recording: int, message: str) -> None:
        """Delete a recording's scores and embeddings, so that the next scan reads it again."""
        self.drop_blocks(recording)
        change = "status = 'skipped', message = ?, seconds = 0, windows = 0, embedded = 0, retry = 1, spans = x''"
        self._unsaved.append((f"UPDATE recordings SET {change} WHERE id = ?", [message, recording]))
        self.save()

    def copy_blocks(self, other: "ScanStore", theirs: int, ours: int) -> None:
        """Copy the base scores and embeddings of recording `theirs` in another scan to recording `ours`."""
        self.drop_blocks(ours)
        for table in ("scores", "faint_scores", "embeddings"):
            layer = "" if table == "embeddings" else f"AND layer = {BASE}"
            for _, *values in other._fetch(f"SELECT * FROM {table} WHERE recording = ? {layer}", theirs):
                self._queue_insert(table, ours, *values)

    def _read_embeddings(self, file: ScannedFile, first: int) -> QuantisedEmbeddings:
        rows = self._fetch(
            "SELECT data, windows FROM embeddings WHERE recording = ? AND first = ?", file.recording, first
        )
        with self._checking_scores(file):
            return QuantisedEmbeddings.from_bytes(*rows[0])[: file.windows - first]

    def drop_blocks(self, recording: int) -> None:
        for table in ("scores", "faint_scores", "embeddings"):
            self._unsaved.append((f"DELETE FROM {table} WHERE recording = ?", [recording]))

    def _queue_insert(self, table: str, *values: object) -> None:
        self._unsaved.append((insert(table, len(values)), values))

    def _fetch(self, query: str, *values: object) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    @contextmanager
    def _reporting_damaged_rows(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise damaged(self.folder / DATABASE, first_line(error)) from None

    @contextmanager
    def _checking_scores(self, file: ScannedFile) -> Iterator[None]:
        """Turn decoding errors into DamagedScores. An exclusive store also drops the scores if the audio exists."""
        try:
            yield
        except (ValueError, TypeError, IndexError):
            message = "its stored scores were damaged; run scan, and it is read again"
            if self.exclusive and file.path.exists():
                self.discard_scores(file.recording, message)
            else:
                message = "its stored scores are damaged; plug its drive in, then run tables and scan again"
            raise DamagedScores(f"{file.name}: {message}") from None


@contextmanager
def open_store(folder: Path, *, create: bool = False, exclusive: bool = False) -> Iterator[ScanStore]:
    """Open the scan in `folder`, and save what was added on exit, even after an error.

    Only one command at a time may open a scan as `exclusive`. Any number of others may read it and store verdicts.
    """
    exclusive = exclusive or create
    with open_database(folder, create=create, exclusive=exclusive) as database:
        store = ScanStore(folder, database, exclusive=exclusive)
        try:
            yield store
        finally:
            store.save()


@lru_cache(maxsize=4096)
def _make_root(path: bytes, label: str, card: int) -> Root:
    return Root(as_path(os.fsdecode(path)), label, card)


def _make_position(latitude: float | None, longitude: float | None) -> tuple[float, float] | None:
    return None if latitude is None or longitude is None else (float(latitude), float(longitude))


def _file_from_row(row: Sequence[Any]) -> ScannedFile:
    name, path, root, label, card, clock, latitude, longitude, gaps, gone, unread, *recorded = row
    if unread:
        recorded = [*UNREAD, unread, 0.0, 0, 0, 0.0, False, b""]
    recording, content, size, probe, status, message, seconds, windows, dead_windows, floor, embedded, spans = recorded
    if clock:
        datetime.fromisoformat(clock)
    if len(spans) % SPAN_BYTES:
        raise ValueError("a file's windows cannot be read")
    return ScannedFile(
        name=name,
        path=as_path(os.fsdecode(path)),
        root=_make_root(root, label, card),
        clock=clock,
        position=_make_position(latitude, longitude),
        gaps=gaps,
        recording=recording,
        content=content,
        size=size,
        probe=probe,
        status=status,
        message=message,
        seconds=float(seconds),
        windows=int(windows),
        dead_windows=int(dead_windows),
        floor=float(floor),
        embedded=bool(embedded),
        gone=bool(gone),
        spans=spans,
    )


def _file_entry_from_row(row: Sequence[Any]) -> FileEntry:
    listed, name, path, root, label, card, *stamp, recording, message, clock, latitude, longitude, gaps, gone = row
    place = (name, as_path(os.fsdecode(path)), _make_root(root, label, card), Stamp(*stamp))
    return FileEntry(
        *place, recording, message, clock, _make_position(latitude, longitude), gaps, bool(listed), bool(gone)
    )


def _file_entry_to_row(file: FileEntry) -> tuple[object, ...]:
    place = (file.name, os.fsencode(file.path), os.fsencode(file.root.path), file.root.label, file.root.card)
    origin = (file.clock, *(file.position or (None, None)), file.gaps)
    return file.listed, *place, *file.stamp, file.recording, file.message, *origin, file.gone
