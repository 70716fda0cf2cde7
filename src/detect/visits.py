"""Visits to a camera: each bird is followed through frames and bursts, named from all of them, and listed once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from importlib.resources import files
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy.special import softmax

from ..formats.tables import write_table
from ..identify.identifier import SURE, YES_NO, Frame, Identification, Identifier, MediaFile
from ..identify.places import Taken
from ..media.images import UnreadableImage
from ..media.video import is_video, tracks
from ..scan.origin import iso_seconds, later

VISITS = "visits.csv"
PAGE = "visits.html"
PICTURES = "visits"
COLUMNS = (
    "species_code", "common_name", "start", "end", "most_birds", "score", "picture", "scientific_name", "site",
    "unsure", "answer", "decided_by", "frames", "file", "time_s",
)  # fmt: skip
UNKNOWN = "unknown bird"

VISIT_GAP_S = 60  # a species that is away for longer starts another visit
LINK_GAP_S = 10  # one bird is not followed across a longer gap
MAX_LINKED_FRAMES = 120  # so that memory stays flat, however long the birds stay
# The tracker links a bird to the nearest within a distance of 1, by its place in the image and by its looks.
PLACE_WEIGHT = 2.0
LOOKS_WEIGHT = 0.6  # so a frame that is taken for another species links only where the bird has hardly moved
MEMORY_FRAMES = 3
MIN_RUN = 3  # this many frames in a row of another species are another bird on the same perch
MIN_LONE_SCORE = 0.9  # of the box of an unknown bird that is seen only once
SHOWN_PER_SPECIES = 48


@dataclass(frozen=True)
class Moment:
    """A photo, or a frame `at_s` seconds into a video."""

    name: str
    path: Path
    taken: Taken
    at_s: float

    @property
    def time(self) -> datetime | None:
        return later(self.taken.began, self.at_s) if self.taken.began else None

    def seconds_after(self, other: "Moment") -> float:
        """Return the time since an earlier moment, which is endless if they are at two sites or cannot be compared."""
        if self.name == other.name:
            return self.at_s - other.at_s
        if self.taken.site != other.taken.site or not (self.time and other.time):
            return np.inf
        return (self.time.replace(tzinfo=None) - other.time.replace(tzinfo=None)).total_seconds()


@dataclass(frozen=True)
class Sighting:
    """One bird at one moment. `centre` is in shares of the image's width and height."""

    moment: Moment
    centre: np.ndarray
    box_score: float
    frame: Frame

    @property
    def looks(self) -> np.ndarray:
        return softmax(self.frame.prediction.logits)


@dataclass
class Visit:
    """The birds of one species that come and go with short gaps. `column` is None for unknown birds."""

    column: int | None
    first: Moment
    last: Moment
    best: Sighting
    result: Identification
    rank: tuple[bool, float]  # of the best sighting's track: whether it is sure, and its weight
    most_birds: int = 0
    frames: int = 0
    at_once: Counter[Moment] = field(default_factory=Counter)


