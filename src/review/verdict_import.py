"""The table in which verdicts travel, and their import from such tables or from another scan."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, lru_cache
from math import isnan, remainder
from pathlib import Path
from typing import TypeVar
from warnings import catch_warnings

from dateutil.parser import parse as parse_time

from ..common.file_search import printable
from ..common.logging import log
from ..common.species import Species, described_misses, folded, from_label, is_unnamed, lacking, match, union
from ..common.storage import Format, digest
from ..errors import UserError, plural, some
from ..formats.tables import Table, parse_number, read_chunks
from ..scan.detections import Findings
from ..scan.file_identity import is_hashed
from ..scan.judging import SAME_S, Judge, anchor_rule, overlap_step_s
from ..scan.records import ScannedFile
from ..scan.store import ScanStore, open_store
from ..scan.verdicts import NeverHere, Verdict, Word, listener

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
OF_DETECTIONS = "sound_type"  # a column by which a copy of detections.csv is known
CONFIRMED = "confirmed"  # marks the rows of that table whose `right` the scan itself wrote
LONG_AGO = datetime(1971, 1, 1)

SAME_SCORE = 1e-4
Item = TypeVar("Item")
Key = TypeVar("Key")


def _with_optional_columns(table: Table) -> Table:
    """Version 2 only added columns, and each may be missing."""
    return table


VERDICTS_FORMAT = Format("verdicts", (_with_optional_columns,))


@dataclass(frozen=True, slots=True)
class TableRow:
    """A verdict in a table. Its `content` is empty where only the name of its `file` is known.

    `score` and `step_s` are NaN where the table lacks them. `is_detection` marks a row of a copy of `detections.csv`,
    and `was_confirmed` says whether it was right before the copy was made, if the copy tells.
    """

    file: str
    verdict: Verdict
    site: str
    score: float
    step_s: float
    is_detection: bool
    was_confirmed: bool | None


def nameless_listener(path: Path) -> str:
    """Return the name under which a table's rows count if they name no listener."""
    return f"{path.name} ({digest(path.resolve().parent.as_posix())[:4]})"


def read_verdicts(path: Path) -> Iterator[TableRow | NeverHere]:
    """Read the rows that have a verdict. Those that name no listener count as the words of one: the file itself."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    saved = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
    nameless = nameless_listener(path)
    for table in read_chunks(path, *REQUIRED, keep=(*COLUMNS, OF_DETECTIONS, CONFIRMED), only_filled="verdict"):
        versions = (
            int(table.number(row, cell))
            for row, cell in enumerate(table.optional("format_version"))
            if cell not in ("", MISSING)
        )
        table = VERDICTS_FORMAT.migrated(path, max(versions, default=1), table)
        is_copy = table.title(OF_DETECTIONS) is not None
        confirmed = table.optional(CONFIRMED) if table.title(CONFIRMED) else None
        for row, values in enumerate(zip(*map(table.optional, COLUMNS), strict=True)):
            cells = dict(zip(COLUMNS, values, strict=True))
            if cells["verdict"] != MISSING:
                cells |= {name: "" for name, cell in cells.items() if cell == MISSING and name not in REQUIRED}
                cells |= {"who": cells["who"] or nameless, "when": _time(cells["when"], saved)}
                was_confirmed = folded(confirmed[row]) in YES if confirmed else None
                yield _parsed(table, row, cells, saved, is_copy, was_confirmed)


def _parsed(
    table: Table, row: int, cells: dict[str, str], saved: str, is_copy: bool, was_confirmed: bool | None
) -> TableRow | NeverHere:
    word = " ".join(folded(cells["verdict"]).split())
    for name in ("species_code",) if word in RULE_WORDS else REQUIRED:
        if not cells[name]:
            raise table.error(row, f"'{name}' is empty")
    species = _species(cells["species_code"], cells["scientific_name"], cells["common_name"])
    if word in RULE_WORDS:
        anchors = ((cells["recording"],),) if cells["recording"] and cells["site"] else ()
        return NeverHere(species, cells["site"], RULE_WORDS[word], cells["who"], cells["when"], anchors)
    if word not in WORDS:
        raise table.error(row, f"the verdict '{cells['verdict']}' is neither right nor wrong nor unsure")
    start_s = round(table.number(row, cells["start_s"]), 3)
    end_s = round(table.number(row, cells["end_s"]), 3)
    if end_s <= start_s:
        raise table.error(row, f"it ends at {end_s:g} s, which is not after its start")
    corrected = None
    true_names = (cells["corrected_scientific_name"], cells["corrected_common_name"])
    if not is_unnamed(code := cells["corrected_code"] or true_names[0] or true_names[1]):
        if WORDS[word] != "wrong":
            raise table.error(row, f"it is corrected to '{code}', so its verdict must be wrong")
        corrected = _species(code, *true_names)
    said = (WORDS[word], corrected, cells["note"], cells["who"], cells["when"], folded(cells["sought"]) in YES)
    verdict = Verdict(cells["recording"], start_s, end_s, species, *said, saved=saved)
    score, step_s = parse_number(cells["score"]), parse_number(cells["step_s"])
    return TableRow(cells["file"], verdict, cells["site"], score, step_s, is_copy, was_confirmed)


@lru_cache(maxsize=2**14)
def _species(code: str, scientific_name: str, common_name: str) -> Species:
    return Species(code, scientific_name, common_name) if scientific_name or common_name else from_label(code)


@lru_cache(maxsize=2**10)
def _time(cell: str, saved: str) -> str:
    """Return a row's time in UTC. Without one, it is the time at which the table was saved.

    A spreadsheet may have dropped the zone, or swapped day and month. Such a cell counts as the earliest time that it
    can mean, so that it never beats a verdict that really came later.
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
    """The `verdicts` and `rules` that a scan lacked, of which `changes` say something new. It then has `total`."""

    verdicts: list[Verdict]
    rules: list[NeverHere]
    changes: int
    total: int


