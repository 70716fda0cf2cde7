"""The `bundle` job: pack a Kaggle data set from which the inference notebook runs without internet access."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from .common.logging import log
from .common.storage import Format, check_folder_free, replacing_folder, write_json, write_text
from .errors import UserError, plural
from .models.registry import find_model
from .models.run_folder import FOLDS, OUT_OF_FOLD, OUT_OF_FOLD_SOUNDSCAPES
from .project import USER_FILES, shipped

BUNDLE_MANIFEST = "fieldmark_bundle.json"
BUNDLE_FORMAT = Format("bundle")
MODELS = "models"
NOTEBOOK = "kaggle_kernel.ipynb"
NOTICE = "NOTICE.txt"
FOR_WEIGHTS = (OUT_OF_FOLD, OUT_OF_FOLD_SOUNDSCAPES, FOLDS)
WHEELS = "wheels"
KAGGLE_PYTHONS = ("3.12", "3.13")
KAGGLE_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")
KAGGLE_LACKS = ("av>=18", "resnest==0.0.5")  # needed by every model; each model lists its own further requirements


def write_bundle(
    models: Sequence[Path | str], out: Path | str, *, wheels: bool = True, overwrite: bool = False
) -> Path:
    """Pack this package, `models` and the inference notebook as a data set for Kaggle.

    Args:
        models: Runs, exports or pretrained models.
        out: The bundle's folder.
        wheels: Whether to download the wheels that Kaggle lacks, for each Python that it may have.
        overwrite: Whether a finished bundle in `out` may be replaced.

    Returns:
        The bundle's folder.

    Example:
        import fieldmark

        fieldmark.write_bundle(["output/fast"], "input/bundle", wheels=False)
    """
    out = Path(out)
    sources = [Path(model).expanduser() for model in models]
    check_folder_free(out, BUNDLE_MANIFEST, overwrite=overwrite)
    stored = list(map(find_model, sources))
    contents = [model.bundled() for model in stored]
    for warning in dict.fromkeys(model.warning for model in contents if model.warning):
        log.warning(warning)
    if inside := [source for source in sources if source.resolve().is_relative_to(out.resolve())]:
        raise UserError(f"Writing {out} would replace the model {inside[0]}. Choose another --out.")
    with replacing_folder(out, manifest=BUNDLE_MANIFEST) as draft:
        (draft / WHEELS).mkdir()
        _pack_package(draft / WHEELS)
        needed = [*KAGGLE_LACKS, *dict.fromkeys(name for model in contents for name in model.requirements)]
        if wheels:
            _download(needed, draft / WHEELS)
        else:
            log.warning(f"no wheels are bundled, so the kernel must get these elsewhere: {', '.join(needed)}")
        names: list[str] = []
        for source, model in zip(sources, contents, strict=True):
            choices = chain([model.name], (f"{model.name}_{number}" for number in count(len(names) + 1)))
            names.append(next(name for name in choices if name not in names))
            files = dict(model.files)
            if len(sources) > 1:  # the notebook may fit blend weights on these
                files |= {Path(name): source / name for name in FOR_WEIGHTS if (source / name).is_file()}
            for relative, file in files.items():
                (copy := draft / MODELS / names[-1] / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        shutil.copyfile(shipped(f"notebooks/{NOTEBOOK}"), draft / NOTEBOOK)
        _write_notice(
            draft / NOTICE, {name: model.describe().licence for name, model in zip(names, stored, strict=True)}
        )
        write_json(draft / BUNDLE_MANIFEST, BUNDLE_FORMAT, {"models": names})
    size_mb = sum(file.stat().st_size for file in out.rglob("*") if file.is_file()) / 1e6
    log.info(f"Wrote {out} ({size_mb:,.0f} MB) with {plural(len(names), 'model')}: {', '.join(names)}")
    log.info(
        f"Upload it as a Kaggle data set, import {NOTEBOOK} as a notebook, and attach both it and the competition."
    )
    return out


def _write_notice(path: Path, licences: dict[str, str]) -> None:
    """Write the package's notice of third-party data, followed by the licence of each bundled model."""
    unstated = "none is recorded; those of its pretrained weights and training data apply"
    lines = "".join(f"  - {name}: {licence or unstated}\n" for name, licence in licences.items())
    notice = Path(__file__).with_name(NOTICE).read_text("utf-8")
    write_text(path, f"{notice}\nLicences of the models in this bundle:\n\n{lines}")


def _pack_package(folder: Path) -> None:
    """Build a wheel of fieldmark in `folder` from the running modules, as an installed copy has no pyproject.toml."""
    release = version("fieldmark")
    with TemporaryDirectory() as scratch:
        package = Path(scratch, "fieldmark")
        info = Path(scratch, f"fieldmark-{release}.dist-info")
        shutil.copytree(Path(__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__", "defaults", ".*"))
        (package / "defaults" / "notebooks").mkdir(parents=True)
        for name in (*USER_FILES, *(f"notebooks/{file.name}" for file in shipped("notebooks").glob("*.ipynb"))):
            shutil.copyfile(shipped(name), package / "defaults" / name)
        write_text(info / "METADATA", f"Metadata-Version: 2.1\nName: fieldmark\nVersion: {release}\n")
        write_text(info / "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        write_text(info / "entry_points.txt", "[console_scripts]\nfieldmark = fieldmark.cli:main\n")
        _run_module("The package could not be packed", "wheel", "pack", scratch, "--dest-dir", str(folder))


def _download(requirements: Sequence[str], folder: Path) -> None:
    """Download wheels for each Python version that Kaggle may have. The notebook installs the matching ones."""
    log.info(f"Downloading wheels for Python {' and '.join(KAGGLE_PYTHONS)} on Kaggle: {', '.join(requirements)}")
    for python in KAGGLE_PYTHONS:
        _run_module(
            f"The wheels for Python {python} could not be downloaded (--skip-wheels leaves them out)",
            *("pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--implementation=cp"),
            f"--python-version={python}",
            *(f"--platform={platform}" for platform in KAGGLE_PLATFORMS),
            f"--dest={folder}",
            *requirements,
        )


def _run_module(failure: str, *arguments: str) -> None:
    """Run `python -m` with `arguments`. If it fails, raise a UserError that starts with `failure`."""
    result = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UserError(f"{failure}: {(result.stderr.strip().splitlines() or ['no reason given'])[-1]}")
