"""Find the soundscapes that a config trains on, with their labels, and cut excerpts from long ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.remote import as_path
from ..common.species import Species
from ..common.storage import replacing
from ..errors import UserError, plural, some
from ..formats import birdclef, cornell
from ..formats.annotations import AnnotatedFile, Annotation, has_label_tables, joined_spans, read_labelled
from ..formats.competition import is_test_audio
from ..media.audio import find_audio
from ..media.audio_file import UnreadableAudio, stated_seconds
from ..media.cache import Cache, identity
from ..media.clips import cut_clips, write_clip
from ..scan.database import DATABASE
from ..scan.detections import Findings
from ..scan.file_identity import holds_recording
from ..scan.store import open_store
from ..schema import AudioConfig

AUTO = "auto"  # BirdCLEF's own soundscapes, if the data has them
BIRDCLEF_AUDIO = (birdclef.LABELLED_AUDIO, "unlabeled_soundscapes")
HELD_OUT_FOLDERS = ("test", "val", cornell.TEST_AUDIO, birdclef.TEST_AUDIO)
SCAN_FIRST = "Or scan the audio with --lat and --lon, and give that scan in place of the folder."

MAX_WHOLE_S = 60
MARGIN_S = 4.5
EXCERPT_RATE_HZ = 48_000  # the highest sample rate of any teacher


def find_soundscapes(config: AudioConfig, data: Path, species: Sequence[Species] = ()) -> list[AnnotatedFile]:
    """List the soundscapes to train on, labelled ones first. `species` chooses the label column of a Raven table."""
    labelled_places = _configured_folders(config.labelled, [data] if (data / birdclef.LABELS).is_file() else [])
    archives = _configured_folders(config.unlabelled, _birdclef_folders(data))
    has_teacher = bool(config.teacher) or config.rounds > 1
    if (scans := teaching_scans(config, data)) and config.rounds > 1:
        raise UserError("A scan's stored scores serve only one round. Leave rounds at 1, or add --set teacher=MODEL.")
    labelled = [file for place in labelled_places for file in _labelled_files(place, species)]
    if (unscanned := [place for place in archives if place not in scans]) and not has_teacher:
        if config.unlabelled != AUTO:
            raise UserError(
                "Unlabelled audio needs a teacher, which says where your species are in it: add --set teacher=MODEL. "
                + (
                    SCAN_FIRST
                    if config.is_birdnet
                    else "Audio without those species can go in a folder called background."
                )
            )
        log.info(f"Without a teacher or a second round, the unlabelled audio of {some(unscanned)} is not used")
        archives = []
    if config.recipe == "soundscapes":
        check_place(data)
        labelled += _labelled_files(data, species) if _is_scan(data) or has_label_tables(data) else []
        archives += _birdclef_folders(data) or [data]
    labelled = _merge_duplicates(labelled)
    taken = {file.path.resolve() for file in labelled}
    archives.sort(key=scans.__contains__)  # a file that is also in a scan has that scan's scores
    by_path = {path.resolve(): (path, place) for place in archives for path in audio_in(place)}
    others = [entry for resolved, entry in by_path.items() if resolved not in taken]
    unlabelled = [path for path, place in others if has_teacher or place in scans]
    only_verdicts = labelled and not any(file.spans for file in labelled)
    if config.recipe == "soundscapes" and only_verdicts and not config.teacher and not scans:
        raise UserError(
            "A verdict on one species says nothing of the others, so a teacher must fill those in. "
            "Add --set teacher=MODEL: the scan's model, or better one that `fieldmark adapt` made from the verdicts."
        )
    if config.recipe == "soundscapes" and not labelled and not (unlabelled and (config.teacher or scans)):
        raise UserError(
            f"{data.absolute()} has no {'labels' if others else 'audio'}. This config trains on soundscapes: with "
            "Raven or Audacity labels, BirdCLEF's table or a scan's verdicts, or with --set teacher=MODEL to label "
            f"them. {f'{SCAN_FIRST} ' if config.is_birdnet else ''}For a folder of recordings for each species, use "
            f"--config {'finetune' if config.is_birdnet else 'laptop'}."
        )
    if unused := [path.name for path, place in others if not has_teacher and place not in scans]:
        log.warning(
            f"{plural(len(unused), 'file has', 'files have')} no labels, and cannot be used without a teacher: "
            f"{some(unused, 3)}"
        )
    return labelled + [AnnotatedFile(path) for path in _sample_unlabelled(unlabelled, labelled, config)]


def teaching_scans(config: AudioConfig, data: Path) -> list[Path]:
    """List the scans whose stored scores serve as targets. This applies only to BirdNET configs with no teacher."""
    if config.teacher or not (config.is_birdnet and config.recipe == "soundscapes"):
        return []
    named = [as_path(field) for field in (config.labelled, config.unlabelled) if field]
    return list(filter(_is_scan, dict.fromkeys([data, *named])))


def _configured_folders(field: str | None, default: list[Path]) -> list[Path]:
    """Return the checked folder that a config field names, `default` if it is "auto", or nothing if it is unset."""
    if not field or field == AUTO:
        return default if field else []
    check_place(place := as_path(field))
    if not audio_in(place, quietly=True):
        raise UserError(f"There is no audio to train on in {place.absolute()}.")
    return [place]


def check_place(place: Path) -> None:
    """Check that `place` is a folder, and does not hold test soundscapes."""
    if not place.is_dir():
        raise UserError(f"There is no folder {place.absolute()}. input/README.md shows how soundscapes are laid out.")
    if is_test_audio(place):
        raise UserError(f"{place} holds test soundscapes, and training on them would spoil every score on them.")


def _birdclef_folders(data: Path) -> list[Path]:
    return [data / name for name in BIRDCLEF_AUDIO if (data / name).is_dir()]


def _is_held_out(path: Path, place: Path) -> bool:
    return path.is_relative_to(place) and any(
        part.lower() in HELD_OUT_FOLDERS for part in path.relative_to(place).parts[:-1]
    )


def audio_in(place: Path, *, quietly: bool = False) -> list[Path]:
    """List the audio files of a scan, or those of a folder apart from its test and validation subfolders."""
    if _is_scan(place):
        with open_store(place) as store:
            return [file.path for file in store.files() if file.windows and file.path.is_file()]
    files = find_audio(place)
    kept = [path for path in files if not _is_held_out(path, place)]
    if len(kept) < len(files) and not quietly:
        log.warning(f"not trained on: {plural(len(files) - len(kept), 'file')} in test or val folders of {place}")
    return kept


def _is_scan(place: Path) -> bool:
    return (place / DATABASE).is_file()


def _files_with_verdicts(scan: Path) -> list[AnnotatedFile]:
    """List a scan's recordings that have decided verdicts, with those verdicts as annotations."""
    annotations: dict[str, dict[Annotation, None]] = {}
    with open_store(scan) as store:
        findings = Findings(store, store.read_settings(), ranged=False, limited=False)
        for judged in findings.judged_windows():
            if judged.outcome.is_decided:
                annotations.setdefault(judged.file.content, {})[judged.annotation] = None
    paths = {
        file.content: file.path
        for file in findings.files
        if file.content in annotations and holds_recording(file, file.path)
    }
    if lost := len(annotations) - len(paths):
        log.warning(f"{plural(lost, 'recording')} with verdicts cannot be found where {scan} last saw them")
    if not annotations:
        log.info(f"{scan} has no verdicts")
    return [AnnotatedFile(path, tuple(annotations[content])) for content, path in paths.items()]


