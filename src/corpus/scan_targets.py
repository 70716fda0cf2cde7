"""Training targets from a scan without labels: its stored scores, their context in time, and the range model.

A species that sings nearby in the recording, and is expected at that place and season, is probably there even at a
low score. A network that learns those targets from mixed audio comes to hear what BirdNET alone misses.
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
from ..models.base import logits_of
from ..models.ranges import ALL_YEAR, MIN_PROBABILITY, week_of
from ..scan.detections import FileDetections, Findings, RangeFilter
from ..scan.file_identity import is_at
from ..scan.store import open_store

CONTEXT_S = 30
CONTEXT_SHARE = 0.3  # of the species' highest logit within that time, beside the window's own
RANGE_WEIGHT = 0.5  # of the log of the range model's probability
# That evidence is on BirdNET's scale, and a target is the sigmoid of SLOPE * (evidence + SHIFT).
SLOPE = 1.5
SHIFT = 2.5

MIN_FOUND = 0.5  # the target from which a window counts as holding a species


@dataclass(frozen=True)
class ScanTargets:
    """A recording's targets (windows, species) for the scan's windows. Any other species is absent."""

    start_s: np.ndarray
    window_s: float
    species: tuple[Species, ...]
    values: np.ndarray
    is_placed: bool  # whether the range model, or the user's list of species, has had its say

    def for_track(self, species: Sequence[Species], start_s: float, seconds: float) -> "ScanTargets":
        """Return them for other species, and for the part of the recording from `start_s`, with times counted in it."""
        near = (self.start_s > start_s - self.window_s) & (self.start_s < start_s + seconds)
        values = np.zeros((near.sum(), len(species)), np.float32)
        for own, column in enumerate(match(self.species, species)):
            if column is not None:
                values[:, column] = np.maximum(values[:, column], self.values[near, own])
        return replace(self, start_s=self.start_s[near] - start_s, species=tuple(species), values=values)

    def of_stretch(self, start_s: float, end_s: float) -> np.ndarray:
        """Return the highest targets of the windows whose middle lies in a stretch, or NaN if there is none."""
        first, stop = np.searchsorted(self.start_s, np.array([start_s, end_s]) - self.window_s / 2)
        return self.values[first:stop].max(axis=0) if stop > first else np.full(len(self.species), np.nan, np.float32)


def read_targets(scan: Path, wanted: Collection[Path], listed: Sequence[Species] = ()) -> dict[Path, ScanTargets]:
    """Compute the targets of the scan's files that are `wanted`, by their resolved paths.

    Whatever the range model says, the `listed` species are expected everywhere, and a confirmed one at its site.
    """
    targets = {}
    changed = 0
    with open_store(scan) as store:
        settings = store.read_settings()
        findings = Findings(store, settings)
        ranges = None
        if findings.needs_range_model:
            ranges = RangeFilter(findings.own_species, settings.model.source, findings.expected)
        everywhere = [at for at in match(listed, findings.own_species) if at is not None]
        expected = defaultdict[str, set[int]](lambda: set(everywhere))
        for found in map(findings.found, filter(findings.judge.has_verdicts, findings.files)):
            expected[found.site].update(found.detections["species"][found.detections["right"]].tolist())
        files = [file for file in findings.files if file.windows and file.path.resolve() in wanted]
        for file in progress(files, what="Stored scores", unit="file"):
            if not is_at(file, file.path):
                changed += 1
            elif (found := findings.found(file)).file.windows:
                targets[file.path.resolve()] = _targets(findings, found, ranges, expected[found.site])
    if changed:
        log.warning(f"{plural(changed, 'file has', 'files have')} changed since the scan in {scan}. Scan again.")
    return targets


def found_species(targets: Collection[ScanTargets], min_windows: int) -> tuple[Species, ...]:
    """List the species that are probably in at least `min_windows` windows, of recordings with a known place."""
    counts = Counter[Species]()
    for each in targets:
        if each.is_placed:
            counts.update(dict(zip(each.species, (each.values >= MIN_FOUND).sum(axis=0).tolist(), strict=True)))
    return union([species] for species, count in counts.most_common() if count >= min_windows)


def targets_of(logits: np.ndarray, in_range: np.ndarray, reach: int) -> np.ndarray:
    """Turn logits (windows, species) and range probabilities (species,) into targets. `reach` counts windows."""
    nearby = maximum_filter1d(logits, 2 * reach + 1, axis=0, mode="nearest")
    evidence = logits + CONTEXT_SHARE * (nearby - logits) + RANGE_WEIGHT * np.log(in_range)
    return expit(SLOPE * (evidence + SHIFT)).astype(np.float32)


def _targets(
    findings: Findings, found: FileDetections, ranges: RangeFilter | None, expected: Collection[int]
) -> ScanTargets:
    model = findings.model
    rows = findings.windows(found.file, 0)
    rows = rows[findings.is_species[rows["species"]]]
    columns, places = np.unique(rows["species"], return_inverse=True)
    scores = np.zeros((found.file.windows, len(columns)), np.float32)
    scores[np.rint(rows["start_s"] / model.step_s).astype(int), places] = rows["score"]
    in_range = np.ones(len(columns))
    is_placed = findings.settings.selection.species is not None
    if ranges and (position := found.place.position):
        in_range = ranges.probabilities(position, week_of(found.began) if found.began else ALL_YEAR)[columns]
        is_placed = True
    in_range[np.isin(columns, list(expected))] = 1
    in_range[np.isin(columns, findings.never_at(found.site))] = 0
    kept = in_range >= MIN_PROBABILITY
    values = targets_of(logits_of(scores[:, kept]), in_range[kept], round(CONTEXT_S / model.step_s))
    species = tuple(findings.own_species[column] for column in columns[kept])
    return ScanTargets(np.arange(len(values)) * model.step_s, model.window_s, species, values, is_placed)
