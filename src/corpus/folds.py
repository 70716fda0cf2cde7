"""Cross-validation folds, and checks that held-out audio has not leaked into training."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from ..common.file_search import site_name
from ..common.logging import log
from ..common.recordings import Recording
from ..common.species import folded
from ..errors import UserError, plural, some
from ..formats import birdclef
from ..formats.annotations import AnnotatedFile
from ..formats.tables import has_columns, read_table
from ..media.cache import identity
from ..models import run_folder
from ..models.base import Predictor
from ..schema import AudioConfig

NEVER_VALIDATED = -1

SOURCE_COLUMN = "soundscape_id"  # of folds.csv, in a run that trained on soundscapes or on clips of them


def assign_folds(
    recordings: Sequence[Recording], n_folds: int, seed: int, *, by_recordist: bool, unused: Sequence[Recording] = ()
) -> np.ndarray:
    """Return each recording's fold, stratified by species.

    Extra recordings are never validated on. Nor is a species' only recording, or only recordist, so that
    every network has trained on every species. The `unused` recordings are dealt too, so that filtering some out
    leaves the others in their folds.
    """
    used = [recording.key for recording in recordings]
    if unused:
        recordings = sorted([*recordings, *unused], key=lambda recording: (recording.extra, recording.key))
    codes = np.array([recording.code for recording in recordings])
    groups = np.array([(by_recordist and folded(recording.recordist)) or recording.key for recording in recordings])
    main = np.flatnonzero([not recording.extra for recording in recordings])
    folds = np.full(len(recordings), NEVER_VALIDATED)
    if len(set(groups[main])) >= n_folds:
        if by_recordist and len(set(groups[main])) < len(main):
            folds[main] = _grouped_folds(codes[main], groups[main], n_folds, seed)
        else:
            folds[main] = round_robin_folds(codes[main], n_folds, seed)
    if unused:
        places = {recording.key: place for place, recording in enumerate(recordings)}
        codes, folds = (values[[places[key] for key in used]] for values in (codes, folds))
    for code in np.unique(codes):
        if len(set(folds[codes == code])) == 1:
            folds[codes == code] = NEVER_VALIDATED
    if not set(range(n_folds)) <= set(folds):
        what = "recordists" if by_recordist else "recordings"
        raise UserError(f"There are too few {what} for {n_folds} folds. Lower n_folds, or --set folds=none.")
    return folds


def round_robin_folds(codes: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Assign each species' items to the folds in turn. scikit-learn's splitter fails if every species is small."""
    order = np.lexsort((np.random.default_rng(seed).random(len(codes)), codes))
    return np.argsort(order) % n_folds


def _grouped_folds(codes: np.ndarray, groups: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Assign folds that keep each group together, stratified by species where there are enough recordings."""
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import

    if np.unique(codes, return_counts=True)[1].max() < n_folds:
        return np.unique(groups, return_inverse=True)[1] % n_folds
    folds = np.empty(len(codes), int)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = StratifiedGroupKFold(n_folds, shuffle=True, random_state=seed).split(codes, codes, groups)
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return folds


def soundscape_folds(files: Sequence[AnnotatedFile], config: AudioConfig) -> np.ndarray:
    """Return each soundscape's fold. Whole recordings or sites are assigned, stratified by their rarest species."""
    folds = np.full(len(files), NEVER_VALIDATED)
    if config.folds is None:
        return folds
    group_by = _grouping(files, config)
    groups = [_site_of(file.path) if group_by == "site" else str(file.path) for file in files]
    codes: dict[str, set[str]] = {}
    for group, file in zip(groups, files, strict=True):
        if file.is_labelled:
            codes.setdefault(group, set()).update(species.code for species in file.species())
    if len(codes) < config.n_folds:
        count = f"{plural(len(codes), f'labelled {group_by}')} cannot fill {config.n_folds} folds"
        if config.recipe == "soundscapes" and config.refit_epochs is None:
            raise UserError(f"{count}. Lower n_folds, or --set folds=none.")
        if codes:
            log.warning(f"{count}, so the soundscapes are trained on and not validated on")
        return folds
    counts = Counter(code for present in codes.values() for code in present)
    rarest = [min(sorted(present), key=counts.__getitem__, default="") for present in codes.values()]
    of_group = dict(zip(codes, round_robin_folds(np.array(rarest), config.n_folds, config.seed), strict=True))
    return np.array([of_group.get(group, NEVER_VALIDATED) for group in groups])


def _site_of(path: Path) -> str:
    """Return the site in a BirdCLEF file name, or else the one that the file's folder names."""
    return birdclef.site_in(path.name) or folded(site_name(path.absolute().parent))


def _grouping(files: Sequence[AnnotatedFile], config: AudioConfig) -> str:
    """Decide what a fold keeps on one side. By default, that is a site if the files' names give enough sites."""
    if config.soundscapes.group_by != "auto":
        return config.soundscapes.group_by
    sites = {birdclef.site_in(file.path.name) for file in files if file.is_labelled}
    if not sites or "" in sites:
        return "recording"
    if len(sites) < config.n_folds:
        log.warning(
            f"{plural(len(sites), 'site')} cannot fill {config.n_folds} folds, so a site is on both sides of a split, "
            "and the soundscape metrics reward knowing the site. With fewer folds (n_folds), sites are kept apart."
        )
        return "recording"
    log.info(f"Each fold holds out whole sites, of the {len(sites)} in the labelled soundscapes' names")
    return "site"


def extras_by_held_out_recordists(recordings: Sequence[Recording], folds: np.ndarray, fold: int | None) -> np.ndarray:
    """Flag the extra recordings to leave out of training because this fold validates on their recordist."""
    held_out = {folded(item.recordist) for item, index in zip(recordings, folds, strict=True) if index == fold} - {""}
    return np.array([item.extra and folded(item.recordist) in held_out for item in recordings], bool)


def teacher_leak_note(teacher: Predictor, held_out: Collection[str]) -> str:
    """Return a note if the teacher may have trained on the `held_out` recordings (names in folds.csv), else ''."""
    if not held_out:
        return ""
    effect = "the out-of-fold metrics are too high"
    if not (table := Path(teacher.path) / run_folder.FOLDS).is_file():
        return f"the teacher does not list its training data: if that held the recordings validated on here, {effect}"
    if seen := set(read_table(table, "recording").filled("recording")) & set(held_out):
        return f"the teacher trained on {len(seen):,} of the {len(held_out):,} recordings validated on, so {effect}"
    return ""


def warn_if_trained_on(models: Iterable[Path], files: Sequence[Path]) -> None:
    """Warn of each model that trained on any of the `files` that it is measured on, or on copies of them."""
    for model in models:
        sources = soundscapes_of(model)
        if seen := [file.name for file in files if sources and identity(file) in sources]:
            log.warning(
                f"{model} trained on {plural(len(seen), 'file')} of these, or on clips cut from them "
                f"({some(seen, 3)}), so the metrics are too high. Measure on other recordings."
            )


def soundscapes_of(model: Path) -> set[str]:
    """Return the identities of the soundscapes that a run trained on, whole or as clips."""
    if (table := Path(model) / run_folder.FOLDS).is_file() and has_columns(table, SOURCE_COLUMN):
        return set(read_table(table, SOURCE_COLUMN).optional(SOURCE_COLUMN)) - {""}
    return set()
