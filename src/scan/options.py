"""The options of a scan's tables, and the reader of thresholds files. A scan remembers options between commands."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, describe_missing, folded, from_label, match, match_user_names, suggestion
from ..common.window_scores import FAINT_FLOOR
from ..errors import UserError, did_you_mean, some
from ..formats.species_list import NAME_COLUMNS, name_column, read_species_list, species_in_table, species_on_list
from ..formats.tables import has_columns, read_table
from ..models.languages import common_names
from .occasions import Occasions
from .origin import Position, checked_position, parse_day
from .outputs import FORMATS
from .settings import EVERY_SPECIES, ScanSettings, TableSettings
from .sites import read_sites

# Maps each remembered flag to its field in TableSettings and its field in TableOptions.
REMEMBERED = {
    "min-score": ("min_score", "min_score"),
    "thresholds": ("thresholds", "thresholds"),
    "species": ("species", "species_list"),
    "merge": ("merge", "merge"),
    "lat": ("position", "latitude"),
    "lon": ("position", "longitude"),
    "allow": ("allowed", "allow"),
    "language": ("language", "language"),
    "from": ("first_day", "first_day"),
    "to": ("last_day", "last_day"),
    "site": ("only_sites", "only_sites"),
    "occasion": ("occasion", "occasion"),
    "confirmed-only": ("confirmed_only", "confirmed_only"),
    "exact-coordinates": ("exact_coordinates", "exact_coordinates"),
    "withhold": ("withheld", "withhold"),
}

NEVER = "never"
ABOVE_ANY_SCORE = 2.0
VALUE_COLUMNS = ("threshold", "confidence_threshold", "min_confidence", "min_conf", "min_score", "cutoff", "confidence")
COLUMNS = (
    "species_code", "threshold", "estimated_precision", "right", "wrong", "common_name", "note", "scientific_name",
    "precision_low", "precision_high", "share_lost", "clips_needed",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Options for the tables of a scan. An option that is left out keeps its value from the scan's last command.

    Args:
        min_score: The threshold for every species, in place of the model's own.
        thresholds: A table of `species_code` and `threshold`, which takes precedence over `min_score`.
        species_list: A file that names the only species to list.
        merge: Whether a species' adjacent windows become one detection.
        sites: A table that gives each folder its site, time zone and coordinates.
        latitude: In degrees north, for the files that have no coordinates of their own or from `sites`.
        longitude: In degrees east, for the same files.
        allow: Species to exempt from the range filter, in addition to earlier ones. `all` switches the filter off.
        language: The language of the common names, such as `de` or `German`.
        formats: Extra outputs: `raven`, `audacity`, `birdnet`, `kaleidoscope`, `occupancy`, `effort`, `plots`,
            `site-plots`, `darwin-core`, `ebird` or `all`.
        forget: Remembered options to drop, by the names of their flags, such as `min-score`; or `all`.
        confirmed_only: Whether Darwin Core leaves out the detections that nobody has confirmed, as eBird always does.
        exact_coordinates: Whether Darwin Core and eBird get exact coordinates, in place of ones rounded to 0.1 degrees.
        withhold: Species to leave out of Darwin Core, eBird and the client's report, besides those withheld before.
        first_day: The first day whose files are used, such as `2024-04-01`.
        last_day: The last such day.
        only_sites: The only sites whose files are used.
        occasion: What a row of the occupancy table covers: `day`, `night`, `week`, or a number such as `3-nights`.
    """

    min_score: float | None = None
    thresholds: Path | str | None = None
    species_list: Path | str | None = None
    merge: bool | None = None
    sites: Path | str | None = None
    latitude: float | None = None
    longitude: float | None = None
    allow: Sequence[str] | None = None
    language: str | None = None
    formats: Sequence[str] = ()
    forget: Sequence[str] = ()
    confirmed_only: bool | None = None
    exact_coordinates: bool | None = None
    withhold: Sequence[str] | None = None
    first_day: str | None = None
    last_day: str | None = None
    only_sites: Sequence[str] | None = None
    occasion: str | None = None

    def applied_to(self, settings: ScanSettings, added: Sequence[Species] = ()) -> ScanSettings:
        """Return `settings` updated with these options, after reading and checking the files that they name.

        `added` has the species that only listeners have named.
        """
        self.format_names()
        check_min_score(self.min_score)
        forgotten = _parse_choices(self.forget, [*REMEMBERED, "sites"], "remembered option")
        defaults = {kept: getattr(TableSettings(), kept) for flag, (kept, _) in REMEMBERED.items() if flag in forgotten}
        selection = replace(settings.selection, **defaults)
        if repeated := [
            f"--{flag}"
            for flag, (kept, given) in REMEMBERED.items()
            if getattr(selection, kept) and getattr(self, given) is None
        ]:
            log.info(f"Using {some(repeated)} as before. To drop one, add --forget {repeated[0][2:]}, or --forget all.")
        known = settings.shown.species
        selection = _in_language(selection, self.language, settings)
        if self.min_score is not None:
            selection = replace(selection, min_score=self.min_score)
        if self.thresholds:
            thresholds = read_thresholds(Path(self.thresholds), known, partial(_untranslated, selection=selection))
            selection = replace(selection, thresholds=thresholds)
        if self.species_list:
            asked = _untranslated(read_species_list(Path(self.species_list)), selection)
            listed = species_on_list(asked, known, known)
            if not listed:
                raise UserError(f"{settings.shown.name} knows no species of {self.species_list}: only {some(known)}.")
            # Keep species that the model lacks: a listener may name one, and an adapted model may learn it.
            others = (
                species.scientific_name or species.code
                for species, column in zip(asked, match_user_names(asked, known), strict=True)
                if column is None
            )
            selection = replace(selection, species=(*(species.code for species in listed), *others))
        for name in ("merge", "confirmed_only", "exact_coordinates"):
            if (value := getattr(self, name)) is not None:
                selection = replace(selection, **{name: value})
        for name in ("first_day", "last_day"):
            if day := getattr(self, name):
                selection = replace(selection, **{name: parse_day(str(day))[:10]})  # type: ignore[arg-type]
        if only := self.only_sites:
            selection = replace(selection, only_sites=(only,) if isinstance(only, str) else tuple(only))
        if self.occasion:
            Occasions.parse(str(self.occasion))
            selection = replace(selection, occasion=str(self.occasion))
        if self.withhold:
            withheld = _species_codes(self.withhold, (*known, *added), selection, "--withhold")
            selection = replace(selection, withheld=tuple(sorted({*selection.withheld, *withheld})))
        if position := checked_position(self.latitude, self.longitude):
            selection = _with_position(selection, position)
        if self.allow:
            selection = _with_allowed_species(selection, self.allow, known)
        sites = () if "sites" in forgotten else settings.sites
        return replace(settings, selection=selection, sites=read_sites(Path(self.sites)) if self.sites else sites)

    def format_names(self) -> list[str]:
        return _parse_choices(self.formats, FORMATS, "format")


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not FAINT_FLOOR <= min_score <= 1:
        raise UserError(f"--min-score must be between {FAINT_FLOOR}, the lowest score that a scan keeps, and 1.")


