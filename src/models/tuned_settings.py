"""What `tune` fitted, as it is stored in a run: one entry for each set of models that it was fitted for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..common.settings import build
from ..common.storage import Format, read_json, write_json
from ..schema import PostProcess
from .run_folder import TUNED

TUNED_FORMAT = Format("tuned settings")


@dataclass(frozen=True)
class Tuning:
    """`weights` has each model's weight by its fingerprint; `thresholds` has those species with their own."""

    postprocess: PostProcess
    weights: dict[str, float]
    thresholds: dict[str, float] = field(default_factory=dict)
    report: dict[str, float | str] = field(default_factory=dict)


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
