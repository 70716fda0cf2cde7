"""The `clips` command: export the best few clips of each species at each site, in a folder for each species."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.file_search import portable_name, unique_name
from ..common.logging import log, progress
from ..common.storage import check_folder_free, replacing_folder
from ..common.window_scores import FAINT_FLOOR
from ..errors import UserError, plural, some
from ..formats.tables import write_table
from ..media.audio import stem_of
from ..media.clips import write_clip
from ..scan.detections import FileDetections, Findings
from ..scan.occasions import Occasions
from ..scan.records import ScannedFile
from ..scan.settings import ScanSettings
from ..scan.store import ScanStore, open_store
from ..scan.tables import warn_if_unfinished
from .clip_cutter import RATE_HZ, ClipCutter

INDEX = "clips.csv"
COLUMNS = (
    "clip", "site", "species_code", "common_name", "scientific_name", "time", "score", "verdict", "file", "start_s",
    "end_s", "model",
)  # fmt: skip
MAX_TARGETS = 10  # a species list up to this long names target species
SPARES = 20  # extra candidates for each species and site, to replace clips with speech


class Candidate(NamedTuple):
    """A detection that may become a clip. The fields are ordered so that a better candidate compares greater."""

    confirmed: bool
    score: float
    rank: int  # decreases through the scan, so that the earlier candidate wins a tie
    start_s: float
    end_s: float
    time: str
    file: ScannedFile


Group = tuple[int, str, object]  # a species' column, a site, and a period such as a year or a night, or None
Periods = Callable[[FileDetections], Iterable[tuple[object, np.ndarray]]]  # splits a file's candidates by period


def write_clips(
    scan: Path | str,
    out: Path | str | None = None,
    *,
    per_species: int = 3,
    unlikely: bool = False,
    each: str | None = None,
    keep_speech: bool = False,
    overwrite: bool = False,
) -> Path:
    """Cut the best clips of each species at each site: confirmed ones first, then by score.

    Args:
        scan: The folder of a scan. The options of its latest tables apply.
        out: The output folder. The default is `clips`, `unlikely_clips` or `target_clips` in the scan's folder.
        per_species: The number of clips for each species at each site.
        unlikely: Take the detections of `unlikely.csv`, to check for rarities.
        each: `day` or `night`, to take the best windows of each, whatever their score. It needs a short species list.
        keep_speech: Also take clips that hold speech.
        overwrite: Replace earlier clips even though some recordings cannot be read now.

    Returns:
        The folder, in which `clips.csv` lists the clips.

    Example:
        import fieldmark

        folder = fieldmark.write_clips("season", per_species=5)
    """
    out = Path(out) if out else Path(scan, "unlikely_clips" if unlikely else "target_clips" if each else "clips")
    if per_species < 1:
        raise UserError("--per-species must be at least 1.")
    with open_store(Path(scan)) as store:
        check_folder_free(out, INDEX, overwrite=True)
        settings = store.read_settings()
        warn_if_unfinished(store, settings)
        findings = Findings(store, settings.unmerged())
        if each:
            candidates = target_candidates(store, each, per_species + SPARES // 4)
        else:
            candidates = top_candidates(
                findings,
                per_species + SPARES,
                lambda found: [(None, found.unlikely if unlikely else findings.of_species(found))],
            )
    if has_targets(settings) and not each:
        log.info("For the best windows of each night or day, whatever their score, add --each night or --each day.")
    if not candidates:
        raise UserError(
            f"{scan} has no {'unlikely ' if unlikely else ''}detection of a species, so there are no clips."
        )
    cutter = ClipCutter(settings, keep_speech=keep_speech)
    with replacing_folder(out, manifest=INDEX) as draft:
        writer = _ClipWriter(findings, draft)
        for group, candidate, samples in cut_in_rounds(cutter, candidates, per_species):
            writer.write(group, candidate, samples)
        if cutter.lost:
            _report_unreadable(cutter.lost, out, has_clips=bool(writer.rows), overwrite=overwrite)
        write_table(draft / INDEX, COLUMNS, sorted(writer.rows))
    cutter.log_withheld()
    log.info(f"Wrote {plural(len(writer.rows), 'clip')} of {len(writer.folders):,} species to {out}")
    return out


def has_targets(settings: ScanSettings) -> bool:
    return 0 < len(settings.selection.species or ()) <= MAX_TARGETS


def target_candidates(store: ScanStore, each: str, top_k: int, *, judged: bool = True) -> dict[Group, list[Candidate]]:
    """Return the best windows of each target species at each site on `each` day or night, whatever their score."""
    settings = store.read_settings()
    if each not in ("day", "night"):
        raise UserError(f"--each takes day or night, not '{each}'.")
    if not has_targets(settings):
        raise UserError(
            f"First name up to {MAX_TARGETS} target species: fieldmark tables {store.folder} --species FILE"
        )
    findings = Findings(store, settings.unmerged(FAINT_FLOOR), judged=judged, ranged=False)
    occasions = Occasions.parse(each)
    return top_candidates(
        findings,
        top_k,
        lambda found: occasions.split(found, found.detections) if found.began else [(None, found.detections)],
    )


def top_candidates(findings: Findings, top_k: int, periods: Periods) -> dict[Group, list[Candidate]]:
    """Return each group's `top_k` detections in ascending order of merit, skipping any that overlaps a better one."""
    heaps: dict[Group, list[Candidate]] = defaultdict(list)
    ranks = count(0, -1)
    most = top_k * 2 * ceil(findings.model.window_s / findings.model.step_s)  # enough, even if most overlap
    for result in progress(findings, what="Choosing clips", unit="file", total=len(findings.files)):
        for period, rows in periods(result):
            rows = rows[np.lexsort((-rows["score"], ~rows["right"], rows["species"]))]
            rows = rows[np.arange(len(rows)) - np.searchsorted(rows["species"], rows["species"]) < most]
            taken: dict[int, list[Candidate]] = defaultdict(list)
            for start_s, end_s, column, score, right in rows.tolist():
                heap = heaps[column, result.site, period]
                if len(heap) == top_k and (right, score) <= heap[0][:2]:
                    continue
                if any(start_s < other.end_s and other.start_s < end_s for other in taken[column]):
                    continue
                time = result.iso_time_at(start_s)
                taken[column].append(Candidate(right, score, next(ranks), start_s, end_s, time, result.file))
                (heapq.heappush if len(heap) < top_k else heapq.heapreplace)(heap, taken[column][-1])
    return {group: sorted(heap) for group, heap in heaps.items()}


