"""The tables of a scan: ours, and those that other programs read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, timedelta
from itertools import count, pairwise
from pathlib import Path, PurePosixPath

from ..common.file_search import printable
from ..common.logging import log
from ..common.species import Species, folded
from ..formats.tables import write_table
from .clock import later, zone_name
from .findings import Findings, Found

DETECTIONS = "detections.csv"
FILES = "files.csv"
RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Common Name",
    "Species Code", "Confidence", "Begin Path", "Begin File", "File Offset (s)",
)  # fmt: skip
LONGEST_GAP_DAYS = 90  # a longer one lies between seasons, or comes from a clock that was never set
MAX_SPECIES_UNDETECTED = 500  # a model with more knows the world, and its zeros would only bloat the table
Row = Sequence[object]


def write_detections(findings: Findings, path: Path) -> None:
    def rows(found: Found) -> Iterator[Row]:
        zone = zone_name(found.began)
        for start_s, end_s, species, score in _each(findings, found):
            time = later(found.began, start_s).isoformat(timespec="seconds") if found.began else ""
            names = (species.common_name, species.scientific_name)
            yield found.file.name, start_s, end_s, species.code, score, *names, found.site, time, zone

    header = "file,start_s,end_s,species_code,score,common_name,scientific_name,site,time,time_zone"
    write_table(path, header.split(","), (row for found in findings for row in rows(found)))


def write_files(findings: Findings, path: Path) -> None:
    def row(found: Found) -> Row:
        file = found.file
        time = found.began.isoformat(timespec="seconds") if found.began else ""
        return file.name, file.status, round(file.seconds, 3), file.message, found.site, time, zone_name(found.began)

    write_table(path, ("file", "status", "seconds", "message", "site", "time", "time_zone"), map(row, findings))


def write_birdnet(findings: Findings, path: Path) -> None:
    rows = (
        (start_s, end_s, species.scientific_name or species.code, _common(species), score, printable(found.file.path))
        for found in findings
        for start_s, end_s, species, score in _each(findings, found)
    )
    write_table(path, ("Start (s)", "End (s)", "Scientific name", "Common name", "Confidence", "File"), rows)


def write_kaleidoscope(findings: Findings, path: Path) -> None:
    root = str(Path(findings.settings.root))
    rows = (
        (root, *found.file.name.rpartition("/")[::2], start_s, end_s - start_s, _common(species), score)
        for found in findings
        for start_s, end_s, species, score in _each(findings, found)
    )
    write_table(path, ("INDIR", "FOLDER", "IN FILE", "OFFSET", "DURATION", "TOP1MATCH", "TOP1DIST"), rows)


def write_raven(findings: Findings, folder: Path) -> None:
    def rows(found: Found) -> Iterator[Row]:
        band = (0.0, findings.model.rate_hz / 2)
        file = (printable(found.file.path), printable(found.file.path.name))
        for number, (start_s, end_s, species, score) in enumerate(_each(findings, found), 1):
            names = (_common(species), species.code)
            yield number, "Spectrogram 1", 1, start_s, end_s, *band, *names, score, *file, start_s

    _write_one_per_file(findings, folder, ".selections.txt", RAVEN_COLUMNS, rows)


def write_audacity(findings: Findings, folder: Path) -> None:
    def rows(found: Found) -> Iterator[Row]:
        return ((start_s, end_s, _common(species)) for start_s, end_s, species, _ in _each(findings, found))

    _write_one_per_file(findings, folder, ".txt", (), rows)


def write_occupancy(findings: Findings, path: Path) -> None:
    seconds: dict[tuple[str, date], float] = defaultdict(float)
    counts: dict[tuple[str, date], Counter[int]] = defaultdict(Counter)
    undated = 0
    for found in findings:
        undated += found.began is None and found.file.seconds > 0
        for time, recorded_s, species in found.hours():
            seconds[found.site, time.date()] += recorded_s
            counts[found.site, time.date()].update(species.tolist())
    if undated:
        log.warning(f"{undated:,} files have no clock time, and are left out of the occupancy table")
    columns = findings.wanted.nonzero()[0].tolist()
    if findings.settings.selection.species is None and len(columns) > MAX_SPECIES_UNDETECTED:
        columns = sorted({column for heard in counts.values() for column in heard})

    def rows(site: str, day: date) -> Iterator[Row]:
        for column in columns:
            species = findings.species[column]
            recorded_s = seconds.get((site, day), 0)
            number = counts[site, day][column] if recorded_s else None
            outcome = ("NA", "NA") if number is None else (int(number > 0), number)
            yield site, day, species.code, *outcome, recorded_s / 3600, species.common_name, species.scientific_name

    days = without_gaps(day for _, day in seconds)
    header = "site,date,species_code,detected,detections,hours_recorded,common_name,scientific_name"
    sites = sorted({site for site, _ in seconds})
    write_table(path, header.split(","), (row for site in sites for day in days for row in rows(site, day)))


FORMATS: dict[str, tuple[str, Callable[[Findings, Path], None]]] = {
    "raven": ("raven", write_raven),
    "audacity": ("audacity", write_audacity),
    "birdnet": ("birdnet.csv", write_birdnet),
    "kaleidoscope": ("kaleidoscope.csv", write_kaleidoscope),
    "occupancy": ("occupancy.csv", write_occupancy),
}


def without_gaps(days: Iterable[date]) -> list[date]:
    recorded = sorted(set(days))
    gaps = [(day, (following - day).days) for day, following in pairwise(recorded)]
    between = [day + timedelta(step) for day, gap in gaps if gap <= LONGEST_GAP_DAYS for step in range(1, gap)]
    return sorted(recorded + between)


def _each(findings: Findings, found: Found) -> Iterator[tuple[float, float, Species, float]]:
    return ((start, end, findings.species[column], score) for start, end, column, score in found.detections.tolist())


def _common(species: Species) -> str:
    return " ".join((species.common_name or species.code).split())


def _write_one_per_file(
    findings: Findings, folder: Path, ending: str, header: Sequence[str], rows: Callable[[Found], Iterable[Row]]
) -> None:
    taken: set[str] = set()
    for found in (found for found in findings if len(found.detections)):
        name = PurePosixPath(found.file.name.replace("\\", "_"))
        stem = str(name.with_name(name.stem.encode()[:200].decode(errors="ignore")))
        choices = (stem + (f"{name.suffix}.{number}" if number > 1 else "") for number in count(1))
        taken.add(folded(stem := next(choice for choice in choices if folded(choice) not in taken)))
        write_table(folder / f"{stem}{ending}", header, rows(found), separator="\t")
