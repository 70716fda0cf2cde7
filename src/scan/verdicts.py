"""What listeners said of a scan, as it is stored. Rows are only ever added, and their order means nothing."""

import getpass
import json
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from math import isfinite
from typing import Any, Literal, get_args

from ..common.species import Species, folded
from ..errors import UserError, some
from .database import transaction
from .migrations import insert

Word = Literal["right", "wrong", "unsure", "cleared"]
DECIDED = ("right", "wrong")
TICK = timedelta(microseconds=1)


@cache
def login_name() -> str:
    with suppress(OSError, KeyError, ImportError):  # an account need not have one
        return getpass.getuser()
    return "owner"


def listener(who: str) -> str:
    """Return one spelling for all the ways in which a listener may type their name."""
    return " ".join(folded(who).split())


def time_after(earlier: Iterable[str] = ()) -> str:
    """Return the time now or, if a clock was ahead, a moment after the latest of `earlier`."""
    return max([datetime.now(UTC), *(datetime.fromisoformat(time) + TICK for time in earlier)]).isoformat()


@dataclass(frozen=True, slots=True)
class Verdict:
    """One listener's word on a species in some seconds of a recording. Times are ISO 8601, in UTC.

    Attributes:
        corrected: With `wrong`, the species that it really is.
        sought: Whether a search or the queue offered the clip, which is then no fair sample of its score.
        overrules: The listeners whose verdicts on this clip the owner has heard and set aside.
        step_s: The step between windows of the scan in which it was given, if they overlap.
        saved: When the table that it came in was saved, if it came in one.
    """

    content: str
    start_s: float
    end_s: float
    species: Species
    verdict: Word
    corrected: Species | None = None
    note: str = ""
    who: str = field(default_factory=login_name)
    when: str = field(default_factory=time_after)
    sought: bool = False
    overrules: tuple[str, ...] = ()
    step_s: float = 0.0
    saved: str = ""

    @property
    def confirmed(self) -> Species | None:
        """The species that the listener says is there, if any."""
        return {"right": self.species, "wrong": self.corrected}.get(self.verdict)


@dataclass(frozen=True)
class NeverHere:
    """A rule that a species is never at a site, or at any site if `site` is empty.

    With `active` False it lifts that rule, whoever made it. With None it withdraws only the listener's own word.
    `anchors` has a few recordings from each of the site's folders, by which the site is found under a new name.
    """

    species: Species
    site: str = ""
    active: bool | None = True
    who: str = field(default_factory=login_name)
    when: str = field(default_factory=time_after)
    anchors: tuple[tuple[str, ...], ...] = ()


class Verdicts:
    """The verdicts and rules of a scan. Each addition is on the disk when its call returns."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, verdicts: Iterable[Verdict], rules: Iterable[NeverHere] = ()) -> None:
        """Store all of them or none."""
        rows = {"verdicts": list(map(_row, verdicts)), "rules": list(map(_rule_row, rules))}
        if any(rows.values()):
            with transaction(self._database):
                for table in filter(rows.get, rows):
                    self._database.executemany(insert(table, len(rows[table][0])), rows[table])

    def add_rule(self, rule: NeverHere) -> None:
        self.add((), [rule])

    def history(self, content: str | None = None, *, skip: int = 0) -> list[Verdict]:
        """List the verdicts on one recording or on all, as they arrived, without the first `skip`."""
        where = "" if content is None else "WHERE content = :content"
        query = f"SELECT * FROM verdicts {where} ORDER BY rowid LIMIT -1 OFFSET :skip"
        return list(map(_verdict, self._database.execute(query, {"content": content, "skip": skip}).fetchall()))

    def rule_history(self) -> list[NeverHere]:
        rules = []
        for names, site, active, who, when, anchors in self._database.execute("SELECT * FROM rules").fetchall():
            state = None if active is None else bool(active)
            rules.append(NeverHere(_species(names), site, state, who, when, tuple(map(tuple, _parsed(anchors)))))
        return rules

    def revision(self) -> int:
        """Return a number that rises with every addition."""
        query = "SELECT (SELECT count(*) FROM verdicts) + (SELECT count(*) FROM rules)"
        return self._database.execute(query).fetchall()[0][0]


def _row(verdict: Verdict) -> tuple[object, ...]:
    if verdict.verdict not in get_args(Word):
        raise UserError(f"A verdict is one of {some(get_args(Word))}, not '{verdict.verdict}'.")
    if not (0 <= verdict.start_s < verdict.end_s and isfinite(verdict.end_s)):
        raise UserError(f"A verdict cannot be on the seconds from {verdict.start_s:g} to {verdict.end_s:g}.")
    return (
        verdict.content, round(float(verdict.start_s), 3), round(float(verdict.end_s), 3), _names(verdict.species),
        verdict.verdict, _names(verdict.corrected) if verdict.corrected else "", verdict.note, verdict.who,
        verdict.when, verdict.sought, json.dumps(verdict.overrules), verdict.step_s, verdict.saved,
    )  # fmt: skip


def _verdict(row: tuple[Any, ...]) -> Verdict:
    content, start_s, end_s, names, word, true_names, note, who, when, sought, overrules, step_s, saved = row
    said = (_species(names), word, _species(true_names) if true_names else None, note, who, when)
    return Verdict(content, start_s, end_s, *said, bool(sought), _parsed(overrules), step_s, saved)


def _rule_row(rule: NeverHere) -> tuple[object, ...]:
    return _names(rule.species), rule.site, rule.active, rule.who, rule.when, json.dumps(rule.anchors)


def _names(species: Species) -> str:
    return json.dumps(astuple(species))


@lru_cache(maxsize=2**14)
def _species(names: str) -> Species:
    return Species(*_parsed(names)[:3])


@lru_cache(maxsize=64)
def _parsed(cell: str) -> tuple[Any, ...]:
    try:
        return tuple(json.loads(cell))
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a verdict cannot be read") from None
