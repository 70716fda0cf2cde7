"""The `adapt` job: fit a model to the user's labels or verdicts, and write the adapted model."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from ..common.logging import log
from ..common.species import Species
from ..common.storage import check_folder_free, replacing_folder
from ..errors import UserError, some
from ..formats.annotations import AnnotatedFile
from ..models.adapted import MANIFEST, Adapted, write_adapted
from ..models.base import Correction, Predictor, StoredModel
from ..models.registry import find_model, open_model
from ..models.run_folder import find_tuning, store_tuning
from ..scan.adaptation import adapt_scan
from ..scan.detections import Findings
from ..scan.store import open_store
from ..schema import Device
from .examples import Classes, Examples, JudgedScan, embed_files, join, read_data
from .fitting import Gains, fit_and_measure

GAINS = "gains.csv"
IN_SCAN = "adapted"  # the subfolder of a scan for the model that its review page adapts
STARTED_FROM = "adapted from"
MAX_NAMED = 40
TYPO_SIMILARITY = 0.88  # two names that are at least this similar may be misspellings of each other


@dataclass(frozen=True)
class Changes:
    """The result of adapting a scan. `detections` holds (species, count before, count after) per adapted species."""

    gains: Gains
    detections: list[tuple[Species, int, int]]


def adapt_model(
    model: Path | str,
    out: Path | str,
    *,
    data: Sequence[Path | str] = (),
    scans: Sequence[Path | str] = (),
    labels: Path | None = None,
    label_column: str | None = None,
    device: Device = "auto",
    overwrite: bool = False,
) -> Gains:
    """Adapt a model to labels or verdicts, and write it to a folder that `--model` accepts.

    Args:
        model: Any audio model, including an adapted one.
        out: The folder to write.
        data: Folders that each hold labelled soundscapes, a subfolder of clips per class, or a review's clips.
        scans: Scans whose verdicts are used as labels.
        labels: A table of labels or a folder of label files, if they are not in `data`. `data` must then be one folder.
        label_column: The Raven column that names the species.
        device: Where the model runs.
        overwrite: Replace an adapted model in `out`.

    Returns:
        Each species' average precision on held-out recordings, before and after.

    Example:
        import fieldmark

        gains = fieldmark.adapt_model("birdnet-3", "output/adapted", data=["labelled"])
    """
    out = Path(out).expanduser()
    folders = list(dict.fromkeys(Path(folder).expanduser() for folder in data))
    scan_folders = list(dict.fromkeys(Path(scan).expanduser() for scan in scans))
    if not folders and not scan_folders:
        raise UserError("Give labels to adapt to: --data DIR, or --scan SCAN for a scan's verdicts.")
    if labels and len(folders) != 1:
        raise UserError("--labels needs exactly one --data.")
    check_folder_free(out, MANIFEST, overwrite=overwrite)
    stored = find_model(model)
    with ExitStack() as stack:
        judged = [JudgedScan(stack.enter_context(open_store(scan))) for scan in scan_folders]
        if empty := [scan.store.folder for scan in judged if not scan.decided]:
            raise UserError(f"The scan in {empty[0]} has no verdicts yet. Listen with: fieldmark open {empty[0]}")
        predictor = stored.open_audio_model(device, 1)
        files = [file for folder in folders for file in read_data(folder, predictor.species, labels, label_column)]
        classes = _collect_classes(files, judged, predictor)
        examples = _collect_examples(files, judged, predictor, classes)
    correction, gains = fit_and_measure(examples, classes)
    sources = [folder.resolve().name for folder in folders]
    sources += [f"{scan.store.folder.resolve().name} (verdicts: {scan.n_verdicts:,})" for scan in judged]
    _write_model(out, stored, predictor, classes, correction, gains, some(sources))
    for line in gains.lines():
        log.info(line)
    log.info(f"Wrote {out}. Give it as --model or, for a finished scan, run: fieldmark apply SCAN --model {out}")
    return gains


def adapt_to_verdicts(scan: Path) -> Changes:
    """Adapt a scan's model to its verdicts, and rescore the scan. Repeated calls start from the same original model."""
    with open_store(scan) as store:
        shown = store.read_settings().shown
        earlier = store.read_document(STARTED_FROM) or {}
    source = earlier["source"] if earlier.get("result") == shown.fingerprint else shown.source
    if not source:
        raise UserError(f"The scan in {scan} does not say where its model is. Run its command again.")
    gains = adapt_model(source, scan / IN_SCAN, scans=[scan], overwrite=True)
    before = _count_detections(scan)
    predictor = open_model(scan / IN_SCAN, "cpu", threads=1)
    adapt_scan(scan, predictor)
    with open_store(scan) as store:
        store.write_document(STARTED_FROM, {"source": source, "result": predictor.fingerprint})
    after = _count_detections(scan)
    species = [gain.species for gain in gains.species]
    return Changes(gains, [(bird, before[bird.code], after[bird.code]) for bird in species])


