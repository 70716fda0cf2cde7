"""The `bundle` job: a folder to upload as a Kaggle data set, from which the kernel runs with no network."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from . import birdnet, export_folder, run_folder
from .errors import UserError
from .journal import log
from .kernel import BUNDLE_MANIFEST, MODELS
from .project import USER_FILES, shipped
from .storage import check_folder_free, replacing_folder, write_json, write_text

NOTEBOOK, WHEELS = "kaggle_kernel.ipynb", "wheels"
KAGGLE_PYTHON = "3.12"
KAGGLE_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")
KAGGLE_LACKS = ("av>=18", "resnest==0.0.5", "beautifulsoup4", "soupsieve")  # or may lack
FOR_BIRDNET = ("ai-edge-litert>=2", "flatbuffers")
FOR_EXPORTS = ("onnxruntime>=1.22",)


def write_bundle(
    models: Sequence[Path | str], out: Path | str, *, wheels: bool = True, overwrite: bool = False
) -> Path:
    """Copy the package, `models` and the kernel notebook into `out`, with the `wheels` that Kaggle lacks."""
    out, sources = Path(out), [Path(model).expanduser() for model in models]
    check_folder_free(out, BUNDLE_MANIFEST, overwrite=overwrite)
    contents = [_files_of(source) for source in sources]
    if inside := [source for source in sources if source.resolve().is_relative_to(out.resolve())]:
        raise UserError(f"Writing {out} would replace the model {inside[0]}. Choose another --out.")
    with replacing_folder(out) as draft:
        (draft / WHEELS).mkdir()
        _pack_package(draft / WHEELS)
        if wheels:
            for_birdnet = FOR_BIRDNET if any(map(birdnet.find_model, sources)) else ()
            for_exports = FOR_EXPORTS if any(map(export_folder.is_export, sources)) else ()
            _download([*KAGGLE_LACKS, *for_birdnet, *for_exports], draft / WHEELS)
        else:
            log.warning(f"no wheels are bundled, so the kernel must get these elsewhere: {', '.join(KAGGLE_LACKS)}")
        names: list[str] = []
        for source, files in zip(sources, contents, strict=True):
            name = "birdnet" if birdnet.find_model(source) else source.resolve().name
            names.append(name if name not in names else f"{name}_{len(names) + 1}")
            for relative, file in files.items():
                (copy := draft / MODELS / names[-1] / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        shutil.copyfile(shipped(f"notebooks/{NOTEBOOK}"), draft / NOTEBOOK)
        write_json(draft / BUNDLE_MANIFEST, {"models": names})
    size_mb = sum(file.stat().st_size for file in out.rglob("*")) / 1e6
    log.info(f"Wrote {out} ({size_mb:,.0f} MB) with the models {', '.join(names)}")
    log.info(
        f"Upload it as a Kaggle data set, import {NOTEBOOK} as a notebook, and attach both it and the competition."
    )
    return out


def _files_of(model: Path) -> dict[Path, Path]:
    """What inference needs of a model, by its place in the copy."""
    if file := birdnet.find_model(model):
        if not file.is_file():
            raise UserError(f"There is no file {file}.")
        log.warning(f"{birdnet.TERMS}. Keep the data set private, and check the competition's rules.")
        return {Path(birdnet.MODEL_NAMES[0]): file, birdnet.LABELS: birdnet.find_labels(file)}
    if export_folder.is_export(model):
        files = [model / export_folder.MANIFEST, *export_folder.open_export(model).files]
    else:
        run = run_folder.open_run(model)
        files = [model / run_folder.MANIFEST, *map(run.weights, run.folds)]
    files.append(model / run_folder.TUNED)
    return {file.relative_to(model): file for file in files if file.is_file()}


def _pack_package(folder: Path) -> None:
    """From the modules that are running, which an installed package has too, unlike a pyproject.toml."""
    release = version("fieldmark")
    with TemporaryDirectory() as scratch:
        package, info = Path(scratch, "fieldmark"), Path(scratch, f"fieldmark-{release}.dist-info")
        (package / "defaults").mkdir(parents=True)
        for module in (*Path(__file__).parent.glob("*.py"), *Path(__file__).parent.glob("report.*")):
            shutil.copyfile(module, package / module.name)
        for name in USER_FILES:
            shutil.copyfile(shipped(name), package / "defaults" / name)
        write_text(info / "METADATA", f"Metadata-Version: 2.1\nName: fieldmark\nVersion: {release}\n")
        write_text(info / "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        _run_module("The package could not be packed", "wheel", "pack", scratch, "--dest-dir", str(folder))


def _download(requirements: Sequence[str], folder: Path) -> None:
    log.info(f"Downloading wheels for Kaggle's Python {KAGGLE_PYTHON}: {', '.join(requirements)}")
    _run_module(
        "The wheels could not be downloaded (--skip-wheels does without)",
        *("pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--implementation=cp"),
        f"--python-version={KAGGLE_PYTHON}",
        *(f"--platform={platform}" for platform in KAGGLE_PLATFORMS),
        f"--dest={folder}",
        *requirements,
    )


def _run_module(failure: str, *arguments: str) -> None:
    result = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UserError(f"{failure}: {(result.stderr.strip().splitlines() or ['no reason given'])[-1]}")
