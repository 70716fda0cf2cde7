"""The shortest way to a verified list: the page's grid of species by site, and the clips to hear for each cell."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

import numpy as np

from ..common.species import is_species
from ..scan.grading import STATUSES, Grade, Place, grade
from ..scan.windows import window_numbers
from .best_clips import Candidate, Group
from .detection_index import RIGHT, SCORE_STEPS, UNHEARD, DetectionIndex, in_tables

CLIPS_PER_CELL = 5
EXAMPLES = 3
Clip = tuple[int, int]  # a file's number in the index, and a window


@dataclass(frozen=True)
class GridCell:
    """A species at a site in one year, with its counts of detections and of those that nobody has heard."""

    place: Place
    column: int
    grade: Grade
    detections: int
    unheard: int


def grid(index: DetectionIndex) -> list[GridCell]:
    """Grade each species at each place as `species.csv` does, best status and evidence first."""
    columns = index.columns
    places, place_of_file = _places(index)
    counted = np.array([is_species(species) for species in index.judge.species])
    rows = np.flatnonzero(in_tables(index) & counted[columns["species"]])
    if not len(rows):
        return []
    keys = place_of_file[columns["file"][rows]] << 16 | columns["species"][rows]
    order = np.argsort(keys << 16 | (SCORE_STEPS - columns["score"][rows]), kind="stable")
    rows = rows[order]
    keys, firsts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    days = index.cell_table()[1].astype(np.int32)[columns["cell"][rows]]
    days = np.where(days > 0, days, -columns["file"][rows].astype(np.int32))
    on_other_days = np.where(days != np.repeat(days[firsts], sizes), columns["score"][rows], 0)
    other_day = np.maximum.reduceat(on_other_days, firsts) / SCORE_STEPS
    right, unheard = (np.add.reduceat(columns["verdict"][rows] == state, firsts) for state in (RIGHT, UNHEARD))
    wrong = Counter(
        int(place_of_file[number]) << 16 | column
        for content, outcomes in index.outcomes.items()
        for (_, column), outcome in outcomes.items()
        if outcome.word == "wrong" and outcome.is_main
        for number in index.copies[content]
    )
    cells = []
    for group, (key, row) in enumerate(zip(keys.tolist(), rows[firsts].tolist(), strict=True)):
        column = key & 0xFFFF
        in_range = index.range_probability(int(columns["file"][row]), int(columns["window"][row]), column)
        graded = grade(columns["score"][row] / SCORE_STEPS, other_day[group], in_range, int(right[group]), wrong[key])
        cells.append(GridCell(places[key >> 16], column, graded, int(sizes[group]), int(unheard[group])))
    return sorted(cells, key=lambda cell: ([*STATUSES].index(cell.grade.status), -cell.grade.evidence))


def best_unheard(index: DetectionIndex, column: int, place: Place) -> list[Clip]:
    """Return a cell's best clips that nobody has heard. Each file gives one first, as its others sound the same."""
    columns = index.columns
    places, place_of_file = _places(index)
    rows = np.flatnonzero((columns["species"] == column) & in_tables(index) & (columns["verdict"] == UNHEARD))
    rows = rows[np.array([other == place for other in places], bool)[place_of_file[columns["file"][rows]]]]
    return _best_of_each_file(index, rows, CLIPS_PER_CELL)


def confirmed_examples(index: DetectionIndex, column: int) -> list[Clip]:
    """Return the best confirmed clips of a species, from any site."""
    columns = index.columns
    return _best_of_each_file(
        index, np.flatnonzero((columns["species"] == column) & (columns["verdict"] == RIGHT)), EXAMPLES
    )


class Targets:
    """The best windows of the target species at each site on each day or night, whatever their score."""

    def __init__(self, index: DetectionIndex, candidates: dict[Group, list[Candidate]]) -> None:
        self._index = index
        numbers = {result.file.name: number for number, result in enumerate(index.results)}
        self.clips: dict[Group, list[Clip]] = {}
        self.best_scores = {group: of_group[-1].score for group, of_group in candidates.items()}
        for group in sorted(candidates, key=lambda group: (*group[:2], group[2] or date.min)):
            self.clips[group] = [
                (numbers[clip.file.name], int(window_numbers(clip.file, index.model, clip.start_s, clip.end_s)))
                for clip in reversed(candidates[group])
                if clip.file.name in numbers
            ]

    def words(self, group: Group) -> list[str]:
        """Return the outcome of each of a group's clips, which is empty for one that nobody has heard."""
        index = self._index
        outcomes = (index.outcome(index.results[file].file, (window, group[0])) for file, window in self.clips[group])
        return [outcome.word if outcome else "" for outcome in outcomes]


def _places(index: DetectionIndex) -> tuple[list[Place], np.ndarray]:
    """Return the scan's places, and the number of each file's place."""
    of_files = [Place(result.site, result.year) for result in index.results]
    numbers = {place: number for number, place in enumerate(sorted(set(of_files)))}
    return list(numbers), np.array([numbers[place] for place in of_files], np.int64)


def _best_of_each_file(index: DetectionIndex, rows: np.ndarray, count: int) -> list[Clip]:
    """Return `count` rows as clips: the best of each file in order of score, and then the others."""
    columns = index.columns
    rows = rows[np.argsort(SCORE_STEPS - columns["score"][rows], kind="stable")]
    is_repeat = np.ones(len(rows), bool)
    is_repeat[np.unique(columns["file"][rows], return_index=True)[1]] = False
    rows = rows[np.argsort(is_repeat, kind="stable")[:count]]
    return list(zip(columns["file"][rows].tolist(), columns["window"][rows].tolist(), strict=True))
