"""The settings that a scan stores between commands. A new field with a default needs no migration."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..common.species import Species
from ..common.window_scores import FAINT_FLOOR
from ..models.base import Predictor
from ..models.pretrained import BIRDNET_2, PUBLISHED
from ..models.run_folder import find_tuning
from .sites import Site

BASE = 0  # the layer of the base model's scores, which are computed from the audio
SMOOTHED_FLOOR = 5e-5  # a neighbour under this cannot change a smoothed score's last decimal
IMPORTED = "imported"  # the fingerprint of a scan that was made from another program's results
EVERY_SPECIES = "all"  # as an allowed species, this switches the range filter off


@dataclass(frozen=True, kw_only=True)
class ScanModel:
    """A description of a scan's model and windows. `thresholds` has the per-species thresholds from `tune`."""

    name: str
    fingerprint: str
    terms: str
    species: tuple[Species, ...]
    rate_hz: int
    window_s: float
    step_s: float
    smoothing: float
    threshold: float
    thresholds: dict[str, float]
    source: str = ""  # the name or path with which to open the model again

    @property
    def title(self) -> str:
        """The model's name and version. A model that is not published has its fingerprint for a version."""
        if self.name == "BirdNET":  # the file of v2.4, or a classifier that was trained on it
            published = PUBLISHED[BIRDNET_2]
            if len(self.species) == published.classes:
                return published.title
            return f"{published.title} with classifier {self.fingerprint[:8]}"
        is_published = any(self.name == model.title for model in PUBLISHED.values())
        return self.name if is_published or self.fingerprint == IMPORTED else f"{self.name} {self.fingerprint[:8]}"

    @property
    def floor(self) -> float:
        """The lowest score that the scan stores."""
        return SMOOTHED_FLOOR if self.smoothing else FAINT_FLOOR


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """The settings that decide which scores count as detections, and how they are named. Species are given by code.

    `common_names` holds the names in `language`, so that the tables need no label files later.
    """

    min_score: float | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    species: tuple[str, ...] | None = None
    merge: bool = False
    position: tuple[float, float] | None = None  # for files without coordinates of their own
    allowed: tuple[str, ...] = ()  # species that are kept whatever the range model says
    language: str = ""
    common_names: dict[str, str] = field(default_factory=dict)
    first_day: str = ""  # ISO 8601
    last_day: str = ""
    only_sites: tuple[str, ...] = ()
    occasion: str = ""  # as `Occasions` takes it
    # For Darwin Core, eBird and the client's report:
    confirmed_only: bool = False
    exact_coordinates: bool = False
    withheld: tuple[str, ...] = ()

    @property
    def has_limits(self) -> bool:
        return bool(self.first_day or self.last_day or self.only_sites)


@dataclass(frozen=True, kw_only=True)
class ScanSettings:
    """All the stored settings of a scan.

    In a shard, `archive` is a digest of the file names of all shards, and `probes` has digests of a few of those files.
    The scores of an `adapted` model are stored in `layer`, beside those of its base `model`.
    """

    model: ScanModel
    root: str
    finished: bool = False
    shard: tuple[int, int] | None = None
    archive: str = ""
    probes: tuple[str, ...] = ()
    channel: int | None = None
    embeddings: bool = True
    adapted: ScanModel | None = None
    layer: int = BASE
    sites: tuple[Site, ...] = ()
    selection: TableSettings = TableSettings()

    def unmerged(self, min_score: float | None = None) -> "ScanSettings":
        """Return these settings with a detection for each window, and with `min_score` for all species if given."""
        changes: dict[str, Any] = {"min_score": min_score, "thresholds": {}} if min_score else {}
        return replace(self, selection=replace(self.selection, merge=False, **changes))

    @property
    def shown(self) -> ScanModel:
        """The model whose scores are in the tables."""
        return self.adapted or self.model

    @property
    def model_title(self) -> str:
        """The name and version that every output gives. An adapted model also names its base."""
        return f"{self.model.title} adapted as {self.adapted.title}" if self.adapted else self.model.title

    @property
    def is_imported(self) -> bool:
        return self.model.fingerprint == IMPORTED

    @property
    def how_to_add_embeddings(self) -> str:
        if self.is_imported:
            return (
                "Imported results have none: scan the audio into a new folder, and carry verdicts over with `review`."
            )
        return "Run the scan's command again with --embeddings."


def describe(predictor: Predictor, source: str, step_s: float) -> ScanModel:
    """Build the ScanModel of a predictor, with its tuned post-processing and thresholds if it has any."""
    tuning = find_tuning([predictor.path], [predictor.fingerprint])
    postprocess = (tuning or predictor).postprocess
    return ScanModel(
        name=predictor.name,
        fingerprint=predictor.fingerprint,
        terms=predictor.licence,
        species=predictor.species,
        rate_hz=predictor.rate_hz,
        window_s=predictor.window_s,
        step_s=step_s,
        smoothing=postprocess.smoothing,
        threshold=postprocess.threshold,
        thresholds=tuning.thresholds_for(predictor.species) if tuning else {},
        source=source,
    )
