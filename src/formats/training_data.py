"""Find the training recordings in a data folder, whichever layout it has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..common.logging import log
from ..common.recordings import Collection, Recording
from ..common.species import Species, folded, from_label, match, one_spelling
from ..errors import UserError, some
from ..media.audio import AUDIO_SUFFIXES, find_audio, stem_of
from ..schema import Paths
from . import birdclef, cornell
from .species_list import COMMON_COLUMNS, SCIENTIFIC_COLUMNS
from .tables import has_columns, read_table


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
MAIN_TABLES = ("train.csv", "train_metadata.csv")
EXTRA_TABLE = "train_extended.csv"
# In a folder of species folders these are no species, and test soundscapes must never be trained on.
OTHER_FOLDERS = (
    *AUDIO.patterns, *EXTRA.patterns, *NOISE.patterns, "noise", "nocall", "*test_audio", "*soundscapes", "test",
    "field", "output", "cache", "__macosx", ".*",
)  # fmt: skip
MAX_SPECIES = 20_000


def read_collection(paths: Paths, *, extra: bool | str, needs_noise: bool) -> Collection:
    """Read the tables and find the files. With `extra="auto"` the extra recordings are used if they are there."""
    main_table = _main_table(paths.data)
    extra_table = paths.data / EXTRA_TABLE
    audio, extra_audio, noise = (
        _find_part(part, paths.data, named)
        for part, named in ((AUDIO, paths.audio), (EXTRA, paths.extra_audio), (NOISE, paths.background))
    )
    unlisted = [] if main_table.is_file() else _read_species_folders(paths)
    if extra == "auto":
        extra = bool(extra_audio) and extra_table.is_file()
    missing = [
        line
        for absent, line in (
            (not (main_table.is_file() or unlisted), f"the list of recordings: {main_table} ({COMPETITION})"),
            (not (audio or unlisted), _looked_for(AUDIO, paths.data, paths.audio)),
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
            "Put it there, give --data DIR, or edit params.py. input/README.md shows the layouts, "
            "and `fieldmark demo` needs no data."
        )

    if unlisted:
        species = {each.code: from_label(each.code) for each in unlisted}
        recordings = unlisted
    else:
        species, recordings = _read_listing(main_table, audio, extra=False)
    if extra:
        more_species, more = _read_listing(extra_table, extra_audio, species, extra=True)
        species = more_species | species
        recordings = recordings + more
    if len(species) > MAX_SPECIES:
        raise UserError(f"The data names {len(species):,} species, and the limit is {MAX_SPECIES:,}.")
    ordered = _named(sorted(species), species, paths.data)
    return Collection(ordered, _with_known_secondary(_once_each(recordings), ordered), tuple(noise))


def listed_species(data: Path, *, extra: bool = True) -> tuple[Species, ...]:
    """BirdCLEF's classes in the sample's order, or else the training tables' species by code. Empty without either."""
    species: dict[str, Species] = {}
    for table in (_main_table(data), data / EXTRA_TABLE)[: 1 + extra]:
        if table.is_file():
            species = _read_listing(table, [], species, extra=False)[0] | species
    return _named(birdclef.read_sample(data)[1] if birdclef.is_competition(data) else sorted(species), species, data)


def _main_table(data: Path) -> Path:
    return next((data / name for name in MAIN_TABLES if (data / name).is_file()), data / MAIN_TABLES[0])


def _named(codes: Iterable[str], species: Mapping[str, Species], data: Path) -> tuple[Species, ...]:
    """With a taxonomy's names where the training table has none."""
    named = [species.get(code, Species(code)) for code in codes]
    taxonomy = {} if all(each.scientific_name for each in named) else birdclef.read_taxonomy(data)
    return tuple(each if each.scientific_name else taxonomy.get(each.code, each) for each in named)


