"""Apply an adapted model to a scan's stored scores and embeddings, and store the new scores in a separate layer."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.window_scores import sparse
from ..errors import UserError, some
from ..models.base import Predictor
from ..models.registry import recognise
from .records import in_blocks
from .settings import BASE, ScanSettings, describe
from .store import DamagedScores, ScanStore, open_store
from .tables import write_tables


def adapt_scan(scan: Path | str, predictor: Predictor) -> None:
    """Switch the tables of `scan` to the scores of the adapted model `predictor`, without reading any audio."""
    with open_store(Path(scan), exclusive=True) as store:
        settings = store.read_settings()
        if not any(file.embedded for file in store.files()):
            raise UserError(f"The scan in {scan} has no embeddings. {settings.how_to_add_embeddings}")
        if predictor.base.fingerprint != settings.model.fingerprint:
            raise UserError(f"{predictor.name} was adapted from another model than {scan}'s ({settings.model.name}).")
        settings = with_adaptation(store, settings, predictor)
        add_adapted_scores(store, settings, predictor)
        write_tables(store, settings)
    changed = (predictor.species[column] for column in predictor.head.columns)
    if names := [label.common_name or label.code for label in changed if label.code in settings.selection.thresholds]:
        log.warning(
            f"the thresholds from --thresholds still hold for {some(names)}, whose scores have changed. "
            f"To drop them: fieldmark tables {scan} --forget thresholds"
        )


def undo_adaptation(scan: Path | str) -> None:
    with open_store(Path(scan), exclusive=True) as store:
        write_tables(store, replace(store.read_settings(), adapted=None, layer=BASE))


def with_adaptation(store: ScanStore, settings: ScanSettings, predictor: Predictor) -> ScanSettings:
    """Return `settings` with `predictor` as the adapted model.

    A new model gets a new, empty layer of scores, so the scan's results stay the same until the settings are stored.
    """
    adapted = describe(predictor, str(predictor.path.absolute()), settings.model.step_s)
    if (base := Path(settings.model.source)).is_absolute() and not base.exists():
        settings = replace(settings, model=replace(settings.model, source=str(predictor.base.path.resolve())))
    if settings.adapted and settings.adapted.fingerprint == adapted.fingerprint:
        return replace(settings, adapted=adapted)
    store.drop_layers_except(settings.layer)
    return replace(settings, adapted=adapted, layer=settings.layer + 1)


def open_adapted(settings: ScanSettings, scan: Path) -> Predictor:
    """Open the model that the scan was adapted with. Also look in and beside the scan, in case both have moved."""
    assert settings.adapted
    source = Path(settings.adapted.source)
    for folder in (source, scan / source.name, scan.resolve().parent / source.name):
        stored = recognise(folder)
        if stored and stored.learnt_from and stored.describe().fingerprint == settings.adapted.fingerprint:
            return stored.open_audio_model("auto", 1)
    raise UserError(
        f"{scan} was adapted with {source}, which has moved or changed. Name it with --model, "
        f"or go back to {settings.model.name} with: fieldmark apply {scan} --undo"
    )


def add_adapted_scores(store: ScanStore, settings: ScanSettings, predictor: Predictor) -> None:
    """Compute and store the adapted scores of the recordings that have embeddings but no such scores yet."""
    done = store.recordings_in(settings.layer)
    files = {file.recording: file for file in store.files() if file.embedded and file.recording not in done}
    for file in progress(files.values(), what="Adapting", unit="file"):
        try:
            blocks = {block.first: block for block in in_blocks(store.scores(file), file.windows)}
            for first, embedded in store.embedded_blocks(file):
                scores = blocks[first].scores
                base = np.zeros((len(embedded), len(settings.model.species)), np.float32)
                base[scores["window"] - first, scores["species"]] = scores["score"]
                probabilities = predictor.head.apply(base, embedded.values())
                probabilities[embedded.scale == 0] = 0  # dead windows
                blocks[first] = replace(blocks[first], scores=sparse(probabilities, first, settings.shown.floor))
        except DamagedScores as error:
            log.warning(str(error))
            continue
        for block in blocks.values():
            store.put_block(file.recording, block, settings.layer)
        store.save_if_due()
    store.save()
