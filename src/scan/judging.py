"""What the verdicts on a window amount to. Every table, page and trainer asks `Judge.outcomes`.

The answer depends on the set of verdicts alone, and never on the order in which they arrived. A report, which runs
without Python, repeats the rules for a single window in `review/page/outcomes.js`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, floor
from typing import Literal

from ..common.species import Species, match
from .records import ScannedFile
from .settings import ScanModel
from .sites import Sites, anchors_of
from .verdicts import DECIDED, NeverHere, Verdict, listener

SAME_S = 2e-3
Spot = tuple[int, int]  # a window of a recording, and a species' column
ScoreOf = Callable[[Spot], float]

EVERYWHERE = ""


@dataclass(frozen=True, slots=True)
class Opinion:
    """What one listener's `verdict` says of one species in one window.

    Attributes:
        corrected: Where the true species is, if the verdict names one.
        instead_of: Where the rejected species is, if this is the true one.
        is_main: Whether this is the one window that stands for the verdict, of all that it reaches.
        is_partial: Whether a `wrong` holds too little of the window to remove it.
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
    """What the listeners' `opinions`, which are oldest first, amount to. `deciding` are those that give `word`."""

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
        """The seconds that were judged, which need not be a window's."""
        verdict = (self.deciding or self.opinions)[0].verdict
        return verdict.start_s, verdict.end_s

    @property
    def is_sought(self) -> bool:
        """Whether the clip was first heard for another reason than its score."""
        first = self.opinions[0]
        return first.verdict.sought or first.instead_of is not None


Outcomes = dict[Spot, Outcome]


