"""What listeners said of a scan. Nothing is ever changed or removed: a later word takes an earlier one's place."""

import getpass
import json
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime
from functools import cache, lru_cache
from math import isfinite
from typing import Literal, get_args

from ..common.species import Species, match
from ..errors import UserError, some
from .database import insert, transaction

Word = Literal["right", "wrong", "unsure", "cleared"]


@cache
def _login_name() -> str:
    with suppress(OSError, KeyError, ImportError):  # an account need not have one
        return getpass.getuser()
    return ""


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, slots=True)
class Verdict:
    """On a species in some seconds of a recording. With `wrong`, `corrected` may say which species it really is.

    One that was `sought`, as by a search for like sounds, is no fair sample of its score.
    """

    content: str
    start_s: float
    end_s: float
    species: Species
    verdict: Word
    corrected: Species | None = None
    note: str = ""
    who: str = field(default_factory=_login_name)
    when: str = field(default_factory=_now)
    sought: bool = False


@dataclass(frozen=True)
class NeverHere:
    """That a species is never at a site, or at any if `site` is empty. One that is not `active` lifts the rule."""

    species: Species
    site: str = ""
    active: bool = True
    who: str = field(default_factory=_login_name)
    when: str = field(default_factory=_now)


class Verdicts:
    """Each addition is on the disk when its call returns."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, verdicts: Iterable[Verdict]) -> None:
        rows = list(map(_row, verdicts))
        if rows:
            with transaction(self._database):
                self._database.executemany(insert("verdicts", 10), rows)

    def history(self, content: str | None = None) -> list[Verdict]:
        """Of one recording or of all, oldest first."""
        where = "" if content is None else "WHERE content = :content"
        rows = self._database.execute(f"SELECT * FROM verdicts {where} ORDER BY rowid", {"content": content}).fetchall()
        return [
            Verdict(recording, start_s, end_s, _species(names), word, _species(true) if true else None, *rest)
            for recording, start_s, end_s, names, word, true, *rest in rows
        ]

    def current(self, content: str | None = None) -> list[Verdict]:
        """The last on each species and stretch, oldest first, without those that were cleared."""
        history = self.history(content)
        same = _same_species(each.species for each in history)
        latest: dict[object, Verdict] = {}
        for each in history:
            claim = (each.content, each.start_s, each.end_s, same[each.species])
            latest.pop(claim, None)
            latest[claim] = each
        return [each for each in latest.values() if each.verdict != "cleared"]

    def add_rule(self, rule: NeverHere) -> None:
        self._database.execute(insert("rules", 5), (_names(rule.species), rule.site, rule.active, rule.who, rule.when))

    def rule_history(self) -> list[NeverHere]:
        """Oldest first."""
        rows = self._database.execute("SELECT * FROM rules ORDER BY rowid").fetchall()
        return [NeverHere(_species(names), site, bool(active), *rest) for names, site, active, *rest in rows]

    def rules(self) -> list[NeverHere]:
        """Those in force."""
        history = self.rule_history()
        same = _same_species(rule.species for rule in history)
        latest = {(same[rule.species], rule.site): rule for rule in history}
        return [rule for rule in latest.values() if rule.active]

    def revision(self) -> int:
        """Rises with every addition."""
        query = "SELECT (SELECT count(*) FROM verdicts) + (SELECT count(*) FROM rules)"
        return self._database.execute(query).fetchall()[0][0]


def _row(each: Verdict) -> tuple[object, ...]:
    if each.verdict not in get_args(Word):
        raise UserError(f"A verdict is one of {some(get_args(Word))}, not '{each.verdict}'.")
    if not (0 <= each.start_s < each.end_s and isfinite(each.end_s)):
        raise UserError(f"A verdict cannot be on the seconds from {each.start_s:g} to {each.end_s:g}.")
    claim = (each.content, round(float(each.start_s), 3), round(float(each.end_s), 3), _names(each.species))
    corrected = _names(each.corrected) if each.corrected else ""
    return *claim, each.verdict, corrected, each.note, each.who, each.when, each.sought


def _names(species: Species) -> str:
    return json.dumps(astuple(species))


@lru_cache(maxsize=4096)
def _species(names: str) -> Species:
    try:
        return Species(*json.loads(names))
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("the species of a verdict cannot be read") from None


def _same_species(named: Iterable[Species]) -> dict[Species, Species]:
    """One of its spellings for each species, as verdicts may have been given on several models."""
    spellings = list(dict.fromkeys(named))
    same: dict[Species, Species] = {}
    firsts: list[Species] = []
    for species in spellings:
        (at,) = match([species], firsts) if firsts else (None,)
        if at is None:
            firsts.append(species)
        same[species] = species if at is None else firsts[at]
    return same