def _in_language(selection: TableSettings, language: str | None, settings: ScanSettings) -> TableSettings:
    """Return `selection` with the common names in `language`, which are looked up only if they may have changed."""
    # Look the names up only for a new language, or for an adapted model, which may have new classes.
    if not language or (language == selection.language and not settings.adapted):
        return selection if selection.language else replace(selection, common_names={})
    species = settings.shown.species
    names = zip(species, common_names(species, language, settings.model.source), strict=True)
    changed = {label.code: name for label, name in names if name != label.common_name}
    return replace(selection, language=language, common_names=changed)


def _translated_species(selection: TableSettings) -> list[Species]:
    return [Species(code, common_name=name) for code, name in selection.common_names.items()]


def _untranslated(asked: Sequence[Species], selection: TableSettings) -> list[Species]:
    """Replace species that were named in the scan's language, as the tables show them, with their codes."""
    offered = _translated_species(selection)
    rows = match(asked, offered, synonyms=False)
    return [label if row is None else Species(offered[row].code) for label, row in zip(asked, rows, strict=True)]


def _with_position(selection: TableSettings, position: Position) -> TableSettings:
    if (earlier := selection.position) and earlier != position:
        log.warning(
            f"--lat and --lon were {earlier[0]:g}, {earlier[1]:g}, and the new ones apply to the earlier files too. "
            "To give each folder its own coordinates, use --sites."
        )
    return replace(selection, position=(position.latitude, position.longitude))


