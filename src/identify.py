"""The `identify` job: the best species for each of a mix of photos, videos and recordings."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .audio import AUDIO_SUFFIXES, UnreadableAudio
from .errors import UserError
from .images import PHOTO_SUFFIXES, UnreadablePicture
from .journal import log, progress
from .observer import Method, Observation, Observer, open_observer
from .schema import Device
from .storage import check_writable
from .tables import has_columns, write_table
from .video import VIDEO_SUFFIXES
from .walk import mark_as_result, name_files

COLUMNS = (
    "file", "rank", "species_code", "score", "sight_score", "sound_score", "common_name", "scientific_name",
    "decided_by", "unsure", "note",
)  # fmt: skip
MEDIA_SUFFIXES = tuple(dict.fromkeys(PHOTO_SUFFIXES + VIDEO_SUFFIXES + AUDIO_SUFFIXES))
MOST_SHOWN = 20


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
) -> None:
    """Write the `top` species of every file to the table `out`. A best score under `sure` is marked unsure."""
    out = Path(out)
    if out.suffix.lower() in (".xlsx", ".xls", ".json"):
        raise UserError(f"The result is a CSV table. Call it {out.with_suffix('.csv')}.")
    check_writable(out)
    if out.exists() and out.stat().st_size and not has_columns(out, *COLUMNS[:4]):
        raise UserError(f"{out} is no result of identify, and would be lost. Choose another --out.")
    _, files = name_files(sources, MEDIA_SUFFIXES, "photos, videos or recordings")
    observer, skipped, unsure = open_observer(models, method=fusion, device=device), {}, []
    if cards:
        mark_as_result(cards)

    def rows() -> Iterator[Sequence[object]]:
        for number, (name, path) in enumerate(progress(files.items(), what="Identifying", unit="file")):
            try:
                observation = observer.observe(path)
            except (UnreadablePicture, UnreadableAudio) as error:
                skipped[name] = str(error)
                log.warning(f"skipped {name}: {error}")
                continue
            best, species = observation.fused.max(), observer.species[int(observation.fused.argmax())]
            unsure.append(doubtful := bool(best < sure))
            if number < MOST_SHOWN:
                answer = f"{'unsure; perhaps ' * doubtful}{species.common_name or species.code} {best:.2f}"
                log.info("; ".join([f"{name}: {answer}, by {observation.decided_by}", *observation.notes]))
            if cards:
                from .cards import draw_card

                draw_card(name, observation, observer).save(cards / f"{name}.png")
            yield from _ranked(name, observation, observer, top, doubtful)

    write_table(out, COLUMNS, rows())
    listing = out.with_name(f"{out.stem}.skipped.csv")
    if skipped:
        write_table(listing, ("file", "status", "message"), ((name, "skipped", why) for name, why in skipped.items()))
    else:
        listing.unlink(missing_ok=True)
    rest = f", {len(skipped):,} skipped and listed in {listing}" if skipped else ""
    log.info(f"Wrote {out}: {len(unsure):,} files, {sum(unsure):,} of them unsure{rest}")


def _ranked(
    name: str, observation: Observation, observer: Observer, top: int, unsure: bool
) -> Iterator[Sequence[object]]:
    sides = (observation.sight, observation.sound)
    known = np.any([~np.isnan(side) for side in sides if side is not None], axis=0)
    order = np.argsort(-observation.fused, kind="stable")
    for rank, at in enumerate(order[known[order]][:top].tolist(), 1):
        species, scores = observer.species[at], ["" if side is None else float(side[at]) for side in sides]
        verdict = (observation.decided_by, "yes" if unsure else "no", "; ".join(observation.notes))
        yield (
            name,
            rank,
            species.code,
            float(observation.fused[at]),
            *scores,
            species.common_name,
            species.scientific_name,
            *verdict,
        )
