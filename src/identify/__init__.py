"""The `identify` job: name the likeliest species in photos, videos and recordings, with an optional range filter."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.ExifTags import GPS, Base

from ..common.file_search import is_result, name_files
from ..common.logging import log, progress
from ..common.species import Species
from ..common.storage import check_writable, fingerprints_in, read_file_list, write_file_list
from ..errors import UserError, plural
from ..formats.tables import has_columns, read_results, write_table
from ..media.audio import AUDIO_SUFFIXES
from ..media.images import PHOTO_SUFFIXES, UnreadableImage, read_exif
from ..media.video import VIDEO_SUFFIXES
from ..models.ranges import ALL_YEAR, week_of
from ..models.registry import find_model
from ..scan.detections import RangeFilter
from ..scan.options import allowed_codes
from ..scan.origin import Origin, Position, checked_position, clock_in_name, read_origin
from ..scan.settings import EVERY_SPECIES
from ..schema import Device
from .identifier import NONE_OF_THESE, YES_NO, Identification, Identifier, Method, models_by_kind, open_identifier

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = (
    "file", "rank", "species_code", "score", "sight_score", "sound_score", "common_name", "scientific_name",
    "decided_by", "unsure", "note", "none_of_these",
)  # fmt: skip
MEDIA_SUFFIXES = tuple(dict.fromkeys(PHOTO_SUFFIXES + VIDEO_SUFFIXES + AUDIO_SUFFIXES))
MAX_SHOWN = 20


@dataclass(frozen=True)
class IdentifyResult:
    path: Path

    @property
    def identifications(self) -> "DataFrame":
        return read_results(self.path, numbers=("rank", "score", "sight_score", "sound_score"))


def identify_media(
    sources: Sequence[Path | str],
    models: Sequence[Path | str],
    out: Path | str,
    *,
    top: int = 5,
    sure: float = 0.6,
    cards: Path | None = None,
    fusion: Method | None = None,
    latitude: float | None = None,
    longitude: float | None = None,
    allow: Sequence[str] = (),
    device: Device = "auto",
) -> IdentifyResult:
    """Name the likeliest species in photos, videos and recordings.

    Args:
        sources: files, or folders of them.
        models: an image model, an audio model or both, and optionally a detector to crop the images to the bird.
        out: the CSV table to write.
        top: how many species to list for each file.
        sure: the score under which an answer is marked unsure.
        cards: a folder in which to save a summary image for each file.
        fusion: `score` or `calibrated`; by default the run's own.
        latitude: in degrees north, for files without coordinates of their own. Out-of-range species are left out.
        longitude: in degrees east, given together with `latitude`.
        allow: species to keep even if they are out of range, or `all`.
        device: where the networks run.

    Returns:
        The table's `path`, and `identifications`, a DataFrame that is read when it is asked for.

    Example:
        import fieldmark

        table = fieldmark.identify_media(["feeder"], ["output/ssw60_laptop"], "birds.csv").identifications
        print(table[table["rank"] == 1])
    """
    out = Path(out)
    if out.suffix.lower() in (".xlsx", ".xls", ".json"):
        raise UserError(f"The result is a CSV table. Call it {out.with_suffix('.csv')}.")
    check_writable(out)
    if out.exists() and out.stat().st_size and not has_columns(out, *COLUMNS[:4]):
        raise UserError(f"{out} was not written by identify, and its contents would be lost. Choose another --out.")
    _, files = name_files(sources, MEDIA_SUFFIXES, "photos, videos or recordings")
    identifier = _open_identifier(models, fusion, device, (latitude, longitude), allow)
    skipped = {}
    unsure = []
    unknown = []
    if cards:
        if not is_result(cards) and (cards.is_file() or any(cards.glob("[!.]*"))):
            raise UserError(f"{cards} holds other things than cards. Choose a new or empty folder for --cards.")
        # List the cards before drawing them, so that those of an interrupted command are not mistaken for photos.
        write_file_list(
            cards, (read_file_list(cards) or fingerprints_in(cards)) | {f"{name}.png": "" for name in files}
        )

    def rows() -> Iterator[Sequence[object]]:
        names = progress(files, what="Identifying", unit="file")
        for number, (name, result) in enumerate(zip(names, identifier.identify_all(files.values()), strict=True)):
            if not isinstance(result, Identification):
                skipped[name] = str(result)
                log.warning(f"skipped {name}: {result}")
                continue
            is_named = bool(result.ranking) and not result.none_of_these
            doubtful = not is_named or bool(result.fused.max() < sure)
            unsure.append(doubtful)
            unknown.append(result.none_of_these)
            if number < MAX_SHOWN:
                answer = f"{'unsure; perhaps ' if doubtful and is_named else ''}{identifier.answer(result)}"
                log.info("; ".join([f"{name}: {answer}, by {result.decided_by}", *result.notes]))
            if cards:
                from .cards import draw_card

                draw_card(name, result, identifier).save(cards / f"{name}.png")
            yield from _result_rows(name, result, identifier, top, doubtful)

    write_table(out, COLUMNS, rows())
    listing = out.with_name(f"{out.stem}.skipped.csv")
    if skipped:
        write_table(listing, ("file", "status", "message"), ((name, "skipped", why) for name, why in skipped.items()))
    else:
        listing.unlink(missing_ok=True)
    skipped_note = f", {len(skipped):,} skipped and listed in {listing}" if skipped else ""
    unknown_note = f" ({sum(unknown):,} {NONE_OF_THESE})" if any(unknown) else ""
    log.info(f"Wrote {out}: {plural(len(unsure), 'file')}, {sum(unsure):,} of them unsure{unknown_note}{skipped_note}")
    return IdentifyResult(out)


def _open_identifier(
    models: Sequence[Path | str],
    fusion: Method | None,
    device: Device,
    coordinates: tuple[float | None, float | None],
    allow: Sequence[str],
) -> Identifier:
    """Load the models, and add a range filter if coordinates are given."""
    if coordinates == (None, None):
        if allow:
            raise UserError("--allow makes exceptions to the range filter, so it needs --lat and --lon.")
        return open_identifier(models, method=fusion, device=device)
    position = checked_position(*coordinates)
    assert position
    identifier = open_identifier(models, method=fusion, device=device)
    audio_model = models_by_kind(models).get("audio")
    source = find_model(audio_model).source if audio_model else ""
    identifier.likely = ExpectedSpecies(position, identifier.species, source, allow).likely
    return identifier


def _result_rows(
    name: str, identification: Identification, identifier: Identifier, top: int, unsure: bool
) -> Iterator[Sequence[object]]:
    """Yield one file's table rows: its `top` species, or one row without a species if none is in range."""
    verdict = (
        identification.decided_by,
        YES_NO[unsure],
        "; ".join(identification.notes),
        YES_NO[identification.unknown],
    )
    if not identification.ranking:
        yield name, 1, "", "", "", "", "", "", *verdict
    for rank, column in enumerate(identification.ranking[:top], 1):
        species = identifier.species[column]
        scores = ["" if side is None else float(side[column]) for side in (identification.image, identification.audio)]
        yield (
            name,
            rank,
            species.code,
            float(identification.fused[column]),
            *scores,
            species.common_name,
            species.scientific_name,
            *verdict,
        )


