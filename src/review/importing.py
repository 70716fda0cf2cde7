"""Bring verdicts into a scan, from tables or from another scan of the same audio."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, described_misses, match, union
from ..errors import UserError, some
from ..scan.findings import Sites
from ..scan.records import UNHASHED, ScannedFile
from ..scan.store import ScanStore, open_store
from ..scan.verdicts import NeverHere, Verdict
from .verdict_table import Given, read_verdicts

Claim = tuple[str, float, float, Species]


@dataclass(frozen=True)
class Imported:
    """`verdicts` and `rules` are what the scan lacked. `current` are all verdicts in force once it has them."""

    verdicts: list[Verdict]
    rules: list[NeverHere]
    current: list[Verdict]


def gather(store: ScanStore, sources: Sequence[Path]) -> Imported:
    """Nothing is stored yet. A source is a table of verdicts, or a scan."""
    read = [each for source in sources for each in (_of_scan(source) if source.is_dir() else read_verdicts(source))]
    given = [each for each in read if isinstance(each, Given)]
    history = store.verdicts.history()
    names = _Names(store.read_settings().shown.species, history, read)
    verdicts = [each for each in map(names.respelt, _placed(given, store)) if each]
    rules = [
        replace(each, species=species)
        for each in read
        if isinstance(each, NeverHere) and (species := names.of(each.species))
    ]
    names.warn_of_unknown()
    if sources and not verdicts and not rules:
        raise UserError(f"{some(sources)} holds no verdict on a file and species of the scan in {store.folder}.")

    latest = {_claim(each): each for each in map(names.respelt, history) if each}
    fresh = _news(_agreed(verdicts, store), latest)
    latest |= {_claim(each): each for each in fresh}
    current = [each for each in latest.values() if each.verdict != "cleared"]
    return Imported(fresh, list(_new_rules(rules, store, names)), current)


def _of_scan(folder: Path) -> Iterator[Given | NeverHere]:
    with open_store(folder) as other:
        names = {file.content: file.name for file in other.files()}
        yield from (Given(names[each.content], each) for each in other.verdicts.current() if each.content in names)
        yield from other.verdicts.rules()


class _Names:
    """One spelling for each species, the model's if it has one.

    A species that the model lacks is taken on trust if it comes with a name. A bare code may be a slip.
    """

    def __init__(self, known: Sequence[Species], history: Sequence[Verdict], read: Sequence[Given | NeverHere]) -> None:
        stored = _species_of(history)
        given = _species_of(each.verdict for each in read if isinstance(each, Given))
        given += [each.species for each in read if isinstance(each, NeverHere)]
        named = list(dict.fromkeys(stored + given))
        trusted = {*stored, *(each for each in given if each.scientific_name or each.common_name)}
        others = [each for each, at in zip(named, match(named, known), strict=True) if at is None and each in trusted]
        self._known = (*known, *union([each] for each in others))
        self._columns = dict(zip(named, match(named, self._known), strict=True))

    def of(self, species: Species) -> Species | None:
        column = self._columns[species] if species in self._columns else match([species], self._known)[0]
        return None if column is None else self._known[column]

    def respelt(self, verdict: Verdict) -> Verdict | None:
        species = self.of(verdict.species)
        corrected = self.of(verdict.corrected) if verdict.corrected else None
        return replace(verdict, species=species, corrected=corrected) if species else None

    def warn_of_unknown(self) -> None:
        if unknown := [species for species, column in self._columns.items() if column is None]:
            log.warning(
                f"not in this scan's model, so left out of the verdicts: {described_misses(unknown, self._known)}. "
                "To add such a species, give its scientific or common name too."
            )


def _species_of(verdicts: Iterable[Verdict]) -> list[Species]:
    return list(dict.fromkeys(species for each in verdicts for species in (each.species, each.corrected) if species))


def _placed(given: Sequence[Given], store: ScanStore) -> Iterator[Verdict]:
    """With the identity of their recording in this scan."""
    files = _Files(store)
    unknown = set()
    for each in given:
        file = files.find(each.file, each.verdict.content)
        if file is None:
            unknown.add(each.file)
        elif not 0 <= each.verdict.start_s < file.seconds:
            unknown.add(f"{each.verdict.start_s:g} s of {each.file}")
        else:
            yield replace(each.verdict, content=file.content)
    if unknown:
        log.warning(f"not in this scan, so their verdicts are left out: {some(sorted(unknown))}")


class _Files:
    def __init__(self, store: ScanStore) -> None:
        self._store = store
        files = [file for file in store.files() if file.content]
        self._by_content = {file.content: file for file in files}
        self._by_name = {file.name: file for file in files}
        self._by_last_part = defaultdict[str, list[ScannedFile]](list)
        for file in files:
            self._by_last_part[file.name.rpartition("/")[2]].append(file)

    def find(self, name: str, content: str) -> ScannedFile | None:
        """By its audio if that is known, since another recording may have taken its name."""
        if content in self._by_content:
            return self._by_content[content]
        file = self._by_name.get(name) or self._store.find(name) or self._under_another_root(name.replace("\\", "/"))
        if file and content and file.is_hashed and not content.startswith(UNHASHED) and content != file.content:
            return None
        return file

    def _under_another_root(self, name: str) -> ScannedFile | None:
        """A file's name grows or shrinks when a folder above or below is scanned. Only a single match is trusted."""
        others = self._by_last_part.get(name.rpartition("/")[2], [])
        matches = [file for file in others if f"/{file.name}".endswith(f"/{name}") or name.endswith(f"/{file.name}")]
        return matches[0] if len(matches) == 1 else None