def _count_detections(scan: Path) -> Counter[str]:
    with open_store(scan) as store:
        findings = Findings(store, store.read_settings())
        counts = Counter(column for result in findings for column in result.detections["species"].tolist())
    return Counter({findings.species[column].code: count for column, count in counts.items()})


def _collect_classes(files: Sequence[AnnotatedFile], scans: Sequence[JudgedScan], predictor: Predictor) -> Classes:
    present = [species for file in files for species in file.species()]
    present += [species for scan in scans for species in scan.present]
    absent = [species for file in files for species in file.species(present=False)]
    absent += [species for scan in scans for species in scan.absent]
    classes = Classes(present, absent, predictor.species)
    if classes.left_out:
        log.warning(f"species only marked as absent and not in the model are left out: {some(classes.left_out)}")
    if not classes.species:
        raise UserError("No label names a species, so nothing can be adapted. Put clips without X in a folder -X.")
    if classes.new:
        log.info(f"New classes, which {predictor.name} lacks: {some(classes.new, MAX_NAMED)}")
    names = [name for bird in predictor.species for name in (bird.scientific_name, bird.common_name or bird.code)]
    for new in classes.new[:MAX_NAMED]:
        if alike := get_close_matches(new.code, names, n=1, cutoff=TYPO_SIMILARITY):
            log.warning(f"'{new}' becomes a new class. If it means '{alike[0]}', fix the label and adapt again.")
    return classes


def _collect_examples(
    files: Sequence[AnnotatedFile], scans: Sequence[JudgedScan], predictor: Predictor, classes: Classes
) -> Examples:
    parts = []
    for scan in scans:
        if scan.has_embeddings_of(predictor):
            parts.append(scan.stored_examples(predictor, classes))
        else:
            log.info(f"{scan.store.folder} has no embeddings of {predictor.name}, so its judged audio is read again")
            files = [*files, *scan.labelled_files()]
    parts = [part for part in (*parts, *embed_files(files, predictor, classes)) if len(part)]
    if not any(part.labelled.any() for part in parts):
        raise UserError("None of the labelled audio could be read.")
    examples = join(parts)
    if not examples.embeddings.size:
        raise UserError(f"{predictor.name} gives no embeddings, so it cannot be adapted.")
    if (examples.labels == 1).all():
        raise UserError(
            f"Every window holds {some(classes.species)}, so there are no negative examples. "
            "Add a folder called Noise with other sounds of your sites."
        )
    return examples


def _write_model(
    out: Path,
    stored: StoredModel,
    predictor: Predictor,
    classes: Classes,
    correction: Correction,
    gains: Gains,
    learnt_from: str,
) -> None:
    tuning = find_tuning([predictor.path], [predictor.fingerprint])
    adapted = Adapted(
        name=out.resolve().name,
        species=(*predictor.species, *classes.new),
        base_name=predictor.base.name,
        base_source=stored.origin,
        base_fingerprint=predictor.base.fingerprint,
        licence=predictor.licence,
        postprocess=(tuning or predictor).postprocess,
        learnt_from=(*stored.learnt_from, learnt_from),
        held_out=gains.metrics(),
    )
    with replacing_folder(out, manifest=MANIFEST) as draft:
        adapted = write_adapted(draft, adapted, (*predictor.head.corrections, correction), stored.base)
        gains.write(draft / GAINS)
        if tuning:  # species that were not adapted keep their tuned thresholds
            changed = {bird.code for bird in classes.species}
            thresholds = tuning.thresholds_for(predictor.species)
            kept = {code: threshold for code, threshold in thresholds.items() if code not in changed}
            named = tuple(bird for bird in predictor.species if bird.code in kept)
            store_tuning(draft, replace(tuning, weights={adapted.fingerprint: 1.0}, thresholds=kept, species=named))
