"""The `import-results` job, which makes a scan from other programs' result tables, with or without the audio."""

import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from ..common.file_search import list_sources, name_from, printable, unique_name
from ..common.logging import log, progress
from ..common.species import Species, ebird_names, folded, match
from ..common.storage import digest
from ..common.window_scores import FAINT_FLOOR, SPARSE
from ..errors import UserError, plural, some
from ..formats.raven import shared_depth
from ..formats.result_tables import SUFFIXES, ResultRow, holds_results, read_result_rows
from ..media.audio import AUDIO_SUFFIXES, stem_of
from ..media.audio_file import stated_seconds
from ..models.registry import find_model
from ..scan import ScanResult, check_scan_folder
from ..scan.file_identity import UNHASHED, read_probe, read_stamp
from ..scan.inventory import with_origin
from ..scan.methods import ESTIMATED_LENGTH
from ..scan.options import TableOptions
from ..scan.records import FileEntry, Root, Stamp, StoredRecording, in_blocks
from ..scan.settings import IMPORTED, ScanModel, ScanSettings
from ..scan.store import ScanStore, open_store
from ..scan.tables import write_tables
from ..scan.verdicts import Verdict
from ..scan.windows import packed_spans
from .verdict_import import validation_of

UNNAMED_MODEL = "an unnamed model (imported results)"
MAX_SPECIES = 60_000
USUAL_WINDOW_S = 3.0
USUAL_RATE_HZ = 48_000


@dataclass
class _Results:
    """One recording's imported detections, as start, end, species number and score, and the verdicts on them."""

    stated: str  # its path as the first table gives it
    values: "array[float]" = field(default_factory=lambda: array("d"))
    verdicts: list[Verdict] = field(default_factory=list)

    def detections(self) -> np.ndarray:
        return np.frombuffer(self.values).reshape(-1, 4)


def import_results(
    sources: Sequence[Path | str],
    out: Path | str,
    options: TableOptions | None = None,
    *,
    model: Path | str | None = None,
) -> ScanResult:
    """Make a scan from the result tables of BirdNET-Analyzer or Kaleidoscope, or add them to an imported scan.

    Args:
        sources: Tables, and folders that are searched for tables and for the audio that they name.
        out: The folder of the scan.
        options: The thresholds, filters and formats of the tables. By default, every imported detection is listed.
        model: The model that gave the results, for its name, licence, species codes and range model.

    Returns:
        The scan.

    Example:
        import fieldmark

        scan = fieldmark.import_results(["season/birdnet"], "imported")
    """
    out = Path(out)
    options = options or TableOptions()
    check_scan_folder(out)
    sources = [sources] if isinstance(sources, str | Path) else sources
    paths, listing = list_sources(sources, (*SUFFIXES, *AUDIO_SUFFIXES), "result tables")
    audio = [file for file in listing.files if file.suffix.lower() in AUDIO_SUFFIXES]
    tables = {file for file in listing.files if file.suffix.lower() not in AUDIO_SUFFIXES}
    named = _describe_model(model)
    reader = _Reader(audio)
    for table in progress(sorted(tables), what="Reading", unit="table"):
        reader.read(table, is_named=table in paths)
    if not reader.species:
        raise UserError(
            f"{some(sources)} holds no detection from BirdNET-Analyzer or Kaleidoscope. Nothing was imported."
        )
    with open_store(out, create=True) as store:
        earlier = None if store.is_new else store.read_settings()
        if earlier and not earlier.is_imported:
            raise UserError(f"{out} holds a scan of audio. Results of two kinds are never mixed: choose another --out.")
        if earlier and model and earlier.model.source not in ("", named.source):
            raise UserError(f"{out} holds results of {earlier.model.title}. Give each model its own folder.")
        settings = earlier or ScanSettings(model=named, root="", embeddings=False)
        if model:
            settings = replace(
                settings, model=replace(settings.model, name=named.name, terms=named.terms, source=named.source)
            )
        scan_model, columns = _with_results(settings.model, reader, is_first=not earlier)
        settings = replace(settings, model=scan_model, finished=False)
        requested = options.applied_to(settings)
        store.write_settings(settings)
        root = _store_results(store, reader.results, columns, scan_model)
        write_tables(store, replace(requested, root=printable(root.as_posix()), finished=True), options.format_names())
    if not settings.model.source:
        log.info("The results do not say which model gave them. To name it in the methods, import again with --model.")
    return ScanResult(out)


