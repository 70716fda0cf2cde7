"""The tables of a scan: ours, and those that other programs read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path, PurePosixPath

from ...common.file_search import name_from, printable
from ...common.species import Species, folded, sound_type
from ...formats.tables import write_table
from ..detections import FileDetections, Findings, JudgedWindow
from ..judging import span_of
from ..origin import zone_name
from .species import write_occupancy, write_species

DETECTIONS = "detections.csv"
FILES = "files.csv"
UNLIKELY = "unlikely.csv"
DISAGREEMENTS = "disagreements.csv"
GONE = "the file is gone, and its results are kept"
RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Common Name",
    "Species Code", "Confidence", "Begin Path", "Begin File", "File Offset (s)",
)  # fmt: skip
BIRDNET_COLUMNS = ("Start (s)", "End (s)", "Scientific name", "Common name", "Confidence", "File")
TABLES_VERSION = 3  # raise it when a table changes, so that a scan with nothing new writes its tables again
Row = Sequence[object]

Writer = Callable[[Findings, Path], None]


def write_detections(findings: Findings, path: Path, *, unlikely: bool = False) -> None:
    type_of = cache(lambda column: sound_type(findings.own_species[column]))

    def rows(found: FileDetections) -> Iterator[Row]:
        zone = zone_name(found.began)
        for start_s, end_s, column, score, right in (found.unlikely if unlikely else found.detections).tolist():
            species = findings.species[column]
            names = (species.common_name, species.scientific_name)
            place = (found.site, found.iso_time_at(start_s), zone)
            verdict = "right" if right else ""
            cells = (start_s, end_s, species.code, score, *names, *place, type_of(column), verdict)
            yield found.file.name, *cells, found.file.content, "yes" if right else ""

    header = "file,start_s,end_s,species_code,score,common_name,scientific_name,site,time,time_zone,sound_type,verdict"
    # `review` reads the last two in a copy: whose audio a row is, and whether its `right` was typed in.
    write_table(
        path, [*header.split(","), "recording", "confirmed"], (row for found in findings for row in rows(found))
    )


def write_unlikely(findings: Findings, path: Path) -> None:
    write_detections(findings, path, unlikely=True)


def write_disagreements(findings: Findings, path: Path) -> None:
    """Write a row for each listener's verdict on each disputed clip."""

    def rows(judged: JudgedWindow) -> Iterator[Row]:
        file = judged.file
        species = findings.species[judged.column]
        clip = (file.name, *span_of(file, findings.model, judged.window), species.code, species.common_name)
        for opinion in sorted(judged.outcome.opinions, key=lambda opinion: opinion.listener):
            true = findings.species[opinion.corrected[1]] if opinion.corrected else Species("")
            said = opinion.verdict
            yield *clip, said.who, opinion.word, true.code, true.common_name, said.note, said.when, file.content

    header = "file,start_s,end_s,species_code,common_name,who,verdict,corrected_code,corrected_common_name,note,when"
    write_table(path, [*header.split(","), "recording"], (row for each in findings.disputes for row in rows(each)))


def write_files(findings: Findings, path: Path) -> None:
    def row(found: FileDetections) -> Row:
        file = found.file
        time = found.began.isoformat(timespec="milliseconds").replace(".000", "") if found.began else ""
        message = "; ".join(filter(None, (GONE if file.gone else "", file.message)))
        return file.name, file.status, round(file.seconds, 3), message, found.site, time, zone_name(found.began)

    write_table(path, ("file", "status", "seconds", "message", "site", "time", "time_zone"), map(row, findings))


def write_birdnet(findings: Findings, path: Path) -> None:
    write_table(path, BIRDNET_COLUMNS, (row for found in findings for row in _birdnet_rows(findings, found)))


def write_birdnet_results(findings: Findings, folder: Path) -> None:
    """BirdNET-Analyzer and NSNSDAcoustics pair a table with its recording by these names."""
    _write_one_per_file(findings, folder, ".BirdNET.results.csv", BIRDNET_COLUMNS, partial(_birdnet_rows, findings))


