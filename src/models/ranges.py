"""Load range models, which predict how likely each species is at a location in a given week of the year."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..common.species import Species, match
from ..errors import UserError, first_line
from ..formats.species_list import read_label_table, read_text_labels, species_in
from ..formats.tables import has_columns
from . import birdnet, onnx_models
from .base import Companions
from .download import fetch, is_cached, unpacked
from .pretrained import BIRDNET_2, BIRDNET_2_ZIP, BIRDNET_3, BIRDNET_3_LABELS, GEOMODEL, PUBLISHED
from .registry import companions_of

WEEKS = 48  # four to a month
ALL_YEAR = -1
MIN_PROBABILITY = 0.03  # the threshold that BirdNET's authors use
META_MODEL_NAME = "BirdNET v2.4's range model"
GEOMODEL_NAME = "BirdNET+ Geomodel"
# Range model files to look for next to an audio model, in order of preference.
META_MODEL_FILES = ("meta-model.tflite", "*_MData_Model_V2_*.tflite", "*_MData_Model_*.tflite")
GEOMODEL_FILES = ("BirdNET+_Geomodel*.onnx", "BirdNET+_Geomodel*/BirdNET+_Geomodel*.onnx", "BirdNET+_Geomodel*.zip")
WAY_OUT = f"Or run `fieldmark models --fetch {BIRDNET_3}` when you are online, or leave the coordinates out."


@dataclass(frozen=True)
class RangeModel:
    """A loaded range model. `predict` maps a latitude, longitude and week to a probability for each of `species`."""

    name: str
    licence: str
    species: tuple[Species, ...]
    predict: Callable[[float, float, int], np.ndarray]


class Ranges:
    """A range model aligned with a list of species. `known` marks the species that the range model covers."""

    def __init__(self, model: RangeModel, species: Sequence[Species]) -> None:
        positions = match(species, model.species)
        self.name = model.name
        self.licence = model.licence
        self.known = np.array([index is not None for index in positions], bool)
        self._columns = np.array([index for index in positions if index is not None], int)
        self._predict = model.predict

    def probabilities(self, latitude: ArrayLike, longitude: ArrayLike, week: ArrayLike) -> np.ndarray:
        """Return probabilities (places, species), with 1 for unknown species. The arguments broadcast to (places,)."""
        queries = np.column_stack([np.ravel(values) for values in np.broadcast_arrays(latitude, longitude, week)])
        distinct, rows = np.unique(queries.astype(float), axis=0, return_inverse=True)
        result = np.ones((len(distinct), len(self.known)), np.float32)
        for row, (north, east, when) in zip(result, distinct.tolist(), strict=True):
            if not (abs(north) <= 90 and abs(east) <= 180):
                raise UserError(
                    f"{north:g}, {east:g} is not a place: latitude runs from -90 to 90, and longitude from -180 to 180."
                )
            if when != ALL_YEAR and when not in range(1, WEEKS + 1):
                raise UserError(f"A week runs from 1 to {WEEKS}, four to a month, so {when:g} is not valid.")
            row[self.known] = self._predict(north, east, int(when))[self._columns]
        return result[rows.ravel()]


def week_of(day: date) -> int:
    """Return BirdNET's week number, from 1 to 48. Weeks start on days 1, 8, 15 and 22 of each month."""
    return 4 * (day.month - 1) + min((day.day - 1) // 7, 3) + 1


def open_ranges(species: Sequence[Species], source: str = "") -> Ranges:
    """Open the range model of the model `source` for `species`. Fall back on a cached one, or download the default."""
    companions = companions_of(source)
    return Ranges(_local_range_model(companions) or published_range_model(companions.published), species)


def _local_range_model(companions: Companions) -> RangeModel | None:
    """Open any range model of the same BirdNET version beside an audio model. Only .onnx models set `labels`."""
    if companions.folder is None:
        return None
    patterns = GEOMODEL_FILES if companions.labels else META_MODEL_FILES
    file = next((file for pattern in patterns for file in sorted(companions.folder.glob(pattern))), None)
    if file is None:
        return None
    return _open_geomodel(file, companions.labels) if companions.labels else _open_meta_model(file)


def published_range_model(name: str) -> RangeModel:
    """Open the range model of the published model `name`. If it has none, use a cached one or the default."""
    if name == BIRDNET_2 or (name != BIRDNET_3 and not is_cached(GEOMODEL) and is_cached(BIRDNET_2_ZIP)):
        (archive,) = fetch([BIRDNET_2_ZIP], PUBLISHED[BIRDNET_2].title, WAY_OUT)
        return _open_meta_model(unpacked(archive, birdnet.ZIP_MEMBERS) / META_MODEL_FILES[0])
    (archive,) = fetch([GEOMODEL], GEOMODEL_NAME, WAY_OUT)
    audio_labels = fetch([BIRDNET_3_LABELS], PUBLISHED[BIRDNET_3].title, WAY_OUT)[0] if name == BIRDNET_3 else None
    return _open_geomodel(archive, audio_labels)


def _open_meta_model(path: Path) -> RangeModel:
    """Open BirdNET v2.4's .tflite range model, which its authors call the meta model."""
    birdnet.require_litert()
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def predict(latitude: float, longitude: float, week: int) -> np.ndarray:
        interpreter.set_tensor(place["index"], np.array([[latitude, longitude, week]], np.float32))
        interpreter.invoke()
        return interpreter.get_tensor(output["index"])[0]

    labels = birdnet.find_labels(path)
    try:
        # The default delegate would copy the weights, which is wasteful for a network called only a few times.
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1, experimental_op_resolver_type=plain)
        interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise UserError(f"{path} is not a model that LiteRT can open: {first_line(error)}") from None
    place = interpreter.get_input_details()[0]
    output = interpreter.get_output_details()[0]
    model = RangeModel(META_MODEL_NAME, PUBLISHED[BIRDNET_2].licence, read_text_labels(labels), predict)
    return _check_range_model(model, path, labels)


