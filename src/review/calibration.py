"""Calibration of a score threshold for each species from its judged clips, to reach a target precision."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np
from scipy.special import betaincinv

from ..common.logging import log, progress
from ..common.window_scores import FLOOR
from ..errors import plural, some
from ..scan.detections import Findings, JudgedWindow
from ..scan.options import NEVER
from ..scan.store import DamagedScores

STEPS = 1000  # scores are binned in thousandths
BAND_STEPS = 100
ALPHA = 0.05  # the chance that the true precision is below its lower bound, and likewise above its upper bound
MIN_TO_SWITCH_OFF = 5  # judged clips
MOSTLY_RIGHT = 0.5
MISSED_COLUMNS = (
    "species_code", "common_name", "threshold", "share_missed", "right_under", "judged_under", "lowest_judged",
)  # fmt: skip
MAX_NEEDED = 2000  # clips; a precision that would take more to prove is too close to the wanted one


@dataclass(frozen=True)
class Sample:
    """An unbiased sample of one species' judged clips, with the histogram of that species' scores in the scan.

    Attributes:
        steps: Each clip's score, in thousandths.
        right: Whether each clip was right.
        recordings: A number for each clip's recording.
        counts: How many of the scan's windows have each of the `STEPS` scores.
    """

    steps: np.ndarray
    right: np.ndarray
    recordings: np.ndarray
    counts: np.ndarray

    def weights(self, lowest: int) -> np.ndarray:
        """Return each clip's weight: how many of the scan's windows scoring at least `lowest` it represents.

        Listeners judge each score band about equally often, but the scan has far more low scores. A band without a
        judged clip is merged into the nearest judged band below it.
        """
        above = self.steps >= lowest
        bands, band_of_clip, sizes = np.unique(self.steps[above] // BAND_STEPS, return_inverse=True, return_counts=True)
        windows = np.add.reduceat(self.counts, np.maximum(bands * BAND_STEPS, lowest))
        weights = np.zeros(len(self.steps))
        weights[above] = (np.maximum(windows, sizes) / sizes)[band_of_clip]
        return weights

    def estimate(self, lowest: int) -> "Estimate":
        """Estimate the precision at the threshold `lowest`, and the effective sample size behind it."""
        weights = self.weights(lowest)
        weights /= weights.sum()
        precision = float(np.clip(weights @ self.right, 0, 1))
        size = 1 / np.square(weights).sum()
        # Clips of one recording tend to be right or wrong together, and then count for less than separate ones.
        variance = np.square(np.bincount(self.recordings, weights * (self.right - precision))).sum()
        if variance > 1e-12:
            size = min(size, precision * (1 - precision) / variance)
        return Estimate(lowest, precision, float(size), int((self.steps >= lowest).sum()))

    def has_windows(self, estimate: "Estimate", more: int) -> bool:
        """Check that the scan has at least `more` windows left to judge at or above the estimate's threshold."""
        return bool(self.counts[estimate.lowest :].sum() >= estimate.clips + more)

    def share_lost(self, lowest: int) -> float:
        """Estimate the share of true detections that score below `lowest`, counting from the lowest judged score."""
        true = self.weights(self.steps.min()) * self.right
        return float(true[self.steps < lowest].sum() / true.sum())


@dataclass(frozen=True)
class Estimate:
    """The precision at the threshold `lowest`, from `clips` weighted clips whose effective sample size is `size`."""

    lowest: int
    precision: float
    size: float
    clips: int

    @property
    def low(self) -> float:
        return _lower_bound(self.precision, self.size)

    @property
    def high(self) -> float:
        return 1 - _lower_bound(1 - self.precision, self.size)

    def clips_needed(self, wanted: float) -> int | None:
        """Return how many more clips like these would prove the `wanted` precision, or None if it takes too many."""
        sizes = np.arange(1, MAX_NEEDED)
        proven = betaincinv(self.precision * sizes, (1 - self.precision) * sizes + 1, ALPHA) >= wanted
        return max(ceil(self.clips * (sizes[proven][0] / self.size - 1) - 1e-6), 1) if proven.any() else None