def gather(store: ScanStore, sources: Sequence[Path]) -> Imported:
    """Read tables of verdicts and other scans. Nothing is stored yet."""
    findings = Findings(store, store.read_settings(), ranged=False)
    files = _Files(findings)
    verdicts: list[Verdict] = []
    rules: list[NeverHere] = []
    copied = 0
    for source in sources:
        if source.is_dir():
            with open_store(source) as other:
                verdicts += files.verdicts_of(other)
                rules += other.verdicts.rule_history()
        else:
            rows = list(read_verdicts(source))
            rules += [row for row in rows if isinstance(row, NeverHere)]
            placed = files.placed([row for row in rows if isinstance(row, TableRow)])
            typed = _without_our_own(placed, findings.judge)
            copied += len(placed) - len(typed)
            verdicts += _signed(typed, source, findings.judge)
    files.warn_of_unknown()
    verdicts, rules = _respelt(verdicts, rules, findings.own_species)
    if sources and not (verdicts or rules or copied):
        raise UserError(f"{some(sources)} holds no verdict on a file and species of the scan in {store.folder}.")
    stored = set(store.verdicts.history())
    fresh = [verdict for verdict in dict.fromkeys(verdicts) if verdict not in stored]
    changes = _count_changes(fresh, findings.judge)
    return Imported(fresh, _new_rules(rules, findings), changes, len(findings.judge.latest()))