class Judge:
    """Holds a scan's verdicts. `species` are the model's, and after them those that only a listener has named."""

    def __init__(self, model: ScanModel, verdicts: Iterable[Verdict] = ()) -> None:
        self.model = model
        self.species = list(model.species)
        self._columns: dict[Species, int] = {}
        self._history = defaultdict[str, list[Verdict]](list)
        self._latest: dict[str, list[Verdict]] = {}
        self.add(verdicts)

    def add(self, verdicts: Iterable[Verdict]) -> set[str]:
        """Take in more verdicts, and return the recordings that they are on."""
        verdicts = list(verdicts)
        self.columns([species for verdict in verdicts for species in (verdict.species, verdict.corrected) if species])
        for verdict in verdicts:
            self._history[verdict.content].append(verdict)
        changed = {verdict.content for verdict in verdicts}
        self._latest |= {content: self._latest_of(self._history[content]) for content in changed}
        return changed

    def columns(self, named: Sequence[Species]) -> list[int]:
        """Return each species' column. One that the model lacks is given a new column."""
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
        return self._history.get(content, [])

    def has_verdicts(self, file: ScannedFile) -> bool:
        return bool(self._latest.get(file.content))

    def outcomes(self, file: ScannedFile, score_of: ScoreOf) -> Outcomes:
        """Return the outcome of each species in each window of `file` that a verdict reaches."""
        by_listener = defaultdict[str, list[Verdict]](list)
        for verdict in self.latest(file.content):
            by_listener[listener(verdict.who)].append(verdict)
        by_spot = defaultdict[Spot, list[Opinion]](list)
        for verdicts in by_listener.values():
            for spot, opinion in self._opinions(verdicts, file, score_of).items():
                by_spot[spot].append(opinion)

        # A correction confirms its species only if the listeners agree on it, and holds only if that is confirmed.
        claimed = {spot: _outcome(opinions).corrected for spot, opinions in by_spot.items()}
        outcomes = {}
        for spot, opinions in sorted(by_spot.items()):
            if standing := [each for each in opinions if _is_agreed(each, spot, claimed)]:
                outcomes[spot] = _outcome(standing)
        for spot, outcome in outcomes.items():
            if outcome.corrected and (outcome.corrected not in outcomes or outcomes[outcome.corrected].word != "right"):
                outcomes[spot] = replace(outcome, corrected=None)
        return outcomes

    def _latest_of(self, history: Sequence[Verdict]) -> list[Verdict]:
        latest: dict[object, Verdict] = {}
        last_undated: dict[object, object] = {}
        for verdict in sorted(history, key=_order):
            clip = (verdict.start_s, verdict.end_s, self._columns[verdict.species], listener(verdict.who))
            if verdict.when == verdict.saved:  # saving a table again does not make its undated rows new
                said = (verdict.verdict, verdict.corrected, verdict.note)
                if last_undated.get(clip) == said:
                    continue
                last_undated[clip] = said
            earlier = latest.pop(clip, None)
            if verdict.verdict == "cleared":
                continue
            if earlier:  # second thoughts do not change how the clip was found, and a table need not repeat a note
                note = verdict.note or (earlier.note if verdict.saved else "")
                verdict = replace(verdict, sought=earlier.sought, note=note)
            latest[clip] = verdict
        return list(latest.values())

    def _opinions(self, verdicts: Sequence[Verdict], file: ScannedFile, score_of: ScoreOf) -> dict[Spot, Opinion]:
        """Lay one listener's verdicts, which are oldest first, over the windows."""
        ranked: dict[Spot, tuple[tuple[bool, ...], Opinion]] = {}
        for verdict in verdicts:
            for spot, opinion, is_exact in self._reach(verdict, file, score_of):
                # A bird that is in one part of a window is in the window.
                rank = (is_exact, verdict.verdict == "right", not opinion.is_partial)
                if spot not in ranked or rank >= ranked[spot][0]:
                    ranked[spot] = (rank, opinion)
        opinions = {spot: opinion for spot, (_, opinion) in ranked.items()}

        corrections = [(spot, opinion) for spot, opinion in opinions.items() if opinion.corrected]
        for spot, opinion in sorted(corrections, key=lambda pair: _order(pair[1].verdict), reverse=True):
            if opinions[spot] is not opinion or not opinion.corrected:
                continue  # a later correction names this species as the true one
            own = opinions.get(opinion.corrected)
            is_later = own is not None and _order(own.verdict) > _order(opinion.verdict)
            if own is None or (own.word != "right" and not is_later):
                opinions[opinion.corrected] = Opinion(replace(opinion.verdict, overrules=()), instead_of=spot)
            elif own.word != "right":
                opinions[spot] = replace(opinion, corrected=None)
            elif is_later:
                opinions[opinion.corrected] = replace(own, verdict=replace(own.verdict, sought=True))
        return opinions

    def _reach(self, verdict: Verdict, file: ScannedFile, score_of: ScoreOf) -> list[tuple[Spot, Opinion, bool]]:
        """List the spots that a verdict speaks of, each with whether it has exactly the verdict's seconds."""
        model = self.model
        first = max(floor((verdict.start_s - model.window_s) / model.step_s), 0)
        stop = min(ceil(verdict.end_s / model.step_s) + 1, file.windows)
        spans = {window: span_of(file, model, window) for window in range(first, stop)}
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

        def best_spot(species: Species) -> Spot:
            spots = [(window, self._columns[species]) for window in choices]
            return spots[0] if len(spots) == 1 else max(spots, key=lambda spot: (score_of(spot), spot))

        main = best_spot(verdict.species)
        corrected = best_spot(verdict.corrected) if verdict.corrected else None
        if corrected and corrected[1] == main[1]:
            corrected = None
        # In the scan where it was given, each overlapping window is judged by itself.
        spreads = verdict.verdict == "wrong" and inside and not (exact and verdict.step_s == model.step_s)
        is_partial = verdict.verdict == "wrong" and not inside
        return [
            (spot, Opinion(verdict, corrected, None, spot == main, is_partial), spot[0] in exact)
            for spot in ([(window, main[1]) for window in inside] if spreads else [main])
        ]


def span_of(file: ScannedFile, model: ScanModel, window: int) -> tuple[float, float]:
    """Return the seconds at which a window starts and ends."""
    start_s = round(window * model.step_s, 3)
    return start_s, round(min(start_s + model.window_s, file.seconds), 3)


def overlap_step_s(model: ScanModel) -> float:
    """Return the `step_s` of a verdict that is given in a scan with these windows."""
    return model.step_s if model.step_s < model.window_s - SAME_S else 0.0


