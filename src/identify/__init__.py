"""The `identify` job: the best species for each of a mix of photos, videos and recordings."""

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
from .identifier import NONE_OF_THESE, YES_NO, Identification, Identifier, Method, open_identifier, sort_models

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
        models: an image model, an audio model and a detector that crops first, or some of them.
        out: the CSV table to write.
        top: how many species to list for each file.
        sure: the score under which an answer is marked unsure.
        cards: a folder in which each answer is drawn.
        fusion: `score` or `calibrated`; by default the run's own.
        latitude: in degrees north, for files without coordinates of their own. Species out of range are set aside.
        longitude: in degrees east, for the same.
        allow: species that are never set aside; or `all`.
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
        raise UserError(f"{out} is no result of identify, and would be lost. Choose another --out.")
    _, files = name_files(sources, MEDIA_SUFFIXES, "photos, videos or recordings")
    identifier = _open_identifier(models, fusion, device, (latitude, longitude), allow)
    skipped = {}
    unsure = []
    unknown = []
    if cards:
        if not is_result(cards) and (cards.is_file() or any(cards.glob("[!.]*"))):
            raise UserError(f"{cards} holds other things. Choose a new folder.")
        # Listed before they are drawn, so that those of an interrupted command are never taken for photos.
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
            yield from _ranked(name, result, identifier, top, doubtful)

    write_table(out, COLUMNS, rows())
    listing = out.with_name(f"{out.stem}.skipped.csv")
    if skipped:
        write_table(listing, ("file", "status", "message"), ((name, "skipped", why) for name, why in skipped.items()))
    else:
        listing.unlink(missing_ok=True)
    rest = f", {len(skipped):,} skipped and listed in {listing}" if skipped else ""
    strangers = f" ({sum(unknown):,} {NONE_OF_THESE})" if any(unknown) else ""
    log.info(f"Wrote {out}: {plural(len(unsure), 'file')}, {sum(unsure):,} of them unsure{strangers}{rest}")
    return IdentifyResult(out)


def _open_identifier(
    models: Sequence[Path | str],
    fusion: Method | None,
    device: Device,
    coordinates: tuple[float | None, float | None],
    allow: Sequence[str],
) -> Identifier:
    if coordinates == (None, None):
        if allow:
            raise UserError("--allow applies to the species that --lat and --lon set aside. Give those too.")
        return open_identifier(models, method=fusion, device=device)
    # Only now, as these import all of the scan.
    from ..scan.origin import checked_position

    position = checked_position(*coordinates)
    assert position
    identifier = open_identifier(models, method=fusion, device=device)
    audio_model = sort_models(models).get("audio")
    source = find_model(audio_model).source if audio_model else ""
    identifier.likely = ExpectedSpecies(position, identifier.species, source, allow).likely
    return identifier


def _ranked(
    name: str, identification: Identification, identifier: Identifier, top: int, unsure: bool
) -> Iterator[Sequence[object]]:
    verdict = (
        identification.decided_by,
        YES_NO[unsure],
        "; ".join(identification.notes),
        YES_NO[identification.unknown],
    )
    if not identification.ranking:
        yield name, 1, "", "", "", "", "", "", *verdict
    for rank, at in enumerate(identification.ranking[:top], 1):
        species = identifier.species[at]
        scores = ["" if side is None else float(side[at]) for side in (identification.image, identification.audio)]
        yield (
            name,
            rank,
            species.code,
            float(identification.fused[at]),
            *scores,
            species.common_name,
            species.scientific_name,
            *verdict,
        )


class ExpectedSpecies:
    """`position` holds for the files without one of their own. `source` is the model whose range model is wanted."""

    def __init__(self, position: Position, species: Sequence[Species], source: str, allow: Sequence[str]) -> None:
        allowed = allowed_codes(allow, species)
        self._position = position
        self._filter = None if EVERY_SPECIES in allowed else RangeFilter(species, source, allowed)
        self._everything = np.ones(len(species), bool)

    def likely(self, path: Path) -> np.ndarray:
        """A flag for each species."""
        if self._filter is None:
            return self._everything
        origin = _photo_origin(path) if path.suffix.lower() in PHOTO_SUFFIXES else read_origin(path)
        week = week_of(origin.clock) if origin.clock else ALL_YEAR
        return self._filter.likely(origin.position or self._position, week)


def _photo_origin(path: Path) -> Origin:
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
    """None for a camera without a fix, which writes nothing, zeros or 0/0."""

    def degrees(tag: int, side_tag: int) -> float:
        value = sum(float(part) / 60**place for place, part in enumerate(gps[tag]))
        return -value if gps[side_tag] in ("S", "W") else value

    try:
        latitude = degrees(GPS.GPSLatitude, GPS.GPSLatitudeRef)
        longitude = degrees(GPS.GPSLongitude, GPS.GPSLongitudeRef)
        return checked_position(latitude, longitude) if latitude or longitude else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError, UserError):
        return None
