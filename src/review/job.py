"""The `review` job: a listener's verdicts to a threshold for each species, and to clips to train on."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..common.file_search import RESULT_MARK
from ..common.logging import log, progress
from ..common.species import from_label, match
from ..common.storage import check_folder_free, replacing_folder, write_json
from ..common.window_scores import FLOOR
from ..errors import UserError, some
from ..formats import clip_folders
from ..formats.competition import is_test_audio
from ..formats.tables import write_table
from ..media.audio import UnreadableAudio
from ..media.clips import write_clip
from ..scan.findings import Findings
from ..scan.records import ScannedFile
from ..scan.settings import Selection
from ..scan.store import open_store
from ..scan.thresholds import NEVER
from . import calibration
from .excerpts import RATE_HZ, excerpts
from .verdicts import Claim, read_verdicts

THRESHOLDS = "thresholds.csv"
MIN_VERDICTS = 5
RELEASED_FILES = (
    RESULT_MARK,
    THRESHOLDS,
    clip_folders.REVIEW_TABLE,
    clip_folders.REVIEW_MANIFEST,
    re.compile(r"(right|wrong)/reviewed_\d{6,}\.flac"),
)
THRESHOLD_COLUMNS = ("species_code", "threshold", "estimated_precision", "right", "wrong", "common_name", "note")


@dataclass(frozen=True)
class Judged:
    start_s: float
    column: int
    score: float
    right: bool


def review_verdicts(
    scan: Path | str,
    verdict_files: Sequence[Path | str],
    out: Path | str,
    *,
    wanted_precision: float = 0.9,
    overwrite: bool = False,
) -> None:
    out = Path(out)
    sources = [Path(file).expanduser() for file in verdict_files]
    if not 0 < wanted_precision <= 1:
        raise UserError("--precision lies above 0 and at most at 1, such as 0.9.")
    check_folder_free(out, clip_folders.REVIEW_MANIFEST, overwrite=overwrite)
    if inside := [path for path in (Path(scan), *sources) if path.resolve().is_relative_to(out.resolve())]:
        raise UserError(f"Writing {out} would replace {inside[0]}. Choose another --out.")
    verdicts = read_verdicts(sources)
    with open_store(Path(scan)) as store:
        findings = Findings(store, replace(store.read_settings(), selection=Selection()), judged=False)
        judged = _in_scan(verdicts, findings)
        if not judged:
            raise UserError(f"{some(sources)} holds no verdict on a file and species of the scan in {scan}.")
        with replacing_folder(out, RELEASED_FILES, manifest=clip_folders.REVIEW_MANIFEST) as draft:
            (draft / RESULT_MARK).touch()
            every = [each for of_file in judged.values() for each in of_file]
            write_table(draft / THRESHOLDS, THRESHOLD_COLUMNS, _thresholds(every, findings, wanted_precision))
            rows = list(_write_clips(judged, findings, draft))
            write_table(draft / clip_folders.REVIEW_TABLE, clip_folders.REVIEW_COLUMNS, rows)
            model = {"name": findings.model.name, "fingerprint": findings.model.fingerprint}
            write_json(
                draft / clip_folders.REVIEW_MANIFEST,
                clip_folders.REVIEW_FORMAT,
                {"model": model, "precision": wanted_precision},
            )
    log.info(f"Wrote {THRESHOLDS} and {len(rows):,} clips to {out}")
    log.info(f"Apply the thresholds with: fieldmark tables {scan} --thresholds {out / THRESHOLDS}")
    log.info(f"Train on the clips with: --set reviewed={out}")


def _in_scan(verdicts: Mapping[Claim, bool], findings: Findings) -> dict[str, list[Judged]]:
    """Scores come from the scan, so verdicts also serve a later scan of the same files with another model."""
    codes = sorted({claim.code for claim in verdicts})
    columns = dict(zip(codes, match([from_label(code) for code in codes], findings.species), strict=True))
    claims = defaultdict(list)
    judged = defaultdict(list)
    unknown = set()
    for claim in verdicts:
        claims[claim.file].append(claim)
    by_last_part = defaultdict(list)
    for name in (file.name for file in findings.files):
        by_last_part[name.rpartition("/")[2]].append(name)
    for name in sorted(claims):
        if (file := findings.store.find(name) or _under_another_root(name, findings, by_last_part)) is None:
            unknown.add(name)
            continue
        windows = findings.windows(file)
        for claim in claims[name]:
            if (column := columns[claim.code]) is None or not 0 <= claim.start_s < file.seconds:
                unknown.add(claim.code if column is None else f"{claim.start_s:g} s of {name}")
                continue
            middles = (windows["start_s"] + windows["end_s"]) / 2
            inside = windows[(windows["species"] == column) & (middles > claim.start_s) & (middles < claim.end_s)]
            exact = inside[(inside["start_s"] == claim.start_s) & (inside["end_s"] == claim.end_s)]
            pairs = (exact if len(exact) else inside)[["score", "start_s"]].tolist()
            score, start_s = max(pairs, default=(0.0, claim.start_s))
            judged[file.name].append(Judged(start_s, column, score, verdicts[claim]))
    if unknown:
        log.warning(f"not in this scan, so their verdicts are left out: {some(sorted(unknown))}")
    return judged


def _under_another_root(name: str, findings: Findings, by_last_part: Mapping[str, list[str]]) -> ScannedFile | None:
    """A file's name grows or shrinks when a folder above or below is scanned. Only a single match is trusted."""
    others = by_last_part.get(name.rpartition("/")[2], [])
    matches = [other for other in others if other.endswith(f"/{name}") or name.endswith(f"/{other}")]
    return findings.store.find(matches[0]) if len(matches) == 1 else None


