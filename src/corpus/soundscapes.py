"""Soundscapes, decoded and ready to train on, with targets that combine labels and teachers' scores."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.species import Species, is_species, lacking, match, union
from ..common.window_scores import take_columns
from ..errors import UserError, plural, some
from ..formats.annotations import AnnotatedFile, WindowTargets
from ..formats.species_list import read_species_list
from ..media.cache import Cache, Sound, Survey, complete
from ..schema import AudioConfig, Soundscapes
from .features import HOP_S, Teacher, TeacherOutputs, audio_store, mean_of_votes
from .folds import soundscape_folds
from .recordings import report_problems
from .scan_targets import ScanTargets, found_species, read_targets
from .soundscape_files import with_excerpts

MIN_PRESENT = 0.1  # a teacher's lower scores are too faint to count as a species being present

# What the teacher must find in unlabelled audio for a species to get an output:
MIN_FOUND_SCORE = 0.5
MIN_FOUND_WINDOWS = 5


@dataclass(frozen=True)
class TeacherScores:
    """A teacher's outputs for one file. `columns` gives the teacher's column for each of our species."""

    outputs: TeacherOutputs
    columns: Sequence[int | None]

    def in_span(self, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the teacher's highest scores in a time span (NaN for species that it lacks) and its mean embedding."""
        scores, embedding = self.outputs.in_span(start_s, end_s)
        return take_columns(scores[None], self.columns)[0], embedding


def blended_target(labels: np.ndarray, scores: Sequence[np.ndarray], settings: Soundscapes) -> np.ndarray:
    """Blend labels with the teachers' mean score. Where one is NaN, use the other; where both are, return NaN."""
    if not scores:
        return labels
    mean = mean_of_votes(scores)
    # Without a cap, rounds of self-training drift toward naming everything.
    mean *= settings.max_label_sum / max(float(np.nansum(mean)), settings.max_label_sum)
    both = labels + settings.teacher_share * (mean - labels)
    return np.where(np.isnan(both), np.fmax(labels, mean), both)


@dataclass(frozen=True)
class Track:
    """A soundscape that is ready to train on. Only `teacher` gives embeddings; `earlier` has last round's scores."""

    file: AnnotatedFile
    sound: Sound
    labels: WindowTargets
    seconds: float
    teacher: TeacherScores | None = None
    earlier: TeacherScores | None = None
    scan: ScanTargets | None = None

    def target(self, start_s: float, end_s: float, settings: Soundscapes) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a window's target for each species (NaN if unknown), and the teacher's embedding if there is one."""
        outputs = [teacher.in_span(start_s, end_s) for teacher in (self.teacher, self.earlier) if teacher]
        votes = [scores for scores, _ in outputs] + ([self.scan.in_span(start_s, end_s)] if self.scan else [])
        labels = self.labels.of_window(start_s, min(end_s, self.seconds))
        target = blended_target(labels, votes, settings)
        # A labeller may miss a bird that the teacher finds, but a verdict rejects that very detection, so it wins.
        ruled_out = self.labels.ruled_out(start_s, end_s)
        target[ruled_out] = labels[ruled_out]
        return target, outputs[0][1] if self.teacher else None

    @property
    def has_fixed_windows(self) -> bool:
        """Whether the track's targets are valid only for the scan's own windows."""
        return self.scan is not None and not self.file.spans

    def starts_s(self, window_s: float) -> list[float]:
        """Return the start of each training window: the scan's own if they are fixed, or else one every `HOP_S`."""
        if self.scan and self.has_fixed_windows:
            # An excerpt's end cuts a window short, and its target may be for the part that is lost.
            latest_s = self.seconds - window_s if self.file.excerpt else self.seconds
            return [start_s for start_s in self.scan.start_s.tolist() if 0 <= start_s <= latest_s]
        return [step * HOP_S for step in range(round(max(self.seconds - window_s, 0) / HOP_S) + 1)]


@dataclass(frozen=True)
class SoundscapeCorpus:
    """The tracks and each one's fold. An unlabelled track has a fold only so that it is left out with its site."""

    species: tuple[Species, ...]
    tracks: list[Track]
    folds: np.ndarray
    problems: list[tuple[str, str, str]]

    def training(self, fold: int | None) -> list[Track]:
        """Return the tracks that a fold trains on."""
        return [track for track, track_fold in zip(self.tracks, self.folds, strict=True) if track_fold != fold]

    def held_out(self, fold: int | None) -> list[Track]:
        """Return the labelled tracks that a fold validates on."""
        pairs = zip(self.tracks, self.folds, strict=True)
        return [track for track, track_fold in pairs if track_fold == fold and track.file.is_labelled]

    def summary(self) -> str:
        parts = []
        for labelled, word in ((True, "labelled"), (False, "unlabelled")):
            if seconds := [track.seconds for track in self.tracks if track.file.is_labelled == labelled]:
                parts.append(f"{plural(len(seconds), f'{word} soundscape')} ({sum(seconds) / 60:,.0f} min)")
        return " and ".join(parts)


def survey_soundscapes(
    files: Sequence[AnnotatedFile], config: AudioConfig, cache: Cache
) -> tuple[list[AnnotatedFile], Survey]:
    """Cut long files with verdicts into excerpts, and look the resulting files up in the cache."""
    files = with_excerpts(files, cache)
    return files, audio_store(config, cache).survey(file.audio for file in files)


