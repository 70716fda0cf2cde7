"""A species, and the one way to tell whether two lists mean the same bird."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Species:
    code: str
    scientific_name: str = ""
    common_name: str = ""

    def __str__(self) -> str:
        return self.common_name if self.common_name and self.common_name in self.code else self.code


def from_label(label: str) -> Species:
    """A species from a folder name or a line of a list: any one name, or BirdNET's `Scientific_Common`."""
    scientific, underscore, common = label.partition("_")
    return Species(label, scientific, common) if underscore and " " in scientific else Species(label)


def match(wanted: Sequence[Species], available: Sequence[Species]) -> list[int | None]:
    """For each wanted species, its position in `available`: by code, then scientific, then common name.

    A code is last tried as a name, because folders and lists give one word without saying which kind it is.
    """
    exact = _positions(species.code for species in available)
    by_code = _positions(_plain(species.code) for species in available)
    by_scientific = _positions(_plain(species.scientific_name) for species in available)
    by_common = _positions(_plain(species.common_name) for species in available)

    def find(species: Species) -> int | None:
        code, scientific, common = map(_plain, (species.code, species.scientific_name, species.common_name))
        tries = (
            (exact, species.code), (by_code, code), (by_scientific, scientific), (by_common, common),
            (by_scientific, code), (by_common, code), (by_code, scientific), (by_code, common),
        )  # fmt: skip
        return next((positions[name] for positions, name in tries if name in positions), None)

    return [find(species) for species in wanted]


def lacking(wanted: Sequence[Species], available: Sequence[Species]) -> list[Species]:
    return [species for species, at in zip(wanted, match(wanted, available), strict=True) if at is None]


def union(lists: Iterable[Sequence[Species]]) -> tuple[Species, ...]:
    """Every species once, under the names of the first list that has it."""
    merged: list[Species] = []
    for species in lists:
        merged += lacking(species, merged)
    return tuple(merged)


def folded(name: str) -> str:
    """Without letter case, and the Unicode forms in which Macs and spreadsheets store the same text."""
    return unicodedata.normalize("NFKC", name).casefold()


def one_spelling(codes: Sequence[str], settled: Iterable[str] = ()) -> list[str]:
    """Codes that are the same once `folded`, in their `settled` spelling or else their commonest."""
    rarest_first = [code for code, _ in reversed(Counter(codes).most_common())]
    spellings = {folded(code): code for code in (*rarest_first, *settled)}
    return [spellings[folded(code)] for code in codes]


def _plain(name: str) -> str:
    """Without the case, accents, spaces and punctuation on which spellings of one name differ."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in reversed(list(enumerate(names))) if name}
