"""What verdicts do to a file's detections."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..common.species import Species, lacking, match, union
from .detections import DETECTION
from .records import ScannedFile
from .settings import ScanModel
from .verdicts import NeverHere, Verdict

SAME_S = 2e-3


class Judge:
    """`species` are the model's, and after them those that only a listener has named."""

    def __init__(self, verdicts: Sequence[Verdict], rules: Sequence[NeverHere], model: ScanModel) -> None:
        self._model = model
        self._verdicts = defaultdict[str, list[Verdict]](list)
        for each in verdicts:
            if each.verdict in ("right", "wrong"):
                self._verdicts[each.content].append(each)
        present = dict.fromkeys(filter(None, map(confirmed, verdicts)))
        self.species = model.species
        if present:
            self.species += union([each] for each in lacking(list(present), model.species))
        named = list({*present, *(each.species for each in verdicts), *(rule.species for rule in rules)})
        self._columns = dict(zip(named, match(named, self.species), strict=True)) if named else {}
        self._rules = defaultdict[str, list[int]](list)
        for rule in rules:
            if (column := self._columns[rule.species]) is not None:
                self._rules[rule.site].append(column)

    def never_at(self, site: str) -> list[int]:
        return self._rules.get("", []) + self._rules.get(site, [])

    def has_verdicts(self, file: ScannedFile) -> bool:
        return file.content in self._verdicts

    def judged(self, file: ScannedFile, detections: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """`detections` without the wrong ones and with the right ones, whose scores are looked up in `windows`."""
        start_s, end_s = _spans(file, self._model)
        rows = {(row[0], row[2]): row for row in detections.tolist()}
        for each in self._verdicts[file.content]:
            reached = _reached(each, start_s, end_s)
            if each.verdict == "wrong":
                for window in reached:
                    rows.pop((start_s[window], self._columns[each.species]), None)
            if (species := confirmed(each)) and (around := reached or _around(each, start_s, end_s)):
                column = self._columns[species]
                scores = dict(windows[windows["species"] == column][["start_s", "score"]].tolist())
                score, best = max((scores.get(start_s[window], 0.0), window) for window in around)
                rows[start_s[best], column] = (start_s[best], end_s[best], column, score, True)
        return np.array([rows[key] for key in sorted(rows)], DETECTION)


def windows_of(verdict: Verdict, file: ScannedFile, model: ScanModel) -> list[int]:
    """The numbers of the windows that a verdict speaks of."""
    spans = _spans(file, model)
    return _reached(verdict, *spans) or _around(verdict, *spans)


def confirmed(verdict: Verdict) -> Species | None:
    """The species that the listener says is there, if any."""
    return {"right": verdict.species, "wrong": verdict.corrected}.get(verdict.verdict)


def _spans(file: ScannedFile, model: ScanModel) -> tuple[np.ndarray, np.ndarray]:
    start_s = (np.arange(file.windows) * model.step_s).round(3)
    return start_s, np.minimum(start_s + model.window_s, file.seconds).round(3)


def _reached(verdict: Verdict, start_s: np.ndarray, end_s: np.ndarray) -> list[int]:
    """The window with just the verdict's seconds, or else those whose middle it holds."""
    exact = (abs(start_s - verdict.start_s) < SAME_S) & (abs(end_s - verdict.end_s) < SAME_S)
    middle_s = (start_s + end_s) / 2
    inside = (middle_s > verdict.start_s) & (middle_s < verdict.end_s)
    return np.flatnonzero(exact if exact.any() else inside).tolist()


def _around(verdict: Verdict, start_s: np.ndarray, end_s: np.ndarray) -> list[int]:
    """The windows that hold the verdict's middle."""
    middle_s = (verdict.start_s + verdict.end_s) / 2
    return np.flatnonzero((start_s <= middle_s) & (middle_s < end_s)).tolist()
