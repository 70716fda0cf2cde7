"""What the page is told of a scan, as plain values, and the page itself. `open` and `report` share both."""

from collections import Counter
from dataclasses import astuple
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment

from ..common.sound_types import is_species
from ..media.sonogram import TOP_HZ
from .catalogue import BELOW, RIGHT, SCORE_STEPS, UNHEARD, UNLIKELY, UNSURE, WRONG, Catalogue, Spot
from .filters import Axes, in_tables

MAX_PROBLEMS = 500
# In the order in which they build on each other. One of the two sources comes after the first.
SCRIPTS = (
    "elements", "state", "species", "charts", "player", "cards", "judging", "dialogs", "overview", "listening", "keys",
    "main",
)  # fmt: skip
SOURCES = {"served": ("served",), "sample": ("verdict_table", "sample")}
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


def facts(catalogue: Catalogue) -> Json:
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
    return {
        "title": Path(settings.root).name or settings.root,
        "model": {"name": model.name, "licence": model.terms, "window_s": model.window_s},
        "adapted_from": settings.model.name if settings.adapted else "",
        "threshold": catalogue.common_threshold,
        "finished": settings.finished,
        "files": len(scanned),
        "hours": sum(file.seconds for file in scanned) / 3600,
        "zones": dict(zones),
        "problems": problems[:MAX_PROBLEMS],
        "n_problems": len(problems),
        "top_khz": TOP_HZ // 1000,
        "names": [astuple(each) for each, wanted in zip(catalogue.species, catalogue.wanted, strict=False) if wanted],
    }


def places(catalogue: Catalogue) -> Json:
    names = Axes(catalogue).names
    return names | {"day": [day.isoformat() for day in names["day"]]}


def tally(catalogue: Catalogue) -> Json:
    """Each species that has a detection or a verdict, the commonest first, with how far the listening has come."""
    columns = catalogue.columns
    verdicts = columns["verdict"]

    def count(rows: np.ndarray) -> np.ndarray:
        return np.bincount(columns["species"][rows], minlength=len(catalogue.species))

    listed = in_tables(catalogue)
    counts = {
        "detections": count(listed),
        "right": count(verdicts == RIGHT),
        "wrong": count(verdicts == WRONG),
        "unsure": count(verdicts == UNSURE),
        "unlikely": count((columns["standing"] == UNLIKELY) & ~catalogue.ruled_out & (verdicts == UNHEARD)),
        "never": count(catalogue.ruled_out & (columns["standing"] != BELOW)),
    }
    counts["unheard"] = counts["detections"] - count(listed & (verdicts != UNHEARD))
    present = np.flatnonzero(sum(counts.values())).tolist()
    present.sort(key=lambda column: (-counts["detections"][column], -counts["unlikely"][column], column))
    species = [
        {
            "names": astuple(catalogue.species[column]),
            "is_species": is_species(catalogue.own_names(column)),
            "threshold": float(catalogue.thresholds[column]) if column < len(catalogue.thresholds) else None,
            **{name: int(each[column]) for name, each in counts.items()},
        }
        for column in present
    ]
    rules = [
        {"species": astuple(catalogue.species[catalogue.column_of(rule.species)]), "site": rule.site}
        for rule in catalogue.rules
    ]
    return {"species": species, "rules": rules, "verdicts": catalogue.n_verdicts}


def card_of_row(catalogue: Catalogue, row: int) -> Json:
    cells = {name: int(column[row]) for name, column in catalogue.columns.items()}
    aside = {UNLIKELY: "unlikely here and now", BELOW: "under the threshold"}.get(cells["standing"], "")
    card = card_of(catalogue, cells["file"], (cells["window"], cells["species"]), cells["score"] / SCORE_STEPS)
    return card | {"remark": "ruled out here" if catalogue.ruled_out[row] else aside}


def card_of(catalogue: Catalogue, number: int, spot: Spot, score: float) -> Json:
    """A species in a window of the file with that number."""
    found = catalogue.found[number]
    window, column = spot
    start_s, end_s = catalogue.span(found.file, window)
    time = found.time_at(start_s)
    card: Json = {
        "file": found.file.name,
        "recording": found.file.content,
        "window": window,
        "start_s": start_s,
        "end_s": end_s,
        "species": astuple(catalogue.species[column]),
        "score": score,
        "site": found.site,
        "time": time.isoformat(timespec="seconds") if time else "",
        "said": None,
    }
    if mark := catalogue.mark(found.file, spot):
        verdict = mark.verdict
        corrected = None if mark.is_correction else verdict.corrected
        card["said"] = {
            "verdict": mark.word,
            "corrected": astuple(catalogue.species[catalogue.column_of(corrected)]) if corrected else None,
            "instead_of": astuple(verdict.species) if mark.is_correction else None,
            "note": verdict.note,
            "who": verdict.who,
            "when": verdict.when,
        }
    return card