def _thresholds(judged: Sequence[Judged], findings: Findings, wanted: float) -> Iterator[tuple[object, ...]]:
    counts = np.zeros((len(findings.species), calibration.STEPS), np.int32)
    for file in findings.files:
        windows = findings.windows(file)
        np.add.at(counts, (windows["species"], calibration.step_of(windows["score"])), 1)
    by_column = defaultdict(list)
    for each in judged:
        by_column[each.column].append(each)
    log.info(f"Thresholds for a precision of {wanted:g}:")
    for column, own in sorted(by_column.items()):
        scores = np.array([each.score for each in own])
        right = np.array([each.right for each in own])
        cells: tuple[object, object]
        if len(own) < MIN_VERDICTS:
            cells = ("", "")
            note = f"fewer than {MIN_VERDICTS} verdicts, so it keeps the common threshold"
        elif found := calibration.threshold_for(wanted, scores, right, counts[column]):
            cells = (max(found[0], FLOOR), round(found[1], 3))
            note = ""
            if found[0] <= scores.min():
                note = "the lowest score checked; a lower one may do"
        else:
            cells = (NEVER, "")
            note = "no score reaches the precision"
        species = findings.species[column]
        hits = int(right.sum())
        outcome = "; ".join(filter(None, [f"{hits} of {len(own)} right", note]))
        log.info(f"  {species.common_name or species.code:<28} {cells[0]!s:<6} {outcome}")
        yield species.code, *cells, hits, len(own) - hits, species.common_name, note


def _write_clips(
    judged: Mapping[str, Sequence[Judged]], findings: Findings, folder: Path
) -> Iterator[Sequence[object]]:
    number = 0
    from_tests = []
    for name in progress(judged, what="Cutting clips", unit="file"):
        file = findings.store.find(name)
        assert isinstance(file, ScannedFile)
        try:
            cut = excerpts(
                file, (each.start_s for each in judged[name]), findings.model.window_s, findings.settings.channel
            )
        except UnreadableAudio as error:
            log.warning(f"{name}: {error}; it gives no clips")
            continue
        from_tests += [name] * is_test_audio(file.path)
        for each in (each for each in judged[name] if each.start_s in cut):
            number = number + 1
            verdict = "right" if each.right else "wrong"
            species = findings.species[each.column]
            clip = f"{verdict}/reviewed_{number:06d}.flac"
            (folder / verdict).mkdir(exist_ok=True)
            write_clip(folder / clip, cut[each.start_s], RATE_HZ)
            yield clip, species.code, species.scientific_name, species.common_name, verdict, name, each.start_s
    if from_tests:
        log.warning(f"{some(from_tests, 3)}: test soundscapes. Training on their clips spoils every score on them.")
