"""The `clips` job: the best few clips of each species at each site, in folders that a client can browse."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pathvalidate import sanitize_filename

from ..common.logging import log, progress
from ..common.species import folded
from ..common.storage import check_folder_free, replacing_folder
from ..errors import UserError, plural, some
from ..formats.tables import write_table
from ..media.audio import stem_of
from ..media.clips import write_clip
from ..scan.detections import Findings
from ..scan.records import ScannedFile
from ..scan.store import open_store
from ..scan.tables import warn_if_unfinished
from .clip_cutter import RATE_HZ, ClipCutter

INDEX = "clips.csv"
COLUMNS = (
    "clip", "site", "species_code", "common_name", "scientific_name", "time", "score", "verdict", "file", "start_s",
    "end_s",
)  # fmt: skip
SPARES = 20  # of each species and site, to take the place of clips with speech
MAX_NAME_BYTES = 48  # of each part of a name, as Windows ends a path at 260 characters


class Candidate(NamedTuple):
    """The greater is the better."""

    confirmed: bool
    score: float
    rank: int  # falls as the scan goes on, so that the first of equals wins
    start_s: float
    end_s: float
    time: str
    file: ScannedFile


Group = tuple[int, str]  # a species' column and a site


def write_clips(
    scan: Path | str,
    out: Path | str | None = None,
    *,
    per_species: int = 3,
    unlikely: bool = False,
    keep_speech: bool = False,
    overwrite: bool = False,
) -> Path:
    """Cut the best clips of each species at each site: confirmed ones first, then by score.

    Args:
        scan: The folder of a scan. The options of its latest tables apply.
        out: Where the clips go. By default `clips` in the scan's folder, or `unlikely_clips`.
        per_species: How many of each species at each site.
        unlikely: Take the detections of `unlikely.csv`, to check for rarities.
        keep_speech: Also take clips that hold speech.
        overwrite: Replace earlier clips even though some recordings cannot be read now.

    Returns:
        The folder, in which `clips.csv` lists the clips.

    Example:
        import fieldmark

        folder = fieldmark.write_clips("season", per_species=5)
    """
    out = Path(out) if out else Path(scan, "unlikely_clips" if unlikely else "clips")
    if per_species < 1:
        raise UserError("--per-species is at least 1.")
    with open_store(Path(scan)) as store:
        check_folder_free(out, INDEX, overwrite=True)
        settings = store.read_settings()
        warn_if_unfinished(store, settings)
        findings = Findings(store, replace(settings, selection=replace(settings.selection, merge=False)))
        candidates = _best(findings, per_species + SPARES, unlikely=unlikely)
    if not candidates:
        raise UserError(
            f"{scan} has no {'unlikely ' if unlikely else ''}detection of a species, so there are no clips."
        )
    cutter = ClipCutter(settings, keep_speech=keep_speech)
    with replacing_folder(out, manifest=INDEX) as draft:
        writer = _ClipWriter(findings, draft)
        for group, candidate, samples in _cut_in_rounds(cutter, candidates, per_species):
            writer.write(group, candidate, samples)
        if cutter.lost:
            _refuse_or_warn(cutter.lost, out, has_clips=bool(writer.rows), overwrite=overwrite)
        write_table(draft / INDEX, COLUMNS, sorted(writer.rows))
    cutter.log_withheld()
    log.info(f"Wrote {plural(len(writer.rows), 'clip')} of {len(writer.folders):,} species to {out}")
    return out


def _best(findings: Findings, most: int, *, unlikely: bool) -> dict[Group, list[Candidate]]:
    """The best last."""
    heaps: dict[Group, list[Candidate]] = defaultdict(list)
    ranks = count(0, -1)
    for found in progress(findings, what="Choosing clips", unit="file", total=len(findings.files)):
        rows = found.unlikely if unlikely else findings.of_species(found)
        taken: dict[int, list[Candidate]] = defaultdict(list)
        for start_s, end_s, column, score, right in rows[np.lexsort((-rows["score"], ~rows["right"]))].tolist():
            heap = heaps[column, found.site]
            if len(heap) == most and (right, score) <= heap[0][:2]:
                continue
            if any(start_s < other.end_s and other.start_s < end_s for other in taken[column]):
                continue
            candidate = Candidate(right, score, next(ranks), start_s, end_s, found.iso_time_at(start_s), found.file)
            taken[column].append(candidate)
            (heapq.heappush if len(heap) < most else heapq.heapreplace)(heap, candidate)
    return {group: sorted(heap) for group, heap in heaps.items()}


def _cut_in_rounds(
    cutter: ClipCutter, candidates: dict[Group, list[Candidate]], per_group: int
) -> Iterator[tuple[Group, Candidate, np.ndarray]]:
    """Cut each group's best clips. A round opens each recording once, and the next round replaces clips that failed."""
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
    """Names clips and writes them into `folder`. It gathers the `rows` of their index."""

    def __init__(self, findings: Findings, folder: Path) -> None:
        self.findings = findings
        self.folder = folder
        self.rows: list[tuple[object, ...]] = []
        self.folders: dict[int, str] = {}
        self._taken = {INDEX}

    def write(self, group: Group, clip: Candidate, samples: np.ndarray) -> None:
        column, site = group
        species = self.findings.species[column]
        if column not in self.folders:
            self.folders[column] = self._unused(portable_name(self.findings.name_of(column)))
            (self.folder / self.folders[column]).mkdir()
        folder = self.folders[column]
        when = clip.time[:19].replace("T", " ").replace(":", "-")
        when = when or f"{portable_name(stem_of(clip.file.name))} at {clip.start_s:g} s"
        quality = "confirmed" if clip.confirmed else f"score {clip.score:.2f}"
        name = self._unused(f"{folder}/{folder}, {portable_name(site)}, {when}, {quality}") + ".wav"
        write_clip(self.folder / name, samples, RATE_HZ)
        names = (species.code, species.common_name, species.scientific_name)
        verdict = "right" if clip.confirmed else ""
        self.rows.append((name, site, *names, clip.time, clip.score, verdict, clip.file.name, clip.start_s, clip.end_s))

    def _unused(self, name: str) -> str:
        """Also on a disk that knows no letter case."""
        choices = (name if number == 1 else f"{name} ({number})" for number in count(1))
        choice = next(choice for choice in choices if folded(choice) not in self._taken)
        self._taken.add(folded(choice))
        return choice


def portable_name(text: str) -> str:
    """Turn text into a file name that every system accepts and shows."""
    name = sanitize_filename(text.encode(errors="replace").decode(), " ", max_len=MAX_NAME_BYTES, fs_encoding="utf-8")
    return " ".join(name.split()).strip(". ") or "_"


def _refuse_or_warn(names: Collection[str], out: Path, *, has_clips: bool, overwrite: bool) -> None:
    """Report the recordings that cannot be read, and refuse to replace earlier clips unless that was asked for."""
    lost = f"{plural(len(names), 'recording has', 'recordings have')} moved or changed since the scan"
    lost += f" ({some(sorted(names), 3)})"
    way_out = "Plug the drive in, or scan them where they are now"
    if not has_clips:
        raise UserError(f"No clip was cut, and nothing was replaced: {lost}. {way_out}.")
    if (out / INDEX).exists() and not overwrite:
        raise UserError(f"The clips in {out} stay as they are: {lost}. {way_out}, or add --overwrite to do without.")
    log.warning(f"{lost}, so their clips are missing. {way_out}.")
