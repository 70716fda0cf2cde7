"""The format of verdict tables, and the import of verdicts from such tables or from another scan."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, lru_cache
from math import isnan, nan, remainder
from pathlib import Path
from warnings import catch_warnings

from dateutil.parser import parse as parse_time

from ..common.file_search import find_files, printable
from ..common.logging import log
from ..common.machine import group_by
from ..common.species import Species, describe_missing, folded, from_label, is_unnamed, lacking, match, union
from ..common.storage import Format, digest
from ..errors import UserError, plural, some
from ..formats.result_tables import SUFFIXES, ResultRow, holds_results, layout_of, read_result_rows
from ..formats.tables import Table, has_columns, parse_number, read_chunks
from ..media.audio import stem_of
from ..scan.database import DATABASE
from ..scan.detections import Findings
from ..scan.file_identity import is_hashed
from ..scan.judging import Judge, anchor_rule
from ..scan.records import ScannedFile
from ..scan.store import ScanStore, open_store
from ..scan.verdicts import NeverHere, Verdict, Word, listener
from ..scan.windows import SAME_S, overlap_step_s, windows_near

YES = ("yes", "y", "true", "1")
WORDS: dict[str, Word] = {
    **dict.fromkeys(("right", "correct", *YES), "right"),
    **dict.fromkeys(("wrong", "incorrect", "no", "n", "false", "0"), "wrong"),
    **dict.fromkeys(("unsure", "?"), "unsure"),
    "cleared": "cleared",
}
RULE_WORDS = {"never here": True, "allowed here": False, "rule withdrawn": None}
MISSING = "NA"  # R writes it into every cell that has no verdict
REQUIRED = ("file", "start_s", "end_s", "species_code", "verdict")
COLUMNS = (
    "format_version", "file", "start_s", "end_s", "species_code", "score", "verdict", "common_name", "scientific_name",
    "corrected_code", "corrected_common_name", "corrected_scientific_name", "note", "who", "when", "site", "sought",
    "recording", "step_s",
)  # fmt: skip
DETECTIONS_MARKER = "sound_type"  # this column identifies a copy of detections.csv
CONFIRMED = "confirmed"  # marks the rows of that table whose `right` the scan itself wrote
LONG_AGO = datetime(1971, 1, 1)

SAME_SCORE = 1e-4


def _with_optional_columns(table: Table) -> Table:
    """Migrate a version 1 table, which needs no change because version 2 only added optional columns."""
    return table


VERDICTS_FORMAT = Format("verdicts", (_with_optional_columns,))


@dataclass(frozen=True, slots=True)
class TableRow:
    """A verdict read from a table. Its `content` is empty if the table gives only the name of its `file`.

    `score` and `step_s` are NaN if the table lacks them. `is_detection` marks a row from a copy of `detections.csv`.
    `was_confirmed` says whether the row was already `right` when it was copied, or is None if the copy does not say.
    """

    file: str
    verdict: Verdict
    site: str
    score: float
    step_s: float
    is_detection: bool
    was_confirmed: bool | None


def default_listener(path: Path) -> str:
    """Return the listener name for a table's rows that have no `who`, made from the file's name and folder."""
    return f"{path.name} ({digest(path.resolve().parent.as_posix())[:4]})"


def read_verdicts(path: Path) -> Iterator[TableRow | NeverHere]:
    """Yield a table's verdicts and rules. Rows without a `who` all belong to one listener, named after the file."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    saved = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
    if not has_columns(path, *REQUIRED) and layout_of(path):
        for result in read_result_rows(path):
            if result.is_right is not None:
                yield TableRow(result.file, validation_of(result, path, saved), "", result.score, nan, True, False)
        return
    default_who = default_listener(path)
    for table in read_chunks(path, *REQUIRED, keep=(*COLUMNS, DETECTIONS_MARKER, CONFIRMED), only_filled="verdict"):
        versions = (
            int(table.number(row, cell))
            for row, cell in enumerate(table.optional("format_version"))
            if cell not in ("", MISSING)
        )
        table = VERDICTS_FORMAT.migrated(path, max(versions, default=1), table)
        is_copy = table.title(DETECTIONS_MARKER) is not None
        confirmed = table.optional(CONFIRMED) if table.title(CONFIRMED) else None
        for row, values in enumerate(zip(*map(table.optional, COLUMNS), strict=True)):
            cells = dict(zip(COLUMNS, values, strict=True))
            if cells["verdict"] != MISSING:
                cells |= {name: "" for name, cell in cells.items() if cell == MISSING and name not in REQUIRED}
                cells |= {"who": cells["who"] or default_who, "when": _parse_when(cells["when"], saved)}
                was_confirmed = folded(confirmed[row]) in YES if confirmed else None
                yield _parse_row(table, row, cells, saved, is_copy, was_confirmed)


