"""Find the soundscapes that a config trains on, with their labels, and cut excerpts from long ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.species import Species
from ..common.storage import digest, replacing
from ..errors import UserError, plural, some
from ..formats import birdclef, cornell
from ..formats.annotations import AnnotatedFile, Annotation, has_label_tables, joined_spans, read_labelled
from ..formats.competition import is_test_audio
from ..media.audio import find_audio
from ..media.audio_file import UnreadableAudio, stated_seconds
from ..media.cache import cache_entry
from ..media.clips import cut_clips, write_clip
from ..scan.database import DATABASE
from ..scan.detections import Findings
from ..scan.file_identity import is_at
from ..scan.store import open_store
from ..schema import AudioConfig

AUTO = "auto"  # BirdCLEF's own soundscapes, if the data has them
BIRDCLEF_AUDIO = (birdclef.LABELLED_AUDIO, "unlabeled_soundscapes")
HELD_OUT_FOLDERS = ("test", "val", cornell.TEST_AUDIO, birdclef.TEST_AUDIO)
IDENTITY_BYTES = 16_384
SCAN_FIRST = "Or scan the audio with --lat and --lon, and give that scan in place of the folder."

MAX_WHOLE_S = 60
MARGIN_S = 4.5
EXCERPT_RATE_HZ = 48_000  # the highest that a teacher takes


def find_soundscapes(config: AudioConfig, data: Path, species: Sequence[Species] = ()) -> list[AnnotatedFile]:
    """The labelled ones first. `species` chooses among the columns of a Raven table."""
    labelled_places = _places(config.labelled, [data] if (data / birdclef.LABELS).is_file() else [])
    archives = _places(config.unlabelled, _birdclef_audio(data))
    has_teacher = bool(config.teacher) or config.rounds > 1
    if (scans := teaching_scans(config, data)) and config.rounds > 1:
        raise UserError("A scan's stored scores teach one round. Leave rounds at 1, or add --set teacher=MODEL.")
    labelled = [each for place in labelled_places for each in _labelled_in(place, species)]
    if (untaught := [place for place in archives if place not in scans]) and not has_teacher:
        if config.unlabelled != AUTO:
            raise UserError(
                "Unlabelled audio needs a teacher, which says where your species are in it: add --set teacher=MODEL. "
                + (
                    SCAN_FIRST
                    if config.is_birdnet
                    else "Audio that is free of them can go in a folder called background."
                )
            )
        log.info(f"Without a teacher or a second round, the unlabelled audio of {some(untaught)} is not used")
        archives = []
    if config.recipe == "soundscapes":
        check_place(data)
        labelled += _labelled_in(data, species) if _is_scan(data) or has_label_tables(data) else []
        archives += _birdclef_audio(data) or [data]
    labelled = _merged(labelled)
    taken = {each.path.resolve() for each in labelled}
    archives.sort(key=scans.__contains__)  # a file that is also in a scan has that scan's scores
    found = {path.resolve(): (path, place) for place in archives for path in audio_in(place)}
    others = [each for resolved, each in found.items() if resolved not in taken]
    unlabelled = [path for path, place in others if has_teacher or place in scans]
    only_verdicts = labelled and not any(each.spans for each in labelled)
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
            f"{plural(len(unused), 'file has', 'files have')} no labels, and only a teacher makes use of such: "
            f"{some(unused, 3)}"
        )
    return labelled + [AnnotatedFile(path) for path in _sample(unlabelled, labelled, config)]


def teaching_scans(config: AudioConfig, data: Path) -> list[Path]:
    """List the scans whose stored scores are targets, as they are for BirdNET when no teacher is named."""
    if config.teacher or not (config.is_birdnet and config.recipe == "soundscapes"):
        return []
    named = [Path(field).expanduser() for field in (config.labelled, config.unlabelled) if field]
    return list(filter(_is_scan, dict.fromkeys([data, *named])))


def identity(path: Path) -> str:
    """The same for a copy. Names and sizes would not do, as recorders on one schedule share both."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            file.seek(size // 2)
            return digest(size, file.read(IDENTITY_BYTES).hex())
    except OSError:
        return ""


def _places(field: str | None, found: list[Path]) -> list[Path]:
    if not field or field == AUTO:
        return found if field else []
    check_place(place := Path(field).expanduser())
    if not audio_in(place, quietly=True):
        raise UserError(f"There is no audio to train on in {place.absolute()}.")
    return [place]


def check_place(place: Path) -> None:
    if not place.is_dir():
        raise UserError(f"There is no folder {place.absolute()}. input/README.md shows how soundscapes are laid out.")
    if is_test_audio(place):
        raise UserError(f"{place} holds test soundscapes, and training on them would spoil every score on them.")


