"""The `review` command: import verdicts into a scan, then write per-species thresholds and training clips."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..common.file_search import printable
from ..common.logging import log, progress
from ..common.species import Species
from ..common.storage import check_folder_free, read_json, replacing_folder, write_json
from ..errors import UserError, plural, some
from ..formats.clip_folders import REVIEW_COLUMNS, REVIEW_FORMAT, REVIEW_MANIFEST, REVIEW_TABLE
from ..formats.competition import is_test_audio
from ..formats.tables import parse_number, read_table, write_table
from ..media.clips import write_clip
from ..scan.database import DATABASE
from ..scan.detections import Findings, JudgedWindow
from ..scan.file_identity import is_hashed
from ..scan.options import COLUMNS as THRESHOLD_COLUMNS
from ..scan.records import ScannedFile
from ..scan.settings import ScanModel, TableSettings
from ..scan.store import ScanStore, open_store
from ..scan.windows import span_of
from .calibration import MISSED_COLUMNS, missed_rows, threshold_rows
from .clip_cutter import RATE_HZ, ClipCutter
from .table_refresh import try_to_update_tables
from .verdict_import import Imported, gather

THRESHOLDS = "thresholds.csv"
CLIP_NAME = re.compile(r"(right|wrong)/reviewed_\d{6,}\.flac")


def review_verdicts(
    scan: Path | str,
    verdict_files: Sequence[Path | str],
    out: Path | str,
    *,
    wanted_precision: float = 0.9,
    keep_speech: bool = False,
    overwrite: bool = False,
) -> None:
    """Import verdicts into a scan, then write thresholds and training clips from all the verdicts that it holds.

    Args:
        scan: The folder that `scan` wrote. Its tables are written again.
        verdict_files: Tables of verdicts, or other scans of the same audio. The list may be empty.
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
        _store_verdicts(store, imported)
        settings = replace(store.read_settings(), selection=TableSettings())
        findings = Findings(store, settings, ranged=False, unstored=imported.verdicts)
        in_use = Findings(store, store.read_settings(), judged=False, limited=False).thresholds
        _write_review(findings, in_use, out, wanted_precision, keep_speech=keep_speech)
        source = settings.shown.source or "MODEL"
    log.info(f"Apply the thresholds with: fieldmark tables {scan} --thresholds {out / THRESHOLDS}")
    log.info(f"Learn from the verdicts with: fieldmark adapt --model {source} --scan {scan} --out my_model")
    log.info(f"Or train on the clips with: --set reviewed={out}")


def _store_verdicts(store: ScanStore, imported: Imported) -> None:
    if not (os.access(store.folder, os.W_OK) and os.access(store.folder / DATABASE, os.W_OK)):
        log.warning(f"{store.folder} is read-only, so no verdict is stored in it and its tables stay as they are.")
        return
    store.verdicts.add(imported.verdicts, imported.rules)
    new = plural(imported.changes, "new verdict")
    new += f" and {plural(len(imported.rules), 'rule')}" if imported.rules else ""
    log.info(f"Stored {new} in {store.folder}, which now holds {plural(imported.total, 'verdict')}")
    try_to_update_tables(store.folder)


def _write_review(findings: Findings, in_use: np.ndarray, out: Path, precision: float, *, keep_speech: bool) -> None:
    """Write the thresholds, the training clips, their table and the manifest. `in_use` has today's thresholds."""
    recordings = {file.content: file for file in reversed(findings.files)}  # copies share their verdicts
    decided = [
        judged
        for judged in findings.judged_windows(sorted(recordings.values(), key=lambda file: file.name))
        if judged.outcome.is_decided and judged.outcome.is_main
    ]
    cutter = ClipCutter(findings.settings, keep_speech=keep_speech)
    with replacing_folder(out, manifest=REVIEW_MANIFEST) as draft:
        write_table(draft / THRESHOLDS, THRESHOLD_COLUMNS, threshold_rows(decided, findings, precision))
        if missed := list(missed_rows(decided, findings, in_use)):
            write_table(draft / "missed.csv", MISSED_COLUMNS, missed)
        rows = list(_write_clips(decided, findings.model, cutter, _EarlierClips(out), draft))
        write_table(draft / REVIEW_TABLE, REVIEW_COLUMNS, rows)
        model = {"name": findings.model.name, "fingerprint": findings.model.fingerprint}
        contents = {judged.file.name: judged.file.content for judged in decided}
        manifest = {"model": model, "precision": precision, "keep_speech": keep_speech, "recordings": contents}
        write_json(draft / REVIEW_MANIFEST, REVIEW_FORMAT, manifest)
    cutter.log_withheld()
    log.info(f"Wrote {THRESHOLDS} and {plural(len(rows), 'clip')} to {out}")


class _EarlierClips:
    """The clips of an earlier review in `folder`, which are reused for recordings that can no longer be read."""

    def __init__(self, folder: Path) -> None:
        self._paths: dict[tuple[str, float], Path] = {}
        self._manifest: dict[str, Any] = {}
        try:
            if (folder / REVIEW_TABLE).is_file():
                self._manifest = read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
                table = read_table(folder / REVIEW_TABLE, "clip", "file", "start_s")
                for clip, name, start_s in zip(*map(table.optional, ("clip", "file", "start_s")), strict=True):
                    if CLIP_NAME.fullmatch(clip):
                        self._paths[name, parse_number(start_s)] = folder / clip
        except UserError as error:
            log.warning(f"the earlier clips cannot be reused: {error}")
        self._contents: dict[str, str] = self._manifest.get("recordings", {})
        self._names = {content: name for name, content in self._contents.items()}

    def clips_of(self, file: ScannedFile, starts_s: Iterable[float], cutter: ClipCutter) -> dict[float, np.ndarray]:
        """Return a file's earlier clips by start time, or none if they were cut from different audio."""
        name = self._names.get(file.content, file.name)
        content = self._contents.get(name, "")
        speech_checked = not self._manifest.get("keep_speech", True)
        clips = {}
        for start_s in starts_s if content == file.content or not is_hashed(content) else ():
            path = self._paths.get((name, start_s))
            if path and (samples := cutter.reuse(path, speech_checked=speech_checked)) is not None:
                clips[start_s] = samples
        return clips


def _write_clips(
    decided: Sequence[JudgedWindow], model: ScanModel, cutter: ClipCutter, earlier: _EarlierClips, folder: Path
) -> Iterator[Sequence[object]]:
    """Write each judged clip into `right/` or `wrong/`, and yield its row of the review's table."""
    by_file = defaultdict[ScannedFile, list[tuple[float, Species, str]]](list)
    for judged in decided:
        by_file[judged.file].append(
            (span_of(judged.file, model, judged.window)[0], judged.species, judged.outcome.word)
        )
    number = 0
    from_tests = []
    for file in progress(by_file, what="Cutting clips", unit="file"):
        starts_s = {start_s for start_s, _, _ in by_file[file]}
        cut = cutter.cut(file, starts_s)
        if file.name in cutter.lost:
            cut = earlier.clips_of(file, starts_s, cutter)
        if cut and is_test_audio(file.path):
            from_tests.append(file.name)
        for start_s, species, word in by_file[file]:
            if start_s in cut:
                number += 1
                clip = f"{word}/reviewed_{number:06d}.flac"
                (folder / word).mkdir(exist_ok=True)
                write_clip(folder / clip, cut[start_s], RATE_HZ)
                yield clip, *astuple(species), word, file.name, start_s, printable(file.path)
    cutter.warn_of_lost()
    if from_tests:
        log.warning(f"training on clips of test soundscapes invalidates their scores: {some(from_tests, 3)}")
