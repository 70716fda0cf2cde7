"""Soundscapes made ready to train on: decoded, scored by the teacher, with their species and folds settled."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.sound_types import is_species
from ..common.species import Species, lacking, match, union
from ..data import NEVER_VALIDATED, dealt_folds, decode
from ..errors import UserError, plural, some
from ..formats.species_list import read_species_list
from ..media.audio_cache import Sound
from ..models.predictor import Predictor
from ..schema import AudioConfig
from . import mel_cache, teacher
from .excerpts import with_excerpts
from .mel_cache import Mel
from .scan_targets import ScanTargets, found_species, read_targets
from .soundscape_files import SoundscapeFile
from .soundscape_targets import Labels, Taught
from .soundscape_windows import Track
from .teacher import TeacherOutputs

# What the teacher must find in unlabelled audio for a species to get an output:
MIN_FOUND_SCORE = 0.5
MIN_FOUND_WINDOWS = 5


@dataclass(frozen=True)
class SoundscapeCorpus:
    """`folds` lines up with `tracks`. An unlabelled track has one only to sit out with its site."""

    species: tuple[Species, ...]
    tracks: list[Track]
    folds: np.ndarray
    problems: list[tuple[str, str, str]]
    mels: Mapping[Sound, Mel] = field(default_factory=dict)

    def training(self, fold: int | None) -> list[Track]:
        return [track for track, each in zip(self.tracks, self.folds, strict=True) if each != fold]

    def held_out(self, fold: int | None) -> list[Track]:
        pairs = zip(self.tracks, self.folds, strict=True)
        return [track for track, each in pairs if each == fold and track.file.is_labelled]

    def summary(self) -> str:
        parts = []
        for labelled, word in ((True, "labelled"), (False, "unlabelled")):
            if seconds := [track.seconds for track in self.tracks if track.file.is_labelled == labelled]:
                parts.append(f"{plural(len(seconds), f'{word} soundscape')} ({sum(seconds) / 60:,.0f} min)")
        return " and ".join(parts)


def prepare_soundscapes(
    config: AudioConfig,
    files: Sequence[SoundscapeFile],
    species: Sequence[Species],
    teacher_model: Predictor | None,
    cache: Path,
    scans: Sequence[Path] = (),
    known: Sequence[Species] = (),
) -> SoundscapeCorpus:
    """Decode the files, and give each its labels and the targets of the teacher or of `scans`.

    Without `species`, they are the config's list, or else those that the labels, the teacher and the scans name.
    `known` are the backbone's classes.
    """
    rate_hz = config.front_end.rate_hz
    listed = read_species_list(Path(config.species).expanduser()) if config.species and not species else ()
    paths = {file.path.resolve() for file in files}
    scanned = {path: targets for scan in scans for path, targets in read_targets(scan, paths, listed).items()}
    found = _found_in_scans(scanned.values(), config, is_guided=bool(listed) or any(f.is_labelled for f in files))
    files = with_excerpts(files, cache)
    sounds, problems = decode([file.audio for file in files], rate_hz, cache)
    files = [file for file in files if file.audio in sounds]
    if config.soundscapes_only and not files:
        raise UserError("None of the soundscapes could be read.")
    folds = soundscape_folds(files, config)
    mels = {} if config.is_birdnet else mel_cache.prepare(list(sounds.values()), config.front_end, cache)
    asked = species or (teacher_model.species if teacher_model else ())
    outputs: dict[Sound, TeacherOutputs] = {}
    if teacher_model and files:
        outputs = teacher.prepare(teacher_model, list(sounds.values()), asked, rate_hz, cache)
    if not species:
        unlabelled = [outputs[sounds[file.audio]] for file in files if outputs and not file.spans]
        if config.all_classes:  # its own output for a rejected species is then taught to be lower
            rejected = list({claim.species for file in files for claim in file.claims if not claim.present})
            found = union(
                [found, [known[at] for at in sorted({at for at in match(rejected, known) if at is not None})]]
            )
        species = _choose_species(files, listed, asked, unlabelled, found, known)

    columns = _label_columns(files, species)
    taught = match(species, asked)
    tracks = []
    for file in files:
        sound = sounds[file.audio]
        labels = Labels(file, columns, len(species))
        by_teacher = Taught(outputs[sound], taught) if outputs else None
        targets = scanned.get(file.path.resolve())
        seconds = sound.samples / rate_hz
        by_scan = targets.for_track(species, file.excerpt_start_s, seconds) if targets else None
        tracks.append(Track(file, sound, labels, seconds, by_teacher, scan=by_scan))
    return SoundscapeCorpus(tuple(species), tracks, folds, problems, mels)


def _found_in_scans(targets: Collection[ScanTargets], config: AudioConfig, *, is_guided: bool) -> Sequence[Species]:
    """List the species to teach from stored scores. With `is_guided`, labels or a list name species too."""
    if targets and not config.species and not any(each.is_placed for each in targets):
        way_out = (
            "Give the scan its place with `fieldmark tables SCAN --lat LAT --lon LON`, or list the species that "
            "live there with --set species=FILE."
        )
        if not is_guided:
            raise UserError(f"The scan has no coordinates, so the model would learn its false species too. {way_out}")
        log.warning(f"the scan has no coordinates, so only the species that have labels are taught. {way_out}")
    # A network that keeps all classes loses nothing by also training a rare one.
    return found_species(targets, 1 if config.all_classes else MIN_FOUND_WINDOWS)


def _choose_species(
    files: Sequence[SoundscapeFile],
    listed: Sequence[Species],
    teacher_species: Sequence[Species],
    unlabelled: Sequence[TeacherOutputs],
    in_scans: Sequence[Species],
    known: Sequence[Species],
) -> list[Species]:
    counts = Counter(claim.species for file in files for claim in file.claims if claim.present)
    chosen = union([each] for each in listed or [species for species, _ in counts.most_common()])
    if not listed:
        chosen = union([chosen, in_scans])
    if listed and (unknown := lacking(lacking(chosen, list(counts)), [*teacher_species, *known])):
        log.warning(f"no labels and no teacher for these, so the model will not learn them: {some(unknown)}")
    if unlabelled and not listed:
        found = sum((each.file.read()[:, : each.n_species] >= MIN_FOUND_SCORE).sum(axis=0) for each in unlabelled)
        often = [teacher_species[at] for at in np.flatnonzero(found >= MIN_FOUND_WINDOWS).tolist()]
        if more := lacking([each for each in often if is_species(each)], chosen):
            log.info(
                f"The teacher adds {plural(len(more), 'species', 'species')} (--set species=FILE chooses): {some(more)}"
            )
        chosen = (*chosen, *more)
    if not chosen:
        raise UserError("Neither labels nor a teacher name a species in this audio. List some with --set species=FILE.")
    names = [*teacher_species, *known]
    places = match(chosen, names)
    named = [each if at is None else _with_names(each, names[at]) for each, at in zip(chosen, places, strict=True)]
    return sorted(named, key=lambda each: each.code)


def _with_names(species: Species, known: Species) -> Species:
    return species if species.scientific_name else Species(species.code, known.scientific_name, known.common_name)


def _label_columns(files: Sequence[SoundscapeFile], species: Sequence[Species]) -> dict[Species, int]:
    labels = list(dict.fromkeys(claim.species for file in files for claim in file.claims))
    columns = {label: at for label, at in zip(labels, match(labels, species), strict=True) if at is not None}
    if others := [label for label in labels if label not in columns]:
        log.warning(f"labels that are not among the species, and count as other sounds: {some(others)}")
    return columns


def soundscape_folds(files: Sequence[SoundscapeFile], config: AudioConfig) -> np.ndarray:
    """Whole recordings or sites, dealt out by their rarest species."""
    folds = np.full(len(files), NEVER_VALIDATED)
    if config.folds is None:
        return folds
    by_site = config.soundscapes.group_by == "site"
    groups = [file.site if by_site else str(file.path) for file in files]
    codes: dict[str, set[str]] = {}
    for group, file in zip(groups, files, strict=True):
        if file.is_labelled:
            codes.setdefault(group, set()).update(claim.species.code for claim in file.claims if claim.present)
    if len(codes) < config.n_folds:
        count = f"{plural(len(codes), f'labelled {config.soundscapes.group_by}')} cannot fill {config.n_folds} folds"
        if config.soundscapes_only and config.refit_epochs is None:
            raise UserError(f"{count}. Lower n_folds, or --set folds=none.")
        if codes:
            log.warning(f"{count}, so the soundscapes are trained on and not validated on")
        return folds
    counts = Counter(code for present in codes.values() for code in present)
    rarest = [min(sorted(present), key=counts.__getitem__, default="") for present in codes.values()]
    of_group = dict(zip(codes, dealt_folds(np.array(rarest), config.n_folds, config.seed), strict=True))
    return np.array([of_group.get(group, NEVER_VALIDATED) for group in groups])
