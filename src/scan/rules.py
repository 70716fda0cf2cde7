"""The rules that a species is never at a site. A rule follows the site's recordings, whatever the site is called."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .judging import Judge
from .records import ScannedFile
from .sites import Sites, anchors_of
from .verdicts import NeverHere, listener

EVERYWHERE = ""


def anchored(rule: NeverHere, files: Iterable[ScannedFile], site_of: Sites) -> NeverHere:
    """Tie a rule to the recordings of its site. It gets no anchors if the scan has no such site."""
    if rule.site == EVERYWHERE:
        return rule
    places = [(site_of(file).name, file.name, file.content) for file in files if file.windows]
    return replace(rule, anchors=anchors_of(rule.site, places))


def in_force(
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
