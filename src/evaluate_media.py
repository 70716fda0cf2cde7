"""The `evaluate` job for photos and videos: top-1 and top-5 of the image model, the audio model and their fusion."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from .common import plots
from .common.logging import log, progress
from .common.species import Species, match
from .common.storage import check_writable, write_json
from .common.window_scores import Scores
from .errors import UserError, some
from .formats import media_sets
from .formats.media_sets import Asset, Ssw60
from .formats.tables import write_table
from .identify.cards import draw_card
from .identify.identifier import Identification, Identifier, Method, open_identifier
from .media.images import PHOTO_SUFFIXES
from .media.video import VIDEO_SUFFIXES
from .models import run_folder
from .models.run_folder import BY_SPECIES, CONFUSION, METRICS, METRICS_FORMAT
from .schema import Device

PREDICTIONS = "predictions.csv"
CONFUSIONS = "confusions.csv"
NO_ANSWER = -1


@dataclass(frozen=True)
class MediaEvaluation:
    """The result of `evaluate_media`. `answers` has each asset's top species column by sight, by sound and fused."""

    figures: dict[str, float]
    identifier: Identifier
    assets: list[Asset]
    truth: list[Species]
    answers: dict[str, np.ndarray]

    def disagreements(self, most: int = 6) -> list[plots.Plot]:
        """Draw cards for up to `most` files where a bird is heard and the two models name different species."""
        if not {"sight", "sound"} <= self.answers.keys():
            raise UserError("Sight and sound can disagree only on videos with sound, and with a model for each.")
        cards: list[plots.Plot] = []
        by_image = self.answers["sight"]
        by_audio = self.answers["sound"]
        for row in np.flatnonzero((by_image != by_audio) & (by_image != NO_ANSWER) & (by_audio != NO_ANSWER)):
            if len(cards) < most and "sound" in (seen := self.identifier.identify(self.assets[row].path)).decided_by:
                title = f"{self.assets[row].name} (labelled {self.truth[row].common_name or self.truth[row].code})"
                cards.append(draw_card(title, seen, self.identifier))
        return cards


def evaluate_media(
    models: Sequence[Path | str],
    data: Path | str,
    out: Path | str,
    *,
    fusion: Method | None = None,
    device: Device = "auto",
) -> MediaEvaluation:
    """Measure top-1 and top-5 accuracy on photos or videos. A model without an answer for a file counts as wrong.

    Args:
        models: an audiovisual run or its export and, optionally, an audio model and a detector to crop the images.
        data: a folder in SSW60's layout, whose test videos are used, or with a folder for each species.
        out: the folder for `metrics.json`, the tables and the confusion matrix.
        fusion: `score` or `calibrated`; by default the run's own.
        device: where the networks run.

    Returns:
        The metrics by name as `figures`, such as `fused_top1`, and `disagreements(most)` for cards to look at.

    Example:
        import fieldmark

        print(fieldmark.evaluate_media(["output/ssw60_laptop"], "ssw60", "measured").figures["fused_top1"])
    """
    out = Path(out)
    data = Path(data)
    check_writable(out / METRICS)
    species, listed, what = _read_test_set(data)
    identifier = open_identifier(models, method=fusion, device=device)
    columns = match(species, identifier.species)
    if unknown := [species[label] for label in sorted({asset.label for asset in listed}) if columns[label] is None]:
        if all(columns[asset.label] is None for asset in listed):
            raise UserError(f"The model knows no species of {data}, such as {some(unknown, 3)}.")
        log.warning(f"unknown to the model, so always wrong: {some(unknown)}")
    assets, scores, look_unknown = _identify_all(listed, identifier)
    labels = np.array([asset.label for asset in assets])
    truth = [species[asset.label] for asset in assets]
    ranks = {side: _ranks(table.values, [columns[label] for label in labels]) for side, table in scores.items()}
    answers = {
        side: np.where(np.isnan(table.values).all(axis=1), NO_ANSWER, np.nan_to_num(table.values).argmax(axis=1))
        for side, table in scores.items()
    }
    metrics = {f"{side}_top{k}": float((rank <= k).mean()) for side, rank in ranks.items() for k in (1, 5)}
    log.info(f"{len(assets):,} {what}, {len(set(labels)):,} species\n         top-1  top-5  answered")
    for side in ranks:
        answered = (answers[side] != NO_ANSWER).sum()
        log.info(f"  {side:<7}{metrics[f'{side}_top1']:.3f}  {metrics[f'{side}_top5']:.3f}  {answered:,}")
    if look_unknown:
        metrics["none_of_these"] = float(np.mean(look_unknown))
        log.info(f"Marked 'none of these' by the image model, but still ranked: {sum(look_unknown):,}")

    result = MediaEvaluation(metrics, identifier, assets, truth, answers)
    _write_tables(result, ranks, out)
    for side, table in scores.items():
        run_folder.write_scores(out / f"{side}_scores.npz", table)
    origins = _provenance(identifier, cite=media_sets.is_ssw60(data))
    for name, lines in origins.items():
        log.info(f"{name.replace('_', ' ').capitalize()}: {'; '.join(lines) or 'none'}")
    counts = {"measured_on": what, "files": len(assets), "skipped": len(listed) - len(assets)}
    write_json(out / METRICS, METRICS_FORMAT, {**metrics, **counts, "fusion": vars(identifier.fusion), **origins})
    log.info(f"Wrote {METRICS}, {BY_SPECIES}, {PREDICTIONS} and the confusions to {out}")
    return result


