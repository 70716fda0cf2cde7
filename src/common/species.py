"""A species, and the one way to tell whether two lists mean the same bird."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

from . import bird_names
from .bird_names import Meaning, epithet_stem, plain

MIN_LIKENESS = 0.75
MAX_SUGGESTIONS = 10
UNNAMED = re.compile(r"(unknown|unidentified).*|((unid|unkn|unk|unsure)(bird|species|sp|call|song|sound)?\d*)?")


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


def is_unnamed(label: str) -> bool:
    """Say whether a label only admits that the labeller did not know the species."""
    return bool(UNNAMED.fullmatch(plain(label)))


def match(wanted: Sequence[Species], available: Sequence[Species], *, synonyms: bool = True) -> list[int | None]:
    """For each wanted species, its position in `available`: by code, then scientific, then common name.

    A code is last tried as a name, because folders and lists give one word without saying which kind it is.
    With `synonyms`, what is left is looked up under its other names, old and new.
    """
    exact = _positions(species.code for species in available)
    by_code = _positions(plain(species.code) for species in available)
    by_scientific = _positions(plain(species.scientific_name) for species in available)
    by_common = _positions(plain(species.common_name) for species in available)

    def find(species: Species) -> int | None:
        code, scientific, common = map(plain, (species.code, species.scientific_name, species.common_name))
        tries = (
            (exact, species.code), (by_code, code), (by_scientific, scientific), (by_common, common),
            (by_scientific, code), (by_common, code), (by_code, scientific), (by_code, common),
        )  # fmt: skip
        return next((positions[name] for positions, name in tries if name in positions), None)

    found = [find(species) for species in wanted]
    return _with_synonyms(found, wanted, available) if synonyms and available and None in found else found


def match_typed(wanted: Sequence[Species], available: Sequence[Species]) -> list[int | None]:
    """Match names from a user's list, where a subspecies stands for its species and a line may hold several names."""
    found = match(wanted, available)
    # A subspecies may have become a species: Corvus corone cornix is Corvus cornix.
    raised = [
        Species(re.sub(r"^(\w+) [a-z]+ ([a-z]+)$", r"\1 \2", each.scientific_name or each.code)) for each in wanted
    ]
    if None in found:
        found = [other if at is None else at for at, other in zip(found, match(raised, available), strict=True)]
    parts = {species: _parts_of(species) for species, at in zip(wanted, found, strict=True) if at is None}
    names = list({part for own in parts.values() for part in own})
    places = dict(zip(names, match([Species(name) for name in names], available), strict=True)) if names else {}
    meant = {species: {places[part] for part in own} - {None} for species, own in parts.items()}
    return [
        next(iter(meant[species])) if at is None and len(meant[species]) == 1 else at
        for species, at in zip(wanted, found, strict=True)
    ]


def _parts_of(species: Species) -> set[str]:
    """Split `Turdus merula merula`, `Blackbird (Turdus merula)`, `Blackbird, Eurasian` and the like into names."""
    parts = set()
    for name in filter(None, (species.code, species.scientific_name, species.common_name)):
        if re.search(r" [x\N{MULTIPLICATION SIGN}] |\bsp\.|hybrid", name):
            return set()
        name = re.sub(r"^\s*(\d+[.)]|[-*\N{BULLET}])\s+", "", name)
        if found := re.fullmatch(r"([^,]+), ([^,]+)", name):
            parts.add(f"{found[2]} {found[1]}")
        for part in re.split(r'[,;\t()\[\]"]| - ', name):
            binomial = re.match(r"\s*([A-Z][a-z]+[ _][a-z]+)[ _](?!/)", part)
            parts |= {part.strip(), binomial[1] if binomial else ""}
    return {part for part in parts if re.search(r"[^\W\d]", part)}


