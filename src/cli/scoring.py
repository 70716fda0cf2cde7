"""Commands that measure models and write submissions."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import UserError
from . import options as shared


def submit(
    models: shared.Models,
    data: shared.Data = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: OUTPUT_PATH/submission.csv.")] = None,
    scores: Annotated[Path | None, Option(metavar="FILE", help="Also write every probability.")] = None,
    species: shared.SpeciesList = None,
    threshold: shared.Threshold = None,
    top_n: shared.TopN = None,
    neighbour_sum: shared.NeighbourSum = None,
    smoothing: shared.Smoothing = None,
    file_context: shared.FileContext = None,
    weights: shared.Weights = None,
    by_rank: shared.ByRank = False,
    shift: shared.Shift = None,
    deadline_min: Annotated[float | None, Option(min=0, help="Drop shifts and networks to end by then.")] = None,
    device: shared.OnDevice = "auto",
) -> None:
    """Write a Cornell or BirdCLEF submission."""
    from ..project import load_paths
    from ..submit import write_submission

    paths = load_paths(data)
    write_submission(
        models,
        paths.data,
        out or paths.output / "submission.csv",
        scores=scores,
        species_list=species,
        postprocess=_postprocess(threshold, top_n, neighbour_sum, smoothing, file_context),
        weights=weights,
        by_rank=by_rank,
        shift_s=shift,
        deadline_s=None if deadline_min is None else 60 * deadline_min,
        device=device,
    )


def score(submission: Path, solution: Path) -> None:
    """Score a submission by its competition's metric."""
    from ..score import score_submission

    for name, value in score_submission(submission, solution).items():
        print(f"{name} {value:.4f}")


def evaluate(
    models: shared.Models,
    data: shared.Data = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: RUN/evaluation, or OUTPUT_PATH/evaluation.")
    ] = None,
    labels: shared.Labels = None,
    label_column: shared.LabelColumn = None,
    species: shared.SpeciesList = None,
    threshold: shared.Threshold = None,
    top_n: shared.TopN = None,
    neighbour_sum: shared.NeighbourSum = None,
    smoothing: shared.Smoothing = None,
    file_context: shared.FileContext = None,
    weights: shared.Weights = None,
    by_rank: shared.ByRank = False,
    shift: shared.Shift = None,
    fusion: shared.Fusion = None,
    synthetic: Annotated[bool, Option("--synthetic", help="For a detector: also blur and cover the birds.")] = False,
    size: shared.Size = None,
    device: shared.OnDevice = "auto",
    precision: shared.Precision = "auto",
) -> None:
    """Measure models on labelled soundscapes, videos or photos."""
    from ..models.registry import results_folder, task_of
    from ..models.run_folder import EVALUATION
    from ..project import load_paths
    from ..schema import PURPOSES

    paths = load_paths(data)
    own_folder = results_folder(models[0]) if len(models) == 1 else None
    out = out or (own_folder or paths.output) / EVALUATION
    changes = _postprocess(threshold, top_n, neighbour_sum, smoothing, file_context)

    def on_soundscapes() -> None:
        from ..evaluate import evaluate_models

        evaluate_models(
            models,
            paths.data,
            out,
            labels=labels,
            label_column=label_column,
            species_list=species,
            postprocess=changes,
            weights=weights,
            by_rank=by_rank,
            shift_s=shift,
            device=device,
        )

    def on_photos_and_videos() -> None:
        from ..identify.evaluation import evaluate_media

        evaluate_media(models, paths.data, out, fusion=fusion, device=device)

    def on_boxes() -> None:
        from ..detect.evaluation import evaluate_detector

        evaluate_detector(
            shared.only(models), paths.data, out, synthetic=synthetic, size_px=size, device=device, precision=precision
        )

    # Each task's job, and the flags that only it takes.
    blend_flags = {"weights": weights, "by_rank": by_rank or None, "shift": shift}
    audio_flags = {"labels": labels, "label_column": label_column, "species": species, **changes, **blend_flags}
    box_flags = {"synthetic": synthetic or None, "size": size, "precision": None if precision == "auto" else precision}
    jobs: dict[str, tuple[Callable[[], None], dict[str, object]]] = {
        "audio": (on_soundscapes, audio_flags),
        "audiovisual": (on_photos_and_videos, {"fusion": fusion}),
        "detector": (on_boxes, dict(box_flags)),
    }
    tasks = [task_of(model) for model in models]
    task = "audiovisual" if "audiovisual" in tasks else tasks[0]  # the others then serve that one
    for other, (_, flags) in jobs.items():
        given = [name.replace("_", "-") for name, value in flags.items() if value is not None]
        if given and other != task:
            raise UserError(f"--{given[0]} applies to models for {PURPOSES[other]}, and this is for {PURPOSES[task]}.")
    job, _ = jobs[task]
    job()


def tune(
    models: shared.Models,
    data: shared.Data = None,
    labels: shared.Labels = None,
    label_column: shared.LabelColumn = None,
    species: shared.SpeciesList = None,
    nocall_weight: Annotated[
        float, Option(help="How often a bird-free row counts: 1 for a leaderboard, more for fewer false alarms.")
    ] = 3.0,
    device: shared.OnDevice = "auto",
) -> None:
    """Fit post-processing on labelled soundscapes."""
    from ..project import load_paths
    from ..tune import tune_models

    folder = load_paths(data).data
    tune_models(
        models,
        folder,
        labels=labels,
        label_column=label_column,
        species_list=species,
        nocall_weight=nocall_weight,
        device=device,
    )


def bundle(
    models: shared.Models,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder to upload.")],
    skip_wheels: Annotated[bool, Option("--skip-wheels", help="Download nothing.")] = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write the data set that the Kaggle notebook needs."""
    from ..bundle import write_bundle

    write_bundle(models, out, wheels=not skip_wheels, overwrite=overwrite)


def _postprocess(*values: object) -> dict[str, object]:
    return dict(zip(("threshold", "top_n", "neighbour_sum", "smoothing", "file_context"), values, strict=True))


COMMANDS = (evaluate, tune, submit, score, bundle)
