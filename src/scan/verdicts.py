"""Listeners' verdicts and 'never here' rules, and their storage. Rows are only added, and their order is irrelevant."""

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
    with suppress(OSError, KeyError, ImportError):  # an account may have no login name
        return getpass.getuser()
    return "owner"


def listener(who: str) -> str:
    """Normalise a listener's name, so that different ways of typing it compare equal."""
    return " ".join(folded(who).split())


def time_after(earlier: Iterable[str] = ()) -> str:
    """Return the current time in ISO 8601 or, if a clock was ahead, a moment after the latest of `earlier`."""
    return max([datetime.now(UTC), *(datetime.fromisoformat(time) + TICK for time in earlier)]).isoformat()


@dataclass(frozen=True, slots=True)
class Verdict:
    """One listener's verdict on a species in a clip of a recording. Times are ISO 8601, in UTC.

    Attributes:
        corrected: The true species, if a `wrong` verdict names one.
        sought: Whether a search or the queue offered the clip, which makes it a biased sample for its score.
        overrules: The listeners whose verdicts on this clip the owner has reviewed and overruled.
        step_s: The step between windows in the scan where the verdict was given, or 0 if they did not overlap.
        saved: For a verdict that was imported from a table, the time at which that table was saved.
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

    `active=False` lifts the rule, whoever made it. `active=None` withdraws only this listener's own entry.
    `anchors` has a few recordings from each of the site's folders, by which the site is found under a new name.
    """

    species: Species
    site: str = ""
    active: bool | None = True
    who: str = field(default_factory=login_name)
    when: str = field(default_factory=time_after)
    anchors: tuple[tuple[str, ...], ...] = ()


class Verdicts:
    """The stored verdicts and rules of a scan. Each addition is committed before its call returns."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, verdicts: Iterable[Verdict], rules: Iterable[NeverHere] = ()) -> None:
        """Store verdicts and rules in one transaction."""
        rows = {"verdicts": list(map(_dump_verdict, verdicts)), "rules": list(map(_dump_rule, rules))}
        if any(rows.values()):
            with transaction(self._database):
                for table in filter(rows.get, rows):
                    self._database.executemany(insert(table, len(rows[table][0])), rows[table])

    def add_rule(self, rule: NeverHere) -> None:
        self.add((), [rule])

    def history(self, content: str | None = None, *, skip: int = 0) -> list[Verdict]:
        """List the verdicts on one recording or on all, in order of arrival, without the first `skip`."""
        where = "" if content is None else "WHERE content = :content"
        query = f"SELECT * FROM verdicts {where} ORDER BY rowid LIMIT -1 OFFSET :skip"
        return list(map(_load_verdict, self._database.execute(query, {"content": content, "skip": skip}).fetchall()))

    def rule_history(self) -> list[NeverHere]:
        rules = []
        for names, site, active, who, when, anchors in self._database.execute("SELECT * FROM rules").fetchall():
            state = None if active is None else bool(active)
            rules.append(NeverHere(_species(names), site, state, who, when, tuple(map(tuple, _load_list(anchors)))))
        return rules

    def revision(self) -> int:
        """Return a number that rises with every addition."""
        query = "SELECT (SELECT count(*) FROM verdicts) + (SELECT count(*) FROM rules)"
        return self._database.execute(query).fetchall()[0][0]


def _dump_verdict(verdict: Verdict) -> tuple[object, ...]:
    if verdict.verdict not in get_args(Word):
        raise UserError(f"A verdict is one of {some(get_args(Word))}, not '{verdict.verdict}'.")
    if not (0 <= verdict.start_s < verdict.end_s and isfinite(verdict.end_s)):
        raise UserError(f"A verdict needs a valid time span, not {verdict.start_s:g} to {verdict.end_s:g} s.")
    return (
        verdict.content, round(float(verdict.start_s), 3), round(float(verdict.end_s), 3), _to_json(verdict.species),
        verdict.verdict, _to_json(verdict.corrected) if verdict.corrected else "", verdict.note, verdict.who,
        verdict.when, verdict.sought, json.dumps(verdict.overrules), verdict.step_s, verdict.saved,
    )  # fmt: skip


def _load_verdict(row: tuple[Any, ...]) -> Verdict:
    content, start_s, end_s, names, word, true_names, note, who, when, sought, overrules, step_s, saved = row
    fields = (_species(names), word, _species(true_names) if true_names else None, note, who, when)
    return Verdict(content, start_s, end_s, *fields, bool(sought), _load_list(overrules), step_s, saved)


def _dump_rule(rule: NeverHere) -> tuple[object, ...]:
    return _to_json(rule.species), rule.site, rule.active, rule.who, rule.when, json.dumps(rule.anchors)


def _to_json(species: Species) -> str:
    return json.dumps(astuple(species))


@lru_cache(maxsize=2**14)
def _species(names: str) -> Species:
    return Species(*_load_list(names)[:3])


@lru_cache(maxsize=64)
def _load_list(cell: str) -> tuple[Any, ...]:
    try:
        return tuple(json.loads(cell))
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a verdict cannot be read") from None