class _Reader:
    """A collector of the rows of many tables by recording. It finds each one among `audio`, or where the table says."""

    def __init__(self, audio: Sequence[Path]) -> None:
        self.results: dict[Path, _Results] = {}
        self.species: dict[Species, int] = {}
        self._by_stem = defaultdict[str, list[Path]](list)
        for file in audio:
            self._by_stem[folded(stem_of(file.name))].append(file)

    def read(self, table: Path, *, is_named: bool) -> None:
        """Add a table's rows, or none of them if it has a fault. Files of other kinds in a folder are passed over."""
        try:
            if not is_named and not holds_results(table):
                return
            by_file: dict[str, _Results] = {}
            saved = datetime.fromtimestamp(table.stat().st_mtime, UTC).isoformat()
            for row in read_result_rows(table):
                if row.file not in by_file:
                    by_file[row.file] = _Results(row.file)
                self._add(by_file[row.file], row, table, saved)
        except (UserError, OSError) as error:
            log.warning(f"{error} That table is left out.")
            return
        for stated, results in by_file.items():
            path = _absolute(stated, table)
            known = self.results.setdefault(self._find_audio(path), _Results(path.as_posix()))
            known.values += results.values
            known.verdicts += results.verdicts

    def _add(self, results: _Results, row: ResultRow, table: Path, saved: str) -> None:
        if row.species is None:
            return
        number = self.species.setdefault(row.species, len(self.species))
        results.values.extend((row.start_s, row.end_s, number, row.score))
        if row.is_right is not None:
            results.verdicts.append(validation_of(row, table, saved))

    def _find_audio(self, stated: Path) -> Path:
        """Return the audio file that ends in the most folders of the `stated` path, or that path if none stands out."""
        if stated.is_file():
            return stated
        namesakes = self._by_stem.get(folded(stem_of(stated.name)), [])
        namesakes = [file for file in namesakes if folded(file.name) == folded(stated.name)] or namesakes
        depths = [shared_depth(stated.as_posix(), file) for file in namesakes]
        if not namesakes or depths.count(max(depths)) > 1:
            return stated
        found = namesakes[depths.index(max(depths))]
        return found if max(depths) or not _may_be_other_site(stated.parent, found.parent) else stated


def _may_be_other_site(stated: Path, found: Path) -> bool:
    """Check whether two folders of different names may be two sites, whose recorders give files the same names."""
    counterpart = stated.parent / found.name
    return not stated.is_dir() or (counterpart.is_dir() and counterpart != found)


def _absolute(stated: str, table: Path) -> Path:
    """Turn a path from a table into an absolute one. It may be from another system, or relative to a folder above."""
    if re.match(r"[A-Za-z]:/", stated) and os.name != "nt":
        stated = f"/{stated}"
    path = Path(os.path.normpath(stated))
    places = [path.absolute(), *(folder / path for folder in table.parents)]
    return Path(os.path.normpath(next((place for place in places if place.is_file()), table.parent / path)))


def _describe_model(model: Path | str | None) -> ScanModel:
    """Describe the model that the user says gave the results, without loading it."""
    unnamed = ScanModel(
        name=UNNAMED_MODEL, fingerprint=IMPORTED, terms="", species=(), rate_hz=USUAL_RATE_HZ, window_s=USUAL_WINDOW_S,
        step_s=USUAL_WINDOW_S, smoothing=0, threshold=1, thresholds={},
    )  # fmt: skip
    if not model:
        return unnamed
    stored = find_model(model)
    about = stored.describe()
    titled = replace(unnamed, name=about.network, fingerprint=about.fingerprint, species=about.species)
    return replace(unnamed, name=titled.title, terms=about.licence, species=about.species, source=stored.source)


def _with_results(model: ScanModel, reader: _Reader, *, is_first: bool) -> tuple[ScanModel, np.ndarray]:
    """Extend a model by the imported species and lowest score. Also return the column of each imported species."""
    species = list(model.species)
    columns = []
    for named, column in zip(reader.species, match(list(reader.species), model.species), strict=True):
        if column is None:
            named = _with_known_names(named)
            (added,) = match([named], species[len(model.species) :])
            column = len(species) if added is None else len(model.species) + added
        if column == len(species):
            species.append(named)
        columns.append(column)
    if len(species) > MAX_SPECIES:
        raise UserError(f"These tables name more than {MAX_SPECIES:,} species, which is the limit.")
    lengths = Counter[float]()
    lowest = model.threshold
    for results in reader.results.values():
        rows = results.detections()
        lengths.update((rows[:, 1] - rows[:, 0]).round(1).tolist())
        lowest = min(lowest, rows[:, 3].min(initial=1))
    window_s = max(lengths.most_common(1)[0][0], USUAL_WINDOW_S) if is_first and lengths else model.window_s
    threshold = max(float(np.floor(lowest * 100 + 1e-6)) / 100, FAINT_FLOOR)
    changed = replace(model, species=tuple(species), threshold=threshold, window_s=window_s, step_s=window_s)
    return changed, np.array(columns)


