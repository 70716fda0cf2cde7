"""Commands that download training data, and train, import, export and describe models."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from . import options as shared


def train(
    config: Annotated[str, Option(metavar="NAME", help="A config in configs.py.")],
    data: shared.Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Default: OUTPUT_PATH/NAME.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Change a config field. Repeat for more.")
    ] = None,
    more_changes: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Train a model, or resume its training. `train` may be left out."""
    from ..project import load_config, load_paths

    changes = [*(changes or []), *(more_changes or [])]
    settings = load_config(config, changes)
    paths = load_paths(data)
    out = out or paths.output / config
    # Several runs of one config are told apart by their folders.
    name = config if out.absolute().name == config else f"{out.absolute().name} ({config})"
    if settings.kind == "audio":
        from ..corpus.soundscape_files import check_place
        from ..formats.training_data import find_data

        settings = load_config(config, ["generated_data=false", *changes]) if data else settings
        # Missing data is reported before torch is imported, which takes seconds.
        if settings.recipe == "soundscapes":
            check_place(paths.data)
        elif not settings.generated_data:
            find_data(paths, extra=settings.extra, needs_noise=settings.needs_noise)
        from ..run_audio import train_audio

        train_audio(settings, paths, out, name=name, overwrite=overwrite)
    elif settings.kind == "audiovisual":
        from ..run_audiovisual import train_audiovisual

        train_audiovisual(settings, paths, out, name=name, overwrite=overwrite)
    else:
        from ..run_detector import train_detector

        train_detector(settings, paths, out, name=name, overwrite=overwrite)


def demo(overwrite: shared.Overwrite = False) -> None:
    """Train, submit and score on generated audio."""
    from .demo import run_demo

    run_demo(overwrite=overwrite)


def confidence(
    model: Annotated[Path, Option(metavar="RUN", help="A run with folds.")],
    data: Annotated[Path | None, Option(metavar="DIR", help="Default: the data that it trained on.")] = None,
    device: shared.OnDevice = "auto",
) -> None:
    """Store out-of-fold confidence curves in a run."""
    from ..confidence import compute_confidence

    compute_confidence(model, data, device=device)


def pseudo_label(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Unlabelled soundscapes, or folders.")],
    models: shared.Models,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the clips.")],
    min_score: Annotated[float, Option(help="The minimum score of a clip.")] = 0.7,
    per_species: Annotated[int, Option(help="The maximum number of clips per species.")] = 200,
    species: shared.SpeciesList = None,
    device: shared.OnDevice = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Cut model-labelled training clips from soundscapes."""
    from ..training.pseudo_label import write_pseudo_labels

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


def import_(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="The checkpoints of one model's folds.")],
    config: Annotated[str | None, Option(metavar="NAME", help="Default: inferred from the file names.")] = None,
    data: shared.Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Default: OUTPUT_PATH/NAME.")] = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Turn the authors' published .pt files into a run."""
    from ..project import load_paths
    from ..training.import_weights import import_weights

    import_weights(files, config, load_paths(data), out, overwrite=overwrite)


def init() -> None:
    """Write params.py and configs.py into the working folder."""
    from ..project import USER_FILES, write_user_files

    written = write_user_files()
    for name in USER_FILES:
        print(f"Wrote {name}" if name in written else f"Kept the {name} that is here")


def export(
    model: Annotated[Path, Option(metavar="RUN", help="A run of any kind, or a pretrained detector's name or folder.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: RUN_export, beside the run.")] = None,
    data: Annotated[Path | None, Option(metavar="DIR", help="Default: the data that it trained on.")] = None,
    as_float: Annotated[bool, Option("--float", help="Keep float32: slower, but the same scores.")] = False,
    size: shared.Size = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Export a run as a fast model for a CPU."""
    from ..export.job import export_model

    if not model.expanduser().exists():  # a name on the model hub, whose owner must not become a folder
        from ..project import load_paths

        out = out or load_paths(None).output / f"{model.name}_export"
    named = model if model.name not in ("", "..") else model.resolve()
    out = out or named.parent / f"{named.name}_export"
    export_model(model, out, data=data, int8=not as_float, size_px=size, overwrite=overwrite)


def download(
    species_list: Annotated[
        Path, Argument(metavar="SPECIES", help="A text file with a name or eBird code on each line.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to fill. Existing files are kept.")],
    source: Annotated[
        Literal["both", "xeno-canto", "inaturalist"], Option(help="xeno-canto needs XENO_CANTO_API_KEY.")
    ] = "both",
    per_species: Annotated[int, Option(min=1, max=10_000, help="The maximum recordings per species.")] = 50,
    quality: Annotated[
        Literal["A", "B", "C", "D", "E"], Option(case_sensitive=False, help="xeno-canto's lowest rating to take.")
    ] = "C",
    min_seconds: Annotated[float, Option(min=0, help="The shortest recording to take.")] = 3,
    max_seconds: Annotated[float, Option(min=1, help="The longest recording to take.")] = 300,
    licences: Annotated[
        list[str] | None,
        Option("--licence", "--license", metavar="NAME", help="Such as cc0, by or by-nc-sa. Default: any open one."),
    ] = None,
    taxonomy: Annotated[
        Path | None, Option(metavar="FILE", help="eBird's taxonomy as CSV. Needed for eBird codes.")
    ] = None,
) -> None:
    """Fetch recordings for a species list."""
    from ..download import download_recordings
    from ..download.services import RecordingFilter, licence_names

    wanted = RecordingFilter(
        quality=quality, min_s=min_seconds, max_s=max_seconds, licences=licence_names(licences or ())
    )
    download_recordings(species_list, out, wanted, per_species=per_species, source=source, taxonomy=taxonomy)


def info(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model's name or path, or a scan's folder.")],
    all_species: Annotated[bool, Option("--all-species", help="List every species, however many.")] = False,
) -> None:
    """Show a model's species, training and scores, or a scan's settings."""
    from .info import describe

    print(describe(model, all_species=all_species))


def runs(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[DIR...]", help="Runs, or folders of them. Default: OUTPUT_PATH.")
    ] = None,
) -> None:
    """List runs side by side."""
    from ..project import load_paths
    from .info import side_by_side

    print(side_by_side(folders or [load_paths().output]))