class _Files:
    """Finds the recording of the scan that a verdict from elsewhere is on."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._unknown: set[str] = set()
        # Verdicts on audio that has left the tables are kept for its return.
        files = [file for file in (*findings.store.files(listed=False), *findings.files) if file.windows]
        self._by_content = {file.content: file for file in files}
        self._by_name = {file.name: file for file in files}
        self._by_probe = _grouped(self._by_content.values(), lambda file: (file.size, file.probe))
        self._namesakes = _grouped(self._by_name.values(), lambda file: _parts(file.name)[-1])

    def verdicts_of(self, other: ScanStore) -> Iterator[Verdict]:
        """Yield all that another scan holds, withdrawn verdicts too, so that carrying them again changes nothing."""
        theirs = {file.content: file for file in (*other.files(listed=False), *other.files())}
        for verdict in other.verdicts.history():
            file = theirs.get(verdict.content)
            if own := self._by_content.get(verdict.content) or (file and self._by_its_probe(file)):
                yield replace(verdict, content=own.content)
            elif file:
                self._unknown.add(file.name)

    def placed(self, rows: Sequence[TableRow]) -> list[TableRow]:
        """Return a table's rows with this scan's identity of their recordings, and with their `step_s`."""
        model = self._findings.settings.model
        # A table without step_s is from this scan, unless all its rows fit one without overlap.
        on_grid = all(abs(remainder(row.verdict.start_s, model.window_s)) < SAME_S for row in rows)
        step_s = 0.0 if on_grid else overlap_step_s(model)
        placed = []
        for (name, content), own in _grouped(rows, lambda row: (row.file, row.verdict.content)).items():
            file = self._by_content.get(content) or self._by_its_name(name, content, own)
            for row in own:
                if file is None:
                    self._unknown.add(name)
                elif not 0 <= row.verdict.start_s < file.seconds:
                    self._unknown.add(f"{row.verdict.start_s:g} s of {name}")
                else:
                    step = step_s if isnan(row.step_s) else row.step_s
                    placed.append(replace(row, verdict=replace(row.verdict, content=file.content, step_s=step)))
        return placed

    def warn_of_unknown(self) -> None:
        if self._unknown:
            log.warning(f"not in this scan, so their verdicts are left out: {some(sorted(self._unknown))}")

    def _by_its_probe(self, theirs: ScannedFile) -> ScannedFile | None:
        """The first format knew a recording by its size and probe alone."""
        alike = self._by_probe.get((theirs.size, theirs.probe), [])
        alike = [file for file in alike if not (is_hashed(file.content) and is_hashed(theirs.content))]
        alike = [file for file in alike if file.name == theirs.name] or alike
        return alike[0] if len(alike) == 1 else None

    def _by_its_name(self, name: str, content: str, rows: Sequence[TableRow]) -> ScannedFile | None:
        """A name grows or shrinks when a folder above or below is scanned. Only a single match is trusted."""
        parts = _parts(name)
        namesakes = self._namesakes.get(parts[-1], [])
        matches = [self._by_name[name]] if name in self._by_name else []
        matches = matches or [file for file in namesakes if _parts(file.name) == parts]
        matches = matches or [file for file in namesakes if _parts(printable(file.path))[-len(parts) :] == parts]
        file = matches[0] if len(matches) == 1 else None
        if is_hashed(content):
            return file if file and not is_hashed(file.content) else None
        if not (rows[0].is_detection and any(row.score > 0 for row in rows)) or (file and self._has_scores(file, rows)):
            return file
        # Detections that do not name their recording are known by their scores, as folders may have been swapped.
        scored = {each.content: each for each in namesakes if self._has_scores(each, rows)}
        if len(scored) == 1:
            return scored.popitem()[1]
        # Scores differ after adapting, but a detection does not become a score of nothing.
        if file is None or not any(score > 0 for scores in self._scores(file, rows) for score in scores):
            return None
        is_elsewhere = _parts(rows[0].site) not in ([""], _parts(self._findings.site_of(file).name))
        return None if is_elsewhere and len(parts) == 1 else file

    def _has_scores(self, file: ScannedFile, rows: Sequence[TableRow]) -> bool:
        pairs = zip(rows, self._scores(file, rows), strict=True)
        return all(isnan(row.score) or any(abs(score - row.score) < SAME_SCORE for score in own) for row, own in pairs)

    def _scores(self, file: ScannedFile, rows: Sequence[TableRow]) -> Iterator[list[float]]:
        """Yield the stored scores of each row's species within its seconds."""
        findings = self._findings
        score_of = findings.score_of(file)
        for row, column in zip(rows, findings.judge.columns([row.verdict.species for row in rows]), strict=True):
            first, stop = (round(second / findings.model.step_s) for second in (row.verdict.start_s, row.verdict.end_s))
            yield [
                score_of((window, column)) for window in range(max(first, 0), min(max(stop, first + 1), file.windows))
            ]


def _grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _parts(name: str) -> list[str]:
    """Split a path, without the differences that another system or a spreadsheet makes to it."""
    return [" ".join(part.split()) for part in folded(name).replace("\\", "/").removeprefix("./").split("/")]


def _without_our_own(rows: Sequence[TableRow], judge: Judge) -> list[Verdict]:
    """Leave out each `right` in a copy of `detections.csv` that was in the table before the user copied it."""

    @cache
    def confirming(content: str) -> dict[int, list[Verdict]]:
        verdicts = [verdict for verdict in judge.history(content) if verdict.confirmed]
        return _grouped(verdicts, lambda verdict: judge.columns([verdict.confirmed or verdict.species])[0])

    def is_ours(row: TableRow) -> bool:
        own = row.verdict
        if own.verdict != "right" or own.note:
            return False
        if row.was_confirmed is not None or not row.is_detection:
            return bool(row.was_confirmed)
        # An earlier release did not mark its cells, so any that someone else has confirmed may be ours.
        return any(
            abs(other.start_s - own.start_s) < (other.end_s - other.start_s if not other.step_s else SAME_S)
            and listener(other.who) != listener(own.who)
            for other in confirming(own.content).get(judge.columns([own.species])[0], ())
        )

    return [row.verdict for row in rows if not is_ours(row)]