class ExpectedSpecies:
    """A range filter for media files, which uses the range model that belongs to the model `source`."""

    def __init__(self, position: Position, species: Sequence[Species], source: str, allow: Sequence[str]) -> None:
        allowed = allowed_codes(allow, species)
        self._position = position
        self._filter = None if EVERY_SPECIES in allowed else RangeFilter(species, source, allowed)
        self._everything = np.ones(len(species), bool)

    def likely(self, path: Path) -> np.ndarray:
        """Return a mask of the species in range on the file's date, at its coordinates or else at `position`."""
        if self._filter is None:
            return self._everything
        origin = _photo_origin(path) if path.suffix.lower() in PHOTO_SUFFIXES else read_origin(path)
        week = week_of(origin.clock) if origin.clock else ALL_YEAR
        return self._filter.likely(origin.position or self._position, week)


def _photo_origin(path: Path) -> Origin:
    """Read a photo's date and coordinates from its EXIF data. The date may also come from the file name."""
    camera: dict[int, Any] = {}
    gps: dict[int, Any] = {}
    with suppress(UnreadableImage):
        camera, gps = read_exif(path)
    try:
        clock: datetime | None = datetime.strptime(camera[Base.DateTimeOriginal][:10], "%Y:%m:%d")
    except (KeyError, TypeError, ValueError):
        clock = clock_in_name(path.name)
    return Origin(clock, _gps_position(gps))


def _gps_position(gps: dict[int, Any]) -> Position | None:
    """Return the position in EXIF GPS tags, or None if the camera had no fix and wrote nothing, zeros or 0/0."""

    def degrees(tag: int, side_tag: int) -> float:
        value = sum(float(part) / 60**place for place, part in enumerate(gps[tag]))
        return -value if gps[side_tag] in ("S", "W") else value

    try:
        latitude = degrees(GPS.GPSLatitude, GPS.GPSLatitudeRef)
        longitude = degrees(GPS.GPSLongitude, GPS.GPSLongitudeRef)
        return checked_position(latitude, longitude) if latitude or longitude else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError, UserError):
        return None
