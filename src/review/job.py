"""The `review` job: verdicts into a scan, and from there to a threshold for each species and to clips to train on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..common.file_search import RESULT_MARK
from ..common.logging import log, progress
from ..common.species import Species
from ..common.storage import check_folder_free, read_json, replacing_folder, write_json
from ..errors import UserError, plural, some
from ..formats.clip_folders import REVIEW_COLUMNS, REVIEW_FORMAT, REVIEW_MANIFEST, REVIEW_TABLE
from ..formats.competition import is_test_audio
from ..formats.tables import parse_number, read_table, write_table
from ..media.audio import UnreadableAudio
from ..media.clips import write_clip
from ..scan.database import DATABASE
from ..scan.findings import Findings, JudgedWindow
from ..scan.judging import span_of
from ..scan.records import UNHASHED, ScannedFile
from ..scan.settings import ScanModel, Selection
from ..scan.store import ScanStore, open_store
from ..scan.thresholds import COLUMNS as THRESHOLD_COLUMNS
from .calibration import threshold_rows
from .earlier_clips import read_earlier_clip
from .excerpts import RATE_HZ
from .following import try_to_update_tables
from .importing import Imported, gather
from .speech_guard import SpeechGuard

THRESHOLDS = "thresholds.csv"
CLIP_NAME = re.compile(r"(right|wrong)/reviewed_\d{6,}\.flac")
RELEASED_FILES = (RESULT_MARK, THRESHOLDS, REVIEW_TABLE, REVIEW_MANIFEST, CLIP_NAME)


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
        raise UserError("--precision must be greater than 0 and at most 1, such as 0.9.")
    check_folder_free(out, REVIEW_MANIFEST, overwrite=overwrite)
    if inside := [path for path in (scan, *sources) if path.resolve().is_relative_to(out.resolve())]:
        raise UserError(f"Writing {out} would replace {inside[0]}. Choose another --out.")
    with open_store(scan) as store:
        imported = gather(store, sources)
        if not sources and not imported.total:
            raise UserError(f"The scan in {scan} has no verdicts yet. Listen with: fieldmark open {scan}")
        _store(store, imported)
        settings = replace(store.read_settings(), selection=Selection())
        findings = Findings(store, settings, ranged=False, unstored=imported.verdicts)
        _write_review(findings, out, wanted_precision, keep_speech=keep_speech)
        source = settings.shown.source or "MODEL"
    log.info(f"Apply the thresholds with: fieldmark tables {scan} --thresholds {out / THRESHOLDS}")
    log.info(f"Learn from the verdicts with: fieldmark adapt --model {source} --scan {scan} --out my_model")
    log.info(f"Or train on the clips with: --set reviewed={out}")


def _store(store: ScanStore, imported: Imported) -> None:
    if not (os.access(store.folder, os.W_OK) and os.access(store.folder / DATABASE, os.W_OK)):
        log.warning(f"{store.folder} is read-only, so no verdict is stored in it and its tables stay as they are.")
        return
    store.verdicts.add(imported.verdicts, imported.rules)
    new = plural(imported.changes, "new verdict")
    new += f" and {plural(len(imported.rules), 'rule')}" if imported.rules else ""
    log.info(f"Stored {new} in {store.folder}, which now holds {plural(imported.total, 'verdict')}")
    try_to_update_tables(store.folder)


def _write_review(findings: Findings, out: Path, precision: float, *, keep_speech: bool) -> None:
    recordings = {file.content: file for file in reversed(findings.files)}  # copies share their verdicts
    decided = [
        judged
        for judged in findings.judged_windows(sorted(recordings.values(), key=lambda file: file.name))
        if judged.outcome.is_decided and judged.outcome.is_main
    ]
    guard = SpeechGuard(keep_speech=keep_speech, channel=findings.settings.channel)
    with replacing_folder(out, RELEASED_FILES, manifest=REVIEW_MANIFEST) as draft:
        (draft / RESULT_MARK).touch()
        write_table(draft / THRESHOLDS, THRESHOLD_COLUMNS, threshold_rows(decided, findings, precision))
        rows = list(_write_clips(decided, findings.model, _Cutter(guard, findings.model.window_s, out), draft))
        write_table(draft / REVIEW_TABLE, REVIEW_COLUMNS, rows)
        model = {"name": findings.model.name, "fingerprint": findings.model.fingerprint}
        contents = {judged.file.name: judged.file.content for judged in decided}
        manifest = {"model": model, "precision": precision, "keep_speech": keep_speech, "recordings": contents}
        write_json(draft / REVIEW_MANIFEST, REVIEW_FORMAT, manifest)
    guard.report()
    log.info(f"Wrote {THRESHOLDS} and {plural(len(rows), 'clip')} to {out}")


class _Cutter:
    """Cuts clips from a recording or, if that is out of reach, takes those of the review that is being replaced."""

    def __init__(self, guard: SpeechGuard, seconds: float, earlier: Path) -> None:
        self._guard = guard
        self._seconds = seconds
        self._paths: dict[tuple[str, float], Path] = {}
        self._names: dict[str, str] = {}
        self._contents: dict[str, str] = {}
        self._was_guarded = False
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
            if path and (samples := read_earlier_clip(path, self._guard, was_guarded=self._was_guarded)) is not None:
                clips[start_s] = samples
        self.kept += len(clips)
        return clips

    def _read(self, folder: Path) -> None:
        manifest = read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
        self._was_guarded = not manifest.get("keep_speech", True)
        self._contents = manifest.get("recordings", {})
        self._names = {content: name for name, content in self._contents.items()}
        table = read_table(folder / REVIEW_TABLE, "clip", "file", "start_s")
        for clip, name, start_s in zip(*map(table.optional, ("clip", "file", "start_s")), strict=True):
            if CLIP_NAME.fullmatch(clip):
                self._paths[name, parse_number(start_s)] = folder / clip


def _write_clips(
    decided: Sequence[JudgedWindow], model: ScanModel, cutter: _Cutter, folder: Path
) -> Iterator[Sequence[object]]:
    by_file = defaultdict[ScannedFile, list[tuple[float, Species, str]]](list)
    for judged in decided:
        by_file[judged.file].append(
            (span_of(judged.file, model, judged.window)[0], judged.species, judged.outcome.word)
        )
    number = 0
    from_tests = []
    for file in progress(by_file, what="Cutting clips", unit="file"):
        cut = cutter.cut(file, {start_s for start_s, _, _ in by_file[file]})
        if cut and is_test_audio(file.path):
            from_tests.append(file.name)
        for start_s, species, word in by_file[file]:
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
