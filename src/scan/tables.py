"""The `tables` job, with which every scan ends: stored scores to tables and a summary. It reads no audio."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.storage import clear_drafts
from ..common.window_scores import FLOOR
from ..errors import UserError, did_you_mean, some
from ..formats.species_list import read_species_list, species_on_list
from .edits import replacing_unless_edited
from .findings import Findings
from .sites import read_sites
from .store import ScanSettings, ScanStore, Selection, open_store
from .thresholds import read_thresholds
from .writers import DETECTIONS, FILES, FORMATS, write_detections, write_files

MAX_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    min_score: float | None = None
    thresholds: Path | None = None
    species_list: Path | None = None
    merge: bool = False
    sites: Path | None = None
    formats: Sequence[str] = ()

    def applied_to(self, settings: ScanSettings) -> ScanSettings:
        """Reads and checks the files that the options name. An earlier table of sites stays in force."""
        for name in self.format_names:
            if name not in FORMATS:
                raise UserError(
                    f"There is no format '{name}'.{did_you_mean(name, FORMATS)} There are: {some(FORMATS)}."
                )
        check_min_score(self.min_score)
        known = settings.model.species
        codes = None
        if self.species_list:
            codes = tuple(each.code for each in species_on_list(read_species_list(self.species_list), known, known))
            if not codes:
                raise UserError(f"{settings.model.name} knows no species of {self.species_list}: only {some(known)}.")
        own = read_thresholds(self.thresholds, known) if self.thresholds else {}
        selection = Selection(min_score=self.min_score, thresholds=own, species=codes, merge=self.merge)
        return replace(settings, selection=selection, sites=read_sites(self.sites) if self.sites else settings.sites)

    @property
    def format_names(self) -> list[str]:
        names = [name.strip().lower() for each in self.formats for name in each.split(",")]
        return list(FORMATS) if "all" in names else names


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not FLOOR <= min_score <= 1:
        raise UserError(f"--min-score lies between {FLOOR}, the lowest score that a scan keeps, and 1.")


def warn_if_unfinished(store: ScanStore, settings: ScanSettings) -> None:
    if not settings.finished:
        log.warning(f"the scan in {store.folder} is not finished, so files are missing. Run its command again.")


def warn_of_dropped(earlier: Selection, now: Selection) -> None:
    if dropped := [
        f"--{name.replace('_', '-')}" for name, value in vars(earlier).items() if value and not vars(now)[name]
    ]:
        log.warning(f"the last tables were made with {some(dropped)}, and these are not. To keep that, give it again.")


def rebuild_tables(scan: Path | str, options: TableOptions | None = None) -> None:
    """Write the tables of the folder `scan` again."""
    options = options or TableOptions()
    with open_store(Path(scan)) as store:
        settings = options.applied_to(earlier := store.read_settings())
        warn_of_dropped(earlier.selection, settings.selection)
        warn_if_unfinished(store, settings)
        write_tables(store, settings, options.format_names)


def write_tables(store: ScanStore, settings: ScanSettings, formats: Sequence[str]) -> None:
    """Formats that were written before are written again, so that no two tables disagree."""
    clear_drafts(store.folder)
    store.write_settings(settings)
    findings = Findings(store, settings)
    writers: dict[str, Callable[[Findings, Path], None]] = {FILES: write_files, DETECTIONS: write_detections}
    writers |= {
        file: write for name, (file, write) in FORMATS.items() if name in formats or (store.folder / file).exists()
    }
    for file, write in writers.items():
        with replacing_unless_edited(store.folder / file) as draft:
            write(findings, draft)
    _summarise(findings)
    log.info(f"Wrote {', '.join(writers)} to {store.folder}")


def _summarise(findings: Findings) -> None:
    statuses = Counter[str]()
    counts = np.zeros(len(findings.species), int)
    seconds = 0.0
    zoneless = 0
    problems = dict[tuple[str, str], list[str]]()
    for found in findings:
        file = found.file
        statuses[file.status] += 1
        seconds = seconds + file.seconds
        zoneless = zoneless + bool(found.began and not found.began.tzinfo)
        np.add.at(counts, found.detections["species"], 1)
        if file.message:
            problems.setdefault((file.status, file.message), []).append(file.name)
    for (status, message), names in sorted(problems.items(), reverse=True)[:MAX_SHOWN]:
        log.warning(f"{status}: {some(names, 2)}: {message}".removeprefix("ok: "))
    if len(problems) > MAX_SHOWN:
        log.warning(f"{sum(map(len, problems.values())):,} files in all had problems; {FILES} lists them")
    if zoneless:
        log.warning(f"the time zone of {zoneless:,} files is unknown. Give each folder's with --sites.")
    if unused := findings.site_of.unused:
        log.warning(f"in the table of sites, but the folder of no file: {some(sorted(unused))}")
    log.info(
        f"{statuses.total():,} files, {seconds / 3600:,.2f} hours: "
        + ", ".join(f"{statuses[status]:,} {status}" for status in ("ok", "partial", "skipped"))
    )
    own = int((findings.thresholds != findings.common_threshold)[findings.wanted].sum())
    threshold = f"a threshold of {findings.common_threshold:g}" + (f" (species with their own: {own})" if own else "")
    if not counts.any():
        log.info(f"Nothing was found at {threshold}. {_highest(findings)}")
        return
    log.info(f"{counts.sum():,} detections of {np.count_nonzero(counts):,} species at {threshold}. The commonest:")
    for column in np.argsort(-counts, kind="stable")[: min(MAX_SHOWN, int(np.count_nonzero(counts)))]:
        species = findings.species[column]
        log.info(f"  {counts[column]:>9,}  {species.common_name or species.code}")


def _highest(findings: Findings) -> str:
    windows = ((findings.windows(file), file.name) for file in findings.store.files())
    peaks = ((rows[rows["score"].argmax()], name) for rows, name in windows if len(rows))
    row, name = max(peaks, key=lambda peak: peak[0]["score"], default=(None, ""))
    if row is None:
        return f"The highest score was under {FLOOR}."
    return (
        f"The highest score was {row['score']:.3f}, for {findings.species[row['species']]} at {row['start_s']:g} s of "
        f"{name}. A lower --min-score needs no second reading of the audio."
    )
