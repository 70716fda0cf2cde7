"""Find the soundscapes that a config trains on, and what people have said about them. No audio is decoded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..common.file_search import site_name
from ..common.logging import log
from ..common.species import Species, folded, from_label
from ..common.storage import digest
from ..errors import UserError, plural, some
from ..formats import birdclef, cornell, raven
from ..formats.class_folders import NO_BIRD
from ..formats.competition import is_test_audio
from ..formats.soundscape_labels import read_labelled
from ..media.audio import find_audio, stated_seconds
from ..scan.database import DATABASE
from ..scan.findings import Findings
from ..scan.identity import is_at
from ..scan.store import open_store
from ..schema import AudioConfig

AUTO = "auto"  # BirdCLEF's own soundscapes, if the data has them
BIRDCLEF_AUDIO = (birdclef.LABELLED_AUDIO, "unlabeled_soundscapes")
HELD_OUT_FOLDERS = ("test", "val", cornell.TEST_AUDIO, birdclef.TEST_AUDIO)
IDENTITY_BYTES = 16_384
SCAN_FIRST = "Or scan the audio with --lat and --lon, and give that scan in place of the folder."


@dataclass(frozen=True)
class Claim:
    """A species is in a stretch, or is not. It fills an `exact` stretch, and is somewhere in any other."""

    start_s: float
    end_s: float
    species: Species
    present: bool = True
    exact: bool = True


@dataclass(frozen=True)
class SoundscapeFile:
    """Within `spans` every bird was labelled. Elsewhere only `claims` are known. Both count in `audio`."""

    path: Path
    claims: tuple[Claim, ...] = ()
    spans: tuple[tuple[float, float], ...] = ()
    excerpt: Path | None = None
    excerpt_start_s: float = 0.0

    @property
    def audio(self) -> Path:
        return self.excerpt or self.path

    @property
    def is_labelled(self) -> bool:
        return bool(self.claims or self.spans)

    @property
    def site(self) -> str:
        return folded(site_name(self.path.absolute().parent))

    @property
    def name(self) -> str:
        start = f" from {self.excerpt_start_s:g} s" if self.excerpt else ""
        return f"{self.path.absolute().parent.name}/{self.path.name}{start}"


def find_soundscapes(config: AudioConfig, data: Path, species: Sequence[Species] = ()) -> list[SoundscapeFile]:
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
    if config.soundscapes_only:
        check_place(data)
        labelled += _labelled_in(data, species) if _has_labels(data) else []
        archives += _birdclef_audio(data) or [data]
    labelled = _merged(labelled)
    taken = {each.path.resolve() for each in labelled}
    archives.sort(key=scans.__contains__)  # a file that is also in a scan has that scan's scores
    found = {path.resolve(): (path, place) for place in archives for path in audio_in(place)}
    others = [each for resolved, each in found.items() if resolved not in taken]
    unlabelled = [path for path, place in others if has_teacher or place in scans]
    only_verdicts = labelled and not any(each.spans for each in labelled)
    if config.soundscapes_only and only_verdicts and not config.teacher and not scans:
        raise UserError(
            "A verdict on one species says nothing of the others, so a teacher must fill those in. "
            "Add --set teacher=MODEL: the scan's model, or better one that `fieldmark adapt` made from the verdicts."
        )
    if config.soundscapes_only and not labelled and not (unlabelled and (config.teacher or scans)):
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
    return labelled + [SoundscapeFile(path) for path in _sample(unlabelled, labelled, config)]


def teaching_scans(config: AudioConfig, data: Path) -> list[Path]:
    """List the scans whose stored scores are targets, as they are for BirdNET when no teacher is named."""
    if config.teacher or not (config.is_birdnet and config.soundscapes_only):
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


def _judged_in(scan: Path) -> list[SoundscapeFile]:
    claims: dict[str, dict[Claim, None]] = {}
    with open_store(scan) as store:
        findings = Findings(store, store.read_settings(), ranged=False)
        for judged in findings.judged_windows():
            if (outcome := judged.outcome).is_decided:
                claim = Claim(*outcome.span, judged.species, present=outcome.word == "right", exact=False)
                claims.setdefault(judged.file.content, {})[claim] = None
    paths = {file.content: file.path for file in findings.files if file.content in claims and is_at(file, file.path)}
    if lost := len(claims) - len(paths):
        log.warning(f"{plural(lost, 'recording')} with verdicts cannot be found where {scan} last saw them")
    if not claims:
        log.info(f"{scan} has no verdicts")
    return [SoundscapeFile(path, tuple(claims[content])) for content, path in paths.items()]


def _has_labels(place: Path) -> bool:
    texts = (path for path in place.rglob("[!.]*.[tT][xX][tT]") if path.is_file() and path.stat().st_size)
    return _is_scan(place) or (place / birdclef.LABELS).is_file() or any(map(raven.is_label_file, texts))


def _labelled_in(place: Path, species: Sequence[Species]) -> list[SoundscapeFile]:
    if _is_scan(place):
        return _judged_in(place)
    # Named outright, so that a competition's solution is never taken for them.
    table = place / birdclef.LABELS
    labelled = read_labelled(place, table if table.is_file() else place, species=species)
    if absent := [each.name for each in labelled.soundscapes if each.path is None]:
        log.warning(f"labelled, but there is no such audio: {some(absent)}")
    files = []
    for each in labelled.soundscapes:
        if each.path and not _is_held_out(each.path, place):
            claims = tuple(
                Claim(mark.start_s, mark.end_s, from_label(mark.label), bool(mark.present), labelled.exact)
                for mark in (*labelled.marks[each.name], *labelled.with_verdict(each.name, present=False))
                if folded(mark.label) not in NO_BIRD
            )
            spans = _without(labelled.spans(each), labelled.with_verdict(each.name, present=None))
            files.append(SoundscapeFile(each.path, claims, spans))
    return files


def _without(spans: Sequence[tuple[float, float]], doubts: Sequence[raven.Mark]) -> tuple[tuple[float, float], ...]:
    """Cut the marks that are in doubt out of the stretches in which every bird was labelled."""
    kept = []
    for start_s, end_s in spans:
        for doubt in sorted(doubts, key=lambda mark: mark.start_s):
            kept.append((start_s, min(doubt.start_s, end_s)))
            start_s = max(start_s, doubt.end_s)
        kept.append((start_s, end_s))
    return tuple((start_s, end_s) for start_s, end_s in kept if start_s < end_s)


def _merged(files: Iterable[SoundscapeFile]) -> list[SoundscapeFile]:
    """A file that is labelled in two places counts once, or it could be on both sides of a split."""
    by_path: dict[Path, SoundscapeFile] = {}
    for each in files:
        first = by_path.setdefault(path := each.path.resolve(), each)
        if first is not each:
            by_path[path] = replace(first, claims=first.claims + each.claims, spans=first.spans + each.spans)
    return list(by_path.values())


def _sample(paths: Sequence[Path], labelled: Sequence[SoundscapeFile], config: AudioConfig) -> list[Path]:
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