def _read_test_set(data: Path) -> tuple[tuple[Species, ...], list[Asset], str]:
    """Return the test set's species, its files, and a phrase that describes it."""
    if not media_sets.is_ssw60(data):
        species, assets = media_sets.read_species_folders(data, "test", PHOTO_SUFFIXES + VIDEO_SUFFIXES)
        if not media_sets.has_splits(data) and data.resolve().name.lower() not in ("test", "val", "validation"):
            log.warning(
                f"{data} has no test folder, so all files are scored. Any training files will inflate the accuracy."
            )
        return species, assets, "files"
    ssw60 = Ssw60(data)
    parts = (media_sets.VIDEOS, *media_sets.PHOTO_SETS["both"])
    part = next((part for part in parts if (data / f"{part}.csv").exists()), parts[0])
    if not (assets := ssw60.assets(part, "test")):
        raise UserError(f"{data / part}.csv has no row of the test split.")
    return ssw60.species, assets, "test videos" if part == media_sets.VIDEOS else f"test photos of {part}"


def _identify_all(listed: Sequence[Asset], identifier: Identifier) -> tuple[list[Asset], dict[str, Scores], list[bool]]:
    """Return the readable files, their sight, sound and fused scores, and which look unknown to the image model."""
    assets = []
    absent = np.full(len(identifier.species), np.nan)
    rows: dict[str, list[np.ndarray]] = {"sight": [], "sound": [], "fused": []}
    unknown = []
    answers = identifier.identify_all(asset.path for asset in listed)
    for asset, identification in zip(progress(listed, what="Identifying", unit="file"), answers, strict=True):
        if not isinstance(identification, Identification):
            log.warning(f"left out {asset.name}: {identification}")
            continue
        assets.append(asset)
        if identification.unknown is not None:
            unknown.append(identification.unknown)
        sides = {"sight": identification.image, "sound": identification.audio, "fused": identification.fused}
        for side, values in sides.items():
            rows[side].append(absent if values is None else values)
    if not assets:
        raise UserError("No file could be read.")
    names = np.array([asset.name for asset in assets])
    zeros = np.zeros(len(assets))
    answered = {side: np.array(values, np.float32) for side, values in rows.items() if not np.isnan(values).all()}
    scores = {side: Scores(names, zeros, zeros, identifier.species, values) for side, values in answered.items()}
    return assets, scores, unknown


def _ranks(values: np.ndarray, truth: Sequence[int | None]) -> np.ndarray:
    """Return the true species' rank in each row, from 1, with ties counted against it. It is infinite if unscored."""
    true_scores = np.array(
        [np.nan if column is None else row[column] for row, column in zip(values, truth, strict=True)]
    )
    return np.where(np.isnan(true_scores), np.inf, (values >= true_scores[:, None]).sum(axis=1))


def _provenance(identifier: Identifier, *, cite: bool) -> dict[str, list[str]]:
    """List the models' training data and pretrained weights, which SSW60 asks every result to state."""
    models = [identifier.image_model] if identifier.image_model else []
    origins = {
        "training_data": [line for model in models for line in model.settings.trained_on],
        "pretrained_weights": [line for model in models for line in model.settings.pretrained_weights],
    }
    if (audio_model := identifier.audio_model) and not any(audio_model.path.parent == model.folder for model in models):
        origins["other_models"] = [audio_model.name]
    if identifier.detector:
        origins.setdefault("other_models", []).append(identifier.detector.name)
    return origins | ({"cite": [media_sets.CITATION]} if cite else {})


def _write_tables(result: MediaEvaluation, ranks: dict[str, np.ndarray], out: Path) -> None:
    """Write the predictions, the accuracy per species, the most frequent confusions and the confusion matrix."""
    codes = np.array([species.code for species in result.truth])
    named = {
        side: [result.identifier.species[column].code if column != NO_ANSWER else "" for column in best]
        for side, best in result.answers.items()
    }
    names = [asset.name for asset in result.assets]
    write_table(out / PREDICTIONS, ("file", "species_code", *named), zip(names, codes, *named.values(), strict=True))
    titles = [f"{side}_top{k}" for side in ranks for k in (1, 5)]
    rows = (
        (
            species.code,
            species.common_name,
            int(mask.sum()),
            *(float((rank[mask] <= k).mean()) for rank in ranks.values() for k in (1, 5)),
        )
        for species, mask in ((species, codes == species.code) for species in dict.fromkeys(result.truth))
    )
    write_table(out / BY_SPECIES, ("species_code", "common_name", "files", *titles), rows)

    pairs = Counter(
        (true, true if rank == 1 else best)
        for true, best, rank in zip(codes.tolist(), named["fused"], ranks["fused"], strict=True)
    )
    wrong = [(true, best, count) for (true, best), count in pairs.most_common() if true != best]
    write_table(out / CONFUSIONS, ("species_code", "taken_for", "files"), wrong)
    if wrong:
        log.info("Most often confused: " + some((f"{true} as {best} ({count})" for true, best, count in wrong), 4))
    involved = [code for true, best, _ in wrong for code in (true, best)] + codes.tolist()
    drawn = sorted(list(dict.fromkeys(involved))[: plots.MAX_SPECIES_DRAWN])
    plots.confusion(drawn, np.array([[pairs[true, best] for best in drawn] for true in drawn])).save(out / CONFUSION)


class _CallableModule(ModuleType):
    """A module type that makes `fieldmark.evaluate_media(...)` call the function, though the module shares its name."""

    __call__ = staticmethod(evaluate_media)


sys.modules[__name__].__class__ = _CallableModule
