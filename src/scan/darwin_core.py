"""A scan as a Darwin Core Archive, which GBIF and national atlases take: one occurrence for each detection."""

import csv
import io
import json
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from ..common.logging import log
from ..common.species import Species
from ..errors import plural, some
from ..formats.tables import FORMULA_STARTS
from .findings import Findings
from .publishing import identified_by, published, with_full_names
from .records import ScannedFile

TERMS = (
    "occurrenceID", "basisOfRecord", "occurrenceStatus", "scientificName", "vernacularName", "eventDate", "locality",
    "decimalLatitude", "decimalLongitude", "geodeticDatum", "samplingProtocol", "identifiedBy",
    "identificationVerificationStatus", "dynamicProperties",
)  # fmt: skip
TERMS_AT = "http://rs.tdwg.org/dwc/terms/"
OCCURRENCES = "occurrence.csv"
LISTENER = "a listener"  # for what the model missed, or took for another species
ID_NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4e0c-9a55-2c8f4d1b7e63")  # published ids depend on it


def write_darwin_core(findings: Findings, path: Path) -> None:
    with ZipFile(path, "w") as archive:
        archive.writestr(_member("meta.xml"), _descriptor())
        member = archive.open(_member(OCCURRENCES), "w", force_zip64=True)
        with io.TextIOWrapper(member, "utf-8", "replace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(TERMS)
            writer.writerows(_occurrences(findings))


def _member(name: str) -> ZipInfo:
    """Without today's date, so that the same scan gives the same bytes."""
    member = ZipInfo(name)
    member.compress_type = ZIP_DEFLATED
    member.external_attr = 0o644 << 16
    return member


def _descriptor() -> bytes:
    archive = Element("archive", xmlns="http://rs.tdwg.org/dwc/text/")
    layout = {"fieldsTerminatedBy": ",", "linesTerminatedBy": "\\n", "fieldsEnclosedBy": '"', "ignoreHeaderLines": "1"}
    core = SubElement(archive, "core", layout, encoding="UTF-8", rowType=f"{TERMS_AT}Occurrence")
    SubElement(SubElement(core, "files"), "location").text = OCCURRENCES
    SubElement(core, "id", index="0")
    for index, term in enumerate(TERMS):
        SubElement(core, "field", index=str(index), term=f"{TERMS_AT}{term}")
    indent(archive)
    return tostring(archive, "UTF-8", xml_declaration=True)


def _occurrences(findings: Findings) -> Iterator[tuple[object, ...]]:
    @cache
    def names(column: int) -> tuple[str, str]:
        species = with_full_names(findings.species[column])
        if not species.scientific_name:
            unnamed.append(species)
        return _cell(species.scientific_name or species.code), _cell(species.common_name)

    unnamed: list[Species] = []
    lacking = Counter[str]()
    copies = Counter(map(_audio_of, findings.files))
    model = _cell(identified_by(findings))
    for found, rows in published(findings, "Darwin Core"):
        file = found.file
        position = found.place.position
        place = (_cell(found.site), *((*position, "WGS84") if position else ("", "", "")))
        audio = _audio_of(file)
        recording = audio if copies[audio] == 1 else f"{audio} {file.name}"
        lacking["coordinates"] += 0 if position else len(rows)
        lacking["a date"] += 0 if found.began else len(rows)
        for start_s, end_s, column, score, right in rows.tolist():
            identifier = uuid.uuid5(ID_NAMESPACE, f"{recording} {start_s:.3f} {findings.species[column].code}")
            time = found.iso_time_at(start_s)
            source = json.dumps({"file": file.name, "start_s": start_s, "end_s": end_s, "score": score})
            named_by = model if score >= findings.thresholds[column] else LISTENER
            yield (
                identifier.urn, "MachineObservation", "present", *names(column), time, *place,
                "passive acoustic monitoring", named_by, "verified" if right else "unverified", source,
            )  # fmt: skip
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