def _order(verdict: Verdict) -> tuple[object, ...]:
    """Order verdicts by time, and those of one time by what they say. An edited table is saved after its original."""
    return verdict.when, verdict.saved, verdict.verdict, verdict.who, verdict.note, str(verdict.corrected)


def _is_agreed(opinion: Opinion, spot: Spot, claimed: Mapping[Spot, Spot | None]) -> bool:
    if opinion.instead_of is None:
        return True
    corrected = claimed[opinion.instead_of]
    return corrected is not None and corrected[1] == spot[1]


def _outcome(opinions: Iterable[Opinion]) -> Outcome:
    opinions = tuple(sorted(opinions, key=lambda opinion: _order(opinion.verdict)))
    overruled: set[str] = set()
    for opinion in reversed(opinions):
        if opinion.listener not in overruled and opinion.word in DECIDED:
            overruled |= set(map(listener, opinion.verdict.overrules)) - {opinion.listener}
    deciding = tuple(each for each in opinions if each.word in DECIDED and each.listener not in overruled)
    words = {opinion.word for opinion in deciding}
    corrections = [opinion.corrected for opinion in deciding if opinion.corrected]
    if len(words) > 1 or len({column for _, column in corrections}) > 1:
        return Outcome("disputed", opinions, deciding)
    if words == {"right"}:
        return Outcome("right", opinions, deciding)
    is_wrong = any(not opinion.is_partial for opinion in deciding)
    return Outcome("wrong" if is_wrong else "unsure", opinions, deciding, min(corrections, default=None))


# --- Rules that a species is never at a site. A rule follows the site's recordings, even if the site is renamed


def anchor_rule(rule: NeverHere, files: Iterable[ScannedFile], site_of: Sites) -> NeverHere:
    """Tie a rule to the recordings of its site. It gets no anchors if the scan has no such site."""
    if rule.site == EVERYWHERE:
        return rule
    places = [(site_of(file).name, file.name, file.content) for file in files if file.windows]
    return replace(rule, anchors=anchors_of(rule.site, places))


def rules_in_force(
    history: Sequence[NeverHere], judge: Judge, files: Iterable[ScannedFile], site_of: Sites
) -> dict[str, list[int]]:
    """Return the columns of the species that are ruled out at each site, by the name that it has now."""
    anchors = {content for rule in history for folder in rule.anchors for content in folder}
    sites = defaultdict[str, set[str]](set)
    folders = {}
    for file in files if anchors else ():
        if (folder := file.name.rpartition("/")[0]) not in folders:
            folders[folder] = site_of(file).name
        if file.content in anchors:
            sites[file.content].add(folders[folder])
    n_folders = Counter(folders.values())
    history = sorted(history, key=lambda rule: (rule.when, str(rule.active), rule.who))
    own: dict[tuple[str, int, str], bool | None] = {}
    for rule, column in zip(history, judge.columns([rule.species for rule in history]), strict=True):
        for site in _sites_of(rule, sites, n_folders):
            own.pop(key := (site, column, listener(rule.who)), None)
            own[key] = rule.active
    latest = {(site, column): active for (site, column, _), active in own.items() if active is not None}
    never = defaultdict(list)
    for site, column in sorted(key for key, active in latest.items() if active):
        never[site].append(column)
    return dict(never)


def _sites_of(rule: NeverHere, sites: Mapping[str, set[str]], n_folders: Mapping[str, int]) -> set[str]:
    """Find where the rule's folders have gone. `sites` has those of each anchor. Without any, go by the name.

    A site that was split keeps the rule in each part, but a few misfiled folders do not bring it to another site.
    """
    gone_to = Counter[str]()
    for folder in rule.anchors:
        if votes := Counter(site for content in folder for site in sites.get(content, ())):
            gone_to[max(votes, key=lambda site: (votes[site], site == rule.site, site))] += 1
    main = max(gone_to, key=lambda site: (gone_to[site], site == rule.site, site), default=rule.site)
    return {main, *(site for site in gone_to if 2 * gone_to[site] > n_folders[site])}
