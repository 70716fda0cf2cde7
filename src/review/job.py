"""The `review` job: verdicts into a scan, and from there to a threshold for each species and to clips to train on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..common.file_search import RESULT_MARK
from ..common.logging import log, progress
from ..common.species import Species, match
from ..common.storage import check_folder_free, read_json, replacing_folder, write_json
from ..common.window_scores import FLOOR
from ..errors import UserError, plural, some
from ..formats.clip_folders import REVIEW_COLUMNS, REVIEW_FORMAT, REVIEW_MANIFEST, REVIEW_TABLE
from ..formats.competition import is_test_audio
from ..formats.tables import parse_number, read_table, write_table
from ..media.audio import UnreadableAudio
from ..media.clips import write_clip
from ..scan.database import DATABASE
from ..scan.findings import NO_DETECTIONS, Findings
from ..scan.judging import windows_of
from ..scan.records import UNHASHED, ScannedFile
from ..scan.settings import Selection
from ..scan.store import DamagedScores, ScanStore, open_store
from ..scan.thresholds import NEVER
from ..scan.verdicts import Verdict
from . import calibration
from .earlier_clips import read_earlier_clip
from .excerpts import RATE_HZ
from .following import try_to_update_tables
from .importing import Imported, gather
from .speech_guard import SpeechGuard

THRESHOLDS = "thresholds.csv"
MIN_VERDICTS = 5
CLIP_NAME = re.compile(r"(right|wrong)/reviewed_\d{6,}\.flac")
RELEASED_FILES = (RESULT_MARK, THRESHOLDS, REVIEW_TABLE, REVIEW_MANIFEST, CLIP_NAME)
THRESHOLD_COLUMNS = (
    "species_code", "threshold", "estimated_precision", "right", "wrong", "common_name", "note", "scientific_name",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Judged:
    """A verdict with the best window that it reaches. `column` is None for a species that the model lacks."""

    verdict: Verdict
    start_s: float
    column: int | None
    score: float


def review_verdicts(
    scan: Path | str,
    verdict_files: Sequence[Path | str],
    out: Path | str,
    *,
    wanted_precision: float = 0.9,
    keep_speech: bool = False,
    overwrite: bool = False,
) -> None:
    """Store verdicts in a scan, and make thresholds and training clips of all that it then holds.

    Args:
        scan: The folder that `scan` wrote. Its tables are written again.
        verdict_files: Tables of verdicts, or other scans of the same audio. There may be none.
        out: The folder for the thresholds and clips.
        wanted_precision: The share of a species' detections that should be right at its threshold.
        keep_speech: Also write the clips that hold speech.
        overwrite: Replace an earlier review in `out`.
    """
    scan = Path(scan)
    out = Path(out)
    sources = [Path(file).expanduser() for file in verdict_files]
    if not 0 < wanted_precision <= 1:
        raise UserError("--precision lies above 0 and at most at 1, such as 0.9.")
    check_folder_free(out, REVIEW_MANIFEST, overwrite=overwrite)
    if inside := [path for path in (scan, *sources) if path.resolve().is_relative_to(out.resolve())]:
        raise UserError(f"Writing {out} would replace {inside[0]}. Choose another --out.")
    with open_store(scan) as store:
        imported = gather(store, sources)
        if not sources and not imported.current:
            raise UserError(f"The scan in {scan} has no verdicts yet. Listen with: fieldmark open {scan}")
        _store(store, imported)
        _write_review(store, imported.current, out, wanted_precision, keep_speech=keep_speech)
        source = store.read_settings().shown.source or "MODEL"
    log.info(f"Apply the thresholds with: fieldmark tables {scan} --thresholds {out / THRESHOLDS}")
    log.info(f"Learn from the verdicts with: fieldmark adapt --model {source} --scan {scan} --out my_model")
    log.info(f"Or train on the clips with: --set reviewed={out}")


def _store(store: ScanStore, imported: Imported) -> None:
    if not (os.access(store.folder, os.W_OK) and os.access(store.folder / DATABASE, os.W_OK)):
        log.warning(f"{store.folder} is read-only, so no verdict is stored in it and its tables stay as they are.")
        return
    store.verdicts.add(imported.verdicts)
    for rule in imported.rules:
        store.verdicts.add_rule(rule)
    new = plural(len(imported.verdicts), "new verdict")
    new += f" and {plural(len(imported.rules), 'rule')}" if imported.rules else ""
    log.info(f"Stored {new} in {store.folder}, which now holds {plural(len(imported.current), 'verdict')}")
    try_to_update_tables(store.folder)


def _write_review(
    store: ScanStore, verdicts: Sequence[Verdict], out: Path, precision: float, *, keep_speech: bool
) -> None:
    findings = Findings(store, replace(store.read_settings(), selection=Selection()), judged=False)
    judged = _with_scores(verdicts, findings)
    guard = SpeechGuard(keep_speech=keep_speech, channel=findings.settings.channel)
    with replacing_folder(out, RELEASED_FILES, manifest=REVIEW_MANIFEST) as draft:
        (draft / RESULT_MARK).touch()
        every = [each for of_file in judged.values() for each in of_file]
        write_table(draft / THRESHOLDS, THRESHOLD_COLUMNS, _thresholds(every, findings, precision))
        rows = list(_write_clips(judged, _Cutter(guard, findings.model.window_s, out), draft))
        write_table(draft / REVIEW_TABLE, REVIEW_COLUMNS, rows)
        model = {"name": findings.model.name, "fingerprint": findings.model.fingerprint}
        recordings = {file.name: file.content for file in judged}
        manifest = {"model": model, "precision": precision, "keep_speech": keep_speech, "recordings": recordings}
        write_json(draft / REVIEW_MANIFEST, REVIEW_FORMAT, manifest)
    guard.report()
    log.info(f"Wrote {THRESHOLDS} and {plural(len(rows), 'clip')} to {out}")


def _with_scores(verdicts: Sequence[Verdict], findings: Findings) -> dict[ScannedFile, list[Judged]]:
    """Scores come from the scan, so verdicts that were given on another model serve as well."""
    by_content = defaultdict[str, list[Verdict]](list)
    for each in verdicts:
        if each.verdict in ("right", "wrong"):
            by_content[each.content].append(each)
    named = list({each.species for each in verdicts})
    columns = dict(zip(named, match(named, findings.species), strict=True))
    judged = defaultdict(list)
    for file in findings.files:
        if own := by_content.pop(file.content, None):
            windows = _stored_windows(findings, file)
            for each in own:
                column = columns[each.species]
                starts_s = np.round(np.array(windows_of(each, file, findings.model)) * findings.model.step_s, 3)
                reached = windows[(windows["species"] == column) & np.isin(windows["start_s"], starts_s)]
                score, start_s = max(reached[["score", "start_s"]].tolist(), default=(0.0, each.start_s))
                judged[file].append(Judged(each, start_s, column, score))
    return judged


def _stored_windows(findings: Findings, file: ScannedFile) -> np.ndarray:
    try:
        return findings.windows(file)
    except DamagedScores:  # the tables report it
        return NO_DETECTIONS


def _thresholds(judged: Sequence[Judged], findings: Findings, wanted: float) -> Iterator[tuple[object, ...]]:
    by_column = defaultdict(list)
    for each in judged:
        if each.column is not None and not each.verdict.sought:
            by_column[each.column].append(each)
    counts = np.zeros((len(findings.species), calibration.STEPS), np.int32)
    for file in progress(findings.files if by_column else [], what="Counting scores", unit="file"):
        windows = _stored_windows(findings, file)
        np.add.at(counts, (windows["species"], calibration.step_of(windows["score"])), 1)
    log.info(f"Thresholds for a precision of {wanted:g}:")
    for column, own in sorted(by_column.items()):
        scores = np.array([each.score for each in own])
        right = np.array([each.verdict.verdict == "right" for each in own])
        cells: tuple[object, object]
        if len(own) < MIN_VERDICTS:
            cells = ("", "")
            note = f"fewer than {MIN_VERDICTS} verdicts, so it keeps the common threshold"
        elif found := calibration.threshold_for(wanted, scores, right, counts[column]):
            cells = (max(found[0], FLOOR), round(found[1], 3))
            note = "the lowest score checked; a lower one may do" if found[0] <= scores.min() else ""
        else:
            cells = (NEVER, "")
            note = "no score reaches the precision"
        species = findings.species[column]
        hits = int(right.sum())
        outcome = "; ".join(filter(None, [f"{hits} of {len(own)} right", note]))
        log.info(f"  {species.common_name or species.code:<28} {cells[0]!s:<6} {outcome}")
        yield species.code, *cells, hits, len(own) - hits, species.common_name, note, species.scientific_name
    if sought := sum(bool(each.verdict.sought) for each in judged):
        log.info(f"  Left out, as a search or the queue is no fair sample: {plural(sought, 'verdict')}")


class _Cutter:
    """Cuts clips from a recording or, if that is out of reach, takes those of the review that is being replaced."""

    def __init__(self, guard: SpeechGuard, seconds: float, earlier: Path) -> None:
        self._guard = guard
        self._seconds = seconds
        self._paths: dict[tuple[str, float], Path] = {}
        self._names: dict[str, str] = {}
        self._contents: dict[str, str] = {}
        self._refuse_speech = False
        self.lost: list[str] = []
        self.kept = 0
        if (earlier / REVIEW_TABLE).is_file():
            try:
                self._read(earlier)
            except UserError as error:
                log.warning(f"the earlier clips cannot be used again: {error}")

    def cut(self, file: ScannedFile, starts_s: set[float]) -> dict[float, np.ndarray]:
        try:
            return self._guard.excerpts(file, starts_s, self._seconds)
        except UnreadableAudio:
            self.lost.append(file.name)
        name = self._names.get(file.content, file.name)
        content = self._contents.get(name, file.content)
        clips = {}
        for start_s in starts_s if content == file.content or content.startswith(UNHASHED) else ():
            path = self._paths.get((name, start_s))
            if path and (samples := read_earlier_clip(path, refuse_speech=self._refuse_speech)) is not None:
                clips[start_s] = samples
        self.kept += len(clips)
        return clips

    def _read(self, folder: Path) -> None:
        manifest = read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
        self._refuse_speech = manifest.get("keep_speech", True) and not self._guard.keep_speech
        self._contents = manifest.get("recordings", {})
        self._names = {content: name for name, content in self._contents.items()}
        table = read_table(folder / REVIEW_TABLE, "clip", "file", "start_s")
        for clip, name, start_s in zip(*map(table.optional, ("clip", "file", "start_s")), strict=True):
            if CLIP_NAME.fullmatch(clip):
                self._paths[name, parse_number(start_s)] = folder / clip


def _write_clips(
    judged: Mapping[ScannedFile, Sequence[Judged]], cutter: _Cutter, folder: Path
) -> Iterator[Sequence[object]]:
    number = 0
    from_tests = []
    for file in progress(judged, what="Cutting clips", unit="file"):
        cut = cutter.cut(file, {each.start_s for each in judged[file]})
        if cut and is_test_audio(file.path):
            from_tests.append(file.name)
        for start_s, species, word in _labels(judged[file]):
            if start_s in cut:
                number += 1
                clip = f"{word}/reviewed_{number:06d}.flac"
                (folder / word).mkdir(exist_ok=True)
                write_clip(folder / clip, cut[start_s], RATE_HZ)
                yield clip, species.code, species.scientific_name, species.common_name, word, file.name, start_s
    if cutter.lost:
        log.warning(
            f"moved or changed since the scan, so no new clip is cut from {some(cutter.lost, 4)}. "
            f"Kept {plural(cutter.kept, 'earlier clip')}. Plug the drive in, or scan the files where they are now."
        )
    if from_tests:
        log.warning(f"{some(from_tests, 3)}: test soundscapes. Training on their clips spoils every score on them.")


def _labels(judged: Sequence[Judged]) -> list[tuple[float, Species, str]]:
    """A correction gives two: wrong for the model's species, and right for the true one."""
    words: dict[tuple[float, Species], str] = {}
    for each in judged:
        words[each.start_s, each.verdict.species] = each.verdict.verdict
        if each.verdict.corrected:
            words[each.start_s, each.verdict.corrected] = "right"
    return [(start_s, species, word) for (start_s, species), word in words.items()]
