"""Write what an audio run knows of its data and of its out-of-fold scores: tables, scores and metrics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from ..common.logging import log
from ..common.species import Species, match
from ..corpus.folds import NEVER_VALIDATED, SOURCE_COLUMN
from ..corpus.recordings import Corpus
from ..corpus.soundscapes import SoundscapeCorpus
from ..corpus.validation import OF_SOUNDSCAPES, Validation, per_species_metrics, soundscape_metrics
from ..errors import plural
from ..formats.tables import write_table
from ..media.cache import identity
from ..models import run_folder
from ..models.run_folder import Run


def write_data_tables(run: Run, corpus: Corpus, folds: np.ndarray, soundscapes: SoundscapeCorpus) -> None:
    """Write the run's table of files with problems, and its table of each recording's fold."""
    problems = [*corpus.problems, *soundscapes.problems]
    write_table(run.folder / run_folder.SKIPPED, ["file", "status", "message"], problems)
    rows: list[list[object]] = [
        [recording.key, recording.code, int(recording.extra)] for recording in corpus.recordings
    ]
    rows += [[track.file.name, "", int(not track.file.is_labelled)] for track in soundscapes.tracks]
    for row, fold in zip(rows, [*folds.tolist(), *soundscapes.folds.tolist()], strict=True):
        row.append("" if fold == NEVER_VALIDATED else fold)
    columns = ["recording", "species_code", "extra", "fold"]
    sources = [*(audio.cut_from for audio in corpus.recordings), *(track.file.path for track in soundscapes.tracks)]
    if any(sources):
        columns.append(SOURCE_COLUMN)
        for row, source in zip(rows, sources, strict=True):
            row.append(identity(source) if source else "")
    write_table(run.folder / run_folder.FOLDS, columns, rows)


def summarise(
    run: Run, corpus: Corpus, soundscapes: SoundscapeCorpus, by_fold: Sequence[Validation], logged: Sequence[str]
) -> Run:
    """Write the out-of-fold scores and the per-species table, and return the run with its folds' metrics."""
    counts = Counter(label for item in corpus.items for label in (item.label, *item.also))
    for track in soundscapes.tracks:
        counts.update(track.labels.present_columns.tolist())
    columns: dict[str, Sequence[object]] = {
        "species_code": [species.code for species in run.species],
        "scientific_name": [species.scientific_name for species in run.species],
        "common_name": [species.common_name for species in run.species],
        "recordings": [counts[column] for column in range(len(run.species))],
    }
    out_of_fold = Validation.joined(by_fold)
    if held_out := out_of_fold.recordings or out_of_fold.soundscapes:
        held_out.write(run.folder / run_folder.OUT_OF_FOLD)
        columns |= per_species_metrics(held_out)
        folds = tuple(fold.metrics() for fold in by_fold)
        names = dict.fromkeys(name for fold in folds for name in fold)
        means = {name: float(np.mean([fold[name] for fold in folds if name in fold])) for name in names}
        shown = [name for name in logged if name in means]
        run = replace(run, metrics=means, fold_metrics=folds, judged_by=shown[0] if shown else "")
        log.info(f"Out of fold, mean of {plural(len(folds), 'fold')}: " + "  ".join(map(run.format_metric, shown)))
    if out_of_fold.soundscapes:
        out_of_fold.soundscapes.write(run.folder / run_folder.OUT_OF_FOLD_SOUNDSCAPES)
    if out_of_fold.soundscapes and out_of_fold.recordings:
        columns |= {
            OF_SOUNDSCAPES + name: cells for name, cells in per_species_metrics(out_of_fold.soundscapes).items()
        }
    write_table(run.folder / run_folder.PER_SPECIES, list(columns), zip(*columns.values(), strict=True))
    return run


def with_gain(run: Run, before: Sequence[Validation], after: Sequence[Validation], known: Sequence[Species]) -> Run:
    """Log and store the cmAP gain over BirdNET, measured on held-out labels of the species that BirdNET knows.

    Each fold is measured separately and the results are averaged, since different networks' scores are not comparable.
    """
    is_known = np.array([index is not None for index in match(run.species, known)])
    folds = [
        (old.soundscapes.only(is_known), new.soundscapes.only(is_known))
        for old, new in zip(before, after, strict=True)
        if old.soundscapes and new.soundscapes and (new.soundscapes.truth[:, is_known] == 1).any()
    ]
    if not folds:
        log.warning(
            "no labels of BirdNET's species were held out, so whether this model is better than BirdNET cannot be "
            "known. To find out, label or judge some recordings and train again, or compare the two with `evaluate`."
        )
        return replace(run, notes=(*run.notes, "Its gain over BirdNET was not measured"))
    measured = [[itemgetter("cmap", "file_cmap")(soundscape_metrics(result)) for result in fold] for fold in folds]
    old, new = np.mean(measured, axis=0)
    files = sum(len(fold[0].by_file().truth) for fold in folds)
    note = (
        f"On {plural(files, 'held-out recording')}, cmAP over the species that BirdNET knows went from "
        f"{old[0]:.3f} to {new[0]:.3f} by window, and from {old[1]:.3f} to {new[1]:.3f} by file"
    )
    if run.config.refit_epochs:
        note += f". That was before the last {plural(run.config.refit_epochs, 'epoch')}, on all recordings"
    log.info(note)
    if (new < old).all():
        log.warning("when it was measured, this model was less accurate than BirdNET on your labels")
    gains = dict(zip(("cmap_gain", "file_cmap_gain"), (new - old).tolist(), strict=True))
    return replace(run, notes=(*run.notes, note), metrics=(run.metrics or {}) | gains)