def _labelled_files(place: Path, species: Sequence[Species]) -> list[AnnotatedFile]:
    if _is_scan(place):
        return _files_with_verdicts(place)
    # The labels' path is passed explicitly, so that a competition's solution is never read as training labels.
    table = place / birdclef.LABELS
    files = read_labelled(place, table if table.is_file() else place).files(species)
    return [file for file in files if not _is_held_out(file.path, place)]


def _merge_duplicates(files: Iterable[AnnotatedFile]) -> list[AnnotatedFile]:
    """Merge the labels of a file that is listed twice, which could otherwise be on both sides of a split."""
    by_path: dict[Path, AnnotatedFile] = {}
    for file in files:
        first = by_path.setdefault(path := file.path.resolve(), file)
        if first is not file:
            by_path[path] = replace(
                first, annotations=first.annotations + file.annotations, spans=first.spans + file.spans
            )
    return list(by_path.values())


def _sample_unlabelled(paths: Sequence[Path], labelled: Sequence[AnnotatedFile], config: AudioConfig) -> list[Path]:
    """Draw random files until they fill `max_hours`, skipping copies of the labelled files."""
    copied = {identity(file.path) for file in labelled} - {""}
    left_s = 3600 * config.soundscapes.max_hours
    chosen: list[Path] = []
    for index in np.random.default_rng(config.seed).permutation(len(paths)):
        if left_s <= 0:
            log.info(f"{len(chosen):,} of the {len(paths):,} unlabelled files are used, up to soundscapes.max_hours")
            break
        if identity(paths[index]) not in copied:
            chosen.append(paths[index])
            left_s -= stated_seconds(paths[index])
    return sorted(chosen)


def with_excerpts(files: Sequence[AnnotatedFile], cache: Cache) -> list[AnnotatedFile]:
    """Replace each long file whose only labels are verdicts with excerpts around those verdicts."""
    kept = []
    for file in progress(files, what="Excerpts", unit="file"):
        if file.spans or not file.annotations or (length_s := stated_seconds(file.path)) <= MAX_WHOLE_S:
            kept.append(file)
            continue
        try:
            spans = joined_spans((max(clip.start_s - MARGIN_S, 0), clip.end_s + MARGIN_S) for clip in file.annotations)
            kept += [_excerpt(file, start_s, min(end_s, length_s), cache) for start_s, end_s in spans]
        except UnreadableAudio as error:
            log.warning(f"left out {file.path}: {error}")
    return kept


def _excerpt(file: AnnotatedFile, start_s: float, end_s: float, cache: Cache) -> AnnotatedFile:
    """Cut and cache an excerpt of a file, and return it with its annotations timed from the start of the excerpt."""
    entry = cache.entry("excerpts", file.path, (start_s, end_s), ".flac")
    if not entry.is_file():
        if not (clips := cut_clips(file.path, [start_s], end_s - start_s, EXCERPT_RATE_HZ)):
            raise UnreadableAudio(f"it has a verdict after {start_s:.0f} s, and no sound there")
        with replacing(entry) as draft:
            write_clip(draft, clips[start_s], EXCERPT_RATE_HZ)
    inside = [annotation for annotation in file.annotations if start_s <= annotation.start_s < end_s]
    annotations = tuple(replace(clip, start_s=clip.start_s - start_s, end_s=clip.end_s - start_s) for clip in inside)
    return AnnotatedFile(file.path, annotations, excerpt=entry, excerpt_start_s=start_s)
