"""The command line. Each command imports its job when it runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .errors import UserError, first_line
from .schema import Device

app = typer.Typer(
    help="Identify birds in field recordings. Start with `fieldmark demo`. `train` may be left out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[Path | None, Option(metavar="DIR", help="The data folder. Default: the paths in params.py.")]
Models = Annotated[list[Path], Option("--model", metavar="RUN", help="A run, or BirdNET's .tflite. Repeat to blend.")]
SpeciesList = Annotated[Path | None, Option("--species", metavar="FILE", help="Answer for these species only.")]
OnDevice = Annotated[Device, Option("--device", help="Where networks run.")]
Labels = Annotated[
    Path | None, Option(metavar="PATH", help="A table of labels, or a folder of Raven or Audacity files.")
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The Raven column that names the species.")]
Threshold = Annotated[float | None, Option(help="The least score that names a species.")]
TopN = Annotated[int | None, Option(help="The most species in a 5 s row.")]
NeighbourSum = Annotated[bool | None, Option(help="Also name what the windows on either side hold.")]
Smoothing = Annotated[float | None, Option(help="The weight of neighbouring windows, 0 to 1.")]
FileContext = Annotated[float | None, Option(help="The weight of a species' best window in the file, 0 to 1.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result.")]
TRAIN_FLAGS = ("--config", "--data", "--out", "--set", "--overwrite")


@app.command()
def train(
    config: Annotated[str, Option(metavar="NAME", help="A config in configs.py.")],
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Default: OUTPUT_PATH/NAME.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Change a field. Repeat for more.")
    ] = None,
    more_changes: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a config into a run folder."""
    from .project import load_config, load_paths

    own_data = ["generated_data=false"] if data else []
    settings = load_config(config, [*own_data, *(changes or []), *(more_changes or [])])
    paths = load_paths(data)

    from .run_audio import train_audio

    train_audio(settings, paths, out or paths.output / config, name=config, overwrite=overwrite)


@app.command()
def demo(overwrite: Overwrite = False) -> None:
    """Train, submit and score on generated audio."""
    from .demo import run_demo

    run_demo(overwrite=overwrite)


@app.command()
def confidence(
    model: Annotated[Path, Option(metavar="RUN", help="A run with folds.")],
    data: Annotated[Path | None, Option(metavar="DIR", help="Default: the data that it trained on.")] = None,
    device: OnDevice = "auto",
) -> None:
    """Store out-of-fold confidence curves in a run."""
    from .confidence import compute_confidence

    compute_confidence(model, data, device=device)


@app.command()
def submit(
    models: Models,
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: OUTPUT_PATH/submission.csv.")] = None,
    scores: Annotated[Path | None, Option(metavar="FILE", help="Also write every probability.")] = None,
    species: SpeciesList = None,
    threshold: Threshold = None,
    top_n: TopN = None,
    neighbour_sum: NeighbourSum = None,
    smoothing: Smoothing = None,
    file_context: FileContext = None,
    deadline_min: Annotated[float | None, Option(min=0, help="Drop networks as needed to end by then.")] = None,
    device: OnDevice = "auto",
) -> None:
    """Write a Cornell or BirdCLEF submission."""
    from .project import load_paths
    from .submit import write_submission

    paths = load_paths(data)
    write_submission(
        models,
        paths.data,
        out or paths.output / "submission.csv",
        scores=scores,
        species_list=species,
        postprocess=_postprocess(threshold, top_n, neighbour_sum, smoothing, file_context),
        deadline_s=None if deadline_min is None else 60 * deadline_min,
        device=device,
    )


@app.command()
def score(submission: Path, solution: Path) -> None:
    """Score a submission by its competition's metric."""
    from .score import score_submission

    for name, value in score_submission(submission, solution).items():
        print(f"{name} {value:.4f}")


@app.command()
def evaluate(
    models: Models,
    data: Data = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: RUN/evaluation, or OUTPUT_PATH/evaluation.")
    ] = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    species: SpeciesList = None,
    threshold: Threshold = None,
    top_n: TopN = None,
    neighbour_sum: NeighbourSum = None,
    smoothing: Smoothing = None,
    file_context: FileContext = None,
    device: OnDevice = "auto",
) -> None:
    """Measure models on labelled soundscapes."""
    from .evaluate import default_folder, evaluate_models
    from .project import load_paths

    paths = load_paths(data)
    evaluate_models(
        models,
        paths.data,
        out or default_folder(models, paths.output),
        labels=labels,
        label_column=label_column,
        species_list=species,
        postprocess=_postprocess(threshold, top_n, neighbour_sum, smoothing, file_context),
        device=device,
    )


@app.command()
def tune(
    models: Models,
    data: Data = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    species: SpeciesList = None,
    nocall_weight: Annotated[
        float, Option(help="How often a bird-free row counts: 1 for a leaderboard, more for fewer false alarms.")
    ] = 3.0,
    device: OnDevice = "auto",
) -> None:
    """Fit post-processing on labelled soundscapes."""
    from .project import load_paths
    from .tune import tune_models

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


@app.command()
def pseudo_label(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Unlabelled soundscapes, or folders.")],
    models: Models,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the clips.")],
    min_score: Annotated[float, Option(help="The least score of a clip.")] = 0.7,
    per_species: Annotated[int, Option(help="The most clips of a species.")] = 200,
    species: SpeciesList = None,
    device: OnDevice = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Cut model-labelled training clips from soundscapes."""
    from .pseudo_label import write_pseudo_labels

    write_pseudo_labels(
        sources,
        models,
        out,
        min_score=min_score,
        per_species=per_species,
        species_list=species,
        device=device,
        overwrite=overwrite,
    )


@app.command()
def bundle(
    models: Models,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder to upload.")],
    skip_wheels: Annotated[bool, Option("--skip-wheels", help="Download nothing.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write the data set that the Kaggle notebook needs."""
    from .bundle import write_bundle

    write_bundle(models, out, wheels=not skip_wheels, overwrite=overwrite)


@app.command("import")
def import_(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="One model's folds.")],
    config: Annotated[str | None, Option(metavar="NAME", help="Default: told by the files' names.")] = None,
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Default: OUTPUT_PATH/NAME.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn the authors' published .pt files into a run."""
    from .import_weights import import_weights
    from .project import load_paths

    import_weights(files, config, load_paths(data), out, overwrite=overwrite)


@app.command()
def init() -> None:
    """Write params.py and configs.py into the working folder."""
    from .project import USER_FILES, write_user_files

    written = write_user_files()
    for name in USER_FILES:
        print(f"Wrote {name}" if name in written else f"Kept the {name} that is here")


def _postprocess(*values: object) -> dict[str, object]:
    return dict(zip(("threshold", "top_n", "neighbour_sum", "smoothing", "file_context"), values, strict=True))


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].partition("=")[0] in TRAIN_FLAGS:
        arguments.insert(0, "train")
    try:
        app(arguments, prog_name="fieldmark")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:  # a full disk, a folder without permission
        where = f": {error.filename2 or error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or first_line(error)}{where}")