def _claim(verdict: Verdict) -> Claim:
    return verdict.content, verdict.start_s, verdict.end_s, verdict.species


def _agreed(verdicts: Iterable[Verdict], store: ScanStore) -> list[Verdict]:
    """One on each claim. A listener may change their mind, but where two contradict each other, neither counts."""
    by_claim = defaultdict[Claim, list[Verdict]](list)
    for each in verdicts:
        by_claim[_claim(each)].append(each)
    agreed = []
    disputed = []
    for own in by_claim.values():
        last_words = {each.who or number: each for number, each in enumerate(sorted(own, key=lambda each: each.when))}
        decided = [each for each in last_words.values() if each.verdict in ("right", "wrong")]
        if len({each.verdict for each in decided}) > 1:
            disputed.append(own[0])
        else:
            agreed.append(max(decided or last_words.values(), key=lambda each: (bool(each.corrected), each.when)))
    if disputed:
        names = {file.content: file.name for file in store.files()}
        named = (f"{each.species} at {each.start_s:g} s of {names.get(each.content, '?')}" for each in disputed)
        log.warning(f"marked both right and wrong, and left out: {some(sorted(named), 4)}")
    return agreed


def _news(verdicts: Iterable[Verdict], latest: dict[Claim, Verdict]) -> list[Verdict]:
    """So a table can be given again, and never undoes what was said after it."""
    fresh = []
    outdated = 0
    for each in verdicts:
        stored = latest.get(_claim(each))
        if stored is None:
            fresh.append(each)
        elif not _adds_to(each, stored):
            continue
        elif each.when >= stored.when:
            fresh.append(each)
        else:
            outdated += 1
    if outdated:
        log.warning(f"the scan holds a later verdict on {outdated:,} of these clips, and keeps that.")
    return fresh


def _adds_to(verdict: Verdict, stored: Verdict) -> bool:
    return (
        verdict.verdict != stored.verdict
        or verdict.corrected not in (None, stored.corrected)
        or verdict.note not in ("", stored.note)
    )


def _new_rules(rules: Sequence[NeverHere], store: ScanStore, names: _Names) -> Iterator[NeverHere]:
    if not rules:
        return
    site_of = Sites(store.read_settings().sites)
    sites = {"", *(site_of(file).name for file in store.files())}
    if unknown := {rule.site for rule in rules} - sites:
        log.warning(f"no site of this scan, so what is never there is left out: {some(sorted(unknown))}")
    latest = {(names.of(rule.species), rule.site): rule for rule in store.verdicts.rule_history()}
    for key, rule in {(rule.species, rule.site): rule for rule in sorted(rules, key=lambda rule: rule.when)}.items():
        stored = latest.get(key)
        is_news = rule.active != stored.active and rule.when >= stored.when if stored else rule.active
        if is_news and rule.site in sites:
            yield rule
