"""What `tune` fitted, as it is stored in a run: one entry for each set of models that it was fitted for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..common.settings import build
from ..common.species import Species, from_label, match
from ..common.storage import Format, read_json, write_json
from ..schema import PostProcess
from .run_folder import TUNED


def _add_species(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew each species by its code alone."""
    entries = [
        {**entry, "species": [asdict(from_label(code)) for code in entry.get("thresholds", {})]}
        for entry in content.get("entries", [])
    ]
    return {**content, "entries": entries}


TUNED_FORMAT = Format("tuned settings", [_add_species])


@dataclass(frozen=True)
class Tuning:
    """`weights` has each model's weight by its fingerprint; `thresholds` has, by code, the `species` with their own."""

    postprocess: PostProcess
    weights: dict[str, float]
    thresholds: dict[str, float] = field(default_factory=dict)
    report: dict[str, float | str] = field(default_factory=dict)
    species: tuple[Species, ...] = ()

    def thresholds_for(self, species: Sequence[Species]) -> dict[str, float]:
        """The thresholds by the codes of `species`, which may be another list's than the one that was tuned on."""
        named = {each.code: each for each in self.species}
        positions = match([named.get(code) or from_label(code) for code in self.thresholds], species)
        pairs = zip(positions, self.thresholds.values(), strict=True)
        return {species[at].code: threshold for at, threshold in pairs if at is not None}


def find_tuning(models: Sequence[Path], fingerprints: Sequence[str]) -> Tuning | None:
    """The entry for just these models, in any order, from the first of them that has one."""
    stored = (tuning for model in models for tuning in _read(model))
    return next((tuning for tuning in stored if tuning.weights.keys() == set(fingerprints)), None)


def store_tuning(run: Path, tuning: Tuning) -> None:
    others = [each for each in _read(run) if each.weights.keys() != tuning.weights.keys()]
    write_json(run / TUNED, TUNED_FORMAT, {"entries": [asdict(each) for each in (*others, tuning)]})


def _read(model: Path) -> list[Tuning]:
    path = model / TUNED
    return (
        [build(Tuning, entry) for entry in read_json(path, TUNED_FORMAT).get("entries", [])] if path.is_file() else []
    )