def write_kaleidoscope(findings: Findings, path: Path) -> None:
    def rows(found: FileDetections) -> Iterator[Row]:
        root = found.file.root.path
        folder, _, name = name_from(root, found.file.path).rpartition("/")
        for start_s, end_s, species, score in _each(findings, found):
            yield printable(root), folder, name, start_s, end_s - start_s, _common(species), score

    header = ("INDIR", "FOLDER", "IN FILE", "OFFSET", "DURATION", "TOP1MATCH", "TOP1DIST")
    write_table(path, header, (row for found in findings for row in rows(found)))


def write_raven(findings: Findings, folder: Path) -> None:
    def rows(found: FileDetections) -> Iterator[Row]:
        band = (0.0, findings.model.rate_hz / 2)
        file = (printable(found.file.path), printable(found.file.path.name))
        for number, (start_s, end_s, species, score) in enumerate(_each(findings, found), 1):
            names = (_common(species), species.code)
            yield number, "Spectrogram 1", 1, start_s, end_s, *band, *names, score, *file, start_s

    _write_one_per_file(findings, folder, ".selections.txt", RAVEN_COLUMNS, rows)


def write_audacity(findings: Findings, folder: Path) -> None:
    def rows(found: FileDetections) -> Iterator[Row]:
        return ((start_s, end_s, _common(species)) for start_s, end_s, species, _ in _each(findings, found))

    _write_one_per_file(findings, folder, ".txt", (), rows)


def write_plots(findings: Findings, folder: Path) -> None:
    from .plots import draw_plots  # matplotlib is slow to import

    draw_plots(findings, folder)


def _write_darwin_core(findings: Findings, path: Path) -> None:
    from .databases import write_darwin_core  # like the next, kept off the start of a plain scan

    write_darwin_core(findings, path)


def _write_ebird(findings: Findings, folder: Path) -> None:
    from .databases import write_ebird

    write_ebird(findings, folder)


# By file, or by folder if the name has no suffix: those of every scan, and those that --format asks for.
TABLES: dict[str, Writer] = {FILES: write_files, DETECTIONS: write_detections, "species.csv": write_species}
FORMATS: dict[str, dict[str, Writer]] = {
    "raven": {"raven": write_raven},
    "audacity": {"audacity": write_audacity},
    "birdnet": {"birdnet.csv": write_birdnet, "birdnet": write_birdnet_results},
    "kaleidoscope": {"kaleidoscope.csv": write_kaleidoscope},
    "occupancy": {"occupancy.csv": write_occupancy},
    # Not `plots` or `ebird`: a folder of the user's by such a name would be taken for ours.
    "plots": {"survey_plots": write_plots},
    "darwin-core": {"darwin_core.zip": _write_darwin_core},
    "ebird": {"ebird_import": _write_ebird},
}


def _each(findings: Findings, found: FileDetections) -> Iterator[tuple[float, float, Species, float]]:
    for start_s, end_s, column, score, _ in found.detections.tolist():
        yield start_s, end_s, findings.species[column], score


def _birdnet_rows(findings: Findings, found: FileDetections) -> Iterator[Row]:
    path = printable(found.file.path)
    for start_s, end_s, species, score in _each(findings, found):
        yield start_s, end_s, species.scientific_name or species.code, _common(species), score, path


def _common(species: Species) -> str:
    return " ".join((species.common_name or species.code).split())


def _write_one_per_file(
    findings: Findings,
    folder: Path,
    ending: str,
    header: Sequence[str],
    rows: Callable[[FileDetections], Iterable[Row]],
) -> None:
    folders = {PurePosixPath(file.name).parent for file in findings.files}
    taken = {folded(str(each)) for inner in folders for each in (inner, *inner.parents)}
    for found in (found for found in findings if len(found.detections)):
        name = PurePosixPath(found.file.name.replace("\\", "_"))
        stem = str(name.with_name(name.stem.encode()[:200].decode(errors="ignore")))
        choices = (stem + (f"{name.suffix}.{number}" if number > 1 else "") for number in count(1))
        stem = next(choice for choice in choices if folded(choice + ending) not in taken)
        taken.add(folded(stem + ending))
        write_table(folder / f"{stem}{ending}", header, rows(found), separator="," if ending.endswith(".csv") else "\t")
