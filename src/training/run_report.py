"""What an audio run says about itself: in its log, and in the tables beside its weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch

from ..common import distributed
from ..common.hardware import Hardware
from ..common.logging import log
from ..common.settings import differences
from ..common.species import Species, lacking, match
from ..data import NEVER_VALIDATED, Corpus, Labelled
from ..errors import plural, some
from ..formats.tables import write_table
from ..models import run_folder
from ..models.run_folder import Run
from .leaks import SOURCE_COLUMN
from .soundscape_corpus import SoundscapeCorpus
from .soundscape_files import identity
from .validation import Validation, per_species_metrics


def trained_on(corpus: Corpus, soundscapes: SoundscapeCorpus) -> tuple[str, ...]:
    of_recordings = (f"{len(corpus.recordings):,} recordings", f"{len(corpus.noise):,} noise clips")
    return (*(of_recordings if corpus.recordings else ()), *([soundscapes.summary()] if soundscapes.tracks else ()))


def log_start(run: Run, corpus: Corpus, soundscapes: SoundscapeCorpus, hardware: Hardware) -> None:
    config = run.config
    log.info(f"Run {run.name}, changed from the defaults: {differences(config)}")
    processes = f", {distributed.world_size()} processes" if distributed.world_size() > 1 else ""
    log.info(f"Using {hardware}, torch {torch.__version__}{processes}")
    counts = [f"{len(run.species)} species"]
    if corpus.recordings:
        extra = sum(recording.extra for recording in corpus.recordings)
        counts += [f"{len(corpus.recordings) - extra:,} recordings, {extra:,} extra, {len(corpus.noise):,} noise clips"]
    if soundscapes.tracks:
        counts.append(soundscapes.summary())
    log.info(", ".join([*counts, plural(len(corpus.problems) + len(soundscapes.problems), "file") + " with problems"]))
    if pseudo := sum(recording.model_labelled for recording in corpus.recordings):
        log.info(f"{pseudo:,} of the extra recordings are model-labelled clips")
    if config.reviewed:
        log.info(
            f"The right clips of {config.reviewed} are among the extra ones; {len(corpus.negatives):,} are negatives"
        )
    if config.is_published_recipe and corpus.negatives:
        log.warning(
            f"{plural(len(corpus.negatives), 'negative')} not used: those need a config with scenes, such as laptop"
        )
    if config.scenes and corpus.recordings and not corpus.noise and not soundscapes.tracks:
        log.warning(
            "there are no noise clips, so the quiet parts of the recordings stand in for them. Expect more false "
            "alarms on sounds that those lack. A few minutes of bird-free audio from your recorders, in a folder "
            "called background, mend that."
        )
    if config.is_published_recipe and config.augment.background_p and not corpus.noise:
        log.warning(
            "there are no noise clips, so no background noise is added. Expect more false alarms. To avoid them, put a "
            "few minutes of bird-free audio from your recorders in a folder called background."
        )
    if not config.pretrained:
        log.info("Starting from random weights, as pretrained is false")


def log_new_species(run: Run, known: Sequence[Species]) -> None:
    new = lacking(run.species, known)
    rest = f", and these start from nothing: {some(new, 30)}" if new else ""
    log.info(f"BirdNET knows {len(run.species) - len(new):,} of the {len(run.species):,} species to teach{rest}")


def write_data_tables(run: Run, corpus: Corpus, folds: np.ndarray, soundscapes: SoundscapeCorpus) -> None:
    problems = [*corpus.problems, *soundscapes.problems]
    write_table(run.folder / run_folder.SKIPPED, ["file", "status", "message"], problems)
    rows: list[list[object]] = [[each.key, each.code, int(each.extra)] for each in corpus.recordings]
    rows += [[track.file.name, "", int(not track.file.is_labelled)] for track in soundscapes.tracks]
    for row, fold in zip(rows, [*folds.tolist(), *soundscapes.folds.tolist()], strict=True):
        row.append("" if fold == NEVER_VALIDATED else fold)
    columns = ["recording", "species_code", "extra", "fold"]
    sources = [*(each.cut_from for each in corpus.recordings), *(track.file.path for track in soundscapes.tracks)]
    if any(sources):
        columns.append(SOURCE_COLUMN)
        for row, source in zip(rows, sources, strict=True):
            row.append(identity(source) if source else "")
    write_table(run.folder / run_folder.FOLDS, columns, rows)


def log_curves(items: Sequence[Labelled], source: str) -> None:
    curved = sum(item.curve is not None for item in items)
    log.info(f"Confidence cropping for {curved:,} of the {len(items):,} recordings to train on")
    if curved < len(items):
        log.warning(
            f"{len(items) - curved:,} have no curve, and are cropped without one. A run has curves only for the folds "
            f"that it held out, so train every fold of {source} on this data and run `fieldmark confidence` again."
        )


def summarise(run: Run, corpus: Corpus, soundscapes: SoundscapeCorpus, out_of_fold: Validation) -> Run:
    """Write the results of all folds together, and return the run with its metrics."""
    counts = Counter(label for item in corpus.items for label in (item.label, *item.also))
    for track in soundscapes.tracks:
        counts.update(set(track.labels.columns[track.labels.present].tolist()))
    columns: dict[str, Sequence[object]] = {
        "species_code": [species.code for species in run.species],
        "scientific_name": [species.scientific_name for species in run.species],
        "common_name": [species.common_name for species in run.species],
        "recordings": [counts[at] for at in range(len(run.species))],
    }
    if held_out := out_of_fold.recordings or out_of_fold.soundscapes:
        run_folder.write_scores(run.folder / run_folder.OUT_OF_FOLD, held_out.scores)
        columns |= per_species_metrics(held_out)
        results = out_of_fold.metrics()
        log.info("Out of fold: " + "  ".join(f"{name} {value:.4f}" for name, value in results.items()))
        run = replace(run, metrics=results)
    write_table(run.folder / run_folder.PER_SPECIES, list(columns), zip(*columns.values(), strict=True))
    return run


def with_gain(run: Run, before: Sequence[Validation], after: Sequence[Validation], known: Sequence[Species]) -> Run:
    """Log and store what each fold gained over BirdNET, on its held-out labels of the species that BirdNET knows.

    Folds are measured one by one and then averaged, as the scores of different networks do not rank against each other.
    """
    is_known = np.array([at is not None for at in match(run.species, known)])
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
    measured = [[itemgetter("cmap", "file_cmap")(each.soundscape_metrics()) for each in fold] for fold in folds]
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
