"""The fitted fusions of an audiovisual run, one for each method."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from .errors import UserError
from .fusion import Fusion
from .run_folder import FUSION
from .settings import build
from .storage import read_json, write_json


def write_fusions(run: Path, fusions: Iterable[Fusion], fitted_on: str) -> None:
    write_json(run / FUSION, {"fitted_on": fitted_on, "fusions": [asdict(fusion) for fusion in fusions]})


def read_fusion(run: Path, method: str) -> Fusion:
    stored = read_json(run / FUSION).get("fusions", ()) if (run / FUSION).is_file() else ()
    if found := [fusion for fusion in (build(Fusion, values) for values in stored) if fusion.method == method]:
        return found[0]
    raise UserError(f"The run in {run} has lost its {FUSION}, or the {method} fusion in it. Copy the whole folder.")