def cut_in_rounds(
    cutter: ClipCutter, candidates: dict[Group, list[Candidate]], per_group: int
) -> Iterator[tuple[Group, Candidate, np.ndarray]]:
    """Cut each group's best clips. Each round opens a recording once, and the next round replaces failed clips."""
    missing = dict.fromkeys(candidates, per_group)
    while True:
        by_file: dict[str, list[tuple[Group, Candidate]]] = defaultdict(list)
        for group, waiting in candidates.items():
            for _ in range(min(missing[group], len(waiting))):
                candidate = waiting.pop()
                by_file[candidate.file.name].append((group, candidate))
        if not by_file:
            return
        for name in progress(sorted(by_file.keys() - cutter.lost), what="Cutting clips", unit="file"):
            wanted = by_file[name]
            clips = cutter.cut(wanted[0][1].file, [candidate.start_s for _, candidate in wanted])
            for group, candidate in wanted:
                if candidate.start_s in clips:
                    missing[group] -= 1
                    yield group, candidate, clips[candidate.start_s]


class _ClipWriter:
    """A writer that names clips, saves them in `folder`, and collects the `rows` of `clips.csv`."""

    def __init__(self, findings: Findings, folder: Path) -> None:
        self.findings = findings
        self.folder = folder
        self.rows: list[tuple[object, ...]] = []
        self.folders: dict[int, str] = {}
        self._taken = {INDEX}

    def write(self, group: Group, clip: Candidate, samples: np.ndarray) -> None:
        column, site, _ = group
        species = self.findings.species[column]
        if column not in self.folders:
            self.folders[column] = unique_name(portable_name(self.findings.name_of(column)), self._taken)
            (self.folder / self.folders[column]).mkdir()
        folder = self.folders[column]
        when = clip.time[:19].replace("T", " ").replace(":", "-")
        when = when or f"{portable_name(stem_of(clip.file.name))} at {clip.start_s:g} s"
        quality = "confirmed" if clip.confirmed else f"score {clip.score:.2f}"
        name = unique_name(f"{folder}/{folder}, {portable_name(site)}, {when}, {quality}", self._taken) + ".wav"
        write_clip(self.folder / name, samples, RATE_HZ)
        names = (species.code, species.common_name, species.scientific_name)
        verdict = "right" if clip.confirmed else ""
        source = (clip.file.name, clip.start_s, clip.end_s, self.findings.settings.model_title)
        self.rows.append((name, site, *names, clip.time, clip.score, verdict, *source))


def _report_unreadable(names: Collection[str], out: Path, *, has_clips: bool, overwrite: bool) -> None:
    """Warn of unreadable recordings. Raise instead if no clip was cut, or if earlier clips need --overwrite."""
    problem = f"{plural(len(names), 'recording has', 'recordings have')} moved or changed since the scan"
    problem += f" ({some(sorted(names), 3)})"
    advice = "Plug the drive in, or scan them where they are now"
    if not has_clips:
        raise UserError(f"No clip was cut, and nothing was replaced: {problem}. {advice}.")
    if (out / INDEX).exists() and not overwrite:
        raise UserError(f"The clips in {out} were kept: {problem}. {advice}, or add --overwrite to leave them out.")
    log.warning(f"{problem}, so their clips are missing. {advice}.")
