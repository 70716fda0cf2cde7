"""The Kaggle notebook's work, and the `bundle` job that packs what it needs."""

import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from .common.logging import log
from .common.recordings import Soundscape
from .common.settings import check_keys
from .common.storage import Format, check_folder_free, read_json, replacing_folder, write_json, write_text
from .errors import UserError, did_you_mean, plural, some
from .formats import birdclef, cornell
from .infer import Ensemble
from .media.audio import find_audio
from .models.registry import find_model
from .project import USER_FILES, shipped
from .schema import PostProcess
from .submit import Submission, write_submission

# --- The kernel: find the inputs, submit, and rehearse while the test audio is hidden


BUNDLE_MANIFEST = "fieldmark_bundle.json"
MODELS = "models"
DEEPEST_MOUNT = 4  # input/<name>, or input/datasets/<owner>/<name>, and a folder that was uploaded whole
REHEARSAL_FOLDERS = ("example_test_audio", "*soundscapes", "train_audio", "audio")  # the likest first
# A rehearsal ends at whichever is reached first.
REHEARSAL_S = 60
REHEARSAL_AUDIO_S = 1800
BUNDLE_FORMAT = Format("bundle")


def run_kernel(
    input_folder: Path | str,
    out: Path | str,
    *,
    models: Sequence[str] | None = None,
    postprocess: Mapping[str, object] | None = None,
    deadline_s: float | None = None,
    test_hours: float = 25,
) -> Submission:
    """Submit with the bundle and the competition that are attached under `input_folder`.

    Args:
        input_folder: Where Kaggle mounts the notebook's inputs.
        out: The submission file to write.
        models: Names of models in the bundle. By default, all of them.
        postprocess: Values for `threshold`, `neighbour_sum`, `top_n`, `smoothing` or `file_context`, in place of the
            models' own. None keeps a setting; any other key is refused.
        deadline_s: The time allowed. Networks are dropped as needed to keep it.
        test_hours: The hidden test set's length, for projecting the running time while it is hidden.

    Returns:
        The submission, which can plot itself.
    """
    check_keys(PostProcess, postprocess or {}, "postprocess")
    root = Path(input_folder)
    bundle = _attached(root, "bundle that `fieldmark bundle` wrote", lambda at: (at / BUNDLE_MANIFEST).is_file())
    data = _attached(root, "competition", _is_competition)
    held = read_json(bundle / BUNDLE_MANIFEST, BUNDLE_FORMAT)["models"]
    names = [models] if isinstance(models, str) else models or held
    if unknown := [name for name in names if name not in held]:
        raise UserError(f"The bundle has no model '{unknown[0]}'.{did_you_mean(unknown[0], held)} It has {some(held)}.")
    log.info(f"Competition: {data}. Models: {', '.join(names)}.")
    folders = [bundle / MODELS / name for name in names]
    submission = write_submission(folders, data, out, postprocess=postprocess, deadline_s=deadline_s)
    if not submission.competition.has_audio:
        _rehearse(submission.ensemble, data, test_hours, deadline_s)
    return submission


def _is_competition(folder: Path) -> bool:
    return (folder / cornell.TEST_TABLE).is_file() or (folder / birdclef.SAMPLE).is_file()


def _attached(root: Path, what: str, is_one: Callable[[Path], bool]) -> Path:
    """The shallowest such folder. Searching everything would list a whole training set."""
    level = [root]
    for _ in range(DEEPEST_MOUNT + 1):
        if found := sorted(filter(is_one, level)):
            if len(found) > 1:
                log.warning(f"{len(found)} folders could be the {what}. Using {found[0]}; detach the others.")
            return found[0]
        level = [child for folder in level if not _is_competition(folder) for child in folder.glob("*/")]
    raise UserError(f"There is no {what} under {root}. Attach it to the notebook with Add Input.")


def _other_audio(data: Path) -> Iterator[Path]:
    folders = (folder for pattern in REHEARSAL_FOLDERS for folder in sorted(data.glob(pattern)))
    return chain.from_iterable(map(find_audio, folders))


