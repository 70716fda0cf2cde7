"""Combine listeners' verdicts into one outcome per window and species, and resolve the 'never here' rules.

Every table, page and trainer uses `Judge.outcomes`. The result depends only on the set of verdicts, never on the order
in which they arrived. Reports run without Python, so `review/page/outcomes.js` repeats the logic for one window.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..common.species import Species, match
from .records import ScannedFile
from .settings import ScanModel
from .sites import Sites, anchors_of
from .verdicts import DECIDED, NeverHere, Verdict, listener
from .windows import SAME_S, overlap_step_s, windows_near

Spot = tuple[int, int]  # a window of a recording, and a species' column
ScoreOf = Callable[[Spot], float]

EVERYWHERE = ""


@dataclass(frozen=True, slots=True)
class Opinion:
    """One listener's `verdict`, as it applies to one species in one window.

    Attributes:
        corrected: The spot of the true species, if the verdict names one.
        instead_of: The spot of the rejected species, if this opinion is on the true species of a correction.
        is_main: Whether this window represents the verdict, among all the windows that the verdict covers.
        is_partial: Whether a `wrong` verdict covers too little of the window to remove its detection.
    """

    verdict: Verdict
    corrected: Spot | None = None
    instead_of: Spot | None = None
    is_main: bool = True
    is_partial: bool = False

    @property
    def word(self) -> str:
        return "right" if self.instead_of else self.verdict.verdict

    @property
    def listener(self) -> str:
        return listener(self.verdict.who)


@dataclass(frozen=True, slots=True)
class Outcome:
    """The combined result of the listeners' `opinions`, oldest first. `deciding` has those that determine `word`."""

    word: Literal["right", "wrong", "unsure", "disputed"]
    opinions: tuple[Opinion, ...]
    deciding: tuple[Opinion, ...]
    corrected: Spot | None = None

    @property
    def is_decided(self) -> bool:
        return self.word in DECIDED

    @property
    def is_main(self) -> bool:
        return any(opinion.is_main for opinion in self.opinions)

    @property
    def span(self) -> tuple[float, float]:
        """The start and end of the judged clip in seconds, which need not match a window."""
        verdict = (self.deciding or self.opinions)[0].verdict
        return verdict.start_s, verdict.end_s

    @property
    def is_sought(self) -> bool:
        """Whether the clip was first reviewed for a reason other than its score."""
        first = self.opinions[0]
        return first.verdict.sought or first.instead_of is not None


Outcomes = dict[Spot, Outcome]


