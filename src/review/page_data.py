"""The listening page's HTML and the JSON data that it shows. The `open` and `report` commands share both."""

from collections import Counter, defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, Template

from ..common.species import is_species
from ..media.numpy_spectrogram import TOP_HZ
from ..scan.grading import STATUSES, Place
from ..scan.judging import Opinion, Outcome, Spot
from ..scan.windows import overlap_step_s
from .best_clips import has_targets
from .detection_index import BELOW, SCORE_STEPS, STATES, UNHEARD, UNLIKELY, Axes, DetectionIndex, in_tables
from .verification import grid

MAX_PROBLEMS = 500
# The scripts in dependency order. Those of one entry of SOURCES are inserted after the first.
SCRIPTS = (
    "elements", "state", "species", "charts", "player", "cards", "judging", "dialogs", "overview", "listening",
    "walk", "keys", "main",
)  # fmt: skip
SOURCES = {"served": ("served",), "sample": ("verdict_table", "outcomes", "sample")}
Json = dict[str, Any]


def template(name: str) -> Template:
    """Load an HTML template, which escapes every value that is put into it."""
    environment = Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_read_asset(name))


def render_page(source: str, data: Json, nonce: str = "") -> str:
    """Render the page as one HTML file with its scripts inline, as a page opened from disk cannot load modules."""
    scripts = [_read_asset(f"{name}.js") for name in (SCRIPTS[0], *SOURCES[source], *SCRIPTS[1:])]
    style = _read_asset("page.css")
    return template("page.html").render(data=data, source=source, style=style, scripts=scripts, nonce=nonce)


def _read_asset(name: str) -> str:
    return (files(__package__) / "page" / name).read_text("utf-8")


def scan_facts(index: DetectionIndex) -> Json:
    """Return the facts about the scan that no verdict changes, such as its model, hours and problem files."""
    model = index.model
    settings = index.stored_settings
    scanned = [result.file for result in index.results]
    problems = [(file.name, file.status, file.message) for file in scanned if file.status != "ok" or file.dead]
    zones = Counter(
        "no clock time" if result.began is None else str(result.began.tzinfo or "an unknown zone")
        for result in index.results
        if result.file.seconds
    )
    likely = index.likely_species()
    return {
        "title": Path(settings.root).name or settings.root,
        "model": {
            "name": model.title,
            "licence": model.terms,
            "window_s": model.window_s,
            "step_s": overlap_step_s(model),
        },
        "adapted_from": settings.model.title if settings.adapted else "",
        "threshold": index.common_threshold,
        "has_targets": has_targets(settings),
        "finished": settings.finished,
        "files": len(scanned),
        "hours": sum(file.seconds for file in scanned) / 3600,
        "zones": dict(zones),
        "problems": problems[:MAX_PROBLEMS],
        "n_problems": len(problems),
        "top_khz": TOP_HZ // 1000,
        "names": [index.names(column) for column in np.flatnonzero(index.wanted & likely).tolist()],
        "unlikely_names": [index.names(column) for column in np.flatnonzero(index.wanted & ~likely).tolist()],
    }


def axis_labels(index: DetectionIndex) -> Json:
    """Return the labels of the charts' site, day and hour axes."""
    names = Axes(index).names
    return names | {"day": [day.isoformat() for day in names["day"]]}


def tally(index: DetectionIndex) -> Json:
    """Count each species' detections and verdicts, commonest species first, and list the 'never here' rules."""
    columns = index.columns
    verdicts = columns["verdict"]

    def count(rows: np.ndarray) -> np.ndarray:
        return np.bincount(columns["species"][rows], minlength=len(index.judge.species))

    listed = in_tables(index)
    counts = {
        "detections": count(listed),
        **{word: count(verdicts == state) for word, state in STATES.items()},
        "unlikely": count((columns["standing"] == UNLIKELY) & ~index.ruled_out & (verdicts == UNHEARD)),
        "never": count(index.ruled_out & (columns["standing"] != BELOW)),
    }
    counts["unheard"] = counts["detections"] - count(listed & (verdicts != UNHEARD))
    present = np.flatnonzero(sum(counts.values())).tolist()
    present.sort(key=lambda column: (-counts["detections"][column], -counts["unlikely"][column], column))
    species = [
        {
            "names": index.names(column),
            "is_species": is_species(index.judge.species[column]),
            "threshold": float(index.thresholds[column]) if column < len(index.thresholds) else None,
            **{name: int(per_species[column]) for name, per_species in counts.items()},
        }
        for column in present
    ]
    rules = [
        {"species": index.names(column), "site": site} for site, columns in index.rules.items() for column in columns
    ]
    return {"species": species, "rules": rules, "verdicts": index.n_verdicts}


def grid_json(index: DetectionIndex) -> Json:
    """Return the grid of species by place. A cell is its place's number, status, detections and unheard clips."""
    places = sorted({Place(result.site, result.year) for result in index.results if result.file.windows})
    numbers = {place: number for number, place in enumerate(places)}
    by_species = defaultdict(list)
    for cell in grid(index):
        by_species[cell.column].append((numbers[cell.place], cell.grade.status, cell.detections, cell.unheard))
    rows = [{"names": index.names(column), "cells": sorted(cells)} for column, cells in by_species.items()]
    return {"places": places, "rows": rows, "statuses": list(STATUSES.items())}


def card_of_row(index: DetectionIndex, row: int) -> Json:
    """Return the page's card for a row of the index, with a remark if the row is not a regular detection."""
    values = {name: int(column[row]) for name, column in index.columns.items()}
    remark = {UNLIKELY: "unlikely here and now", BELOW: "under the threshold"}.get(values["standing"], "")
    card = card_of(index, values["file"], (values["window"], values["species"]), values["score"] / SCORE_STEPS)
    return card | {"remark": "ruled out here" if index.ruled_out[row] else remark}


def card_of(index: DetectionIndex, number: int, spot: Spot, score: float) -> Json:
    """Return the data of the page's card for one species in one window of the file with this number."""
    result = index.results[number]
    window, column = spot
    start_s, end_s = index.span(result.file, window)
    return {
        "file": result.file.name,
        "recording": result.file.content,
        "window": window,
        "start_s": start_s,
        "end_s": end_s,
        "species": index.names(column),
        "score": score,
        "site": result.site,
        "time": result.iso_time_at(start_s),
        "said": outcome_json(index, index.outcome(result.file, spot)),
    }


def outcome_json(index: DetectionIndex, outcome: Outcome | None) -> Json | None:
    """Describe a window's combined verdict for its card, with each listener's opinion."""
    if outcome is None:
        return None
    return {
        "verdict": outcome.word,
        "corrected": index.names(outcome.corrected[1]) if outcome.corrected else None,
        "opinions": [opinion_json(index, opinion) for opinion in outcome.opinions],
    }


def opinion_json(index: DetectionIndex, opinion: Opinion) -> Json:
    """Describe one listener's opinion for a card."""
    verdict = opinion.verdict
    return {
        "verdict": opinion.word,
        "corrected": index.names(opinion.corrected[1]) if opinion.corrected else None,
        "instead_of": index.names(opinion.instead_of[1]) if opinion.instead_of else None,
        "span": (verdict.start_s, verdict.end_s),
        "note": verdict.note,
        "who": verdict.who,
        "when": verdict.when,
        "overrules": verdict.overrules,
    }