def validation_of(row: ResultRow, path: Path, saved: str) -> Verdict:
    """Turn a validated row of another program's table into a verdict, still without its recording."""
    assert row.species
    word: Word = "right" if row.is_right else "wrong"
    # The tables of one folder are one listener's, as such programs write a table for each recording.
    who = default_listener(path.resolve().parent)
    return Verdict("", row.start_s, row.end_s, row.species, word, row.corrected, "", who, saved, saved=saved)


def _parse_row(
    table: Table, row: int, cells: dict[str, str], saved: str, is_copy: bool, was_confirmed: bool | None
) -> TableRow | NeverHere:
    """Validate one row's cells, and return them as a verdict or a 'never here' rule."""
    word = " ".join(folded(cells["verdict"]).split())
    for name in ("species_code",) if word in RULE_WORDS else REQUIRED:
        if not cells[name]:
            raise table.error(row, f"'{name}' is empty")
    species = _parse_species(cells["species_code"], cells["scientific_name"], cells["common_name"])
    if word in RULE_WORDS:
        anchors = ((cells["recording"],),) if cells["recording"] and cells["site"] else ()
        return NeverHere(species, cells["site"], RULE_WORDS[word], cells["who"], cells["when"], anchors)
    if word not in WORDS:
        raise table.error(row, f"the verdict '{cells['verdict']}' must be right, wrong or unsure")
    start_s = round(table.number(row, cells["start_s"]), 3)
    end_s = round(table.number(row, cells["end_s"]), 3)
    if end_s <= start_s:
        raise table.error(row, f"it ends at {end_s:g} s, which is not after its start")
    corrected = None
    true_names = (cells["corrected_scientific_name"], cells["corrected_common_name"])
    if not is_unnamed(code := cells["corrected_code"] or true_names[0] or true_names[1]):
        if WORDS[word] != "wrong":
            raise table.error(row, f"it is corrected to '{code}', so its verdict must be wrong")
        corrected = _parse_species(code, *true_names)
    fields = (WORDS[word], corrected, cells["note"], cells["who"], cells["when"], folded(cells["sought"]) in YES)
    verdict = Verdict(cells["recording"], start_s, end_s, species, *fields, saved=saved)
    score, step_s = parse_number(cells["score"]), parse_number(cells["step_s"])
    return TableRow(cells["file"], verdict, cells["site"], score, step_s, is_copy, was_confirmed)


@lru_cache(maxsize=2**14)
def _parse_species(code: str, scientific_name: str, common_name: str) -> Species:
    return Species(code, scientific_name, common_name) if scientific_name or common_name else from_label(code)


@lru_cache(maxsize=2**10)
def _parse_when(cell: str, saved: str) -> str:
    """Parse a `when` cell into an ISO time in UTC. An empty cell gives `saved`, the time when the table was saved.

    A spreadsheet may have dropped the time zone, or swapped day and month. Such a cell gets its earliest possible
    reading, so that it never overrides a verdict that really came later.
    """
    if not cell:
        return saved
    try:
        readings = [datetime.fromisoformat(cell)]
    except ValueError:
        readings = [LONG_AGO]
        with suppress(ValueError, OverflowError), catch_warnings(action="ignore"):
            readings = [parse_time(cell, default=LONG_AGO, dayfirst=first) for first in (False, True)]
    with suppress(ValueError, OverflowError, OSError):
        zoned = [time.astimezone(UTC) for time in readings]
        return min(zoned + [time.replace(tzinfo=UTC) for time in readings if not time.tzinfo]).isoformat()
    return LONG_AGO.replace(tzinfo=UTC).isoformat()


@dataclass(frozen=True)
class Imported:
    """An import's new `verdicts` and `rules`, how many opinions it `changes`, and the scan's new verdict `total`."""

    verdicts: list[Verdict]
    rules: list[NeverHere]
    changes: int
    total: int


