"""Find the training recordings in a data folder, whichever layout it has."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from ..common.logging import log
from ..common.recordings import Collection, Recording
from ..common.species import Species, folded, from_label, match, one_spelling, union
from ..errors import UserError, plural, some
from ..media.audio import AUDIO_SUFFIXES, find_audio, stem_of
from ..schema import Paths
from . import birdclef, cornell
from .clip_folders import classes_of_folder
from .species_list import COMMON_COLUMNS, SCIENTIFIC_COLUMNS
from .tables import Table, has_columns, read_table


@dataclass(frozen=True)
class Part:
    """A kind of audio folder, with the name patterns that match it and where to download it for Cornell."""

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
TRAIN = Part("recordings", ("train", "train_data"), "")
HELD_OUT = Part("held-out recordings", ("val", "valid", "validation", "test", "test_data"), "")
MAIN_TABLES = ("train.csv", "train_metadata.csv")
EXTRA_TABLE = "train_extended.csv"
EXTRA_TABLE_SOURCE = (
    "in the authors' repository, github.com/TheoViel/kaggle_birdcall_identification; or --set extra=false"
)
# These folder names are never taken for a species. In particular, test soundscapes must never be trained on.
OTHER_FOLDERS = (
    *AUDIO.patterns, *EXTRA.patterns, *HELD_OUT.patterns, *TRAIN.patterns, "bird-backgrounds", "*test_audio",
    "*soundscapes", "field", "output", "cache", "__macosx", ".*",
)  # fmt: skip
MAX_SPECIES = 20_000
ARCHIVE_NUMBER = re.compile(r"(XC|iNat|CSA)\d+", re.IGNORECASE)  # names a recording, whatever its species is called
RowSelector = Callable[[Table, Sequence[str]], Sequence[float]]  # takes a table and the columns that are text


@dataclass(frozen=True)
class DataFiles:
    """The files in a data folder. `in_folders` holds the recordings in class folders, if no table lists them."""

    audio: list[Path]
    extra_audio: list[Path]
    noise: list[Path]
    in_folders: Collection
    warnings: list[str]


def find_data(paths: Paths, *, extra: bool | str, needs_noise: bool) -> DataFiles:
    """Find the training files, or raise a UserError that lists everything that is missing.

    With `extra="auto"`, the extra recordings are used if they exist.
    """
    main_table = _main_table(paths.data)
    extra_table = paths.data / EXTRA_TABLE
    warnings: list[str] = []
    audio, extra_audio, noise = (
        _find_part(part, paths.data, named, warnings)
        for part, named in ((AUDIO, paths.audio), (EXTRA, paths.extra_audio), (NOISE, paths.background))
    )
    in_folders = Collection((), ()) if main_table.is_file() else _read_class_folders(paths, warnings)
    unlisted = in_folders.recordings
    noise = list(dict.fromkeys([*noise, *in_folders.noise]))
    if extra == "auto":
        extra = bool(extra_audio) and extra_table.is_file()
    missing = [
        line
        for absent, line in (
            (not (main_table.is_file() or unlisted), f"the list of recordings: {main_table} ({COMPETITION})"),
            (not (audio or unlisted), _describe_missing(AUDIO, paths.data, paths.audio)),
            (
                extra and not extra_table.is_file(),
                f"the list of extra recordings: {extra_table} ({EXTRA_TABLE_SOURCE})",
            ),
            (extra and not extra_audio, _describe_missing(EXTRA, paths.data, paths.extra_audio)),
            (needs_noise and not noise, _describe_missing(NOISE, paths.data, paths.background)),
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
    return DataFiles(audio, extra_audio if extra else [], noise, in_folders, warnings)


def read_collection(
    paths: Paths, *, extra: bool | str, needs_noise: bool, select: RowSelector | None = None
) -> Collection:
    """Find the training files as `find_data` does, and read their tables into a Collection.

    `select` gives each row of a table a weight, and those of weight 0 are filtered out.
    """
    files = find_data(paths, extra=extra, needs_noise=needs_noise)
    for warning in files.warnings:
        log.warning(warning)
    if files.in_folders.recordings:
        if select:
            raise UserError(f"select_rows needs a table of the recordings, and {paths.data} has no {MAIN_TABLES[0]}.")
        species = {bird.code: bird for bird in files.in_folders.species}
        recordings = list(files.in_folders.recordings)
    else:
        species, recordings = _read_listing(_main_table(paths.data), files.audio, extra=False, select=select)
    if files.extra_audio:
        more_species, more = _read_listing(
            paths.data / EXTRA_TABLE, files.extra_audio, species, extra=True, select=select
        )
        species = more_species | species
        recordings = recordings + more
    if len(species) > MAX_SPECIES:
        raise UserError(f"The data names {len(species):,} species, and the limit is {MAX_SPECIES:,}.")
    recordings = list(_deduplicate(recordings))
    kept = [recording for recording in recordings if recording.weight]
    if select:
        log.info(f"select_rows keeps {len(kept):,} of the {len(recordings):,} recordings in {paths.data}")
        species = {recording.code: species[recording.code] for recording in kept}
    ordered = _named(sorted(species), species, paths.data)
    filtered_out = tuple(recording for recording in recordings if recording.path and not recording.weight)
    labelled = _resolve_secondary(kept, ordered)
    return Collection(ordered, labelled, tuple(files.noise), (), files.in_folders.negatives, filtered_out)


def with_more_data(collection: Collection, more: Collection) -> Collection:
    """Add another data set's recordings as extra ones, so that the folds stay. Its species are matched by name.

    Competitions reuse recordings from year to year, and those that are there already are left out.
    """
    species = sorted(union([collection.species, more.species]), key=lambda bird: bird.code)
    codes = {
        bird.code: species[at or 0].code for bird, at in zip(more.species, match(more.species, species), strict=True)
    }

    def identify(recording: Recording) -> str:
        return folded(recording.stem) if ARCHIVE_NUMBER.fullmatch(recording.stem) else recording.key

    seen = set(map(identify, (*collection.recordings, *collection.filtered_out)))
    added = []
    for recording in more.recordings:
        secondary, also = (tuple(codes[code] for code in labels) for labels in (recording.secondary, recording.also))
        recording = replace(recording, code=codes[recording.code], secondary=secondary, also=also, extra=True)
        if identify(recording) not in seen:
            added.append(recording)
    log.info(
        f"more_data adds {plural(len(added), 'recording')} and {len(species) - len(collection.species):,} species; "
        f"{len(more.recordings) - len(added):,} were there already"
    )
    return replace(collection, species=tuple(species), recordings=(*collection.recordings, *added))


def listed_species(data: Path, *, extra: bool = True) -> tuple[Species, ...]:
    """Return BirdCLEF's classes in submission order, or else the training tables' species sorted by code, if any."""
    species: dict[str, Species] = {}
    for table in (_main_table(data), data / EXTRA_TABLE)[: 1 + extra]:
        if table.is_file():
            species = _read_listing(table, [], species, extra=False)[0] | species
    return _named(birdclef.read_sample(data)[1] if birdclef.is_competition(data) else sorted(species), species, data)


def _main_table(data: Path) -> Path:
    return next((data / name for name in MAIN_TABLES if (data / name).is_file()), data / MAIN_TABLES[0])


def _named(codes: Iterable[str], species: Mapping[str, Species], data: Path) -> tuple[Species, ...]:
    """Return the species of each code, with names from a taxonomy file where the training table has none."""
    named = [species.get(code, Species(code)) for code in codes]
    taxonomy = {} if all(bird.scientific_name for bird in named) else birdclef.read_taxonomy(data)
    return tuple(bird if bird.scientific_name else taxonomy.get(bird.code, bird) for bird in named)


def _read_class_folders(paths: Paths, warnings: list[str]) -> Collection:
    """Read one folder per class, named as for BirdNET-Analyzer, from the audio folder, `train` or the data folder."""
    roots = paths.audio or _folders_of(AUDIO, paths.data) or _folders_of(TRAIN, paths.data) or [paths.data]
    folders = [folder for root in roots for folder in sorted(root.glob("*")) if folder.is_dir()]
    if not paths.audio:
        folders += [folder for folder in _folders_of(HELD_OUT, paths.data) if folder not in folders]
    recordings = []
    negatives = []
    noise = []
    for folder in folders:
        files = [] if folder in paths.background else find_audio(folder)
        classes = classes_of_folder(folder.name)
        if _name_matches(folder, OTHER_FOLDERS):
            if files and not _name_matches(folder, (*NOISE.patterns, *EXTRA.patterns, ".*")):
                warnings.append(f"{folder} is not treated as a species folder, and is not trained on")
        elif classes.present:
            code, *others = (bird.code for bird in classes.present)
            recordings += [Recording(code, _clip_name(file, folder, code), file, also=tuple(others)) for file in files]
        elif classes.complete:
            noise += files
        elif not classes.absent:
            warnings.append(f"{folder} names no species, and is not trained on")
        else:
            pairs = product((bird.code for bird in classes.absent), files)
            negatives += [Recording(code, _clip_name(file, folder, code), file) for code, file in pairs]
    codes = sorted({code for recording in recordings for code in (recording.code, *recording.also)})
    species = tuple(map(from_label, codes))
    return Collection(species, tuple(recordings), tuple(noise), negatives=_matched(negatives, species, warnings))


def _clip_name(file: Path, folder: Path, code: str) -> str:
    """Name a recording by its relative path, so files that differ only in subfolder or extension stay distinct."""
    return file.relative_to(folder if folder.name == code else folder.parent).as_posix().replace("/", "\\")


def _matched(negatives: Sequence[Recording], species: Sequence[Species], warnings: list[str]) -> tuple[Recording, ...]:
    """Give each negative the code of its training species. Leave out those of other species, with a warning."""
    positions = match([from_label(clip.code) for clip in negatives], species)
    pairs = list(zip(negatives, positions, strict=True))
    if unknown := sorted({clip.code for clip, index in pairs if index is None}):
        warnings.append(f"these species are left out, as there are negatives but no recordings: {some(unknown)}")
    return tuple(replace(clip, code=species[index].code) for clip, index in pairs if index is not None)


def _name_matches(folder: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(folder.name.lower(), pattern) for pattern in patterns)


def _folders_of(part: Part, data: Path) -> list[Path]:
    return [folder for folder in sorted(data.glob("*")) if folder.is_dir() and _name_matches(folder, part.patterns)]


def _find_part(part: Part, data: Path, named: Sequence[Path], warnings: list[str]) -> list[Path]:
    """List the audio files of a part, from the `named` folders or else those in `data` that match its patterns."""
    folders = named or _folders_of(part, data)
    listings = [find_audio(folder) for folder in folders]
    if any(listings) and (empty := [folder for folder, files in zip(folders, listings, strict=True) if not files]):
        warnings.append(f"no {part.title} in {some(empty)}")
    return [file for files in listings for file in files]


def _describe_missing(part: Part, data: Path, named: Sequence[Path]) -> str:
    places = named or [data / pattern for pattern in part.patterns]
    return f"the {part.title}: {' or '.join(map(str, places))} ({part.source})"


def _read_listing(
    path: Path, files: Sequence[Path], known: Iterable[str] = (), *, extra: bool, select: RowSelector | None = None
) -> tuple[dict[str, Species], list[Recording]]:
    """Read a training table such as train.csv. Return its species by code, and its recordings paired with `files`."""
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
    # Tables say .mp3 whatever the real format is. If several formats exist, the fastest to decode is used.
    by_cost = sorted(files, key=lambda file: AUDIO_SUFFIXES.index(file.suffix.lower()), reverse=True)
    by_name = {(folded(file.parent.name), folded(file.stem)): file for file in by_cost}
    stems = map(stem_of, table.filled("filename"))
    recordists = ("" if name.lower() == "unknown" else name for name in table.optional("author", "recordist"))
    others = map(birdclef.split_labels, table.optional("secondary_labels"))
    weights = select(table, (code_column, "filename")) if select else [1.0] * len(codes)
    return species, [
        Recording(code, stem, by_name.get((folded(code), folded(stem))), extra, author, tuple(secondary), weight=weight)
        for code, stem, author, secondary, weight in zip(codes, stems, recordists, others, weights, strict=True)
    ]


def _resolve_secondary(recordings: Sequence[Recording], species: Sequence[Species]) -> tuple[Recording, ...]:
    """Convert secondary labels, which may be names, to species codes. Drop those that are not among `species`."""
    labels = sorted({label for recording in recordings for label in recording.secondary})
    positions = match([from_label(label) for label in labels], species)
    codes = {label: species[index].code for label, index in zip(labels, positions, strict=True) if index is not None}
    return tuple(
        replace(recording, secondary=tuple(codes[label] for label in recording.secondary if label in codes))
        for recording in recordings
    )


def _deduplicate(recordings: Iterable[Recording]) -> tuple[Recording, ...]:
    """Sort the recordings and drop repeats, which could land in both the training and validation sets of a fold."""
    first: dict[str, Recording] = {}
    repeated = [entry.key for entry in recordings if first.setdefault(entry.key, entry) is not entry]
    if repeated:
        log.warning(f"recordings that are listed more than once are used only once: {some(repeated)}")
    # Sorted, so that the order of a table's rows does not change the folds.
    return tuple(sorted(first.values(), key=lambda recording: (recording.extra, recording.key)))