class Judge:
    """A scan's verdicts and their outcomes. `species` lists the model's, then those that only a listener named."""

    def __init__(self, model: ScanModel, verdicts: Iterable[Verdict] = ()) -> None:
        self.model = model
        self.species = list(model.species)
        self._columns: dict[Species, int] = {}
        self._history = defaultdict[str, list[Verdict]](list)
        self._latest: dict[str, list[Verdict]] = {}
        self.add(verdicts)

    def add(self, verdicts: Iterable[Verdict]) -> set[str]:
        """Add verdicts, and return the content digests of the recordings that they concern."""
        verdicts = list(verdicts)
        self.columns([species for verdict in verdicts for species in (verdict.species, verdict.corrected) if species])
        for verdict in verdicts:
            self._history[verdict.content].append(verdict)
        changed = {verdict.content for verdict in verdicts}
        self._latest |= {content: self._latest_of(self._history[content]) for content in changed}
        return changed

    def columns(self, named: Sequence[Species]) -> list[int]:
        """Return each species' column. A species that the model lacks is given a new column."""
        if new := sorted(set(named) - self._columns.keys(), key=repr):
            known = len(self.model.species)
            for species, column in zip(new, match(new, self.model.species), strict=True):
                if column is None:
                    (added,) = match([species], self.species[known:])
                    column = len(self.species) if added is None else known + added
                if column == len(self.species):
                    self.species.append(species)
                self._columns[species] = column
        return [self._columns[species] for species in named]

    def latest(self, content: str | None = None) -> list[Verdict]:
        """List each listener's latest verdict on each clip of one recording or of all, unless it was withdrawn."""
        if content is None:
            return [verdict for verdicts in self._latest.values() for verdict in verdicts]
        return self._latest.get(content, [])

    def history(self, content: str) -> list[Verdict]:
        """Return all verdicts on one recording, including replaced and withdrawn ones."""
        return self._history.get(content, [])

    def has_verdicts(self, file: ScannedFile) -> bool:
        return bool(self._latest.get(file.content))

    def outcomes(self, file: ScannedFile, score_of: ScoreOf) -> Outcomes:
        """Return the outcome of each species in each window of `file` that a verdict covers."""
        by_listener = defaultdict[str, list[Verdict]](list)
        for verdict in self.latest(file.content):
            by_listener[listener(verdict.who)].append(verdict)
        by_spot = defaultdict[Spot, list[Opinion]](list)
        for verdicts in by_listener.values():
            for spot, opinion in self._opinions(verdicts, file, score_of).items():
                by_spot[spot].append(opinion)

        # A correction confirms the true species only if listeners agree on it, and is dropped unless that is confirmed.
        claimed = {spot: _combine_opinions(opinions).corrected for spot, opinions in by_spot.items()}
        outcomes = {}
        for spot, opinions in sorted(by_spot.items()):
            if standing := [opinion for opinion in opinions if _is_agreed(opinion, spot, claimed)]:
                outcomes[spot] = _combine_opinions(standing)
        for spot, outcome in outcomes.items():
            if outcome.corrected and (outcome.corrected not in outcomes or outcomes[outcome.corrected].word != "right"):
                outcomes[spot] = replace(outcome, corrected=None)
        return outcomes

    def _latest_of(self, history: Sequence[Verdict]) -> list[Verdict]:
        """Reduce a recording's verdicts to each listener's latest on each clip, without the withdrawn ones."""
        latest: dict[object, Verdict] = {}
        last_undated: dict[object, object] = {}
        for verdict in sorted(history, key=_sort_key):
            clip = (verdict.start_s, verdict.end_s, self._columns[verdict.species], listener(verdict.who))
            if verdict.when == verdict.saved:  # an undated row is not a new verdict each time its table is saved
                answer = (verdict.verdict, verdict.corrected, verdict.note)
                if last_undated.get(clip) == answer:
                    continue
                last_undated[clip] = answer
            earlier = latest.pop(clip, None)
            if verdict.verdict == "cleared":
                continue
            if earlier:  # a revised verdict keeps `sought`, and one from a table keeps the note if it has none
                note = verdict.note or (earlier.note if verdict.saved else "")
                verdict = replace(verdict, sought=earlier.sought, note=note)
            latest[clip] = verdict
        return list(latest.values())

    def _opinions(self, verdicts: Sequence[Verdict], file: ScannedFile, score_of: ScoreOf) -> dict[Spot, Opinion]:
        """Map one listener's verdicts, given oldest first, to one opinion for each spot that they cover."""
        ranked: dict[Spot, tuple[tuple[bool, ...], Opinion]] = {}
        for verdict in verdicts:
            for spot, opinion, is_exact in self._spots_of(verdict, file, score_of):
                # A bird that is in one part of a window is in the window.
                rank = (is_exact, verdict.verdict == "right", not opinion.is_partial)
                if spot not in ranked or rank >= ranked[spot][0]:
                    ranked[spot] = (rank, opinion)
        opinions = {spot: opinion for spot, (_, opinion) in ranked.items()}

        corrections = [(spot, opinion) for spot, opinion in opinions.items() if opinion.corrected]
        for spot, opinion in sorted(corrections, key=lambda pair: _sort_key(pair[1].verdict), reverse=True):
            if opinions[spot] is not opinion or not opinion.corrected:
                continue  # a later correction names this species as the true one
            existing = opinions.get(opinion.corrected)
            is_later = existing is not None and _sort_key(existing.verdict) > _sort_key(opinion.verdict)
            if existing is None or (existing.word != "right" and not is_later):
                opinions[opinion.corrected] = Opinion(replace(opinion.verdict, overrules=()), instead_of=spot)
            elif existing.word != "right":
                opinions[spot] = replace(opinion, corrected=None)
            elif is_later:
                opinions[opinion.corrected] = replace(existing, verdict=replace(existing.verdict, sought=True))
        return opinions

    def _spots_of(self, verdict: Verdict, file: ScannedFile, score_of: ScoreOf) -> list[tuple[Spot, Opinion, bool]]:
        """List (spot, opinion, whether the window equals the judged clip) for each spot that a verdict covers."""
        model = self.model
        spans = windows_near(file, model, verdict.start_s, verdict.end_s)
        exact = [
            window
            for window, (start_s, end_s) in spans.items()
            if abs(start_s - verdict.start_s) < SAME_S and abs(end_s - verdict.end_s) < SAME_S
        ]
        inside = [window for window, span in spans.items() if verdict.start_s < sum(span) / 2 < verdict.end_s]
        middle_s = (verdict.start_s + verdict.end_s) / 2
        around = [window for window, (start_s, end_s) in spans.items() if start_s <= middle_s < end_s]
        if not (choices := exact or inside or around):
            return []

        def highest_scoring_spot(species: Species) -> Spot:
            spots = [(window, self._columns[species]) for window in choices]
            return spots[0] if len(spots) == 1 else max(spots, key=lambda spot: (score_of(spot), spot))

        main = highest_scoring_spot(verdict.species)
        corrected = highest_scoring_spot(verdict.corrected) if verdict.corrected else None
        if corrected and corrected[1] == main[1]:
            corrected = None
        # In the scan where a verdict was given, it does not spread to overlapping windows.
        spreads = verdict.verdict == "wrong" and inside and not (exact and verdict.step_s == overlap_step_s(model))
        is_partial = verdict.verdict == "wrong" and not inside
        return [
            (spot, Opinion(verdict, corrected, None, spot == main, is_partial), spot[0] in exact)
            for spot in ([(window, main[1]) for window in inside] if spreads else [main])
        ]


