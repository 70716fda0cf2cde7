"""Models side by side on labelled soundscapes: cmAP by window and by file, and each site's species list.

python benchmarks/field_accuracy.py DATA/ireland/test --model birdnet-2.4 --model EXPORT [--lat 53 --lon -7.5]

The first model is the baseline, and only its species that are marked in three files or more count in cmAP. By window,
every stored score counts; by file, those from 0.01, as in the tables. With coordinates, a site's list holds the species
in range that reach the threshold. Lists are also compared when cut to as many true species as the baseline's hold.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from marked_sets import LOWEST_IN_TABLES, MIN_FILES, by_name, quiet

from fieldmark.common.metrics import cmap
from fieldmark.common.species import Species, match
from fieldmark.formats.annotations import WindowTargets
from fieldmark.scan import scan_audio
from fieldmark.scan.detections import Findings
from fieldmark.scan.options import TableOptions
from fieldmark.scan.store import open_store


class Scanned:
    """A model's scores of `species` for each file, as (windows, species), and its best score of each at each site."""

    def __init__(self, folder: Path, model: str, place: TableOptions, species: Sequence[Species] = ()) -> None:
        with TemporaryDirectory() as scratch:
            scan_audio([folder], model, scratch, place)
            with open_store(Path(scratch)) as store:
                settings = store.read_settings()
                self.threshold = settings.shown.threshold
                self._read(Findings(store, settings), species)
            scan_audio([folder], model, scratch, TableOptions(min_score=LOWEST_IN_TABLES))
            with open_store(Path(scratch)) as store:
                self._read_lists(Findings(store, store.read_settings()))

    def _read(self, findings: Findings, species: Sequence[Species]) -> None:
        self.species = species or findings.own_species
        columns = match(self.species, findings.own_species)
        self.scores = {}
        for file in findings.files:
            rows = findings.store.scores(file, 0, findings.settings.layer)
            values = np.zeros((file.windows, len(findings.own_species) + 1), np.float32)
            values[rows["window"], rows["species"]] = rows["score"]
            self.scores[file.name] = values[:, [-1 if at is None else at for at in columns]]

    def _read_lists(self, findings: Findings) -> None:
        self.best: dict[tuple[str, Species], float] = {}
        self.site_of = {}
        for found in findings:
            self.site_of[found.file.name] = found.site
            for column, score in findings.of_species(found)[["species", "score"]].tolist():
                pair = found.site, findings.own_species[column]
                self.best[pair] = max(self.best.get(pair, 0), score)


def window_truth(folder: Path, baseline: Scanned) -> tuple[dict[str, np.ndarray], dict[str, list[Species]]]:
    """Return each file's labels (windows, species), NaN where a mark only grazes a window, and the marked species."""
    truth = {}
    marked = {}
    for name, file in by_name(folder, baseline.species).items():
        marked[name] = file.species()
        found = zip(marked[name], match(marked[name], baseline.species), strict=True)
        columns = {species: at for species, at in found if at is not None}
        labels = WindowTargets(replace(file, spans=((0, np.inf),)), columns, len(baseline.species))
        truth[name] = np.stack([labels.of_window(3 * at, 3 * at + 3) for at in range(len(baseline.scores[name]))])
    return truth, marked


def ranked_list(scanned: Scanned, marked: dict[str, list[Species]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of all site-and-species pairs, highest first, and whether each is marked at that site."""
    at_site: dict[str, set[Species]] = {}
    for name, species in marked.items():
        at_site.setdefault(scanned.site_of[name], set()).update(species)
    pairs = sorted(scanned.best, key=scanned.best.__getitem__, reverse=True)
    true = [match([species], list(at_site[site])) != [None] for site, species in pairs]
    return np.array([scanned.best[pair] for pair in pairs]), np.array(true)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--lat", type=float)
    parser.add_argument("--lon", type=float)
    parser.add_argument("--blend", action="store_true", help="also measure each model's mean with the baseline")
    options = parser.parse_args()
    quiet()
    place = TableOptions(latitude=options.lat, longitude=options.lon)
    baseline = Scanned(options.data, options.model[0], place)
    truth, marked = window_truth(options.data, baseline)
    by_file = np.stack([(labels == 1).any(axis=0) for labels in truth.values()])
    counted = by_file.sum(axis=0) >= MIN_FILES
    by_window = np.concatenate(list(truth.values()))[:, counted]
    scores, true = ranked_list(baseline, marked)
    wanted = true[scores >= baseline.threshold].sum()

    def cmaps(windows: Sequence[np.ndarray]) -> str:
        files = np.stack([each.max(axis=0) for each in windows])
        return (
            f"cmAP {cmap(by_window == 1, np.concatenate(windows), np.isfinite(by_window)):.3f} by window, "
            f"{cmap(by_file[:, counted], np.where(files >= LOWEST_IN_TABLES, files.round(4), 0)):.3f} by file"
        )

    for at, model in enumerate(options.model):
        scanned = Scanned(options.data, model, place, baseline.species) if at else baseline
        windows = [scanned.scores[name][:, counted] for name in truth]
        line = f"{model}: {cmaps(windows)}"
        if options.lat is not None:
            scores, true = ranked_list(scanned, marked)
            listed = true[scores >= scanned.threshold]
            needed = np.searchsorted(true.cumsum(), wanted) + 1
            cut = f"{needed - wanted} false with {wanted} true" if needed <= len(true) else f"never {wanted} true"
            line += f"; the sites' lists hold {listed.sum()} true and {(~listed).sum()} false species, or {cut}"
        print(line, flush=True)
        if at and options.blend:
            means = [(ours + baseline.scores[name][:, counted]) / 2 for ours, name in zip(windows, truth, strict=True)]
            print(f"  its mean with {options.model[0]}: {cmaps(means)}")


if __name__ == "__main__":
    main()
