"""Commands that evaluate and tune models, write and score submissions, and pack the Kaggle bundle."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import UserError
from . import options as shared


def _postprocess_flags(
    threshold: Annotated[float | None, Option(help="The minimum score to predict a species.")] = None,
    top_n: Annotated[int | None, Option(help="The maximum number of species in a 5 s row.")] = None,
    neighbour_sum: Annotated[bool | None, Option(help="Also predict the species of the adjacent windows.")] = None,
    smoothing: Annotated[float | None, Option(help="The weight of neighbouring windows, 0 to 1.")] = None,
    file_context: Annotated[
        float | None, Option(help="The weight of a species' best window in the file, 0 to 1.")
    ] = None,
) -> dict[str, Any]:
    return locals()


def _blending_flags(
    weights: Annotated[
        str | None,
        Option(metavar="W,W...|oof", help="A blend weight for each --model, or oof to fit them on out-of-fold scores."),
    ] = None,
    by_rank: Annotated[
        bool, Option("--by-rank", help="Blend the models' ranks in place of their probabilities.")
    ] = False,
    shift: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Also score windows shifted by this much, such as 2.5, and average."),
    ] = None,
) -> dict[str, Any]:
    return {"weights": weights, "by_rank": by_rank, "shift_s": shift}


@shared.with_flags(postprocess=_postprocess_flags, blending=_blending_flags)
def submit(
    models: shared.Models,
    data: shared.Data = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: OUTPUT_PATH/submission.csv.")] = None,
    scores: Annotated[Path | None, Option(metavar="FILE", help="Also write every probability.")] = None,
    species: shared.SpeciesList = None,
    *,
    postprocess: dict[str, Any],
    blending: dict[str, Any],
    deadline_min: Annotated[float | None, Option(min=0, help="Drop shifts and networks to finish in time.")] = None,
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
        postprocess=postprocess,
        **blending,
        deadline_s=None if deadline_min is None else 60 * deadline_min,
        device=device,
    )


def score(submission: Path, solution: Path) -> None:
    """Score a submission by its competition's metric."""
    from ..score import score_submission

    for name, value in score_submission(submission, solution).items():
        print(f"{name} {value:.4f}")


@shared.with_flags(postprocess=_postprocess_flags, blending=_blending_flags)
def evaluate(
    models: shared.Models,
    data: shared.Data = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: RUN/evaluation, or OUTPUT_PATH/evaluation.")
    ] = None,
    labels: shared.Labels = None,
    label_column: shared.LabelColumn = None,
    species: shared.SpeciesList = None,
    *,
    postprocess: dict[str, Any],
    blending: dict[str, Any],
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
    flags_of_task: dict[str, dict[str, object]] = {
        "audio": {"labels": labels, "label_column": label_column, "species": species, **postprocess}
        | {"weights": blending["weights"], "by_rank": blending["by_rank"] or None, "shift": blending["shift_s"]},
        "audiovisual": {"fusion": fusion},
        "detector": {
            "synthetic": synthetic or None,
            "size": size,
            "precision": None if precision == "auto" else precision,
        },
    }
    tasks = [task_of(model) for model in models]
    task = "audiovisual" if "audiovisual" in tasks else tasks[0]  # the other models then assist that one
    for other, flags in flags_of_task.items():
        given = [name.replace("_", "-") for name, value in flags.items() if value is not None]
        if given and other != task:
            raise UserError(f"--{given[0]} applies to models for {PURPOSES[other]}, and this is for {PURPOSES[task]}.")
    if task == "audio":
        from ..evaluate import evaluate_models

        evaluate_models(
            models,
            paths.data,
            out,
            labels=labels,
            label_column=label_column,
            species_list=species,
            postprocess=postprocess,
            device=device,
            **blending,
        )
    elif task == "audiovisual":
        from ..evaluate_media import evaluate_media

        evaluate_media(models, paths.data, out, fusion=fusion, device=device)
    else:
        from ..detect.evaluation import evaluate_detector

        evaluate_detector(
            shared.only(models), paths.data, out, synthetic=synthetic, size_px=size, device=device, precision=precision
        )


def tune(
    models: shared.Models,
    data: shared.Data = None,
    labels: shared.Labels = None,
    label_column: shared.LabelColumn = None,
    species: shared.SpeciesList = None,
    nocall_weight: Annotated[
        float, Option(help="The weight of a bird-free row: 1 for a leaderboard, more for fewer false alarms.")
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
    skip_wheels: Annotated[bool, Option("--skip-wheels", help="Do not download wheels.")] = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write the data set that the Kaggle notebook needs."""
    from ..bundle import write_bundle

    write_bundle(models, out, wheels=not skip_wheels, overwrite=overwrite)
