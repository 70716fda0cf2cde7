"""Writers for a scan's own tables and for other programs' formats, and the registry of all its outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path, PurePosixPath

from ...common.file_search import name_from, printable
from ...common.species import Species, folded, sound_type
from ...formats.tables import write_table
from ..detections import FileDetections, Findings, JudgedWindow
from ..methods import methods_text
from ..origin import zone_name
from ..windows import span_of
from .species import write_effort, write_occupancy, write_species

DETECTIONS = "detections.csv"
FILES = "files.csv"
SPECIES = "species.csv"
UNLIKELY = "unlikely.csv"
DISAGREEMENTS = "disagreements.csv"
GONE = "the file is gone, and its results are kept"
RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Common Name",
    "Species Code", "Confidence", "Begin Path", "Begin File", "File Offset (s)", "Model",
)  # fmt: skip
BIRDNET_COLUMNS = ("Start (s)", "End (s)", "Scientific name", "Common name", "Confidence", "File")
TABLES_VERSION = 3  # raise it when a table changes, so that a scan with nothing new writes its tables again
Row = Sequence[object]

Writer = Callable[[Findings, Path], None]


def write_detections(findings: Findings, path: Path, *, unlikely: bool = False) -> None:
    """Write `detections.csv`, or with `unlikely` the detections that the range model has set aside."""
    model = findings.settings.model_title
    type_of = cache(lambda column: sound_type(findings.own_species[column]))

    def rows(result: FileDetections) -> Iterator[Row]:
        zone = zone_name(result.began)
        for start_s, end_s, column, score, right in (result.unlikely if unlikely else result.detections).tolist():
            species = findings.species[column]
            names = (species.common_name, species.scientific_name)
            place = (result.site, result.iso_time_at(start_s), zone)
            verdict = "right" if right else ""
            cells = (start_s, end_s, species.code, score, *names, *place, type_of(column), verdict)
            yield result.file.name, *cells, model, result.file.content, "yes" if right else ""

    header = "file,start_s,end_s,species_code,score,common_name,scientific_name,site,time,time_zone,sound_type,verdict"
    # In an edited copy, the last two columns tell `review` a row's recording and whether its `right` was typed in.
    write_table(
        path,
        [*header.split(","), "model", "recording", "confirmed"],
        (row for result in findings for row in rows(result)),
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
            actual = findings.species[opinion.corrected[1]] if opinion.corrected else Species("")
            given = opinion.verdict
            yield *clip, given.who, opinion.word, actual.code, actual.common_name, given.note, given.when, file.content

    header = "file,start_s,end_s,species_code,common_name,who,verdict,corrected_code,corrected_common_name,note,when"
    write_table(path, [*header.split(","), "recording"], (row for judged in findings.disputes for row in rows(judged)))


def write_files_table(findings: Findings, path: Path) -> None:
    def row(result: FileDetections) -> Row:
        file = result.file
        time = result.began.isoformat(timespec="milliseconds").replace(".000", "") if result.began else ""
        message = "; ".join(filter(None, (GONE if file.gone else "", file.message)))
        return file.name, file.status, round(file.seconds, 3), message, result.site, time, zone_name(result.began)

    write_table(path, ("file", "status", "seconds", "message", "site", "time", "time_zone"), map(row, findings))


def write_birdnet(findings: Findings, path: Path) -> None:
    """Write all detections as one table in BirdNET-Analyzer's CSV format."""
    write_table(path, BIRDNET_COLUMNS, (row for result in findings for row in _birdnet_rows(findings, result)))


def write_birdnet_results(findings: Findings, folder: Path) -> None:
    """Write a BirdNET table for each recording, named so that BirdNET-Analyzer and NSNSDAcoustics pair them up."""
    _write_one_per_file(findings, folder, ".BirdNET.results.csv", BIRDNET_COLUMNS, partial(_birdnet_rows, findings))


def write_kaleidoscope(findings: Findings, path: Path) -> None:
    def rows(result: FileDetections) -> Iterator[Row]:
        root = result.file.root.path
        folder, _, name = name_from(root, result.file.path).rpartition("/")
        for start_s, end_s, species, score in _iter_detections(findings, result):
            yield printable(root), folder, name, start_s, end_s - start_s, _common_name(species), score

    header = ("INDIR", "FOLDER", "IN FILE", "OFFSET", "DURATION", "TOP1MATCH", "TOP1DIST")
    write_table(path, header, (row for result in findings for row in rows(result)))


