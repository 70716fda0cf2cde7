"""Find the training recordings in a data folder, whichever layout it has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cornell
from .audio import AUDIO_SUFFIXES, find_audio, stem_of
from .errors import UserError, some
from .journal import log
from .recordings import Collection, Recording
from .schema import Paths
from .species import Species
from .tables import read_table


@dataclass(frozen=True)
class Part:
    """A kind of audio folder: the names it goes by, and where Cornell's copy comes from."""

    title: str
    patterns: tuple[str, ...]
    source: str


COMPETITION = "Kaggle competition birdsong-recognition"
AUDIO = Part("recordings", ("audio", "train_audio", "birdsong-resampled-train-audio*"), COMPETITION)
EXTRA = Part(
    "extra recordings",
    ("extra_audio", "xenoexternalwav*"),
    "Kaggle data sets ludovick/xenoexternalwav0 and 1; or --set extra=false",
)
NOISE = Part(
    "noise clips",
    ("background", "bird-backgrounds"),
    "Kaggle data set theoviel/bird-backgrounds; or --set augment.background_p=0",
)
MAIN_TABLE, EXTRA_TABLE = "train.csv", "train_extended.csv"


def read_collection(paths: Paths, *, extra: bool | str, needs_noise: bool) -> Collection:
    """Read the tables and find the files. With `extra="auto"` the extra recordings are used if they are there."""
    main_table, extra_table = paths.data / MAIN_TABLE, paths.data / EXTRA_TABLE
    audio, extra_audio, noise = (
        _find_part(part, paths.data, named)
        for part, named in ((AUDIO, paths.audio), (EXTRA, paths.extra_audio), (NOISE, paths.background))
    )
    if extra == "auto":
        extra = bool(extra_audio) and extra_table.is_file()
    missing = [
        line
        for absent, line in (
            (not main_table.is_file(), f"the list of recordings: {main_table} ({COMPETITION})"),
            (not audio, _looked_for(AUDIO, paths.data, paths.audio)),
            (extra and not extra_table.is_file(), f"the list of extra recordings: {extra_table} ({EXTRA.source})"),
            (extra and not extra_audio, _looked_for(EXTRA, paths.data, paths.extra_audio)),
            (needs_noise and not noise, _looked_for(NOISE, paths.data, paths.background)),
        )
        if absent
    ]
    if missing:
        listed = "".join(f"\n  - {line}" for line in missing)
        raise UserError(
            f"Training data is missing from {paths.data.absolute()}:{listed}\n"
            "Put it there, give --data DIR, or edit params.py. `fieldmark demo` needs no data."
        )

    species, recordings = _read_listing(main_table, audio, extra=False)
    if extra:
        more_species, more = _read_listing(extra_table, extra_audio, extra=True)
        species, recordings = more_species | species, recordings + more
    return Collection(tuple(species[code] for code in sorted(species)), _once_each(recordings), tuple(noise))


def listed_species(data: Path) -> tuple[Species, ...]:
    """The species that a data folder's tables name, by code. Empty if it has no such table."""
    species: dict[str, Species] = {}
    for name in (EXTRA_TABLE, MAIN_TABLE):
        if (data / name).is_file():
            species |= _read_listing(data / name, [], extra=False)[0]
    return tuple(species[code] for code in sorted(species))


def _find_part(part: Part, data: Path, named: Sequence[Path]) -> list[Path]:
    folders = named or [folder for pattern in part.patterns for folder in sorted(data.glob(pattern))]
    found = [find_audio(folder) for folder in folders]
    if any(found) and (empty := [folder for folder, files in zip(folders, found, strict=True) if not files]):
        log.warning(f"no {part.title} in {some(empty)}")
    return [file for files in found for file in files]


def _looked_for(part: Part, data: Path, named: Sequence[Path]) -> str:
    places = named or [data / pattern for pattern in part.patterns]
    return f"the {part.title}: {' or '.join(map(str, places))} ({part.source})"


def _read_listing(path: Path, files: Sequence[Path], *, extra: bool) -> tuple[dict[str, Species], list[Recording]]:
    table = read_table(path, cornell.CODE_COLUMN, "filename")
    if not table.rows:
        raise UserError(f"{path} has no rows.")
    codes = table.filled(cornell.CODE_COLUMN)
    species: dict[str, Species] = {}
    for code, scientific, common in zip(codes, table.optional("sci_name"), table.optional("species"), strict=True):
        if code not in species or not species[code].scientific_name:
            species[code] = Species(code, scientific, common)
    # Tables say .mp3 whatever the files are. Where several formats exist, the cheapest to read wins.
    by_cost = sorted(files, key=lambda file: AUDIO_SUFFIXES.index(file.suffix.lower()), reverse=True)
    by_name = {(file.parent.name.casefold(), file.stem.casefold()): file for file in by_cost}
    stems = map(stem_of, table.filled("filename"))
    return species, [
        Recording(code, stem, by_name.get((code.casefold(), stem.casefold())), extra, recordist)
        for code, stem, recordist in zip(codes, stems, table.optional("author", "recordist"), strict=True)
    ]


def _once_each(recordings: Iterable[Recording]) -> tuple[Recording, ...]:
    """A second listing would let a recording train the fold that validates on it."""
    first: dict[str, Recording] = {}
    repeated = [each.key for each in recordings if first.setdefault(each.key, each) is not each]
    if repeated:
        log.warning(f"listed more than once, and used once: {some(repeated)}")
    # Sorted, so that the order of a table's rows does not change the folds.
    return tuple(sorted(first.values(), key=lambda recording: (recording.extra, recording.key)))