def suggestion(wanted: Species, available: Sequence[Species]) -> str:
    """A sentence with the nearest of `available`, led by a space; empty when nothing is near."""
    meant = _meaning(wanted)
    near = [each for each in available if _meaning(each).birds & meant.birds]
    if not near and (stem := epithet_stem(wanted.scientific_name or wanted.code)) and not meant.entries:
        same_epithet = [each for each in available if epithet_stem(each.scientific_name) == stem]
        near = same_epithet if len(same_epithet) <= 3 else []
    if not near:  # a split often puts a word before the old English name
        longer = [entry.english_name for entry in meant.entries] or [wanted.common_name or wanted.code]
        shorter = {plain(name.partition(" ")[2]) for name in longer} - {""}
        near = [each for each in available if plain(each.common_name) in shorter]
    if not near:
        spellings = {plain(name): each for each in available for name in _all_names(each)}
        typed = meant.entries[-1].english_name if meant.entries else wanted.scientific_name or wanted.code
        near = [spellings[name] for name in get_close_matches(plain(typed), spellings, n=1, cutoff=MIN_LIKENESS)]
    names = " or ".join(f"'{each.common_name or each.code}'" for each in near[:3])
    return f" Did you mean {names}?" if near else ""


def described_misses(missing: Sequence[Species], available: Sequence[Species], limit: int = 30) -> str:
    """For a message: the first `limit` names, the first few of them with a suggestion."""
    texts = [str(species) for species in missing[:limit]]
    for at, species in enumerate(missing[: min(limit, MAX_SUGGESTIONS)]):
        if hint := suggestion(species, available):
            texts[at] += f" ({hint.strip()})"
    return ", ".join(texts) + (f" and {len(missing) - limit:,} more" if len(missing) > limit else "")


def ebird_names(species: Species) -> Species | None:
    """Its eBird code, scientific and English name, or None if it is no bird, unknown or ambiguous.

    They are the newest that go with its own code or English name, so a bird named before a split keeps its old code.
    """
    meant = _meaning(species)
    if len(meant.birds) != 1:
        return None
    entries = [entry for entry in bird_names.entries_of(meant.entries[0].bird) if entry.code]
    same_code = [entry for entry in entries if entry.code == plain(species.code)]
    same_name = [entry for entry in same_code or entries if plain(entry.english_name) in _other_names(species)]
    newest = (same_name or same_code or entries)[-1:]
    return next((Species(entry.code, entry.scientific_name, entry.english_name) for entry in newest), None)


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


def _with_synonyms(
    found: Sequence[int | None], wanted: Sequence[Species], available: Sequence[Species]
) -> list[int | None]:
    places = defaultdict(list)
    for at, species in enumerate(available):
        for bird in _meaning(species).birds:
            places[bird].append(at)

    def find(species: Species) -> int | None:
        candidates = sorted({at for bird in _meaning(species).birds for at in places[bird]})
        agreeing = [at for at in candidates if _confirms(species, available[at]) and _confirms(available[at], species)]
        return agreeing[0] if len({available[at] for at in agreeing}) == 1 else None

    return [find(species) if at is None else at for species, at in zip(wanted, found, strict=True)]


def _confirms(other: Species, species: Species) -> bool:
    """Whether `other` settles what `species` means, where a split has left that open."""
    meant = _meaning(species)
    if meant.certain:
        return True
    birds = _meaning(other).birds
    names = {plain(other.common_name)} if other.common_name else _other_names(other)
    return any(
        entry.bird in birds and names & {entry.code, plain(entry.english_name)} - {""} for entry in meant.entries
    )


@lru_cache(maxsize=2**15)
def _meaning(species: Species) -> Meaning:
    return bird_names.meaning(species.code, species.scientific_name, species.common_name)


def _other_names(species: Species) -> set[str]:
    return {plain(species.code), plain(species.common_name)}


def _all_names(species: Species) -> set[str]:
    names = {species.scientific_name, species.common_name} - {""}
    codes = {entry.code for entry in _meaning(species).entries}
    return (names | codes | ({species.code} if "_" not in species.code or not names else set())) - {""}


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in reversed(list(enumerate(names))) if name}