def gather(store: ScanStore, sources: Sequence[Path]) -> Imported:
    """Read verdicts and rules from tables and other scans, and return those that the scan lacks. Store nothing."""
    findings = Findings(store, store.read_settings(), ranged=False, limited=False)
    files = _FileMatcher(findings)
    verdicts: list[Verdict] = []
    rules: list[NeverHere] = []
    copied = 0
    for source in (file for named in sources for file in _tables_in(named) or [named]):
        if source.is_dir():
            with open_store(source) as other:
                verdicts += files.verdicts_of(other)
                rules += other.verdicts.rule_history()
        else:
            rows = list(read_verdicts(source))
            rules += [row for row in rows if isinstance(row, NeverHere)]
            matched = files.match_rows([row for row in rows if isinstance(row, TableRow)])
            typed = _drop_copied_confirmations(matched, findings.judge)
            copied += len(matched) - len(typed)
            verdicts += _resolve_listener(typed, source, findings.judge)
    files.warn_of_unknown()
    verdicts, rules = _match_species(verdicts, rules, findings.own_species)
    if sources and not (verdicts or rules or copied):
        raise UserError(f"{some(sources)} holds no verdict on a file and species of the scan in {store.folder}.")
    stored = set(store.verdicts.history())
    fresh = [verdict for verdict in dict.fromkeys(verdicts) if verdict not in stored]
    changes = _count_changes(fresh, findings.judge)
    return Imported(fresh, _new_rules(rules, findings), changes, len(findings.judge.latest()))


def _tables_in(source: Path) -> list[Path]:
    """List the tables of results in a folder that is not a scan."""
    if not source.is_dir() or (source / DATABASE).exists():
        return []
    return list(filter(holds_results, find_files(source, SUFFIXES)))


class _FileMatcher:
    """A lookup that matches imported verdicts to this scan's recordings."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._unknown: set[str] = set()
        # Include files that are no longer listed, so that their verdicts apply if they come back.
        files = [file for file in (*findings.store.files(listed=False), *findings.files) if file.windows]
        self._by_content = {file.content: file for file in files}
        self._by_name = {file.name: file for file in files}
        self._by_probe = group_by(self._by_content.values(), lambda file: (file.size, file.probe))
        self._by_basename = group_by(self._by_name.values(), lambda file: stem_of(_path_parts(file.name)[-1]))

    def verdicts_of(self, other: ScanStore) -> Iterator[Verdict]:
        """Yield another scan's verdicts on our recordings, even withdrawn ones, so a repeat import changes nothing."""
        theirs = {file.content: file for file in (*other.files(listed=False), *other.files())}
        for verdict in other.verdicts.history():
            file = theirs.get(verdict.content)
            if ours := self._by_content.get(verdict.content) or (file and self._match_by_probe(file)):
                yield replace(verdict, content=ours.content)
            elif file:
                self._unknown.add(file.name)

    def match_rows(self, rows: Sequence[TableRow]) -> list[TableRow]:
        """Return the rows that match a recording of this scan, with their `content` and `step_s` filled in."""
        model = self._findings.settings.model
        # A table without step_s gets this scan's step, unless all its rows fit windows that do not overlap.
        on_grid = all(abs(remainder(row.verdict.start_s, model.window_s)) < SAME_S for row in rows)
        step_s = 0.0 if on_grid else overlap_step_s(model)
        matched = []
        for (name, content), file_rows in group_by(rows, lambda row: (row.file, row.verdict.content)).items():
            file = self._by_content.get(content) or self._match_by_name(name, content, file_rows)
            for row in file_rows:
                if file is None:
                    self._unknown.add(name)
                elif not 0 <= row.verdict.start_s < file.seconds:
                    self._unknown.add(f"{row.verdict.start_s:g} s of {name}")
                else:
                    step = step_s if isnan(row.step_s) else row.step_s
                    matched.append(replace(row, verdict=replace(row.verdict, content=file.content, step_s=step)))
        return matched

    def warn_of_unknown(self) -> None:
        if self._unknown:
            log.warning(f"not in this scan, so their verdicts are left out: {some(sorted(self._unknown))}")

    def _match_by_probe(self, theirs: ScannedFile) -> ScannedFile | None:
        """Find the one file with the same size and probe, which is all that the first scan format stored."""
        alike = self._by_probe.get((theirs.size, theirs.probe), [])
        alike = [file for file in alike if not (is_hashed(file.content) and is_hashed(theirs.content))]
        alike = [file for file in alike if file.name == theirs.name] or alike
        return alike[0] if len(alike) == 1 else None

    def _match_by_name(self, name: str, content: str, rows: Sequence[TableRow]) -> ScannedFile | None:
        """Find the one file that a table names, or None. Path endings match too, as the scanned folder may differ."""
        parts = _path_parts(name)
        namesakes = self._by_basename.get(stem_of(parts[-1]), [])
        matches = [self._by_name[name]] if name in self._by_name else []
        matches = matches or [file for file in namesakes if _path_parts(file.name) == parts]
        matches = matches or [file for file in namesakes if _ends_with(_path_parts(printable(file.path)), parts)]
        matches = matches or [
            file for file in namesakes if "/" in file.name and _ends_with(parts, _path_parts(file.name))
        ]
        file = matches[0] if len(matches) == 1 else None
        if is_hashed(content):
            return file if file and not is_hashed(file.content) else None
        if not (rows[0].is_detection and any(row.score > 0 for row in rows)) or (file and self._has_scores(file, rows)):
            return file
        # Match detections without a recording digest by their scores, because folders may have been swapped.
        scored = {other.content: other for other in namesakes if self._has_scores(other, rows)}
        if len(scored) == 1:
            return scored.popitem()[1]
        # Scores differ after adapting, but a detection's score does not drop to zero.
        if file is None or not any(score > 0 for scores in self._stored_scores(file, rows) for score in scores):
            return None
        is_elsewhere = _path_parts(rows[0].site) not in ([""], _path_parts(self._findings.site_of(file).name))
        return None if is_elsewhere and len(parts) == 1 else file

    def _has_scores(self, file: ScannedFile, rows: Sequence[TableRow]) -> bool:
        """Check that the score of every row that has one matches a stored score of this file."""
        pairs = zip(rows, self._stored_scores(file, rows), strict=True)
        return all(
            isnan(row.score) or any(abs(score - row.score) < SAME_SCORE for score in stored) for row, stored in pairs
        )

    def _stored_scores(self, file: ScannedFile, rows: Sequence[TableRow]) -> Iterator[list[float]]:
        """Yield, for each row, the stored scores of its species within its time span."""
        findings = self._findings
        score_of = findings.score_of(file)
        for row, column in zip(rows, findings.judge.columns([row.verdict.species for row in rows]), strict=True):
            start_s, end_s = row.verdict.start_s, row.verdict.end_s
            spans = windows_near(file, findings.model, start_s, end_s).items()
            yield [score_of((window, column)) for window, span in spans if start_s - SAME_S <= span[0] < end_s - SAME_S]