def _with_known_names(species: Species) -> Species:
    """Give a bird the code and names that its table lacks, as the range model needs its scientific name."""
    if (known := ebird_names(species)) is None:
        return species
    names = (species.scientific_name, species.common_name)
    code = species.code if any(names) and species.code not in names else known.code
    return Species(code, names[0] or known.scientific_name, names[1] or known.common_name)


def _store_results(store: ScanStore, imported: dict[Path, _Results], columns: np.ndarray, model: ScanModel) -> Path:
    """Store the recordings, in place of any earlier results for them, and return the folder that holds all."""
    recordings = {recording.id: recording for recording in store.recordings()}
    entries = {entry.recording: entry for entry in store.placements()}
    known = {entry.path: entry.recording for entry in entries.values()}
    by_content = {recording.content: recording.id for recording in recordings.values()}
    longest = defaultdict[Path, float](float)
    for path, results in imported.items():
        longest[path.parent] = max(longest[path.parent], results.detections()[:, 1].max(initial=model.window_s))
    stored_verdicts = set(store.verdicts.history())
    verdicts: list[Verdict] = []
    without_audio = 0
    for path, results in progress(imported.items(), what="Importing", unit="file"):
        content = UNHASHED + digest(results.stated)
        key = known.get(path) or by_content.get(content) or len(recordings) + 1
        recording = recordings.get(key) or StoredRecording(key, content, 0, content, retry=False)
        entry = FileEntry("", path, Root(path), Stamp(), key)
        if seconds := stated_seconds(path) if path.is_file() else 0.0:
            entry = with_origin(replace(entry, stamp=read_stamp(path) or Stamp()))
            recording = replace(
                recording, size=entry.stamp.size, probe=read_probe(path).digest, message="", seconds=seconds
            )
        elif recording.size:  # its audio was there for an earlier import
            entry = entries[key]
        else:
            without_audio += 1
            entry = with_origin(entry)
            recording = replace(recording, message=ESTIMATED_LENGTH, seconds=longest[path.parent])
        recordings[key] = _store_scores(store, recording, results.detections(), columns, model)
        entries[key] = entry
        verdicts += _verdicts(results, recording.content)
        store.save_if_due()
    root = Path(os.path.commonpath([entry.path.parent for entry in entries.values()]))
    taken = set[str]()
    store.replace_file_entries(
        replace(entry, name=unique_name(name_from(root, entry.path), taken), root=Root(root))
        for entry in entries.values()
    )
    store.verdicts.add(verdict for verdict in dict.fromkeys(verdicts) if verdict not in stored_verdicts)
    log.info(f"Imported {plural(len(imported), 'recording')} and {plural(len(verdicts), 'verdict')}")
    if without_audio:
        log.info(f"To hear the {without_audio:,} without audio, import again and name the folder of the audio too.")
    return root


def _store_scores(
    store: ScanStore, recording: StoredRecording, rows: np.ndarray, columns: np.ndarray, model: ScanModel
) -> StoredRecording:
    """Store a recording with a window for each distinct span. A detection that several tables hold counts once."""
    rows = rows[np.argsort(-rows[:, 3], kind="stable")]
    spans, windows = np.unique(rows[:, :2], axis=0, return_inverse=True)
    keys, firsts = np.unique(windows.ravel() << 16 | columns[rows[:, 2].astype(int)], return_index=True)
    scores = np.zeros(len(keys), SPARSE)
    scores["window"], scores["species"], scores["score"] = keys >> 16, keys & 0xFFFF, rows[firsts, 3]
    if not len(spans):
        spans = np.array([[0, min(model.window_s, recording.seconds)]])
    seconds = max(recording.seconds, spans[:, 0].max() + 1e-3)
    recording = replace(recording, status="ok", seconds=seconds, windows=len(spans), floor=model.threshold)
    store.drop_blocks(recording.id)
    for block in in_blocks(scores, len(spans)):
        store.put_block(recording.id, block)
    store.put_recording(recording := replace(recording, spans=packed_spans(spans)))
    return recording


def _verdicts(results: _Results, content: str) -> Iterator[Verdict]:
    for verdict in results.verdicts:
        corrected = verdict.corrected and _with_known_names(verdict.corrected)
        yield replace(verdict, content=content, corrected=corrected)
