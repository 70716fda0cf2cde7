"""The `pseudo-label` job: cut model-labelled training clips from unlabelled soundscapes."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.recordings import ROW_S, Soundscape
from ..common.storage import check_folder_free, replacing_folder, write_json
from ..common.window_scores import blend
from ..errors import UserError, plural
from ..formats import clip_folders
from ..formats.competition import is_test_audio
from ..formats.tables import write_table
from ..infer import Ensemble, open_ensemble
from ..media.audio import find_audio
from ..media.audio_file import UnreadableAudio
from ..media.clips import cut_clips, write_clip
from ..postprocess import smooth
from ..schema import Device

CLIP_RATE_HZ = 32_000
MAX_PER_FILE = 5  # clips per species, so that one individual does not fill the species' quota
SECONDARY_SCORE = 0.1  # other species from this score up become secondary labels, which the loss ignores


@dataclass(frozen=True, order=True)
class Clip:
    """A candidate clip, ordered by score. `column` is its species, and `also` lists others that may be in it."""

    score: float
    file: Path
    start_s: float
    column: int
    also: tuple[int, ...]


def write_pseudo_labels(
    sources: Sequence[Path | str],
    models: Sequence[Path | str],
    out: Path | str,
    *,
    min_score: float = 0.7,
    per_species: int = 200,
    species_list: Path | None = None,
    device: Device = "auto",
    overwrite: bool = False,
) -> int:
    """Write each species' highest-scoring windows in `sources` as clips in `out`, and return the number of clips."""
    out = Path(out)
    if not 0 < min_score <= 1 or per_species < 1:
        raise UserError("--min-score must be greater than 0 and at most 1, and --per-species must be at least 1.")
    check_folder_free(out, clip_folders.PSEUDO_MANIFEST, overwrite=overwrite)
    files = _unlabelled_files([Path(source) for source in sources], out)
    ensemble = open_ensemble(models, species_list=species_list, device=device)

    top_k: dict[int, list[Clip]] = {}
    for file in progress(files, what="Scoring", unit="file"):
        for clip in _clips_of(file, ensemble, min_score):
            kept = top_k.setdefault(clip.column, [])
            (heapq.heappush if len(kept) < per_species else heapq.heappushpop)(kept, clip)
    clips = sorted((clip for kept in top_k.values() for clip in kept), key=lambda clip: (clip.file, clip.start_s))
    if not clips:
        raise UserError(f"No window of {plural(len(files), 'file')} scores {min_score:g} or more. Lower --min-score.")

    with replacing_folder(out, manifest=clip_folders.PSEUDO_MANIFEST) as draft:
        rows = list(_write_clips(clips, ensemble, draft))
        if not rows:
            raise UserError(f"The audio could not be read again to cut the clips, so {out} is left as it was.")
        write_table(draft / clip_folders.PSEUDO_TABLE, clip_folders.PSEUDO_COLUMNS, rows)
        labellers = [
            {"name": predictor.name, "fingerprint": predictor.fingerprint, "terms": predictor.licence}
            for predictor in ensemble.scorer.predictors
        ]
        write_json(
            draft / clip_folders.PSEUDO_MANIFEST,
            clip_folders.PSEUDO_FORMAT,
            {"model_labelled_by": labellers, "min_score": min_score},
        )
    log.info(f"Wrote {plural(len(rows), 'model-labelled clip')} of {len({row[1] for row in rows}):,} species to {out}")
    log.info(f"Train on them with: --set pseudo_labels={out}")
    return len(rows)


def _unlabelled_files(sources: Sequence[Path], out: Path) -> list[Path]:
    """List the audio files in `sources`, skipping any inside `out`. Refuse a competition's test soundscapes."""
    files = []
    for source in sources:
        if not source.exists():
            raise UserError(f"There is no {source}.")
        files += find_audio(source.absolute()) if source.is_dir() else [source.absolute()]
    files = [file for file in dict.fromkeys(files) if not file.resolve().is_relative_to(out.resolve())]
    if test := next(filter(is_test_audio, files), None):
        raise UserError(
            f"{test} is a test soundscape, and training on it would spoil every score on the test set. "
            "Name the folder of unlabelled soundscapes."
        )
    if not files:
        raise UserError(f"There is no audio in {', '.join(map(str, sources))}.")
    return files


def _clips_of(file: Path, ensemble: Ensemble, min_score: float) -> Iterator[Clip]:
    """Score a file, and yield up to `MAX_PER_FILE` best windows per species that score at least `min_score`."""
    file_scores = ensemble.predict_file(Soundscape(file.name, file, ()), "it is left out")
    if file_scores is None:
        return
    scores = blend(file_scores.scores, ensemble.species, ensemble.weights)
    values = smooth(scores.values, ensemble.postprocess)
    best = values.max(axis=1)
    columns = values.argmax(axis=1)
    for column in np.unique(columns[best >= min_score]).tolist():
        rows = np.flatnonzero((columns == column) & (best >= min_score))
        for row in rows[np.argsort(-best[rows], kind="stable")[:MAX_PER_FILE]]:
            also = tuple(other for other in np.flatnonzero(values[row] >= SECONDARY_SCORE).tolist() if other != column)
            yield Clip(float(best[row]), file, float(scores.start_s[row]), column, also)


def _write_clips(clips: Sequence[Clip], ensemble: Ensemble, folder: Path) -> Iterator[tuple[object, ...]]:
    """Cut and write the clips into `folder`, and yield a table row for each clip written."""
    (folder / clip_folders.PSEUDO_CLIPS).mkdir()
    numbered = enumerate(progress(clips, what="Cutting", unit="clip"))
    for file, group in groupby(numbered, key=lambda pair: pair[1].file):
        numbers, file_clips = zip(*group, strict=True)
        try:
            cut = cut_clips(file, [clip.start_s for clip in file_clips], ROW_S, CLIP_RATE_HZ)
        except UnreadableAudio as error:
            log.warning(f"{file}: {error}; it is left out")
            continue
        for number, clip in zip(numbers, file_clips, strict=True):
            if clip.start_s in cut:
                name = f"{clip_folders.PSEUDO_CLIPS}/model_{number:06d}.flac"
                write_clip(folder / name, cut[clip.start_s], CLIP_RATE_HZ)
                also = clip_folders.ALSO_SEPARATOR.join(ensemble.species[column].code for column in clip.also)
                yield name, *astuple(ensemble.species[clip.column]), clip.score, also, file, clip.start_s
