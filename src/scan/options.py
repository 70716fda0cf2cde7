"""The options of the tables. A scan remembers each until it is given anew or forgotten."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.logging import log
from ..common.window_scores import FAINT_FLOOR
from ..errors import UserError, did_you_mean, some
from ..formats.species_list import read_species_list, species_on_list
from .settings import ScanSettings, Selection
from .sites import read_sites
from .thresholds import read_thresholds
from .writers import FORMATS

# By the name of its flag: the field of Selection that keeps it, and that of TableOptions that gives it.
REMEMBERED = {
    "min-score": ("min_score", "min_score"),
    "thresholds": ("thresholds", "thresholds"),
    "species": ("species", "species_list"),
    "merge": ("merge", "merge"),
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """What the tables of a scan hold. An option that is left out stays as the scan's last command had it.

    Args:
        min_score: The threshold for every species, in place of the model's own.
        thresholds: A table of `species_code` and `threshold`, which wins over `min_score`.
        species_list: A file that names the only species to list.
        merge: Whether a species' adjacent windows become one detection.
        sites: A table that gives each folder its site and time zone.
        formats: More tables: `raven`, `audacity`, `birdnet`, `kaleidoscope`, `occupancy` or `all`.
        forget: Remembered options to drop: `min-score`, `thresholds`, `species`, `merge`, `sites` or `all`.
    """

    min_score: float | None = None
    thresholds: Path | str | None = None
    species_list: Path | str | None = None
    merge: bool | None = None
    sites: Path | str | None = None
    formats: Sequence[str] = ()
    forget: Sequence[str] = ()

    def applied_to(self, settings: ScanSettings) -> ScanSettings:
        """Reads and checks the files that the options name."""
        self.format_names()
        check_min_score(self.min_score)
        forgotten = _chosen(self.forget, [*REMEMBERED, "sites"], "remembered option")
        defaults = {kept: getattr(Selection(), kept) for flag, (kept, _) in REMEMBERED.items() if flag in forgotten}
        selection = replace(settings.selection, **defaults)
        if repeated := [
            f"--{flag}"
            for flag, (kept, given) in REMEMBERED.items()
            if getattr(selection, kept) and getattr(self, given) is None
        ]:
            log.info(f"Using {some(repeated)} as before. To drop one, add --forget {repeated[0][2:]}, or --forget all.")
        known = settings.shown.species
        if self.min_score is not None:
            selection = replace(selection, min_score=self.min_score)
        if self.thresholds:
            selection = replace(selection, thresholds=read_thresholds(Path(self.thresholds), known))
        if self.species_list:
            listed = species_on_list(read_species_list(Path(self.species_list)), known, known)
            if not listed:
                raise UserError(f"{settings.shown.name} knows no species of {self.species_list}: only {some(known)}.")
            selection = replace(selection, species=tuple(each.code for each in listed))
        if self.merge is not None:
            selection = replace(selection, merge=self.merge)
        sites = () if "sites" in forgotten else settings.sites
        return replace(settings, selection=selection, sites=read_sites(Path(self.sites)) if self.sites else sites)

    def format_names(self) -> list[str]:
        return _chosen(self.formats, FORMATS, "format")


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not FAINT_FLOOR <= min_score <= 1:
        raise UserError(f"--min-score lies between {FAINT_FLOOR}, the lowest score that a scan keeps, and 1.")


def _chosen(typed: Iterable[str], choices: Collection[str], what: str) -> list[str]:
    parts = [typed] if isinstance(typed, str) else typed
    names = [name.strip().lower().lstrip("-").replace("_", "-") for part in parts for name in part.split(",")]
    for name in names:
        if name not in (*choices, "all"):
            raise UserError(
                f"There is no {what} '{name}'.{did_you_mean(name, choices)} There are: {some(choices, 20)}."
            )
    return list(choices) if "all" in names else names
