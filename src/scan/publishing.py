"""What the exports for biodiversity databases share: which detections go out, from where, and under which names."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files

import numpy as np

from ..common import bird_names
from ..common.species import Species, ebird_names, match
from ..models.languages import taxon_groups
from .findings import Findings, Found
from .positions import Position, without_position, zone_at

COARSE_DECIMALS = 1
COARSE_UNCERTAINTY_M = 7900  # half the diagonal of such a cell at the equator
ROUNDED = "Coordinates are rounded to 0.1 degrees"
BIRDS = "Aves"


class Publication:
    """A scan as it may leave the house: with coarse coordinates unless the user has asked for exact ones."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.selection = findings.settings.selection
        self.is_exact = self.selection.exact_coordinates
        self._groups = taxon_groups(findings.settings.model.source)

    def detections(self, *, confirmed_only: bool) -> Iterator[tuple[Found, np.ndarray]]:
        """Yield each file with its detections of species that are not withheld."""
        withheld = match([Species(code) for code in self.selection.withheld], self.findings.own_species)
        for found in self.findings:
            rows = self.findings.of_species(found)
            rows = rows[~np.isin(rows["species"], [column for column in withheld if column is not None])]
            if len(rows := rows[rows["right"]] if confirmed_only else rows):
                yield found, rows

    def position(self, found: Found) -> Position | None:
        position = found.place.position
        if position is None or self.is_exact:
            return position
        return Position(*(round(degrees, COARSE_DECIMALS) + 0.0 for degrees in position))

    def name(self, name: str) -> str:
        """Return the name of a site or a file, into which a recorder may have written its coordinates."""
        return name if self.is_exact else without_position(name)

    @property
    def identified_by(self) -> str:
        """An adapted model is named after its folder, which tells a reader nothing."""
        settings = self.findings.settings
        return f"{settings.model.name} adapted as {settings.adapted.name}" if settings.adapted else settings.model.name

    def taxon_class(self, column: int) -> str:
        """Return the class of a species, such as Aves, or an empty text if it is not known."""
        species = self.findings.own_species[column]
        is_bird = bird_names.meaning(species.code, species.scientific_name, species.common_name).entries
        return self._groups.get(species.code) or (BIRDS if is_bird else "")

    def ebird_names(self, column: int) -> Species:
        """Return a species' names in eBird. BirdNET 3's own follow a newer taxonomy than our table."""
        species = self.findings.own_species[column]
        has_own = species.code in self._groups and species.code != species.scientific_name
        return species if has_own else ebird_names(species) or species


def country_of(found: Found) -> str:
    """Return the ISO code of a file's country, by the time zone at its exact coordinates."""
    return _countries().get(zone_at(position), "") if (position := found.place.position) else ""


def with_full_names(species: Species) -> Species:
    """A model that was trained on codes or English names gets the rest from eBird's taxonomy."""
    if species.scientific_name or not (known := ebird_names(species)):
        return species
    return replace(species, scientific_name=known.scientific_name, common_name=species.common_name or known.common_name)


@cache
def _countries() -> dict[str, str]:
    lines = (files("tzdata") / "zoneinfo" / "zone.tab").read_text("utf-8").splitlines()
    return {cells[2]: cells[0] for line in lines if not line.startswith("#") and len(cells := line.split("\t")) > 2}