def score_steps(scores: np.ndarray) -> np.ndarray:
    """Convert scores to whole thousandths, from 0 to `STEPS - 1`."""
    return (scores * STEPS + 1e-6).astype(int).clip(0, STEPS - 1)


def best_estimate(sample: Sample, wanted: float) -> Estimate:
    """Return the estimate at the lowest threshold proven to reach `wanted`, or else the one closest to proof."""
    lowest_steps = np.unique(sample.steps[sample.right]) if sample.right.any() else [sample.steps.min()]
    estimates = [sample.estimate(int(lowest)) for lowest in lowest_steps]
    if proven := [estimate for estimate in estimates if estimate.low >= wanted]:
        return proven[0]
    needed = {estimate: estimate.clips_needed(wanted) for estimate in estimates if estimate.precision > wanted}
    if provable := {estimate: clips for estimate, clips in needed.items() if clips}:
        return min(provable, key=lambda option: (not sample.has_windows(option, provable[option]), provable[option]))
    return max(estimates, key=lambda estimate: estimate.low)


def threshold_rows(decided: Sequence[JudgedWindow], findings: Findings, wanted: float) -> Iterator[Sequence[object]]:
    """Log and yield a row of `thresholds.csv` for each model species that has an unbiased sample of judged clips."""
    by_column = defaultdict[int, list[JudgedWindow]](list)
    for judged in decided:
        is_ruled_out = judged.column in findings.never_at(findings.site_of(judged.file).name)
        if judged.column < len(findings.model.species) and not judged.outcome.is_sought and not is_ruled_out:
            by_column[judged.column].append(judged)
    counts, sites = _count_windows(findings) if by_column else (np.zeros(0), {})
    files = {judged.file: number for number, judged in enumerate(decided)}
    scores = _judged_scores(decided, findings)
    log.info(f"Thresholds for a precision of {wanted:g}, with {1 - ALPHA:.0%} confidence:")
    for column, clips in sorted(by_column.items()):
        steps = score_steps(np.array([scores[judged.file.content, judged.window, column] for judged in clips]))
        right = np.array([judged.outcome.word == "right" for judged in clips])
        sample = Sample(steps, right, np.array([files[judged.file] for judged in clips]), counts[column])
        clip_sites = np.array([findings.site_of(judged.file).name for judged in clips])
        unjudged = sorted(sites.get(column, set()) - set(clip_sites))
        shares = {site: right[clip_sites == site].mean() for site in sorted(set(clip_sites.tolist()))}
        estimate = best_estimate(sample, wanted)
        threshold, lost, needed, note = _choose_threshold(sample, estimate, wanted, unjudged, shares)
        species = findings.species[column]
        hits = int(right.sum())
        log.info(f"  {species.common_name or species.code:<28} {threshold!s:<6} {hits} of {len(clips)} right; {note}")
        precision, low, high = (round(value, 3) for value in (estimate.precision, estimate.low, estimate.high))
        yield (
            species.code, threshold, precision if isinstance(threshold, float) else "", hits, len(clips) - hits,
            species.common_name, note, species.scientific_name, low, high, lost, needed,
        )  # fmt: skip
    if sought := sum(judged.outcome.is_sought for judged in decided):
        log.info(f"  Left out as biased (from a search, the queue or a correction): {plural(sought, 'verdict')}")


def missed_rows(
    decided: Sequence[JudgedWindow], findings: Findings, thresholds: np.ndarray
) -> Iterator[Sequence[object]]:
    """Log and yield a row of `missed.csv` for each species with clips that were judged under its threshold.

    Sought clips count too, as few others lie there. They are likelier to be right, so the share errs on the high side.
    """
    scores = _judged_scores(decided, findings)
    by_column = defaultdict[int, list[tuple[float, bool]]](list)
    for judged in decided:
        if judged.column < len(findings.model.species):
            score = scores[judged.file.content, judged.window, judged.column]
            by_column[judged.column].append((score, judged.outcome.word == "right"))
    for column, clips in sorted(by_column.items()):
        clip_scores, right = map(np.array, zip(*clips, strict=True))
        is_under = clip_scores < thresholds[column]
        if is_under.any() and right.any() and thresholds[column] <= 1:
            counts = _count_windows(findings)[0][column]
            sample = Sample(score_steps(clip_scores), right, np.arange(len(right)), counts)
            share = sample.share_lost(int(score_steps(thresholds[column])))
            species = findings.species[column]
            judged_under = (int(right[is_under].sum()), int(is_under.sum()))
            log.info(
                f"  A threshold of {thresholds[column]:g} misses about {share:.0%} of the calls of "
                f"{findings.name_of(column)}: {judged_under[0]} of the {judged_under[1]} clips under it were right"
            )
            yield (
                species.code,
                species.common_name,
                thresholds[column],
                round(share, 3),
                *judged_under,
                clip_scores.min(),
            )


