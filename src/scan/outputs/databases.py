"""Exports for biodiversity databases: a Darwin Core Archive, and eBird's Record Format."""

import csv
import io
import json
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date, time
from functools import cache
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np

from ...common.logging import log
from ...common.species import Species, ebird_names, look_up_bird, match
from ...errors import plural, some
from ...formats.tables import FORMULA_STARTS
from ...models.languages import taxon_groups
from ..detections import FileDetections, Findings
from ..origin import Position, without_position, zone_at
from ..records import ScannedFile

COARSE_DECIMALS = 1
COARSE_UNCERTAINTY_M = 7900  # half the diagonal of a 0.1-degree cell at the equator
ROUNDED = "Coordinates are rounded to 0.1 degrees"
BIRDS = "Aves"

TERMS = (
    "occurrenceID", "basisOfRecord", "occurrenceStatus", "scientificName", "vernacularName", "eventDate", "locality",
    "decimalLatitude", "decimalLongitude", "geodeticDatum", "samplingProtocol", "identifiedBy",
    "identificationVerificationStatus", "dynamicProperties", "kingdom", "class", "taxonRank", "countryCode",
    "coordinateUncertaintyInMeters", "dataGeneralizations", "informationWithheld",
)  # fmt: skip
TERMS_URL = "http://rs.tdwg.org/dwc/terms/"
OCCURRENCES = "occurrence.csv"
METADATA = "eml.xml"
EML = "eml://ecoinformatics.org/eml-2.1.1"
RANKS = {1: "genus", 2: "species", 3: "subspecies"}
LISTENER = "a listener"  # `identifiedBy` for species that the model missed or misidentified
ID_NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4e0c-9a55-2c8f4d1b7e63")  # published ids depend on it

MAX_BYTES = 1_000_000
MAX_LOCATION = 254  # characters
EFFORT = {"protocol": "Incidental", "observers": "1", "minutes": "", "complete": "N", "miles": "", "acres": ""}


class Publication:
    """A view of a scan for publishing, with rounded coordinates unless the user has asked for exact ones."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.selection = findings.settings.selection
        self.is_exact = self.selection.exact_coordinates
        columns = match([Species(code) for code in self.selection.withheld], findings.own_species)
        self.withheld = [column for column in columns if column is not None]
        self._groups = taxon_groups(findings.settings.model.source)

    def detections(self, *, confirmed_only: bool) -> Iterator[tuple[FileDetections, np.ndarray]]:
        """Yield each file with its detections of species that are not withheld."""
        for result in self.findings:
            rows = self.findings.of_species(result)
            rows = rows[~np.isin(rows["species"], self.withheld)]
            if len(rows := rows[rows["right"]] if confirmed_only else rows):
                yield result, rows

    def public(self, result: FileDetections) -> np.ndarray:
        """Return a file's detections of species, without any during which a withheld species may be heard."""
        rows = self.findings.of_species(result)
        for start_s, end_s in rows[np.isin(rows["species"], self.withheld)][["start_s", "end_s"]].tolist():
            rows = rows[(rows["end_s"] <= start_s) | (rows["start_s"] >= end_s)]
        return rows

    def position(self, result: FileDetections) -> Position | None:
        """Return a file's coordinates, rounded unless exact ones were asked for."""
        position = result.place.position
        if position is None or self.is_exact:
            return position
        return Position(*(round(degrees, COARSE_DECIMALS) + 0.0 for degrees in position))

    def name(self, name: str) -> str:
        """Return a site or file name without any coordinates in it, unless exact coordinates were asked for."""
        return name if self.is_exact else without_position(name)

    def taxon_class(self, column: int) -> str:
        """Return the taxonomic class of a species, such as Aves, or an empty string if it is unknown."""
        species = self.findings.own_species[column]
        is_bird = look_up_bird(species.code, species.scientific_name, species.common_name).entries
        return self._groups.get(species.code) or (BIRDS if is_bird else "")

    def ebird_names(self, column: int) -> Species:
        """Return a species' eBird names. BirdNET 3's names are kept, as its taxonomy is newer than our table."""
        species = self.findings.own_species[column]
        has_current_names = species.code in self._groups and species.code != species.scientific_name
        return species if has_current_names else ebird_names(species) or species


