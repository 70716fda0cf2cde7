"""The `identify` job: name the likeliest species in photos, videos and recordings, with an optional range filter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.file_search import is_result, name_files
from ..common.logging import log, progress
from ..common.storage import check_writable, fingerprints_in, read_file_list, set_aside, write_file_list
from ..errors import UserError, plural
from ..formats.tables import has_columns, read_results, write_table
from ..media.audio import AUDIO_SUFFIXES
from ..media.images import PHOTO_SUFFIXES
from ..media.video import VIDEO_SUFFIXES
from ..scan.origin import iso_seconds
from ..schema import Device
from .identifier import NONE_OF_THESE, SURE, YES_NO, Identification, Identifier, Method, open_identifier
from .places import Places

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = (
    "file", "rank", "species_code", "score", "sight_score", "sound_score", "common_name", "scientific_name",
    "decided_by", "unsure", "note", "none_of_these", "site", "time",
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
    sure: float = SURE,
    cards: Path | None = None,
    fusion: Method | None = None,
    latitude: float | None = None,
    longitude: float | None = None,
    allow: Sequence[str] = (),
    species_list: Path | str | None = None,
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
        species_list: a file that names the only species to answer with.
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
    places = Places(latitude, longitude, species_list=species_list, allow=allow)
    root, files = name_files(sources, MEDIA_SUFFIXES, "photos, videos or recordings")
    identifier = open_identifier(models, method=fusion, device=device, places=places)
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
            doubtful = not result.is_sure(sure)
            unsure.append(doubtful)
            unknown.append(result.none_of_these)
            if number < MAX_SHOWN:
                log.info(
                    "; ".join([f"{name}: {identifier.answer(result, sure)}, by {result.decided_by}", *result.notes])
                )
            if cards:
                from .cards import draw_card

                draw_card(name, result, identifier, sure).save(cards / f"{name}.png")
            taken = places.taken(root, name, files[name])
            time = iso_seconds(taken.began)
            yield from ((*row, taken.site, time) for row in _result_rows(name, result, identifier, top, doubtful))

    write_table(out, COLUMNS, rows())
    listing = out.with_name(f"{out.stem}.skipped.csv")
    if listing.is_file() and not has_columns(listing, "file", "status", "message"):
        set_aside(listing, "was not written by identify")
    if skipped:
        write_table(listing, ("file", "status", "message"), ((name, "skipped", why) for name, why in skipped.items()))
    else:
        listing.unlink(missing_ok=True)
    skipped_note = f", {len(skipped):,} skipped and listed in {listing}" if skipped else ""
    unknown_note = f" ({sum(unknown):,} {NONE_OF_THESE})" if any(unknown) else ""
    log.info(f"Wrote {out}: {plural(len(unsure), 'file')}, {sum(unsure):,} of them unsure{unknown_note}{skipped_note}")
    return IdentifyResult(out)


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