def _read_species_folders(paths: Paths) -> list[Recording]:
    """One folder for each species, in the data folder itself or in its audio folder."""
    roots = paths.audio or _folders_of(AUDIO, paths.data) or [paths.data]
    folders = [folder for root in roots for folder in sorted(root.glob("*")) if folder.is_dir()]
    recordings = []
    for folder in folders:
        files = [] if folder in paths.background else find_audio(folder)
        if not _is_named(folder, OTHER_FOLDERS):
            # The name keeps subfolders and the extension apart, as nothing says that two files are one recording.
            names = (file.relative_to(folder).as_posix().replace("/", "\\") for file in files)
            recordings += [Recording(folder.name, name, file) for name, file in zip(names, files, strict=True)]
        elif files and not _is_named(folder, (*NOISE.patterns, *EXTRA.patterns, ".*")):
            log.warning(f"{folder} is not taken for a species, and is not trained on")
    return recordings


def _is_named(folder: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(folder.name.lower(), pattern) for pattern in patterns)


def _folders_of(part: Part, data: Path) -> list[Path]:
    return [folder for folder in sorted(data.glob("*")) if folder.is_dir() and _is_named(folder, part.patterns)]


def _find_part(part: Part, data: Path, named: Sequence[Path]) -> list[Path]:
    folders = named or _folders_of(part, data)
    found = [find_audio(folder) for folder in folders]
    if any(found) and (empty := [folder for folder, files in zip(folders, found, strict=True) if not files]):
        log.warning(f"no {part.title} in {some(empty)}")
    return [file for files in found for file in files]


def _looked_for(part: Part, data: Path, named: Sequence[Path]) -> str:
    places = named or [data / pattern for pattern in part.patterns]
    return f"the {part.title}: {' or '.join(map(str, places))} ({part.source})"


def _read_listing(
    path: Path, files: Sequence[Path], known: Iterable[str] = (), *, extra: bool
) -> tuple[dict[str, Species], list[Recording]]:
    # Cornell's own table has both columns, and its primary_label is a name.
    is_birdclef = has_columns(path, birdclef.CODE_COLUMN) and not has_columns(path, cornell.CODE_COLUMN)
    code_column = birdclef.CODE_COLUMN if is_birdclef else cornell.CODE_COLUMN
    table = read_table(path, code_column, "filename")
    if not table.rows:
        raise UserError(f"{path} has no rows.")
    codes = one_spelling(table.filled(code_column), known)
    species: dict[str, Species] = {}
    for code, scientific, common in zip(
        codes, table.optional(*SCIENTIFIC_COLUMNS), table.optional(*COMMON_COLUMNS), strict=True
    ):
        if code not in species or not species[code].scientific_name:
            species[code] = Species(code, scientific, common)
    # Tables say .mp3 whatever the files are. Where several formats exist, the cheapest to read wins.
    by_cost = sorted(files, key=lambda file: AUDIO_SUFFIXES.index(file.suffix.lower()), reverse=True)
    by_name = {(folded(file.parent.name), folded(file.stem)): file for file in by_cost}
    stems = map(stem_of, table.filled("filename"))
    recordists = ("" if name.lower() == "unknown" else name for name in table.optional("author", "recordist"))
    others = map(birdclef.split_labels, table.optional("secondary_labels"))
    return species, [
        Recording(code, stem, by_name.get((folded(code), folded(stem))), extra, recordist, tuple(secondary))
        for code, stem, recordist, secondary in zip(codes, stems, recordists, others, strict=True)
    ]


def _with_known_secondary(recordings: Sequence[Recording], species: Sequence[Species]) -> tuple[Recording, ...]:
    """Secondary labels, which may be names, as the codes of those that are among the species."""
    labels = sorted({label for recording in recordings for label in recording.secondary})
    positions = match([from_label(label) for label in labels], species)
    codes = {label: species[at].code for label, at in zip(labels, positions, strict=True) if at is not None}
    return tuple(
        replace(each, secondary=tuple(codes[label] for label in each.secondary if label in codes))
        for each in recordings
    )


def _once_each(recordings: Iterable[Recording]) -> tuple[Recording, ...]:
    """A second listing would let a recording train the fold that validates on it."""
    first: dict[str, Recording] = {}
    repeated = [each.key for each in recordings if first.setdefault(each.key, each) is not each]
    if repeated:
        log.warning(f"listed more than once, and used once: {some(repeated)}")
    # Sorted, so that the order of a table's rows does not change the folds.
    return tuple(sorted(first.values(), key=lambda recording: (recording.extra, recording.key)))
