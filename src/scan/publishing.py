"""What the exports for biodiversity databases share: which detections go out, and under which names."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..common.logging import log
from ..common.species import Species, ebird_names
from ..errors import plural
from .findings import Findings, Found


def published(findings: Findings, export: str) -> Iterator[tuple[Found, np.ndarray]]:
    """Each file with its detections of species. Once the scan has a verdict, only the confirmed ones."""
    reviewed = bool(findings.store.verdicts.current())
    total = 0
    for found in findings:
        rows = findings.of_species(found)
        if reviewed:
            rows = rows[rows["right"]]
        if len(rows):
            total += len(rows)
            yield found, rows
    if reviewed:
        log.info(f"The scan has verdicts, so the {export} export takes only its {plural(total, 'confirmed detection')}")
    elif total:
        log.warning(f"nobody has checked the detections in the {export} export. Review them before you publish it.")


def identified_by(findings: Findings) -> str:
    """An adapted model is named after its folder, which tells a reader nothing."""
    settings = findings.settings
    return f"{settings.model.name} adapted as {settings.adapted.name}" if settings.adapted else settings.model.name


def with_full_names(species: Species) -> Species:
    """A model that was trained on codes or English names gets the rest from eBird's taxonomy."""
    if species.scientific_name or not (known := ebird_names(species)):
        return species
    return replace(species, scientific_name=known.scientific_name, common_name=species.common_name or known.common_name)