def _rehearse(ensemble: Ensemble, data: Path, test_hours: float, deadline_s: float | None) -> None:
    timings: list[tuple[float, float]] = []
    for file in _other_audio(data):
        began = time.perf_counter()
        if file_scores := ensemble.predict_file(Soundscape(file.name, file, ()), "the rehearsal passes over it"):
            timings.append((time.perf_counter() - began, file_scores.duration_s))
        # The first file pays for starting the device, so it counts only if there is no other.
        counted = timings[1:] or timings
        spent_s = sum(took_s for took_s, _ in counted)
        audio_s = sum(duration_s for _, duration_s in counted)
        if len(timings) > 1 and (spent_s > REHEARSAL_S or audio_s > REHEARSAL_AUDIO_S):
            break
    if not timings:
        log.warning(f"{data} has no other audio to rehearse on, so the running time is unknown")
        return
    projected_s = spent_s / audio_s * test_hours * 3600
    log.info(
        f"Rehearsed on {audio_s / 60:.1f} min of other audio at {audio_s / spent_s:,.0f} times real time: "
        f"{test_hours:g} h of test audio would take about {projected_s / 60:,.1f} min"
    )
    if deadline_s is not None and projected_s > deadline_s:
        log.warning(f"that is past the deadline of {deadline_s / 60:,.0f} min, so the scoring run will drop networks")


# --- The bundle: a Kaggle data set from which the kernel runs with no network


NOTEBOOK = "kaggle_kernel.ipynb"
WHEELS = "wheels"
KAGGLE_PYTHON = "3.12"
KAGGLE_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")
KAGGLE_LACKS = ("av>=18", "resnest==0.0.5", "beautifulsoup4", "soupsieve")  # or may lack
# What the first release put into a bundle.
UNLISTED_WHEELS = r"(fieldmark|av|resnest|beautifulsoup4|soupsieve|ai_edge_litert|flatbuffers|onnxruntime)-\d[^/]*\.whl"
UNLISTED_MODEL_FILES = (
    r"((run|export|tuned)\.json|weights/(all|fold\d+)\.safetensors|network\d+\.onnx|mel_filters\.npz"
    r"|audio-model\.tflite|labels/en_us\.txt)"
)


def write_bundle(
    models: Sequence[Path | str], out: Path | str, *, wheels: bool = True, overwrite: bool = False
) -> Path:
    """Copy the package, `models` and the kernel notebook into `out`, with the `wheels` that Kaggle lacks."""
    out = Path(out)
    sources = [Path(model).expanduser() for model in models]
    check_folder_free(out, BUNDLE_MANIFEST, overwrite=overwrite)
    contents = [find_model(source).bundled() for source in sources]
    for warning in dict.fromkeys(model.warning for model in contents if model.warning):
        log.warning(warning)
    if inside := [source for source in sources if source.resolve().is_relative_to(out.resolve())]:
        raise UserError(f"Writing {out} would replace the model {inside[0]}. Choose another --out.")
    with replacing_folder(out, _unlisted_files(out), manifest=BUNDLE_MANIFEST) as draft:
        (draft / WHEELS).mkdir()
        _pack_package(draft / WHEELS)
        if wheels:
            needed = dict.fromkeys(name for model in contents for name in model.requirements)
            _download([*KAGGLE_LACKS, *needed], draft / WHEELS)
        else:
            log.warning(f"no wheels are bundled, so the kernel must get these elsewhere: {', '.join(KAGGLE_LACKS)}")
        names: list[str] = []
        for model in contents:
            names.append(model.name if model.name not in names else f"{model.name}_{len(names) + 1}")
            for relative, file in model.files.items():
                (copy := draft / MODELS / names[-1] / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        shutil.copyfile(shipped(f"notebooks/{NOTEBOOK}"), draft / NOTEBOOK)
        write_json(draft / BUNDLE_MANIFEST, BUNDLE_FORMAT, {"models": names})
    size_mb = sum(file.stat().st_size for file in out.rglob("*") if file.is_file()) / 1e6
    log.info(f"Wrote {out} ({size_mb:,.0f} MB) with {plural(len(names), 'model')}: {', '.join(names)}")
    log.info(
        f"Upload it as a Kaggle data set, import {NOTEBOOK} as a notebook, and attach both it and the competition."
    )
    return out


def _unlisted_files(out: Path) -> Iterator[str | re.Pattern[str]]:
    """Ours in a bundle that has no list of its files. The notebook is not among them, as it may have been edited."""
    yield BUNDLE_MANIFEST
    yield re.compile(f"{WHEELS}/{UNLISTED_WHEELS}")
    with suppress(FileNotFoundError, UserError):
        for name in read_json(out / BUNDLE_MANIFEST, BUNDLE_FORMAT).get("models", ()):
            yield re.compile(f"{MODELS}/{re.escape(name)}/{UNLISTED_MODEL_FILES}")


def _pack_package(folder: Path) -> None:
    """From the modules that are running, which an installed package has too, unlike a pyproject.toml."""
    release = version("fieldmark")
    with TemporaryDirectory() as scratch:
        package = Path(scratch, "fieldmark")
        info = Path(scratch, f"fieldmark-{release}.dist-info")
        shutil.copytree(Path(__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__", "defaults", ".*"))
        (package / "defaults").mkdir()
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