def prepare_soundscapes(
    config: AudioConfig,
    files: Sequence[AnnotatedFile],
    species: Sequence[Species],
    teacher: Teacher | None,
    cache: Cache,
    scans: Sequence[Path] = (),
    known: Sequence[Species] = (),
    survey: Survey | None = None,
) -> SoundscapeCorpus:
    """Decode the files, and give each its labels and the targets of the teacher or of `scans`.

    If `species` is empty, use the config's list, or else the species that the labels, the teacher and the scans name.
    `known` lists the backbone's classes. If a `survey` is given, it and `files` come from `survey_soundscapes`.
    """
    rate_hz = config.front_end.rate_hz
    listed = read_species_list(Path(config.species).expanduser()) if config.species and not species else ()
    paths = {file.path.resolve() for file in files}
    scanned = {path: targets for scan in scans for path, targets in read_targets(scan, paths, listed).items()}
    in_scans = _found_in_scans(scanned.values(), config, is_guided=bool(listed) or any(f.is_labelled for f in files))
    if survey is None:
        files, survey = survey_soundscapes(files, config, cache)
    complete([survey])
    sounds, problems = survey.sounds, report_problems([survey])
    files = [file for file in files if file.audio in sounds]
    if config.recipe == "soundscapes" and not files:
        raise UserError("None of the soundscapes could be read.")
    folds = soundscape_folds(files, config)
    asked = species or (teacher.species if teacher else ())
    outputs: dict[Sound, TeacherOutputs] = {}
    if teacher and files:
        outputs = teacher.outputs(list(sounds.values()), asked, cache)
    if not species:
        unlabelled = [outputs[sounds[file.audio]] for file in files if outputs and not file.spans]
        if config.all_classes:  # add rejected species, so that the backbone's outputs for them learn to be lower
            rejected = list({label for file in files for label in file.species(present=False)})
            in_scans = union(
                [in_scans, [known[i] for i in sorted({i for i in match(rejected, known) if i is not None})]]
            )
        species = _choose_species(files, listed, asked, unlabelled, in_scans, known)

    columns = _label_columns(files, species)
    teacher_columns = match(species, asked)
    tracks = []
    for file in files:
        sound = sounds[file.audio]
        labels = WindowTargets(file, columns, len(species))
        by_teacher = TeacherScores(outputs[sound], teacher_columns) if outputs else None
        targets = scanned.get(file.path.resolve())
        seconds = sound.samples / rate_hz
        by_scan = targets.for_track(species, file.excerpt_start_s, seconds) if targets else None
        tracks.append(Track(file, sound, labels, seconds, by_teacher, scan=by_scan))
    return SoundscapeCorpus(tuple(species), tracks, folds, problems)


def _found_in_scans(targets: Collection[ScanTargets], config: AudioConfig, *, is_guided: bool) -> Sequence[Species]:
    """List the species to learn from the scans' scores. `is_guided` means that labels or a list also name species."""
    if targets and not config.species and not any(recording.is_placed for recording in targets):
        way_out = (
            "Give the scan its place with `fieldmark tables SCAN --lat LAT --lon LON`, or list the species that "
            "live there with --set species=FILE."
        )
        if not is_guided:
            raise UserError(f"The scan has no coordinates, so the model would learn its false species too. {way_out}")
        log.warning(f"the scan has no coordinates, so only the species that have labels are trained. {way_out}")
    # A network that keeps all classes loses nothing by also training a rare one.
    return found_species(targets, 1 if config.all_classes else MIN_FOUND_WINDOWS)


def _choose_species(
    files: Sequence[AnnotatedFile],
    listed: Sequence[Species],
    teacher_species: Sequence[Species],
    unlabelled: Sequence[TeacherOutputs],
    in_scans: Sequence[Species],
    known: Sequence[Species],
) -> list[Species]:
    """Choose the model's species: the `listed` ones, or else those that the labels, scans or teacher find."""
    counts = Counter(species for file in files for species in file.species())
    chosen = union([bird] for bird in listed or [species for species, _ in counts.most_common()])
    if not listed:
        chosen = union([chosen, in_scans])
    if listed and (unknown := lacking(lacking(chosen, list(counts)), [*teacher_species, *known])):
        log.warning(f"these species have no labels and no teacher, so the model will not learn them: {some(unknown)}")
    if unlabelled and not listed:
        hits = sum(output.count_windows(MIN_FOUND_SCORE) for output in unlabelled)
        often = [teacher_species[column] for column in np.flatnonzero(hits >= MIN_FOUND_WINDOWS).tolist()]
        if more := lacking([bird for bird in often if is_species(bird)], chosen):
            log.info(
                f"The teacher adds {plural(len(more), 'species', 'species')} (--set species=FILE chooses): {some(more)}"
            )
        chosen = (*chosen, *more)
    if not chosen:
        raise UserError("Neither labels nor a teacher name a species in this audio. List some with --set species=FILE.")
    names = [*teacher_species, *known]
    indices = match(chosen, names)
    named = [bird if i is None else _with_names(bird, names[i]) for bird, i in zip(chosen, indices, strict=True)]
    return sorted(named, key=lambda bird: bird.code)


def _with_names(species: Species, known: Species) -> Species:
    """Return `species` with the names of `known`, unless it has a scientific name already."""
    return species if species.scientific_name else Species(species.code, known.scientific_name, known.common_name)


def _label_columns(files: Sequence[AnnotatedFile], species: Sequence[Species]) -> dict[Species, int]:
    """Map each label in the files to its column in `species`, and warn of labels that have none."""
    labels = list(dict.fromkeys(label for file in files for label in (*file.species(), *file.species(present=False))))
    columns = {label: index for label, index in zip(labels, match(labels, species), strict=True) if index is not None}
    if others := [label for label in labels if label not in columns]:
        log.warning(f"labels that are not among the species, and count as other sounds: {some(others)}")
    return columns
