"""A scan as a Darwin Core Archive, which GBIF and national atlases take: one occurrence for each detection."""

import csv
import io
import json
import uuid
from collections import Counter
from collections.abc import Iterator
from datetime import date
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from ..common.logging import log
from ..common.species import Species
from ..errors import plural, some
from ..formats.tables import FORMULA_STARTS
from .findings import Findings
from .publishing import COARSE_UNCERTAINTY_M, ROUNDED, Publication, country_of, with_full_names
from .records import ScannedFile

TERMS = (
    "occurrenceID", "basisOfRecord", "occurrenceStatus", "scientificName", "vernacularName", "eventDate", "locality",
    "decimalLatitude", "decimalLongitude", "geodeticDatum", "samplingProtocol", "identifiedBy",
    "identificationVerificationStatus", "dynamicProperties", "kingdom", "class", "taxonRank", "countryCode",
    "coordinateUncertaintyInMeters", "dataGeneralizations", "informationWithheld",
)  # fmt: skip
TERMS_AT = "http://rs.tdwg.org/dwc/terms/"
OCCURRENCES = "occurrence.csv"
METADATA = "eml.xml"
EML = "eml://ecoinformatics.org/eml-2.1.1"
RANKS = {1: "genus", 2: "species", 3: "subspecies"}
LISTENER = "a listener"  # for what the model missed, or took for another species
ID_NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4e0c-9a55-2c8f4d1b7e63")  # published ids depend on it


def write_darwin_core(findings: Findings, path: Path) -> None:
    publication = Publication(findings)
    own = findings.store.folder / METADATA
    if not own.is_file():
        log.info(f"GBIF needs a creator, a contact and a licence. Add them to its {METADATA}, and save that as {own}.")
    with ZipFile(path, "w") as archive:
        archive.writestr(_member("meta.xml"), _descriptor())
        archive.writestr(_member(METADATA), own.read_bytes() if own.is_file() else _metadata(publication))
        member = archive.open(_member(OCCURRENCES), "w", force_zip64=True)
        with io.TextIOWrapper(member, "utf-8", "replace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(TERMS)
            writer.writerows(_occurrences(publication))


def _member(name: str) -> ZipInfo:
    """Leave today's date out, so that the same scan gives the same bytes."""
    member = ZipInfo(name)
    member.compress_type = ZIP_DEFLATED
    member.external_attr = 0o644 << 16
    return member


def _descriptor() -> bytes:
    archive = Element("archive", xmlns="http://rs.tdwg.org/dwc/text/", metadata=METADATA)
    layout = {"fieldsTerminatedBy": ",", "linesTerminatedBy": "\\n", "fieldsEnclosedBy": '"', "ignoreHeaderLines": "1"}
    core = SubElement(archive, "core", layout, encoding="UTF-8", rowType=f"{TERMS_AT}Occurrence")
    SubElement(SubElement(core, "files"), "location").text = OCCURRENCES
    SubElement(core, "id", index="0")
    for index, term in enumerate(TERMS):
        SubElement(core, "field", index=str(index), term=f"{TERMS_AT}{term}")
    indent(archive)
    return tostring(archive, "UTF-8", xml_declaration=True)


def _metadata(publication: Publication) -> bytes:
    """Describe the dataset in GBIF's profile of EML, as far as a scan knows it."""
    root = publication.findings.settings.root
    namespaces = {
        "xmlns:eml": EML,
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:schemaLocation": f"{EML} http://rs.gbif.org/schema/eml-gbif-profile/1.1/eml.xsd",
        "xml:lang": "en",
    }
    package = str(uuid.uuid5(ID_NAMESPACE, ascii(root)))
    document = Element("eml:eml", namespaces, packageId=package, system="http://gbif.org", scope="system")
    dataset = SubElement(document, "dataset")
    SubElement(dataset, "title").text = _cell(f"Acoustic survey: {publication.name(Path(root).name)}")
    for role in ("creator", "metadataProvider"):
        SubElement(SubElement(dataset, role), "positionName").text = "Owner of the recordings"
    SubElement(dataset, "pubDate").text = str(date.today().year)
    SubElement(dataset, "language").text = "en"
    SubElement(SubElement(dataset, "abstract"), "para").text = (
        f"Species that {_cell(publication.identified_by)} detected in the audio of automated recorders. A record is "
        f"verified if a listener has confirmed it. {'' if publication.is_exact else f'{ROUNDED}.'}"
    ).strip()
    SubElement(SubElement(dataset, "contact"), "positionName").text = "Owner of the recordings"
    indent(document)
    return tostring(document, "UTF-8", xml_declaration=True)


def _occurrences(publication: Publication) -> Iterator[tuple[object, ...]]:
    @cache
    def taxon(column: int) -> tuple[str, str, str]:
        words = with_full_names(findings.species[column]).scientific_name.split()
        return "Animalia", publication.taxon_class(column), RANKS.get(len(words), "")

    @cache
    def names(column: int) -> tuple[str, str]:
        species = with_full_names(findings.species[column])
        if not species.scientific_name:
            unnamed.append(species)
        return _cell(species.scientific_name or species.code), _cell(species.common_name)

    findings = publication.findings
    withheld = "Records of some species are withheld" if publication.selection.withheld else ""
    verified = Counter[bool]()
    unnamed: list[Species] = []
    lacking = Counter[str]()
    copies = Counter(map(_audio_of, findings.files))
    model = _cell(publication.identified_by)
    for found, rows in publication.detections(confirmed_only=publication.selection.confirmed_only):
        file = found.file
        position = publication.position(found)
        coarseness = (COARSE_UNCERTAINTY_M, ROUNDED) if position and not publication.is_exact else ("", "")
        name = publication.name(file.name)
        verified.update(rows["right"].tolist())
        place = (_cell(publication.name(found.site)), *((*position, "WGS84") if position else ("", "", "")))
        audio = _audio_of(file)
        recording = audio if copies[audio] == 1 else f"{audio} {file.name}"
        lacking["coordinates"] += 0 if position else len(rows)
        lacking["a date, which GBIF requires"] += 0 if found.began else len(rows)
        for start_s, end_s, column, score, right in rows.tolist():
            identifier = uuid.uuid5(ID_NAMESPACE, f"{recording} {start_s:.3f} {findings.species[column].code}")
            time = found.iso_time_at(start_s)
            source = json.dumps({"file": name, "start_s": start_s, "end_s": end_s, "score": score})
            named_by = model if score >= findings.thresholds[column] else LISTENER
            yield (
                identifier.urn, "MachineObservation", "present", *names(column), time, *place,
                "passive acoustic monitoring", named_by, "verified" if right else "unverified", source,
                *taxon(column), country_of(found), *coarseness, withheld,
            )  # fmt: skip
    log.info(
        f"Darwin Core holds {plural(verified.total(), 'occurrence')}, with "
        f"{'exact coordinates' if publication.is_exact else 'coordinates rounded to 0.1 degrees'}"
    )
    if verified[False]:
        log.warning(f"nobody has checked {verified[False]:,} of them. --confirmed-only leaves those out.")
    for what, count in (+lacking).items():
        log.warning(f"{plural(count, 'Darwin Core occurrence lacks', 'Darwin Core occurrences lack')} {what}")
    if unnamed:
        log.warning(f"no scientific name is known, so the Darwin Core export gives the code of: {some(unnamed)}")


def _audio_of(file: ScannedFile) -> str:
    """Not its name, so that ids outlast a move; nor its `content`, which the first release did not store."""
    return f"{file.size} {file.probe}"


def _cell(text: str) -> str:
    """On one line, as many readers of archives split lines before they look at quotes."""
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text
