"""The names that each bird has had in recent checklists. docs/names.md has the sources and the rules."""

import csv
import re
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_suffix(".csv")


class Entry(NamedTuple):
    """A checklist's line. `bird` follows the scientific name through its changes; `split` marks a divided one."""

    bird: int
    code: str
    scientific_name: str
    english_name: str
    split: bool


class Meaning(NamedTuple):
    """What a species' names may mean. Unless that is `certain`, the other list has to confirm one of the `entries`."""

    entries: tuple[Entry, ...]
    certain: bool

    @property
    def birds(self) -> set[int]:
        return {entry.bird for entry in self.entries}


def plain(name: str) -> str:
    """Without the case, accents, spaces and punctuation on which spellings of one name differ."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def epithet_stem(scientific_name: str) -> str:
    """The name without its genus, and without the ending that follows the genus's gender."""
    epithet = " ".join(scientific_name.casefold().split()[1:])
    return re.sub(r"(us|um|a|is|e)$", "", re.sub(r"er(us|a|um)?$", "r", epithet))


def meaning(code: str, scientific_name: str, common_name: str) -> Meaning:
    """The scientific name decides. Codes and English names may have passed to another bird in a split."""
    by_scientific, by_other = _index()
    if entries := by_scientific.get(plain(scientific_name or code)):
        return Meaning(tuple(entries), certain=True)
    entries = by_other.get(plain(code)) or by_other.get(plain(common_name), [])
    if epithet_stem(scientific_name):
        # A genus that these checklists do not use: the epithet has to agree too.
        entries = [entry for entry in entries if epithet_stem(entry.scientific_name) == epithet_stem(scientific_name)]
    elif not entries:
        entries = by_other.get(plain(scientific_name), [])
    certain = len({entry.bird for entry in entries}) == 1 and not all(entry.split for entry in entries)
    return Meaning(tuple(entries), certain)


def entries_of(bird: int) -> list[Entry]:
    """The oldest first."""
    return _by_bird()[bird]


@cache
def _by_bird() -> dict[int, list[Entry]]:
    birds = defaultdict(list)
    with TABLE.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        next(rows)
        for bird, code, scientific_name, english_name, split in rows:
            birds[int(bird)].append(Entry(int(bird), code, scientific_name, english_name, bool(split)))
    return dict(birds)


@cache
def _index() -> tuple[dict[str, list[Entry]], dict[str, list[Entry]]]:
    """By scientific name, and by code or English name."""
    by_scientific = defaultdict(list)
    by_other = defaultdict(list)
    for entries in _by_bird().values():
        for entry in entries:
            by_scientific[plain(entry.scientific_name)].append(entry)
            for name in filter(None, (entry.code, entry.english_name)):
                by_other[plain(name)].append(entry)
    return dict(by_scientific), dict(by_other)