def _with_allowed_species(selection: TableSettings, typed: Sequence[str], known: Sequence[Species]) -> TableSettings:
    return replace(selection, allowed=tuple(sorted({*selection.allowed, *allowed_codes(typed, known, selection)})))


def allowed_codes(typed: Sequence[str], known: Sequence[Species], selection: TableSettings | None = None) -> set[str]:
    """Return the codes of the species given to `--allow`. A scan's `selection` adds the names in its language."""
    return _species_codes(typed, known, selection or TableSettings(), "--allow")


def _species_codes(typed: Sequence[str], known: Sequence[Species], selection: TableSettings, flag: str) -> set[str]:
    """Return the codes of the comma-separated species names given to `flag`. Raise UserError for an unknown one."""
    names = [name.strip() for part in ([typed] if isinstance(typed, str) else typed) for name in part.split(",")]
    asked = _untranslated(list(map(from_label, names)), selection)
    codes = set()
    for name, column in zip(names, match_user_names(asked, known), strict=True):
        if name.lower() == EVERY_SPECIES and flag == "--allow":
            codes.add(EVERY_SPECIES)
        elif column is None:
            hint = suggestion(from_label(name), [*known, *_translated_species(selection)])
            raise UserError(f"{flag}: the model has no species '{name}'.{hint}")
        else:
            codes.add(known[column].code)
    return codes


def _parse_choices(typed: Iterable[str], choices: Collection[str], what: str) -> list[str]:
    """Parse comma-separated names and check them against `choices`. The name `all` selects every choice."""
    parts = [typed] if isinstance(typed, str) else typed
    names = [name.strip().lower().lstrip("-").replace("_", "-") for part in parts for name in part.split(",")]
    for name in names:
        if name not in (*choices, "all"):
            raise UserError(
                f"There is no {what} '{name}'.{did_you_mean(name, choices)} There are: {some(choices, 20)}."
            )
    return list(choices) if "all" in names else names


def read_thresholds(
    path: Path, known: Sequence[Species], untranslated: Callable[[list[Species]], list[Species]] = list
) -> dict[str, float]:
    """Read a table of thresholds, keyed by the codes of `known`. Species with an empty cell are left out."""
    key = name_column(path) or "species_code"
    title = next((title for title in VALUE_COLUMNS if has_columns(path, key, title)), VALUE_COLUMNS[0])
    table = read_table(path, key, title)
    table.unique(key)
    table.warn_of_unknown(*dict.fromkeys([*COLUMNS, title, *filter(table.title, NAME_COLUMNS)]))
    listed = untranslated(list(filter(None, species_in_table(table, key))))
    columns = match_user_names(listed, known)
    if unknown := [species for species, column in zip(listed, columns, strict=True) if column is None]:
        if len(unknown) == len(listed):
            raise UserError(f"The model knows no species of {path}, such as {some(unknown, 3)}.")
        log.warning(f"in {path}, but not in the model: {describe_missing(unknown, known)}")
    thresholds: dict[str, float] = {}
    for row, (column, cell) in enumerate(zip(columns, table.optional(title), strict=True)):
        if column is None or cell in ("", "NA"):
            continue
        threshold = ABOVE_ANY_SCORE
        if folded(cell) != NEVER:
            threshold = table.number(row, cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
            if not FAINT_FLOOR <= threshold <= 1:
                raise table.error(row, f"a threshold must be between {FAINT_FLOOR} and 1, or '{NEVER}', not {cell}")
        if thresholds.setdefault(known[column].code, threshold) != threshold:
            raise table.error(row, f"an earlier line gives {known[column]} another threshold")
    return thresholds