def _choose_threshold(
    sample: Sample, estimate: Estimate, wanted: float, unjudged_sites: Sequence[str], shares: Mapping[str, float]
) -> tuple[float | str, float | str, int | str, str]:
    """Return a species' threshold, the share of true detections it loses, the clips still needed, and a note.

    `shares` holds the share of right clips at each site that has judged clips.
    """
    lowest = max(estimate.lowest / STEPS, FLOOR)
    interval = f"{estimate.low:.2f} to {estimate.high:.2f}"
    unjudged = f"; nothing was judged at {some(unjudged_sites, 3)}" if unjudged_sites else ""
    if estimate.low >= wanted:
        lost = sample.share_lost(estimate.lowest)
        cost = f"loses {lost:.0%} of true calls" if estimate.lowest > sample.steps.min() else "a lower score may work"
        return lowest, round(lost, 3), 0, f"precision {interval}; {cost}{unjudged}"
    if needed := estimate.clips_needed(wanted):
        advice = f"about {plural(needed, 'more clip')} from {lowest:g} up would settle it"
        if not sample.has_windows(estimate, needed):
            advice += ", which this scan does not have"
        return "", "", needed, f"cannot say yet, with a precision of {interval}; {advice}"
    if max(shares.values()) >= MOSTLY_RIGHT and (bad := [site for site in shares if shares[site] < MOSTLY_RIGHT]):
        return (
            "",
            "",
            "",
            f"mostly wrong at {some(bad, 3)} and right elsewhere; say 'never here' there, and review again",
        )
    has_best = sample.steps.max() + BAND_STEPS > np.flatnonzero(sample.counts).max(initial=0)
    if estimate.high < wanted and len(sample.steps) >= MIN_TO_SWITCH_OFF and has_best and not unjudged:
        return NEVER, 1.0, 0, f"no score reaches the precision, which is {interval} at best"
    advice = unjudged or ("; judge more of its best clips" if wanted < 1 else "; no sample can prove a precision of 1")
    return "", "", "", f"cannot say yet, with a precision of {interval} at best{advice}"


def _judged_scores(decided: Sequence[JudgedWindow], findings: Findings) -> dict[tuple[str, int, int], float]:
    """Look up each judged window's score in this scan, so that verdicts given with another model can be used too."""
    score_of = lru_cache(maxsize=1)(findings.score_of)
    return {
        (judged.file.content, judged.window, judged.column): score_of(judged.file)((judged.window, judged.column))
        for judged in decided
    }


@lru_cache(maxsize=1)
def _count_windows(findings: Findings) -> tuple[np.ndarray, dict[int, set[str]]]:
    """Count each species' windows at each score, and find the sites where it is detected and not ruled out."""
    counts = np.zeros((len(findings.species), STEPS), np.int32)
    sites = defaultdict[int, set[str]](set)
    for file in progress(findings.files, what="Counting scores", unit="file"):
        with suppress(DamagedScores):  # the tables report it
            site = findings.site_of(file).name
            windows = findings.windows(file)
            windows = windows[~np.isin(windows["species"], findings.never_at(site))]
            np.add.at(counts, (windows["species"], score_steps(windows["score"])), 1)
            for column in set(windows["species"][windows["score"] >= findings.thresholds[windows["species"]]].tolist()):
                sites[column].add(site)
    return counts, sites


def _lower_bound(precision: float, size: float) -> float:
    """Return the Clopper-Pearson lower confidence bound of a precision measured on `size` clips."""
    return float(betaincinv(precision * size, (1 - precision) * size + 1, ALPHA)) if precision > 1e-9 else 0.0
