"""The `identify` job: the best species for each of a mix of photos, videos and recordings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..common.file_search import mark_as_result, name_files
from ..common.logging import log, progress
from ..common.storage import check_writable
from ..errors import UserError, plural
from ..formats.tables import has_columns, read_results, write_table
from ..media.audio import AUDIO_SUFFIXES, UnreadableAudio
from ..media.images import PHOTO_SUFFIXES, UnreadableImage
from ..media.video import VIDEO_SUFFIXES
from ..schema import Device
from .identifier import Identification, Identifier, Method, open_identifier

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = (
    "file", "rank", "species_code", "score", "sight_score", "sound_score", "common_name", "scientific_name",
    "decided_by", "unsure", "note",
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
        device: where the networks run.

    Returns:
        The table's `path`, and `identifications`, a DataFrame that is read when it is asked for.

    Example:
        from fieldmark.identify import identify_media

        table = identify_media(["feeder"], ["output/ssw60_laptop"], "birds.csv").identifications
        print(table[table["rank"] == 1])
    """
    out = Path(out)
    if out.suffix.lower() in (".xlsx", ".xls", ".json"):
        raise UserError(f"The result is a CSV table. Call it {out.with_suffix('.csv')}.")
    check_writable(out)
    if out.exists() and out.stat().st_size and not has_columns(out, *COLUMNS[:4]):
        raise UserError(f"{out} is no result of identify, and would be lost. Choose another --out.")
    _, files = name_files(sources, MEDIA_SUFFIXES, "photos, videos or recordings")
    identifier = open_identifier(models, method=fusion, device=device)
    skipped = {}
    unsure = []
    if cards:
        mark_as_result(cards)

    def rows() -> Iterator[Sequence[object]]:
        for number, (name, path) in enumerate(progress(files.items(), what="Identifying", unit="file")):
            try:
                identification = identifier.identify(path)
            except (UnreadableImage, UnreadableAudio) as error:
                skipped[name] = str(error)
                log.warning(f"skipped {name}: {error}")
                continue
            best = identification.fused.max()
            species = identifier.species[int(identification.fused.argmax())]
            unsure.append(doubtful := bool(best < sure))
            if number < MAX_SHOWN:
                answer = f"{'unsure; perhaps ' if doubtful else ''}{species.common_name or species.code} {best:.2f}"
                log.info("; ".join([f"{name}: {answer}, by {identification.decided_by}", *identification.notes]))
            if cards:
                from .cards import draw_card

                draw_card(name, identification, identifier).save(cards / f"{name}.png")
            yield from _ranked(name, identification, identifier, top, doubtful)

    write_table(out, COLUMNS, rows())
    listing = out.with_name(f"{out.stem}.skipped.csv")
    if skipped:
        write_table(listing, ("file", "status", "message"), ((name, "skipped", why) for name, why in skipped.items()))
    else:
        listing.unlink(missing_ok=True)
    rest = f", {len(skipped):,} skipped and listed in {listing}" if skipped else ""
    log.info(f"Wrote {out}: {plural(len(unsure), 'file')}, {sum(unsure):,} of them unsure{rest}")
    return IdentifyResult(out)


def _ranked(
    name: str, identification: Identification, identifier: Identifier, top: int, unsure: bool
) -> Iterator[Sequence[object]]:
    sides = (identification.image, identification.audio)
    known = np.any([~np.isnan(side) for side in sides if side is not None], axis=0)
    order = np.argsort(-identification.fused, kind="stable")
    for rank, at in enumerate(order[known[order]][:top].tolist(), 1):
        species = identifier.species[at]
        scores = ["" if side is None else float(side[at]) for side in sides]
        verdict = (identification.decided_by, "yes" if unsure else "no", "; ".join(identification.notes))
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