def country_of(result: FileDetections) -> str:
    """Return the ISO code of a file's country, by the time zone at its exact coordinates."""
    return _countries().get(zone_at(position), "") if (position := result.place.position) else ""


def with_full_names(species: Species) -> Species:
    """Fill in a species' missing names from eBird's taxonomy, for models trained on codes or English names."""
    if species.scientific_name or not (known := ebird_names(species)):
        return species
    return replace(species, scientific_name=known.scientific_name, common_name=species.common_name or known.common_name)


@cache
def _countries() -> dict[str, str]:
    """Map each time zone's name to its ISO country code."""
    lines = (files("tzdata") / "zoneinfo" / "zone.tab").read_text("utf-8").splitlines()
    return {cells[2]: cells[0] for line in lines if not line.startswith("#") and len(cells := line.split("\t")) > 2}


# --- Darwin Core Archive, for GBIF and national atlases


def write_darwin_core(findings: Findings, path: Path) -> None:
    publication = Publication(findings)
    custom = findings.store.folder / METADATA
    if not custom.is_file():
        log.info(f"GBIF needs a creator, a contact and a licence. Add them to its {METADATA} and save it as {custom}.")
    with ZipFile(path, "w") as archive:
        archive.writestr(_zip_entry("meta.xml"), _descriptor())
        archive.writestr(_zip_entry(METADATA), custom.read_bytes() if custom.is_file() else _metadata(publication))
        member = archive.open(_zip_entry(OCCURRENCES), "w", force_zip64=True)
        with io.TextIOWrapper(member, "utf-8", "replace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(TERMS)
            writer.writerows(_occurrences(publication))


def _zip_entry(name: str) -> ZipInfo:
    """Return a zip entry without today's date, so that the same scan gives the same bytes."""
    member = ZipInfo(name)
    member.compress_type = ZIP_DEFLATED
    member.external_attr = 0o644 << 16
    return member


def _descriptor() -> bytes:
    """Return the archive's `meta.xml`, which maps the occurrence table's columns to Darwin Core terms."""
    archive = Element("archive", xmlns="http://rs.tdwg.org/dwc/text/", metadata=METADATA)
    layout = {"fieldsTerminatedBy": ",", "linesTerminatedBy": "\\n", "fieldsEnclosedBy": '"', "ignoreHeaderLines": "1"}
    core = SubElement(archive, "core", layout, encoding="UTF-8", rowType=f"{TERMS_URL}Occurrence")
    SubElement(SubElement(core, "files"), "location").text = OCCURRENCES
    SubElement(core, "id", index="0")
    for index, term in enumerate(TERMS):
        SubElement(core, "field", index=str(index), term=f"{TERMS_URL}{term}")
    indent(archive)
    return tostring(archive, "UTF-8", xml_declaration=True)


def _metadata(publication: Publication) -> bytes:
    """Return `eml.xml`, which describes the dataset in GBIF's EML profile as far as the scan can."""
    root = publication.findings.settings.root
    model = _archive_cell(publication.findings.settings.model_title)
    namespaces = {
        "xmlns:eml": EML,
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:schemaLocation": f"{EML} http://rs.gbif.org/schema/eml-gbif-profile/1.1/eml.xsd",
        "xml:lang": "en",
    }
    package = str(uuid.uuid5(ID_NAMESPACE, ascii(root)))
    document = Element("eml:eml", namespaces, packageId=package, system="http://gbif.org", scope="system")
    dataset = SubElement(document, "dataset")
    SubElement(dataset, "title").text = _archive_cell(f"Acoustic survey: {publication.name(Path(root).name)}")
    for role in ("creator", "metadataProvider"):
        SubElement(SubElement(dataset, role), "positionName").text = "Owner of the recordings"
    SubElement(dataset, "pubDate").text = str(date.today().year)
    SubElement(dataset, "language").text = "en"
    SubElement(SubElement(dataset, "abstract"), "para").text = (
        f"Species that {model} detected in the audio of automated recorders. "
        f"A record is verified if a listener has confirmed it. {'' if publication.is_exact else f'{ROUNDED}.'}"
    ).strip()
    SubElement(SubElement(dataset, "contact"), "positionName").text = "Owner of the recordings"
    indent(document)
    return tostring(document, "UTF-8", xml_declaration=True)


def _occurrences(publication: Publication) -> Iterator[tuple[object, ...]]:
    """Yield a Darwin Core row for each published detection, then log the totals and what is missing."""

    @cache
    def taxon(column: int) -> tuple[str, str, str]:
        words = with_full_names(findings.species[column]).scientific_name.split()
        return "Animalia", publication.taxon_class(column), RANKS.get(len(words), "")

    @cache
    def names(column: int) -> tuple[str, str]:
        species = with_full_names(findings.species[column])
        if not species.scientific_name:
            unnamed.append(species)
        return _archive_cell(species.scientific_name or species.code), _archive_cell(species.common_name)

    findings = publication.findings
    withheld = "Records of some species are withheld" if publication.selection.withheld else ""
    verified = Counter[bool]()
    unnamed: list[Species] = []
    lacking = Counter[str]()
    copies = Counter(map(_audio_id, findings.files))
    model = _archive_cell(publication.findings.settings.model_title)
    for result, rows in publication.detections(confirmed_only=publication.selection.confirmed_only):
        file = result.file
        position = publication.position(result)
        coarseness = (COARSE_UNCERTAINTY_M, ROUNDED) if position and not publication.is_exact else ("", "")
        name = publication.name(file.name)
        verified.update(rows["right"].tolist())
        place = (_archive_cell(publication.name(result.site)), *((*position, "WGS84") if position else ("", "", "")))
        audio = _audio_id(file)
        recording = audio if copies[audio] == 1 else f"{audio} {file.name}"
        lacking["coordinates"] += 0 if position else len(rows)
        lacking["a date, which GBIF requires"] += 0 if result.began else len(rows)
        for start_s, end_s, column, score, right in rows.tolist():
            identifier = uuid.uuid5(ID_NAMESPACE, f"{recording} {start_s:.3f} {findings.species[column].code}")
            time = result.iso_time_at(start_s)
            source = json.dumps({"file": name, "start_s": start_s, "end_s": end_s, "score": score})
            named_by = model if score >= findings.thresholds[column] else LISTENER
            yield (
                identifier.urn, "MachineObservation", "present", *names(column), time, *place,
                "passive acoustic monitoring", named_by, "verified" if right else "unverified", source,
                *taxon(column), country_of(result), *coarseness, withheld,
            )  # fmt: skip
    log.info(
        f"Darwin Core holds {plural(verified.total(), 'occurrence')}, with "
        f"{'exact coordinates' if publication.is_exact else 'coordinates rounded to 0.1 degrees'}"
    )
    if verified[False]:
        log.warning(f"nobody has checked {verified[False]:,} of them. --confirmed-only leaves those out.")
    for field_name, count in (+lacking).items():
        log.warning(f"{plural(count, 'Darwin Core occurrence lacks', 'Darwin Core occurrences lack')} {field_name}")
    if unnamed:
        log.warning(f"no scientific name is known, so the Darwin Core export gives the code of: {some(unnamed)}")


def _audio_id(file: ScannedFile) -> str:
    """Identify a file's audio by size and probe. Names change on a move, and the first release stored no `content`."""
    return f"{file.size} {file.probe}"


def _archive_cell(text: str) -> str:
    """Escape spreadsheet formulas, and put text on one line, as many archive readers ignore quoted line breaks."""
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


# --- eBird's Record Format: an incidental checklist of confirmed birds for each site and day
# eBird's importer takes files of up to 1 MB, with 19 columns, no header, and no quotation marks.


@dataclass(slots=True)
class Checklist:
    position: Position | None = None
    country: str = ""
    start: time = time.max
    species: dict[int, tuple[int, float]] = field(default_factory=dict)  # column -> (detections, best score)

    def add(self, column: int, score: float) -> None:
        detections, best = self.species.get(column, (0, 0.0))
        self.species[column] = (detections + 1, max(best, score))


def write_ebird(findings: Findings, folder: Path) -> None:
    """Write eBird checklists into files of up to 1 MB, never splitting a checklist between two files."""
    number = 1
    content = bytearray()
    for checklist in _checklists(Publication(findings)):
        if content and len(content) + len(checklist) > MAX_BYTES:
            (folder / f"ebird-{number}.csv").write_bytes(content)
            number += 1
            content.clear()
        content += checklist
    (folder / f"ebird-{number}.csv").write_bytes(content)


def _checklists(publication: Publication) -> Iterator[bytes]:
    """Yield each checklist as encoded lines in eBird's Record Format."""

    @cache
    def names(column: int) -> tuple[str, str, str] | None:
        bird_names = _bird_names(publication, column)
        if bird_names is None:
            non_birds.append(publication.findings.name_of(column))
        return bird_names

    non_birds: list[str] = []
    about = (
        f"Automated recorder with no observer. Detected by {publication.findings.settings.model_title} with fieldmark."
    )
    checklists = _group_checklists(publication)
    for (site, day), checklist in sorted(checklists.items()):
        is_rounded = checklist.position and not publication.is_exact
        coordinates = [f"{degrees:.{1 if is_rounded else 6}f}" for degrees in checklist.position or ()] or ["", ""]
        shared = (
            publication.name(site)[:MAX_LOCATION], *coordinates, f"{day:%m/%d/%Y}", f"{checklist.start:%H:%M}", "",
            checklist.country, *EFFORT.values(), f"{about} {ROUNDED}." if is_rounded else about,
        )  # fmt: skip
        lines = []
        for column, (detections, best) in sorted(checklist.species.items()):
            if named := names(column):
                comment = f"{plural(detections, 'detection')} confirmed by ear; best score {best:.2f}"
                lines.append(",".join(map(_ebird_cell, (*named, "X", comment, *shared))) + "\r\n")
        yield "".join(lines).encode(errors="replace")
    if non_birds:
        log.warning(f"not among eBird's birds, so left out of its export: {some(non_birds)}")
    if checklists:
        log.info("eBird is for observations in person. Read its rules, and use a separate account for recorders.")


def _group_checklists(publication: Publication) -> dict[tuple[str, date], Checklist]:
    """Group the confirmed detections into a checklist for each site and day."""
    checklists: dict[tuple[str, date], Checklist] = defaultdict(Checklist)
    undated = 0
    for result, rows in publication.detections(confirmed_only=True):
        for start_s, _, column, score, _ in rows.tolist():
            if (moment := result.time_at(start_s)) is None:
                undated += 1
                continue
            checklist = checklists[result.site, moment.date()]
            checklist.position = checklist.position or publication.position(result)
            checklist.country = checklist.country or country_of(result)
            checklist.start = min(checklist.start, moment.time())
            checklist.add(column, score)
    if undated:
        log.warning(f"eBird needs a date, so its export leaves out {plural(undated, 'detection')} without one")
    elif not checklists:
        log.warning("the eBird export takes only confirmed detections, and is empty. Listen with `fieldmark open`.")
    return checklists


def _bird_names(publication: Publication, column: int) -> tuple[str, str, str] | None:
    """Return a bird's English name, genus and epithet for eBird, or None if the species is not a bird."""
    if publication.findings.own_species[column].scientific_name and publication.taxon_class(column) != BIRDS:
        return None
    species = publication.ebird_names(column)
    genus, _, epithet = species.scientific_name.partition(" ")
    return species.common_name or ("" if genus else species.code), genus, epithet


def _ebird_cell(text: str) -> str:
    """Remove the quotes and commas that eBird's importer cannot read, and escape spreadsheet formulas."""
    plain = " ".join(re.sub('["\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK},]', " ", text).split())
    is_formula = plain.startswith(FORMULA_STARTS) and not re.fullmatch(r"-[\d.]+", plain)
    return f"'{plain}" if is_formula else plain
