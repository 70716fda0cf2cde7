"""The record of how a scan's results were made: its settings as a list, and as a paragraph for a methods section."""

from collections import Counter
from collections.abc import Collection, Iterator
from importlib.metadata import version

import numpy as np

from ..errors import plural, some
from ..models.pretrained import PUBLISHED
from ..models.ranges import MIN_PROBABILITY
from .detections import Findings
from .grading import STATUSES
from .judging import EVERYWHERE

MAX_NAMED = 60
ESTIMATED_LENGTH = "its audio was not found, so its length is estimated from the detections in its folder"


def settings_of(findings: Findings, hidden: Collection[int] = ()) -> dict[str, str]:
    """Return what decided a scan's tables, by title. The species in the columns `hidden` are never named."""
    settings = findings.settings
    selection = settings.selection
    model = findings.model

    def named(columns: Collection[int]) -> str:
        return some((findings.name_of(column) for column in columns if column not in hidden), MAX_NAMED)

    def thresholds() -> Iterator[str]:
        for column in np.flatnonzero(findings.wanted & (findings.thresholds != findings.common_threshold)).tolist():
            if column not in hidden:
                value = findings.thresholds[column]
                yield f"{findings.name_of(column)} {'switched off' if value > 1 else f'{value:g}'}"

    windows = f"{model.window_s:g} s"
    windows += f", overlapping by {model.window_s - model.step_s:g} s" if model.step_s < model.window_s else ""
    windows += f", with scores smoothed over neighbours by {model.smoothing:g}" if model.smoothing else ""
    rules = (
        f"{names} at {'any site' if site == EVERYWHERE else site}"
        for site, columns in findings.rules.items()
        if (names := named(columns))
    )
    allowed = [column for column, species in enumerate(findings.own_species) if species.code in selection.allowed]
    facts = {
        "model": settings.model_title,
        "licence": licence_of(findings),
        "software": f"fieldmark {version('fieldmark')}" + ", from imported results" * settings.is_imported,
        "audio": _describe_audio(findings),
        "windows": windows,
        "channel": str(settings.channel or ""),
        "threshold": f"{findings.common_threshold:g}",
        "own thresholds": some(thresholds(), MAX_NAMED),
        "species list": named(np.flatnonzero(findings.wanted).tolist()) if selection.species is not None else "",
        "range filter": _describe_range_filter(findings),
        "always allowed": named(allowed),
        "ruled out": "; ".join(rules),
        "dates": f"{selection.first_day or 'the start'} to {selection.last_day or 'the end'}"
        * bool(selection.first_day or selection.last_day),
        "sites": ", ".join(selection.only_sites),
        "merging": "adjacent windows of a species count as one detection" * selection.merge,
        "verdicts": _describe_verdicts(findings, hidden),
    }
    return {title: text for title, text in facts.items() if text}


def methods_paragraph(findings: Findings, hidden: Collection[int] = ()) -> str:
    """Describe the method in prose that a report can take over."""
    facts = settings_of(findings, hidden)
    sentences = {
        "audio": "The recordings were {}.",
        "dates": "They were limited to the dates from {}.",
        "sites": "They were limited to these sites: {}.",
        "channel": "Only channel {} was used.",
        "model": "Species were identified automatically by {}",
        "licence": "(licence: {})",
        "software": "with {},",
        "windows": "in windows of {}.",
        "threshold": "A window counted as a detection from a score of {}; a score is not a probability.",
        "own thresholds": "These species had their own threshold: {}.",
        "merging": "In the counts, {}.",
        "species list": "Only these species were considered: {}.",
        "range filter": "The range filter was {}.",
        "always allowed": "These species were exempt from it: {}.",
        "ruled out": "A listener ruled out {}.",
        "verdicts": "Checked by ear: {}.",
    }
    statuses = " ".join(f"'{status.capitalize()}' means {meaning}." for status, meaning in STATUSES.items())
    return " ".join([*(text.format(facts[title]) for title, text in sentences.items() if title in facts), statuses])


def citations(findings: Findings) -> list[str]:
    """List the publications of the scan's model and its range model."""
    used = [findings.settings.model.title, findings.model.terms]
    used += [findings.range_filter.ranges.name] if findings.range_filter else []
    titles = {title: model.citation for model in PUBLISHED.values() for title in (model.title, *model.also_cited_for)}
    return list(dict.fromkeys(text for title, text in titles.items() if any(title in name for name in used)))


def licence_of(findings: Findings) -> str:
    published = (model.licence for model in PUBLISHED.values() if findings.settings.model.title.startswith(model.title))
    return next(published, "") or findings.model.terms or "not stated"


def methods_text(findings: Findings) -> str:
    """Return the settings, the paragraph and the citations, as `info` prints them and `methods.txt` holds them."""
    lines = [f"{title + ':':<16}{text}" for title, text in settings_of(findings).items()]
    return "\n\n".join(["\n".join(lines), methods_paragraph(findings), *citations(findings)]) + "\n"


def _describe_audio(findings: Findings) -> str:
    files = [file for file in findings.files if file.windows]
    sites = {findings.site_of(file).name for file in files}
    hours = sum(file.seconds for file in files) / 3600
    text = f"{hours:,.2f} hours in {plural(len(files), 'file')} from {plural(len(sites), 'site')}"
    if estimated := sum(ESTIMATED_LENGTH in file.message for file in files):
        text += f" (the length of {estimated:,} of the files is estimated)"
    return text


def _describe_range_filter(findings: Findings) -> str:
    if findings.range_filter is None:
        return "off"
    ranges = findings.range_filter.ranges
    return (
        f"{ranges.name} ({ranges.licence}), which set aside species with a probability under {MIN_PROBABILITY} "
        "at a recording's place and week"
    )


def _describe_verdicts(findings: Findings, hidden: Collection[int]) -> str:
    judged = (judged for judged in findings.judged_windows() if judged.column not in hidden and judged.outcome.is_main)
    words = Counter(window.outcome.word for window in judged)
    if not words:
        return "nothing"
    undecided = words["unsure"] + words["disputed"]
    return (
        f"{plural(words.total(), 'clip')}, of which {words['right']:,} right, {words['wrong']:,} wrong and removed, "
        f"and {undecided:,} undecided"
    )
