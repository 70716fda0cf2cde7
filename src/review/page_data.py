"""What the page is told of a scan, as plain values, and the page itself. `open` and `report` share both."""

from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment

from ..common.species import is_species
from ..media.numpy_spectrogram import TOP_HZ
from ..scan.judging import Opinion, Outcome, Spot, overlap_step_s
from .detection_index import BELOW, SCORE_STEPS, STATES, UNHEARD, UNLIKELY, Axes, DetectionIndex, in_tables

MAX_PROBLEMS = 500
# In the order in which they build on each other. One of the two sources comes after the first.
SCRIPTS = (
    "elements", "state", "species", "charts", "player", "cards", "judging", "dialogs", "overview", "listening", "keys",
    "main",
)  # fmt: skip
SOURCES = {"served": ("served",), "sample": ("verdict_table", "outcomes", "sample")}
Json = dict[str, Any]


def render_page(source: str, data: Json, nonce: str = "") -> str:
    """One file, since a page that is opened from disk cannot load modules."""

    def part(name: str) -> str:
        return (files(__package__) / "page" / name).read_text("utf-8")

    scripts = [part(f"{name}.js") for name in (SCRIPTS[0], *SOURCES[source], *SCRIPTS[1:])]
    environment = Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.from_string(part("page.html"))
    return template.render(data=data, source=source, style=part("page.css"), scripts=scripts, nonce=nonce)


def facts(catalogue: DetectionIndex) -> Json:
    """What no verdict changes."""
    model = catalogue.model
    settings = catalogue.stored_settings
    scanned = [found.file for found in catalogue.found]
    problems = [(file.name, file.status, file.message) for file in scanned if file.status != "ok" or file.dead]
    zones = Counter(
        "no clock time" if found.began is None else str(found.began.tzinfo or "an unknown zone")
        for found in catalogue.found
        if found.file.seconds
    )
    likely = catalogue.likely_species()
    return {
        "title": Path(settings.root).name or settings.root,
        "model": {
            "name": model.name,
            "licence": model.terms,
            "window_s": model.window_s,
            "step_s": overlap_step_s(model),
        },
        "adapted_from": settings.model.name if settings.adapted else "",
        "threshold": catalogue.common_threshold,
        "finished": settings.finished,
        "files": len(scanned),
        "hours": sum(file.seconds for file in scanned) / 3600,
        "zones": dict(zones),
        "problems": problems[:MAX_PROBLEMS],
        "n_problems": len(problems),
        "top_khz": TOP_HZ // 1000,
        "names": [catalogue.names(column) for column in np.flatnonzero(catalogue.wanted & likely).tolist()],
        "unlikely_names": [catalogue.names(column) for column in np.flatnonzero(catalogue.wanted & ~likely).tolist()],
    }


def places(catalogue: DetectionIndex) -> Json:
    names = Axes(catalogue).names
    return names | {"day": [day.isoformat() for day in names["day"]]}


def tally(catalogue: DetectionIndex) -> Json:
    """Each species that has a detection or a verdict, the commonest first, with how far the listening has come."""
    columns = catalogue.columns
    verdicts = columns["verdict"]

    def count(rows: np.ndarray) -> np.ndarray:
        return np.bincount(columns["species"][rows], minlength=len(catalogue.judge.species))

    listed = in_tables(catalogue)
    counts = {
        "detections": count(listed),
        **{word: count(verdicts == state) for word, state in STATES.items()},
        "unlikely": count((columns["standing"] == UNLIKELY) & ~catalogue.ruled_out & (verdicts == UNHEARD)),
        "never": count(catalogue.ruled_out & (columns["standing"] != BELOW)),
    }
    counts["unheard"] = counts["detections"] - count(listed & (verdicts != UNHEARD))
    present = np.flatnonzero(sum(counts.values())).tolist()
    present.sort(key=lambda column: (-counts["detections"][column], -counts["unlikely"][column], column))
    species = [
        {
            "names": catalogue.names(column),
            "is_species": is_species(catalogue.judge.species[column]),
            "threshold": float(catalogue.thresholds[column]) if column < len(catalogue.thresholds) else None,
            **{name: int(each[column]) for name, each in counts.items()},
        }
        for column in present
    ]
    rules = [
        {"species": catalogue.names(column), "site": site}
        for site, columns in catalogue.rules.items()
        for column in columns
    ]
    return {"species": species, "rules": rules, "verdicts": catalogue.n_verdicts}


def card_of_row(catalogue: DetectionIndex, row: int) -> Json:
    cells = {name: int(column[row]) for name, column in catalogue.columns.items()}
    aside = {UNLIKELY: "unlikely here and now", BELOW: "under the threshold"}.get(cells["standing"], "")
    card = card_of(catalogue, cells["file"], (cells["window"], cells["species"]), cells["score"] / SCORE_STEPS)
    return card | {"remark": "ruled out here" if catalogue.ruled_out[row] else aside}


def card_of(catalogue: DetectionIndex, number: int, spot: Spot, score: float) -> Json:
    """A species in a window of the file with that number."""
    found = catalogue.found[number]
    window, column = spot
    start_s, end_s = catalogue.span(found.file, window)
    time = found.time_at(start_s)
    return {
        "file": found.file.name,
        "recording": found.file.content,
        "window": window,
        "start_s": start_s,
        "end_s": end_s,
        "species": catalogue.names(column),
        "score": score,
        "site": found.site,
        "time": time.isoformat(timespec="seconds") if time else "",
        "said": said_of(catalogue, catalogue.outcome(found.file, spot)),
    }


def said_of(catalogue: DetectionIndex, outcome: Outcome | None) -> Json | None:
    """Describe an outcome for a card, with each listener's opinion."""
    if outcome is None:
        return None
    return {
        "verdict": outcome.word,
        "corrected": catalogue.names(outcome.corrected[1]) if outcome.corrected else None,
        "opinions": [opinion_of(catalogue, opinion) for opinion in outcome.opinions],
    }


def opinion_of(catalogue: DetectionIndex, opinion: Opinion) -> Json:
    verdict = opinion.verdict
    return {
        "verdict": opinion.word,
        "corrected": catalogue.names(opinion.corrected[1]) if opinion.corrected else None,
        "instead_of": catalogue.names(opinion.instead_of[1]) if opinion.instead_of else None,
        "span": (verdict.start_s, verdict.end_s),
        "note": verdict.note,
        "who": verdict.who,
        "when": verdict.when,
        "overrules": verdict.overrules,
    }