def _sort_key(verdict: Verdict) -> tuple[object, ...]:
    """Return a key that sorts verdicts by time, then by content. An edited table sorts after its original."""
    return verdict.when, verdict.saved, verdict.verdict, verdict.who, verdict.note, str(verdict.corrected)


def _is_agreed(opinion: Opinion, spot: Spot, claimed: Mapping[Spot, Spot | None]) -> bool:
    """Check that an opinion is either direct, or comes from a correction on which the listeners agree."""
    if opinion.instead_of is None:
        return True
    corrected = claimed[opinion.instead_of]
    return corrected is not None and corrected[1] == spot[1]


def _combine_opinions(opinions: Iterable[Opinion]) -> Outcome:
    """Combine the opinions on one spot. It is disputed if listeners who were not overruled disagree."""
    opinions = tuple(sorted(opinions, key=lambda opinion: _sort_key(opinion.verdict)))
    overruled: set[str] = set()
    for opinion in reversed(opinions):
        if opinion.listener not in overruled and opinion.word in DECIDED:
            overruled |= set(map(listener, opinion.verdict.overrules)) - {opinion.listener}
    deciding = tuple(opinion for opinion in opinions if opinion.word in DECIDED and opinion.listener not in overruled)
    words = {opinion.word for opinion in deciding}
    corrections = [opinion.corrected for opinion in deciding if opinion.corrected]
    if len(words) > 1 or len({column for _, column in corrections}) > 1:
        return Outcome("disputed", opinions, deciding)
    if words == {"right"}:
        return Outcome("right", opinions, deciding)
    is_wrong = any(not opinion.is_partial for opinion in deciding)
    return Outcome("wrong" if is_wrong else "unsure", opinions, deciding, min(corrections, default=None))


# --- 'Never here' rules. A rule is tied to its site's recordings, so it survives a renaming of the site


def anchor_rule(rule: NeverHere, files: Iterable[ScannedFile], site_of: Sites) -> NeverHere:
    """Tie a rule to the recordings of its site. It gets no anchors if the scan has no such site."""
    if rule.site == EVERYWHERE:
        return rule
    places = [(site_of(file).name, file.name, file.content) for file in files if file.windows]
    return replace(rule, anchors=anchors_of(rule.site, places))


def rules_in_force(
    history: Sequence[NeverHere], judge: Judge, files: Iterable[ScannedFile], site_of: Sites
) -> dict[str, list[int]]:
    """Return the columns of the species that are ruled out at each site, keyed by the site's current name."""
    anchors = {content for rule in history for folder in rule.anchors for content in folder}
    sites = defaultdict[str, set[str]](set)
    folders = set()
    for file in files if anchors else ():
        folders.add((site := site_of(file).name, file.name.rpartition("/")[0]))
        if file.content in anchors:
            sites[file.content].add(site)
    n_folders = Counter(site for site, _ in folders)
    history = sorted(history, key=lambda rule: (rule.when, str(rule.active), rule.who))
    by_listener: dict[tuple[str, int, str], bool | None] = {}
    for rule, column in zip(history, judge.columns([rule.species for rule in history]), strict=True):
        for site in _sites_of(rule, sites, n_folders):
            by_listener.pop(key := (site, column, listener(rule.who)), None)
            by_listener[key] = rule.active
    latest = {(site, column): active for (site, column, _), active in by_listener.items() if active is not None}
    never = defaultdict(list)
    for site, column in sorted(key for key, active in latest.items() if active):
        never[site].append(column)
    return dict(never)


def _sites_of(rule: NeverHere, sites: Mapping[str, set[str]], n_folders: Mapping[str, int]) -> set[str]:
    """Return the current sites of a rule's folders, or its own site if no anchor is found.

    `sites` maps each anchor to its sites. Every part of a split site keeps the rule, but a few misfiled folders do not
    carry it to another site.
    """
    gone_to = Counter[str]()
    for folder in rule.anchors:
        if votes := Counter(site for content in folder for site in sites.get(content, ())):
            gone_to[max(votes, key=lambda site: (votes[site], site == rule.site, site))] += 1
    main = max(gone_to, key=lambda site: (gone_to[site], site == rule.site, site), default=rule.site)
    return {main, *(site for site in gone_to if 2 * gone_to[site] > n_folders[site])}