def _signed(verdicts: Sequence[Verdict], source: Path, judge: Judge) -> list[Verdict]:
    """Know a nameless table that was only moved, and warn where one revises what lay at its path before."""
    who = nameless_listener(source)
    own = [verdict for verdict in verdicts if verdict.who == who]
    history = [verdict for content in {verdict.content for verdict in own} for verdict in judge.history(content)]

    def rows(verdicts: Iterable[Verdict]) -> set[tuple[object, ...]]:
        return {(each.content, each.start_s, each.verdict, each.saved) for each in verdicts}

    for name, earlier in _grouped(history, lambda verdict: verdict.who).items():
        if name.startswith(f"{source.name} (") and rows(own) <= rows(earlier):
            return [replace(verdict, who=name) if verdict.who == who else verdict for verdict in verdicts]
    clips = [verdict for content in {verdict.content for verdict in own} for verdict in judge.latest(content)]
    before = {(each.content, each.start_s, each.species.code): each.verdict for each in clips if each.who == who}
    if revised := sum(
        before.get((each.content, each.start_s, each.species.code), each.verdict) != each.verdict for each in own
    ):
        log.warning(
            f"{source} names no listener, so it replaces {plural(revised, 'verdict')} of the earlier file there. "
            "Tables of different listeners need a `who` column, or names of their own."
        )
    return list(verdicts)


def _respelt(
    verdicts: Sequence[Verdict], rules: Sequence[NeverHere], known: Sequence[Species]
) -> tuple[list[Verdict], list[NeverHere]]:
    """Give each species the scan's own spelling. One that it lacks needs a name, as a bare code may be a slip."""
    named = {species for verdict in verdicts for species in (verdict.species, verdict.corrected) if species}
    given = sorted(named | {rule.species for rule in rules}, key=repr)
    added = lacking([species for species in given if species.scientific_name or species.common_name], known)
    if added:
        log.warning(f"not in this scan's model, and taken as new species: {described_misses(added, known)}")
    known = [*known, *union([species] for species in added)]
    spellings = {species: known[at] for species, at in zip(given, match(given, known), strict=True) if at is not None}
    if unknown := [species for species in given if species not in spellings]:
        log.warning(
            f"not in this scan's model, so left out of the verdicts: {described_misses(unknown, known)}. "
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
    """Add the verdicts to `judge`, and count the clips on which a listener now says something else."""

    def words(verdicts: Sequence[Verdict]) -> dict[tuple[object, ...], tuple[object, ...]]:
        columns = judge.columns([verdict.species for verdict in verdicts])
        return {
            (each.content, each.start_s, each.end_s, column, listener(each.who)): (
                each.verdict,
                each.corrected,
                each.note,
            )
            for each, column in zip(verdicts, columns, strict=True)
        }

    before = words(judge.latest())
    judge.add(fresh)
    after = words(judge.latest())
    typed = words(sorted((verdict for verdict in fresh if verdict.saved), key=lambda verdict: verdict.when))
    if outdated := sum(
        any(said and said != held for said, held in zip(word, after.get(clip, ("cleared", *word[1:])), strict=True))
        for clip, word in typed.items()
    ):
        log.warning(
            f"the scan holds a later verdict by the same listener on {plural(outdated, 'clip')}, and keeps that. "
            "To make a row count as new, empty its `when` cell."
        )
    return sum(before.get(clip) != after.get(clip) for clip in before.keys() | after.keys())


def _new_rules(rules: Sequence[NeverHere], findings: Findings) -> list[NeverHere]:
    """Tie each rule to this scan's site: the one that holds its anchors, or else the one of its name."""
    stored = set(findings.store.verdicts.rule_history())
    files = {file.content: file for file in findings.files}
    fresh = []
    unknown = set()
    for rule in dict.fromkeys(rules):
        held = [files[content] for folder in rule.anchors for content in folder if content in files]
        site = findings.site_of(held[0]).name if held else rule.site
        own = rule if len(held) > 1 else anchor_rule(replace(rule, site=site), findings.files, findings.site_of)
        if own.site and not own.anchors:
            unknown.add(rule.site)
        elif own not in stored:
            fresh.append(own)
    if unknown:
        log.warning(f"no site of this scan, so what is never there is left out: {some(sorted(unknown))}")
    return fresh