class VisitLog:
    """A collector of sightings in order of site and time, which writes the visits into `folder`."""

    def __init__(self, identifier: Identifier, folder: Path) -> None:
        self.identifier = identifier
        self.folder = folder
        self.rows: list[dict[str, object]] = []
        self._frames: list[Sequence[Sighting]] = []
        self._open: dict[int | None, Visit] = {}

    def add(self, sightings: Sequence[Sighting]) -> None:
        """Add the birds of one photo or frame."""
        if not sightings:
            return
        is_apart = self._frames and sightings[0].moment.seconds_after(self._frames[-1][0].moment) > LINK_GAP_S
        if is_apart or len(self._frames) == MAX_LINKED_FRAMES:
            self._name_tracks()
        self._frames.append(sightings)

    def finish(self) -> None:
        """Close the last visits, and write the table and the page."""
        from jinja2 import Environment

        self._name_tracks()
        for visit in self._open.values():
            self._close(visit)
        self.rows.sort(key=lambda row: (not row["start"], row["start"], row["file"], row["time_s"]))
        write_table(self.folder / VISITS, COLUMNS, ([row[name] for name in COLUMNS] for row in self.rows))
        by_species = defaultdict(list)
        for row in self.rows:
            by_species[row["common_name"] or row["species_code"]].append(row)
        hours = {name: Counter(str(row["start"])[11:13] for row in rows) for name, rows in by_species.items()}
        template = Environment(autoescape=True).from_string((files(__package__) / PAGE).read_text("utf-8"))
        template.stream(
            species=sorted(by_species.items(), key=lambda pair: (pair[0] == UNKNOWN, -len(pair[1]))),
            hours=hours,
            most=max((count for counts in hours.values() for hour, count in counts.items() if hour), default=1),
            visits=self.rows,
            shown=SHOWN_PER_SPECIES,
        ).dump(str(self.folder / PAGE), "utf-8", "replace")

    def _name_tracks(self) -> None:
        """Follow the birds through the collected frames, name each, and add it to its species' visit."""
        for track in (part for linked in link(self._frames) for part in split_at_changes(linked)):
            best = max(track, key=lambda sighting: (not sighting.frame.prediction.unknown, _clarity(sighting)))
            file = MediaFile(best.moment.path, True, self._has_sound(best.moment.path), [bird.frame for bird in track])
            result = self.identifier.identify_frames(file)
            if result.is_named or len(track) > 1 or best.box_score >= MIN_LONE_SCORE:
                self._add_track(result.ranking[0] if result.is_named else None, track, best, result)
        for visit in self._open.values():
            visit.most_birds = max([visit.most_birds, *visit.at_once.values()])
            visit.at_once.clear()
        self._frames = []

    def _has_sound(self, path: Path) -> bool:
        try:
            return bool(self.identifier.audio_model) and is_video(path) and tracks(path)[1]
        except UnreadableImage:
            return False

    def _add_track(self, column: int | None, track: Sequence[Sighting], best: Sighting, result: Identification) -> None:
        first, last = track[0].moment, track[-1].moment
        rank = (result.is_sure(SURE), len(track) * float(result.fused.max()))
        visit = self._open.get(column)
        if visit and first.seconds_after(visit.last) > VISIT_GAP_S:
            self._close(visit)
            visit = None
        visit = self._open[column] = visit or Visit(column, first, last, best, result, rank)
        if last.seconds_after(visit.last) > 0:
            visit.last = last
        if rank > visit.rank:
            visit.best, visit.result, visit.rank = best, result, rank
        visit.frames += len(track)
        visit.at_once.update(sighting.moment for sighting in track)

    def _close(self, visit: Visit) -> None:
        picture = f"{PICTURES}/{len(self.rows) + 1:05d}.jpg"
        (self.folder / PICTURES).mkdir(exist_ok=True)
        visit.best.frame.thumbnail.save(self.folder / picture, quality=90)
        result = visit.result
        code, common_name, scientific_name, score = "", UNKNOWN, "", ""
        if visit.column is not None:
            species = self.identifier.species[visit.column]
            code, common_name, scientific_name = species.code, species.common_name, species.scientific_name
            score = f"{result.fused[visit.column]:.4f}"
        start, end = iso_seconds(visit.first.time), iso_seconds(visit.last.time)
        cells = (
            code, common_name, start, end, max([visit.most_birds, *visit.at_once.values()]), score, picture,
            scientific_name, visit.first.taken.site, YES_NO[not result.is_sure(SURE)], self.identifier.answer(result),
            result.decided_by, visit.frames, visit.best.moment.name, round(visit.best.moment.at_s, 2),
        )  # fmt: skip
        self.rows.append(dict(zip(COLUMNS, cells, strict=True)))


def link(frames: Sequence[Sequence[Sighting]]) -> list[list[Sighting]]:
    """Join the sightings of consecutive frames into one track for each bird, in order of arrival."""
    if len(frames) < 2:
        return [[sighting] for sightings in frames for sighting in sightings]
    import trackpy  # slow to import

    trackpy.quiet()
    coordinates = (
        np.array([[*PLACE_WEIGHT * bird.centre, *LOOKS_WEIGHT * np.sqrt(bird.looks)] for bird in sightings])
        for sightings in frames
    )
    linked = trackpy.link_iter(coordinates, 1.0, memory=MEMORY_FRAMES, adaptive_stop=1e-3, link_strategy="recursive")
    by_bird = defaultdict(list)
    for (_, numbers), sightings in zip(linked, frames, strict=True):
        for number, sighting in zip(numbers, sightings, strict=True):
            by_bird[number].append(sighting)
    return list(by_bird.values())


def split_at_changes(track: Sequence[Sighting]) -> Iterator[list[Sighting]]:
    """Split a track where one species takes over from another for MIN_RUN frames or more."""
    part: list[Sighting] = []
    settled = None
    for column, sightings in groupby(track, lambda bird: -1 if bird.frame.prediction.unknown else bird.looks.argmax()):
        run = list(sightings)
        if len(run) >= MIN_RUN and column >= 0 and not all(bird.frame.prediction.near_miss for bird in run):
            if settled not in (None, column):
                yield part
                part = []
            settled = column
        part += run
    yield part


def _clarity(sighting: Sighting) -> float:
    return sighting.box_score * float(sighting.looks.max())
