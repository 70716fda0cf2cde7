"""Training targets from a scan without labels: its stored scores, their context in time, and the range model.

A species that sings nearby in the recording, and is expected at that place and season, is probably there even at a
low score. A network that learns those targets from mixed audio learns to detect what BirdNET alone misses.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import expit

from ..common.logging import log, progress
from ..common.species import Species, match, union
from ..errors import plural
from ..models.base import to_logits
from ..models.ranges import ALL_YEAR, MIN_PROBABILITY, week_of
from ..scan.detections import FileDetections, Findings, RangeFilter
from ..scan.file_identity import holds_recording
from ..scan.store import open_store
from ..scan.windows import spans_of, window_numbers

CONTEXT_S = 30
CONTEXT_SHARE = 0.3  # weight of the species' highest logit within CONTEXT_S; the window's own gets the rest
RANGE_WEIGHT = 0.5  # weight of the log of the range model's probability
# The resulting evidence is on BirdNET's logit scale, and a target is the sigmoid of SLOPE * (evidence + SHIFT).
SLOPE = 1.5
SHIFT = 2.5

MIN_FOUND = 0.5  # a window counts as holding a species if its target is at least this


@dataclass(frozen=True)
class ScanTargets:
    """A recording's targets (windows, species) for the scan's windows. Any other species is absent."""

    start_s: np.ndarray
    window_s: float
    species: tuple[Species, ...]
    values: np.ndarray
    is_placed: bool  # whether the range model or the user's species list has filtered the species

    def for_track(self, species: Sequence[Species], start_s: float, seconds: float) -> "ScanTargets":
        """Return the targets for `species` in the `seconds` from `start_s`, with times relative to `start_s`."""
        near = (self.start_s > start_s - self.window_s) & (self.start_s < start_s + seconds)
        values = np.zeros((near.sum(), len(species)), np.float32)
        for source, column in enumerate(match(self.species, species)):
            if column is not None:
                values[:, column] = np.maximum(values[:, column], self.values[near, source])
        return replace(self, start_s=self.start_s[near] - start_s, species=tuple(species), values=values)

    def in_span(self, start_s: float, end_s: float) -> np.ndarray:
        """Return each species' highest target in the windows centred in a time span, or NaN if there are none."""
        first, stop = np.searchsorted(self.start_s, np.array([start_s, end_s]) - self.window_s / 2)
        return self.values[first:stop].max(axis=0) if stop > first else np.full(len(self.species), np.nan, np.float32)


def read_targets(scan: Path, wanted: Collection[Path], listed: Sequence[Species] = ()) -> dict[Path, ScanTargets]:
    """Compute the targets of the scan's files whose resolved paths are `wanted`, and return them by that path.

    Whatever the range model says, the `listed` species are expected everywhere, and confirmed species at their site.
    """
    targets = {}
    changed = 0
    with open_store(scan) as store:
        settings = store.read_settings()
        findings = Findings(store, settings, limited=False)
        ranges = None
        if findings.needs_range_model:
            ranges = RangeFilter(findings.own_species, settings.model.source, findings.expected)
        everywhere = [column for column in match(listed, findings.own_species) if column is not None]
        expected = defaultdict[str, set[int]](lambda: set(everywhere))
        for detected in map(findings.found, filter(findings.judge.has_verdicts, findings.files)):
            expected[detected.site].update(detected.detections["species"][detected.detections["right"]].tolist())
        files = [file for file in findings.files if file.windows and file.path.resolve() in wanted]
        for file in progress(files, what="Stored scores", unit="file"):
            if not holds_recording(file, file.path):
                changed += 1
            elif (detected := findings.found(file)).file.windows:
                targets[file.path.resolve()] = _file_targets(findings, detected, ranges, expected[detected.site])
    if changed:
        log.warning(f"{plural(changed, 'file has', 'files have')} changed since the scan in {scan}. Scan again.")
    return targets


def found_species(targets: Collection[ScanTargets], min_windows: int) -> tuple[Species, ...]:
    """List the species likely present in at least `min_windows` windows. Targets without `is_placed` are ignored."""
    counts = Counter[Species]()
    for file in targets:
        if file.is_placed:
            counts.update(dict(zip(file.species, (file.values >= MIN_FOUND).sum(axis=0).tolist(), strict=True)))
    return union([species] for species, count in counts.most_common() if count >= min_windows)


def targets_of(logits: np.ndarray, in_range: np.ndarray, reach: int) -> np.ndarray:
    """Turn logits (windows, species) and range probabilities (species,) into targets. `reach` is in windows."""
    nearby = maximum_filter1d(logits, 2 * reach + 1, axis=0, mode="nearest")
    evidence = logits + CONTEXT_SHARE * (nearby - logits) + RANGE_WEIGHT * np.log(in_range)
    return expit(SLOPE * (evidence + SHIFT)).astype(np.float32)


def _file_targets(
    findings: Findings, detected: FileDetections, ranges: RangeFilter | None, expected: Collection[int]
) -> ScanTargets:
    """Compute one file's targets from its stored scores, leaving out the species that are out of range."""
    model = findings.model
    rows = findings.windows(detected.file, 0)
    rows = rows[findings.is_species[rows["species"]]]
    columns, places = np.unique(rows["species"], return_inverse=True)
    scores = np.zeros((detected.file.windows, len(columns)), np.float32)
    scores[window_numbers(detected.file, model, rows["start_s"], rows["end_s"]), places] = rows["score"]
    in_range = np.ones(len(columns))
    is_placed = findings.settings.selection.species is not None
    if ranges and (position := detected.place.position):
        in_range = ranges.probabilities(position, week_of(detected.began) if detected.began else ALL_YEAR)[columns]
        is_placed = True
    in_range[np.isin(columns, list(expected))] = 1
    in_range[np.isin(columns, findings.never_at(detected.site))] = 0
    kept = in_range >= MIN_PROBABILITY
    values = targets_of(to_logits(scores[:, kept]), in_range[kept], round(CONTEXT_S / model.step_s))
    species = tuple(findings.own_species[column] for column in columns[kept])
    start_s, _ = spans_of(detected.file, model, np.arange(len(values)))
    return ScanTargets(start_s, model.window_s, species, values, is_placed)