def _birdclef_audio(data: Path) -> list[Path]:
    return [data / name for name in BIRDCLEF_AUDIO if (data / name).is_dir()]


def _is_held_out(path: Path, place: Path) -> bool:
    return path.is_relative_to(place) and any(
        part.lower() in HELD_OUT_FOLDERS for part in path.relative_to(place).parts[:-1]
    )


def audio_in(place: Path, *, quietly: bool = False) -> list[Path]:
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


def _judged_in(scan: Path) -> list[AnnotatedFile]:
    annotations: dict[str, dict[Annotation, None]] = {}
    with open_store(scan) as store:
        findings = Findings(store, store.read_settings(), ranged=False)
        for judged in findings.judged_windows():
            if judged.outcome.is_decided:
                annotations.setdefault(judged.file.content, {})[judged.annotation] = None
    paths = {
        file.content: file.path for file in findings.files if file.content in annotations and is_at(file, file.path)
    }
    if lost := len(annotations) - len(paths):
        log.warning(f"{plural(lost, 'recording')} with verdicts cannot be found where {scan} last saw them")
    if not annotations:
        log.info(f"{scan} has no verdicts")
    return [AnnotatedFile(path, tuple(annotations[content])) for content, path in paths.items()]


def _labelled_in(place: Path, species: Sequence[Species]) -> list[AnnotatedFile]:
    if _is_scan(place):
        return _judged_in(place)
    # Named outright, so that a competition's solution is never taken for them.
    table = place / birdclef.LABELS
    files = read_labelled(place, table if table.is_file() else place).files(species)
    return [file for file in files if not _is_held_out(file.path, place)]


def _merged(files: Iterable[AnnotatedFile]) -> list[AnnotatedFile]:
    """A file that is labelled in two places counts once, or it could be on both sides of a split."""
    by_path: dict[Path, AnnotatedFile] = {}
    for each in files:
        first = by_path.setdefault(path := each.path.resolve(), each)
        if first is not each:
            by_path[path] = replace(
                first, annotations=first.annotations + each.annotations, spans=first.spans + each.spans
            )
    return list(by_path.values())


def _sample(paths: Sequence[Path], labelled: Sequence[AnnotatedFile], config: AudioConfig) -> list[Path]:
    """Files drawn at random until they fill `max_hours`, without those that were copied out for labelling."""
    copied = {identity(each.path) for each in labelled} - {""}
    left_s = 3600 * config.soundscapes.max_hours
    chosen: list[Path] = []
    for at in np.random.default_rng(config.seed).permutation(len(paths)):
        if left_s <= 0:
            log.info(f"{len(chosen):,} of the {len(paths):,} unlabelled files fill soundscapes.max_hours")
            break
        if identity(paths[at]) not in copied:
            chosen.append(paths[at])
            left_s -= stated_seconds(paths[at])
    return sorted(chosen)


def with_excerpts(files: Sequence[AnnotatedFile], cache: Path) -> list[AnnotatedFile]:
    """Each long file that has only verdicts is replaced by its excerpts."""
    kept = []
    for file in progress(files, what="Excerpts", unit="file"):
        if file.spans or not file.annotations or (length_s := stated_seconds(file.path)) <= MAX_WHOLE_S:
            kept.append(file)
            continue
        try:
            spans = joined_spans((max(each.start_s - MARGIN_S, 0), each.end_s + MARGIN_S) for each in file.annotations)
            kept += [_excerpt(file, start_s, min(end_s, length_s), cache) for start_s, end_s in spans]
        except UnreadableAudio as error:
            log.warning(f"left out {file.path}: {error}")
    return kept


def _excerpt(file: AnnotatedFile, start_s: float, end_s: float, cache: Path) -> AnnotatedFile:
    entry = cache_entry(cache / "excerpts", file.path, (start_s, end_s), ".flac")
    if not entry.is_file():
        if not (clips := cut_clips(file.path, [start_s], end_s - start_s, EXCERPT_RATE_HZ)):
            raise UnreadableAudio(f"it has a verdict after {start_s:.0f} s, and no sound there")
        with replacing(entry) as draft:
            write_clip(draft, clips[start_s], EXCERPT_RATE_HZ)
    inside = [annotation for annotation in file.annotations if start_s <= annotation.start_s < end_s]
    annotations = tuple(replace(each, start_s=each.start_s - start_s, end_s=each.end_s - start_s) for each in inside)
    return AnnotatedFile(file.path, annotations, excerpt=entry, excerpt_start_s=start_s)
