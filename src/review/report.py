"""The `report` job: a page that shows a scan, and lets a listener judge a sample of it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment
from matplotlib.image import imsave

from ..common.file_search import RESULT_MARK
from ..common.logging import log, progress
from ..common.storage import digest, replacing_folder, write_text
from ..errors import UserError, some
from ..media.audio import UnreadableAudio
from ..media.clips import write_clip
from ..media.sonogram import RANGE_DB, TOP_HZ, sonogram
from ..scan.findings import Findings
from ..scan.occupancy import without_gaps
from ..scan.options import check_min_score
from ..scan.store import open_store
from ..scan.tables import warn_if_unfinished
from .excerpts import RATE_HZ, excerpts
from .tally import Sampled, Tally
from .verdicts import VERDICTS_FORMAT

FOLDER = "report"
PAGE = "index.html"
CLIPS = "clips"


def write_report(scan: Path | str, *, per_species: int = 20, min_score: float | None = None) -> Path:
    """Write `scan`/report, by the options of the scan's latest tables. Returns the page."""
    folder = Path(scan) / FOLDER
    check_min_score(min_score)
    with open_store(Path(scan), exclusive=True) as store:
        if folder.exists() and not (folder / RESULT_MARK).exists():
            raise UserError(f"{folder} is no report of ours. Move it away.")
        settings = store.read_settings()
        warn_if_unfinished(store, settings)
        selection = replace(settings.selection, merge=False)  # a verdict is about one window
        if min_score:
            selection = replace(selection, min_score=min_score, thresholds={})
        findings = Findings(store, replace(settings, selection=selection))
        tally = Tally(findings, per_species)
        for found in progress(findings, what="Counting", unit="file"):
            tally.add(found)
        sample = tally.sample()
        with replacing_folder(
            folder, (RESULT_MARK, PAGE, re.compile(rf"{CLIPS}/\d+\.(mp3|jpg)")), manifest=PAGE
        ) as draft:
            (draft / RESULT_MARK).touch()
            clips = _write_clips(findings, sample, draft / CLIPS)
            page = Environment(autoescape=True).from_string(_part("html"))
            data = _page_data(findings, tally, sample, clips)
            write_text(draft / PAGE, page.render(data=data, style=_part("css"), script=_part("js")))
    log.info(f"Wrote {len(clips):,} clips of {len(sample):,} species. Open {(folder / PAGE).absolute().as_uri()}")
    return folder / PAGE


def _part(kind: str) -> str:
    return (files(__package__) / "page" / f"report.{kind}").read_text("utf-8")


def _write_clips(
    findings: Findings, sample: Mapping[int, Sequence[Sampled]], folder: Path
) -> dict[tuple[str, float], int]:
    """Returns each clip's number by its file and start."""
    wanted = defaultdict(set)
    numbers = dict[tuple[str, float], int]()
    lost = []
    for each in (each for chosen in sample.values() for each in chosen):
        wanted[each.file].add(each.start_s)
    folder.mkdir()
    for name in progress(sorted(wanted), what="Cutting clips", unit="file"):
        try:
            file = findings.store.find(name)
            cut = excerpts(file, wanted[name], findings.model.window_s, findings.settings.channel) if file else {}
        except UnreadableAudio:
            lost.append(name)
            continue
        for start_s, samples in cut.items():
            number = numbers[name, start_s] = len(numbers)
            write_clip(folder / f"{number}.mp3", samples, RATE_HZ)
            imsave(folder / f"{number}.jpg", sonogram(samples, RATE_HZ)[0], 0, RANGE_DB, "magma", origin="lower")
    if lost:
        log.warning(
            f"moved or changed since the scan, so without clips: {some(lost, 4)}. Scan them where they are now."
        )
    return numbers


def _page_data(
    findings: Findings, tally: Tally, sample: Mapping[int, Sequence[Sampled]], clips: Mapping[tuple[str, float], int]
) -> dict[str, Any]:
    axes = tally.axes
    model = findings.model
    places = {
        "hour": [f"{hour:02d}" for hour in range(24)],
        "day": [day.isoformat() for day in without_gaps(map(date.fromisoformat, axes["day"].seconds))],
        "site": sorted(axes["site"].seconds),
    }
    species = [
        {
            **asdict(findings.species[column]),
            "total": counts.total(),
            "best": float(tally.best[column]),
            "threshold": float(findings.thresholds[column]),
            "counts": {name: list(axis.counts[column].items()) for name, axis in axes.items()},
            "sample": [
                asdict(each) | {"clip": clips.get((each.file, each.start_s))} for each in sample.get(column, ())
            ],
        }
        for column, counts in sorted(axes["site"].counts.items(), key=lambda pair: (-pair[1].total(), pair[0]))
    ]
    return {
        "format_version": VERDICTS_FORMAT.version,
        "id": digest(findings.settings.root, str(findings.store.folder.resolve())),
        "title": Path(findings.settings.root).name,
        "model": {"name": model.name, "terms": model.terms, "window_s": model.window_s},
        "threshold": findings.common_threshold,
        "finished": findings.settings.finished,
        "hours": sum(axes["site"].seconds.values()) / 3600,
        "statuses": dict(tally.statuses),
        "zones": dict(tally.zones),
        "problems": tally.problems,
        "top_khz": TOP_HZ // 1000,
        "axes": {name: [(place, axes[name].seconds.get(place, 0) / 3600) for place in places[name]] for name in axes},
        "species": species,
    }
