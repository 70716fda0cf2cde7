"""The `adapt` job: a model and labels in, a model that fits those sites out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..common.logging import log
from ..common.storage import check_folder_free, replacing_folder
from ..errors import UserError, some
from ..models.adapted import MANIFEST, Adapted, AdaptedModel, Correction, write_adapted
from ..models.kind import StoredModel
from ..models.predictor import Predictor
from ..models.registry import find_model
from ..models.tuned_settings import find_tuning, store_tuning
from ..schema import Device
from .examples import Classes, embed_files, join
from .gains import Gains, fit_and_measure
from .labels import read_data

GAINS = "gains.csv"


def adapt_model(
    model: Path | str,
    out: Path | str,
    *,
    data: Sequence[Path | str] = (),
    labels: Path | None = None,
    label_column: str | None = None,
    device: Device = "auto",
    overwrite: bool = False,
) -> Gains:
    """Fit a model to labels, and write the result to the folder `out`."""
    out = Path(out).expanduser()
    folders = [Path(folder).expanduser() for folder in data]
    if not folders:
        raise UserError("Give labels to adapt to: --data DIR.")
    check_folder_free(out, MANIFEST, overwrite=overwrite)
    stored = find_model(model)
    predictor = stored.open_audio_model(device, 1)
    files = [file for folder in folders for file in read_data(folder, predictor.species, labels, label_column)]
    classes = Classes((species for file in files for species in file.species), predictor.species)
    if classes.new:
        log.info(f"New classes, which {predictor.name} lacks: {some(classes.new, 40)}")
    examples = join(embed_files(files, predictor, classes))
    correction, gains = fit_and_measure(examples, classes)
    _write(out, stored, predictor, classes, correction, gains, some(folder.resolve().name for folder in folders))
    for line in gains.lines():
        log.info(line)
    log.info(f"Wrote {out}. Use it with --model {out}")
    return gains


def _write(
    out: Path,
    stored: StoredModel,
    predictor: Predictor,
    classes: Classes,
    correction: Correction,
    gains: Gains,
    learnt_from: str,
) -> None:
    tuning = find_tuning([predictor.path], [predictor.fingerprint])
    if isinstance(stored, AdaptedModel):
        base = stored.base
        earlier = stored.adapted
        corrections = (*stored.head.corrections, correction)
    else:
        base = stored
        earlier = Adapted(
            name=predictor.name,
            species=predictor.species,
            base_name=predictor.name,
            base_source=str(stored.path.resolve()),
            base_fingerprint=predictor.fingerprint,
            licence=predictor.licence,
            postprocess=predictor.postprocess,
            learnt_from=(),
        )
        corrections = (correction,)
    adapted = replace(
        earlier,
        name=out.resolve().name,
        species=(*predictor.species, *classes.new),
        postprocess=(tuning or predictor).postprocess,
        learnt_from=(*earlier.learnt_from, learnt_from),
        held_out=gains.metrics(),
    )
    with replacing_folder(out, manifest=MANIFEST) as draft:
        adapted = write_adapted(draft, adapted, corrections, base)
        gains.write(draft / GAINS)
        if tuning:  # a species without labels keeps its threshold too
            changed = {each.code for each in classes.species}
            kept = {code: value for code, value in tuning.thresholds.items() if code not in changed}
            store_tuning(draft, replace(tuning, weights={adapted.fingerprint: 1.0}, thresholds=kept))
