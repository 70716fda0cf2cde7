"""The report for a client: one HTML file with a survey's effort, graded list, clips, plots and methods."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from ..common.logging import log
from ..common.storage import fingerprint, is_unedited, read_file_list, replacing, set_aside, write_file_list
from ..errors import plural
from ..media.clips import write_clip
from ..media.numpy_spectrogram import TOP_HZ
from ..scan.detections import Findings
from ..scan.grading import STATUSES, Place, Record, iso_time, species_list
from ..scan.methods import citations, methods_paragraph, settings_of
from ..scan.outputs.databases import Publication
from ..scan.store import open_store
from ..scan.tables import warn_if_unfinished
from .best_clips import Candidate, Group, cut_in_rounds, top_candidates
from .clip_cutter import RATE_HZ, ClipCutter, spectrogram_jpeg
from .page_data import Json, template

REPORT = "client_report.html"
MAX_CLIPS = 300  # about 12 MB, which an email still takes
SPARES = 4  # candidates for each record, to replace clips with speech
PLOT_DPI = 110
MAX_GAPS = 4


@dataclass
class Effort:
    """What a site recorded in one year."""

    files: int = 0
    failed: int = 0
    days: set[date] = field(default_factory=set)
    position: str = ""

    def gaps(self) -> list[tuple[date, date]]:
        """List the first and last day of each run of days without a live recording, longest first."""
        day = timedelta(1)
        gaps = [(before + day, after - day) for before, after in pairwise(sorted(self.days)) if after - before > day]
        return sorted(gaps, key=lambda gap: gap[0] - gap[1])


def write_client_report(scan: Path | str, *, keep_speech: bool = False) -> Path:
    """Write `client_report.html` into a scan's folder, using the options of its latest tables.

    Args:
        scan: The folder that `scan` wrote.
        keep_speech: Also use clips that hold speech.

    Returns:
        The path of the report.

    Example:
        import fieldmark

        print(fieldmark.write_client_report("season"))
    """
    path = Path(scan, REPORT)
    with open_store(Path(scan)) as store:
        settings = store.read_settings()
        warn_if_unfinished(store, settings)
        report = _Report(Findings(store, settings), ClipCutter(settings, keep_speech=keep_speech))
        with replacing(path) as draft:
            template("client.html").stream(report.contents()).dump(str(draft), "utf-8", "replace")
            if path.exists() and not is_unedited(path.parent, REPORT):
                set_aside(path, "was edited")
    write_file_list(path.parent, read_file_list(path.parent) | {REPORT: fingerprint([path])})
    if lost := report.cutter.lost:
        log.warning(
            f"{plural(len(lost), 'recording')} cannot be found, so some records have no clip. Plug the drive in."
        )
    report.cutter.log_withheld()
    log.info(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB). To make a PDF, print it from a browser.")
    return path


class _Report:
    """The contents of a report. Withheld species are left out, and coordinates are rounded, as for a database."""

    def __init__(self, findings: Findings, cutter: ClipCutter) -> None:
        self.findings = findings
        self.cutter = cutter
        self.publication = Publication(findings)
        self.graded = species_list(findings)
        self.records = {
            place: {column: record for column, record in records.items() if column not in self.publication.withheld}
            for place, records in self.graded.records.items()
        }
        self.has_years = len({place.year for place in self.records}) > 1

    def contents(self) -> Json:
        """Return the values for the template. Plots are drawn only as it reaches them, to save memory."""
        findings = self.findings
        hidden = self.publication.withheld
        statuses = {column: status for column, status in self.graded.best_statuses().items() if column not in hidden}
        efforts = self._efforts()
        clips = self._clips()
        days = sorted(day for effort in efforts.values() for day in effort.days)
        settings = {title: self.publication.name(text) for title, text in settings_of(findings, hidden).items()}
        return {
            "title": self.publication.name(Path(findings.settings.root).name),
            "days": days[:1] + days[-1:],
            "finished": findings.settings.finished,
            "statuses": STATUSES,
            "counts": Counter(statuses.values()),
            "species": {
                status: sorted(findings.name_of(column) for column in statuses if statuses[column] == status)
                for status in STATUSES
            },
            "places": [self._place(place, efforts[place], clips) for place in self.records],
            "max_gaps": MAX_GAPS,
            "is_sampled": sum(map(len, self.records.values())) > MAX_CLIPS,
            "is_rounded": not self.publication.is_exact,
            "has_withheld": bool(hidden),
            "window_s": findings.model.window_s,
            "top_khz": TOP_HZ // 1000,
            "plots": self._plots(),
            "settings": settings,
            "methods": self.publication.name(methods_paragraph(findings, hidden)),
            "citations": citations(findings),
        }

    def _efforts(self) -> dict[Place, Effort]:
        efforts = defaultdict[Place, Effort](Effort)
        for found in self.findings:
            effort = efforts[Place(found.site, found.year)]
            effort.files += 1
            effort.failed += found.file.status != "ok" or found.file.dead
            if found.began and found.live_share:
                effort.days.update(time.date() for time, _, _ in found.hours())
            if not effort.position and (position := self.publication.position(found)):
                effort.position = f"{position.latitude:g}, {position.longitude:g}"
        return efforts

    def _place(self, place: Place, effort: Effort, clips: dict[Group, Json]) -> Json:
        def row(column: int, record: Record) -> Json:
            return {
                "name": self.findings.name_of(column),
                "scientific_name": self.findings.species[column].scientific_name,
                "record": record,
                "first": iso_time(record.first)[:10],
                "last": iso_time(record.last)[:10],
                "clip": clips.get((column, *place)),
            }

        year = f", {place.year or 'undated'}" if self.has_years else ""
        rows = [row(column, record) for column, record in self.records[place].items()]
        rows.sort(key=lambda row: [*STATUSES].index(row["record"].grade.status))
        hours = self.graded.seconds[place] / 3600
        return {"name": self.publication.name(place.site) + year, "effort": effort, "hours": hours, "rows": rows}

    def _chosen_records(self) -> set[Group]:
        """Choose up to MAX_CLIPS records to illustrate: first each species' best, and then the others by evidence."""
        graded = [
            (-record.grade.evidence, (column, *place))
            for place, records in self.records.items()
            for column, record in records.items()
        ]
        turns = Counter[int]()
        ranked: list[tuple[int, int, Group]] = []
        for _, group in sorted(graded):
            ranked.append((turns[group[0]], len(ranked), group))
            turns[group[0]] += 1
        return {group for _, _, group in sorted(ranked)[:MAX_CLIPS]}

    def _clips(self) -> dict[Group, Json]:
        """Cut each chosen record's best clip, a confirmed one if possible, without speech or a withheld species."""
        findings = self.findings
        if findings.settings.selection.merge:  # a merged detection does not say which of its windows is the best
            findings = Findings(findings.store, findings.settings.unmerged())
        chosen = self._chosen_records()
        candidates = top_candidates(findings, SPARES, lambda found: [(found.year, self.publication.public(found))])
        clips = {}
        with TemporaryDirectory() as scratch:
            for group, candidate, samples in cut_in_rounds(
                self.cutter, {group: candidates[group] for group in chosen & candidates.keys()}, 1
            ):
                write_clip(sound := Path(scratch, "clip.mp3"), samples, RATE_HZ)
                media = {"sound": _encoded(sound.read_bytes()), "picture": _encoded(spectrogram_jpeg(samples))}
                clips[group] = media | self._source(candidate)
        return clips

    def _source(self, clip: Candidate) -> Json:
        when = clip.time[:19].replace("T", " ") or f"{self.publication.name(clip.file.name)} at {clip.start_s:g} s"
        return {"when": when, "score": clip.score, "confirmed": clip.confirmed}

    def _plots(self) -> Iterator[tuple[str, str]]:
        from ..scan.outputs.plots import plot_pages  # matplotlib is slow to import

        for name, plot in plot_pages(self.findings, hidden=self.publication.withheld, site_name=self.publication.name):
            plot.savefig(picture := BytesIO(), format="png", dpi=PLOT_DPI)
            plot.clear()
            yield name.replace("_", " "), _encoded(picture.getvalue())


def _encoded(content: bytes) -> str:
    return b64encode(content).decode()