def _path_parts(name: str) -> list[str]:
    """Split a path into parts, ignoring case, spacing and separators that a system or spreadsheet may have changed."""
    return [" ".join(part.split()) for part in folded(name).replace("\\", "/").removeprefix("./").split("/")]


def _ends_with(parts: Sequence[str], ending: Sequence[str]) -> bool:
    return parts[-len(ending) :] == ending


def _drop_copied_confirmations(rows: Sequence[TableRow], judge: Judge) -> list[Verdict]:
    """Return the rows' verdicts, except each `right` that `detections.csv` already had when the user copied it."""

    @cache
    def confirmations(content: str) -> dict[int, list[Verdict]]:
        verdicts = [verdict for verdict in judge.history(content) if verdict.confirmed]
        return group_by(verdicts, lambda verdict: judge.columns([verdict.confirmed or verdict.species])[0])

    def is_copied(row: TableRow) -> bool:
        given = row.verdict
        if given.verdict != "right" or given.note:
            return False
        if row.was_confirmed is not None or not row.is_detection:
            return bool(row.was_confirmed)
        # Older tables lack the `confirmed` column, so a `right` that another listener gave may be a copied one.
        return any(
            abs(other.start_s - given.start_s) < (other.end_s - other.start_s if not other.step_s else SAME_S)
            and listener(other.who) != listener(given.who)
            for other in confirmations(given.content).get(judge.columns([given.species])[0], ())
        )

    return [row.verdict for row in rows if not is_copied(row)]