def write_raven_selections(findings: Findings, folder: Path) -> None:
    def rows(result: FileDetections) -> Iterator[Row]:
        model = findings.settings.model_title
        band = (0.0, findings.model.rate_hz / 2)
        file = (printable(result.file.path), printable(result.file.path.name))
        for number, (start_s, end_s, species, score) in enumerate(_iter_detections(findings, result), 1):
            names = (_common_name(species), species.code)
            yield number, "Spectrogram 1", 1, start_s, end_s, *band, *names, score, *file, start_s, model

    _write_one_per_file(findings, folder, ".selections.txt", RAVEN_COLUMNS, rows)


def write_audacity_labels(findings: Findings, folder: Path) -> None:
    def rows(result: FileDetections) -> Iterator[Row]:
        return (
            (start_s, end_s, _common_name(species)) for start_s, end_s, species, _ in _iter_detections(findings, result)
        )

    _write_one_per_file(findings, folder, ".txt", (), rows)


def write_methods(findings: Findings, path: Path) -> None:
    path.write_text(methods_text(findings), "utf-8", "replace")


def write_plots(findings: Findings, folder: Path, *, by_site: bool = False) -> None:
    from .plots import draw_plots  # matplotlib is slow to import

    draw_plots(findings, folder, by_site=by_site)


def _write_darwin_core(findings: Findings, path: Path) -> None:
    from .databases import write_darwin_core  # imported late, so that a plain scan starts faster

    write_darwin_core(findings, path)


def _write_ebird(findings: Findings, folder: Path) -> None:
    from .databases import write_ebird

    write_ebird(findings, folder)


# Writers by output name, which is a folder if it has no suffix. Every scan writes TABLES, and --format adds FORMATS.
TABLES: dict[str, Writer] = {
    FILES: write_files_table,
    DETECTIONS: write_detections,
    SPECIES: write_species,
    "methods.txt": write_methods,
}
FORMATS: dict[str, dict[str, Writer]] = {
    "raven": {"raven": write_raven_selections},
    "audacity": {"audacity": write_audacity_labels},
    "birdnet": {"birdnet.csv": write_birdnet, "birdnet": write_birdnet_results},
    "kaleidoscope": {"kaleidoscope.csv": write_kaleidoscope},
    "occupancy": {"occupancy.csv": write_occupancy},
    "effort": {"effort.csv": write_effort},
    # Not `plots` or `ebird`: a user's own folder of that name would be mistaken for ours.
    "plots": {"survey_plots": write_plots},
    "site-plots": {"site_plots": partial(write_plots, by_site=True)},
    "darwin-core": {"darwin_core.zip": _write_darwin_core},
    "ebird": {"ebird_import": _write_ebird},
}


def _iter_detections(findings: Findings, result: FileDetections) -> Iterator[tuple[float, float, Species, float]]:
    for start_s, end_s, column, score, _ in result.detections.tolist():
        yield start_s, end_s, findings.species[column], score


def _birdnet_rows(findings: Findings, result: FileDetections) -> Iterator[Row]:
    path = printable(result.file.path)
    for start_s, end_s, species, score in _iter_detections(findings, result):
        yield start_s, end_s, species.scientific_name or species.code, _common_name(species), score, path


def _common_name(species: Species) -> str:
    return " ".join((species.common_name or species.code).split())


def _write_one_per_file(
    findings: Findings,
    folder: Path,
    ending: str,
    header: Sequence[str],
    rows: Callable[[FileDetections], Iterable[Row]],
) -> None:
    """Write a table for each file that has detections, mirroring the scan's folders and avoiding name clashes."""
    folders = {PurePosixPath(file.name).parent for file in findings.files}
    taken = {folded(str(path)) for inner in folders for path in (inner, *inner.parents)}
    for result in (result for result in findings if len(result.detections)):
        name = PurePosixPath(result.file.name.replace("\\", "_"))
        stem = str(name.with_name(name.stem.encode()[:200].decode(errors="ignore")))
        choices = (stem + (f"{name.suffix}.{number}" if number > 1 else "") for number in count(1))
        stem = next(choice for choice in choices if folded(choice + ending) not in taken)
        taken.add(folded(stem + ending))
        write_table(
            folder / f"{stem}{ending}", header, rows(result), separator="," if ending.endswith(".csv") else "\t"
        )