def _open_geomodel(path: Path, audio_labels: Path | None) -> RangeModel:
    from .onnx_session import open_session

    def predict(latitude: float, longitude: float, week: int) -> np.ndarray:
        weeks = range(1, WEEKS + 1) if week == ALL_YEAR else [week]
        places = np.array([[latitude, longitude, number] for number in weeks], np.float32)
        return session.run(None, {session.get_inputs()[0].name: places})[0].max(axis=0)

    if path.suffix == ".zip":
        folder = unpacked(path, ("*_FP16.onnx", "*_Labels.csv"))
        path = next(folder.glob("*.onnx"), path)
    labels = onnx_models.find_labels(path)
    session = open_session(path, 1, by_path=True)
    model = RangeModel(GEOMODEL_NAME, PUBLISHED[BIRDNET_3].licence, _geomodel_species(labels, audio_labels), predict)
    return _check_range_model(model, path, labels)


def _geomodel_species(labels: Path, audio_labels: Path | None) -> tuple[Species, ...]:
    """Return the geomodel's species, named as in the audio model's labels wherever the `birdnet_id` matches."""
    table = read_label_table(labels)
    by_id = {}
    if audio_labels and has_columns(audio_labels, "birdnet_id"):
        audio = read_label_table(audio_labels)
        by_id = dict(zip(audio.optional("birdnet_id"), species_in(audio), strict=True))
        by_id.pop("", None)
    return tuple(by_id.get(key, row) for key, row in zip(table.optional("birdnet_id"), species_in(table), strict=True))


def _check_range_model(model: RangeModel, path: Path, labels: Path) -> RangeModel:
    try:
        shape = model.predict(0, 0, 1).shape
    except Exception as error:  # the errors of the two runtimes share no base class
        raise UserError(f"{path} does not take a latitude, a longitude and a week ({first_line(error)}).") from None
    if shape != (len(model.species),):
        raise UserError(f"{path} does not give a probability for all {len(model.species):,} species in {labels}.")
    return model