def _resolve_listener(verdicts: Sequence[Verdict], source: Path, judge: Judge) -> list[Verdict]:
    """Return a table's verdicts, reusing the earlier listener name if a table without `who` was only moved.

    Warn if such a table changes verdicts that came from an earlier file at the same path.
    """
    who = default_listener(source)
    unsigned = [verdict for verdict in verdicts if verdict.who == who]
    history = [verdict for content in {verdict.content for verdict in unsigned} for verdict in judge.history(content)]

    def rows(verdicts: Iterable[Verdict]) -> set[tuple[object, ...]]:
        return {(item.content, item.start_s, item.verdict, item.saved) for item in verdicts}

    for name, earlier in group_by(history, lambda verdict: verdict.who).items():
        if name.startswith(f"{source.name} (") and rows(unsigned) <= rows(earlier):
            return [replace(verdict, who=name) if verdict.who == who else verdict for verdict in verdicts]
    clips = [verdict for content in {verdict.content for verdict in unsigned} for verdict in judge.latest(content)]
    before = {(item.content, item.start_s, item.species.code): item.verdict for item in clips if item.who == who}
    if revised := sum(
        before.get((item.content, item.start_s, item.species.code), item.verdict) != item.verdict for item in unsigned
    ):
        log.warning(
            f"{source} names no listener, so it replaces {plural(revised, 'verdict')} from an earlier file there. "
            "Tables of different listeners need a `who` column, or different file names."
        )
    return list(verdicts)


def _match_species(
    verdicts: Sequence[Verdict], rules: Sequence[NeverHere], known: Sequence[Species]
) -> tuple[list[Verdict], list[NeverHere]]:
    """Give each species the scan's spelling. Drop unknown species that have only a code, which may be a typo."""
    named = {species for verdict in verdicts for species in (verdict.species, verdict.corrected) if species}
    given = sorted(named | {rule.species for rule in rules}, key=repr)
    added = lacking([species for species in given if species.scientific_name or species.common_name], known)
    if added:
        log.warning(f"not in this scan's model, and taken as new species: {describe_missing(added, known)}")
    known = [*known, *union([species] for species in added)]
    spellings = {species: known[i] for species, i in zip(given, match(given, known), strict=True) if i is not None}
    if unknown := [species for species in given if species not in spellings]:
        log.warning(
            f"not in this scan's model, so left out of the verdicts: {describe_missing(unknown, known)}. "
            "To add such a species, give its scientific or common name too."
        )
    return (
        [
            replace(
                verdict,
                species=spellings[verdict.species],
                corrected=verdict.corrected and spellings.get(verdict.corrected),
            )
            for verdict in verdicts
            if verdict.species in spellings
        ],
        [replace(rule, species=spellings[rule.species]) for rule in rules if rule.species in spellings],
    )


def _count_changes(fresh: Sequence[Verdict], judge: Judge) -> int:
    """Add the verdicts to `judge`, count those that change a listener's opinion, and warn of outdated rows."""

    def opinions(verdicts: Sequence[Verdict]) -> dict[tuple[object, ...], tuple[object, ...]]:
        columns = judge.columns([verdict.species for verdict in verdicts])
        return {
            (verdict.content, verdict.start_s, verdict.end_s, column, listener(verdict.who)): (
                verdict.verdict,
                verdict.corrected,
                verdict.note,
            )
            for verdict, column in zip(verdicts, columns, strict=True)
        }

    before = opinions(judge.latest())
    judge.add(fresh)
    after = opinions(judge.latest())
    typed = opinions(sorted((verdict for verdict in fresh if verdict.saved), key=lambda verdict: verdict.when))
    if outdated := sum(
        any(new and new != kept for new, kept in zip(word, after.get(clip, ("cleared", *word[1:])), strict=True))
        for clip, word in typed.items()
    ):
        log.warning(
            f"the scan holds a later verdict by the same listener on {plural(outdated, 'clip')}, and keeps that. "
            "To make a row count as new, empty its `when` cell."
        )
    return sum(before.get(clip) != after.get(clip) for clip in before.keys() | after.keys())


def _new_rules(rules: Sequence[NeverHere], findings: Findings) -> list[NeverHere]:
    """Return the rules that the scan lacks, each tied to the site that holds its anchors, or else has its name."""
    stored = set(findings.store.verdicts.rule_history())
    files = {file.content: file for file in findings.files}
    fresh = []
    unknown = set()
    for rule in dict.fromkeys(rules):
        held = [files[content] for folder in rule.anchors for content in folder if content in files]
        site = findings.site_of(held[0]).name if held else rule.site
        anchored = rule if len(held) > 1 else anchor_rule(replace(rule, site=site), findings.files, findings.site_of)
        if anchored.site and not anchored.anchors:
            unknown.add(rule.site)
        elif anchored not in stored:
            fresh.append(anchored)
    if unknown:
        log.warning(f"these sites are not in this scan, so their rules are left out: {some(sorted(unknown))}")
    return fresh
