"""Writing a run: one command at a time, and never at the cost of a finished run or of the user's files in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common.folder_swap import SWAP, files_named, remove_files, set_aside, swap_in, undo_unfinished_swap
from ..common.logging import log
from ..common.storage import FILE_LIST
from ..errors import UserError, first_line
from ..schema import Config
from . import run_folder
from .run_folder import CHECKPOINTS, MANIFEST, SOUND, SOUND_BEFORE_VIDEOS, STARTED, TUNED, WEIGHTS

LOCK = ".fieldmark-lock"
REPLACEMENT = ".fieldmark-replacement"  # in a finished run: the run that replaces it, until that is finished too
STAGES = ("", f"{SOUND}/", f"{SOUND_BEFORE_VIDEOS}/")  # an audiovisual run holds audio runs
NETWORK_NAMES = r"((all|fold_\d+)(_round_\d+)?|detector|trial|photos|photos_and_frames)"
CHECKPOINT_FILES = rf"{CHECKPOINTS}/(plan\.json|{NETWORK_NAMES}\.(json|safetensors|finished\.safetensors))"
# Patterns of what fieldmark writes into a run. Any other file there is the user's.
OUR_FILES = (
    *(re.escape(name) for name in run_folder.CONTENTS if name != TUNED),
    CHECKPOINT_FILES,
    rf"{WEIGHTS}/((all|fold\d+|model)\.safetensors|(preprocessor_)?config\.json|{re.escape(FILE_LIST)})",
    rf"{run_folder.EVALUATION}/(metrics\.json|(per_species|predictions|confusions|skipped)\.csv)",
    rf"{run_folder.EVALUATION}/((confusion|precision_recall)\.png|(sight|sound|fused)_scores\.npz)",
)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    from filelock import FileLock, Timeout  # slow to import, and only training needs it

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another command is writing the run in {folder}. Wait for it, or choose another --out."
        ) from None
    with held:
        yield


def check_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder that holds a finished run, unless asked, or anything that is not a run."""
    if (folder / MANIFEST).is_file() and ((folder / STARTED).exists() or (folder / WEIGHTS).is_dir()):
        if not overwrite:
            resuming = ", which resumes its unfinished replacement" if (folder / REPLACEMENT).exists() else ""
            raise UserError(f"{folder} holds a finished run. Choose another --out, or add --overwrite{resuming}.")
    elif folder.is_file():
        raise UserError(f"{folder} is a file, and a run needs a folder. Choose another --out.")
    elif not (folder / STARTED).exists() and any((folder / name).exists() for name in run_folder.CONTENTS):
        raise UserError(f"{folder} holds other files that a run would replace. Choose a new folder for --out.")


def start(folder: Path) -> None:
    """Clear an unfinished run's files from a folder that passed `check_free`. Other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / STARTED).touch()
    remove_files(folder, _our_files(folder))


def remove_checkpoints(folder: Path) -> None:
    remove_files(folder, files_named(folder, [re.compile(CHECKPOINT_FILES)]))


def place_to_write(folder: Path) -> Path:
    return folder / REPLACEMENT if (folder / MANIFEST).is_file() else folder


@contextmanager
def replacing(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield where to write a run for `folder`. A finished run there stays usable until the block has finished."""
    check_free(folder, overwrite=overwrite)
    if (place := place_to_write(folder)) == folder:
        yield folder
        return
    with locked(folder):
        log.info(f"The run in {folder} stays usable until the new one is finished")
        yield place
        _promote(folder)


def complete_replacement(folder: Path) -> None:
    """Put a new run in its place, if its command was interrupted after the run was finished."""
    if (folder / SWAP).exists() or (folder / REPLACEMENT / MANIFEST).is_file():
        with locked(folder):
            undo_unfinished_swap(folder)
            if (folder / REPLACEMENT / MANIFEST).is_file():
                _promote(folder)


def is_tuned(model: Path, fingerprint: str) -> bool:
    """Whether the run or export `model` holds settings that were fitted for these weights."""
    return (model / TUNED).is_file() and fingerprint.encode() in (model / TUNED).read_bytes()


def set_aside_stale_tuning(model: Path, fingerprint: str) -> None:
    if (model / TUNED).is_file() and not is_tuned(model, fingerprint):
        set_aside(model / TUNED, "was fitted for the earlier weights and no longer applies")


def _promote(folder: Path) -> None:
    new = folder / REPLACEMENT
    try:
        remove_checkpoints(new)
        for place in (folder, new):
            (place / STARTED).touch()
        (new / LOCK).unlink(missing_ok=True)
        swap_in(folder, new, _our_files(folder), MANIFEST)
    except OSError as error:
        raise UserError(
            f"The new run is finished, but cannot take the place of the old one in {folder} ({first_line(error)}). "
            "Close what has that run open, and repeat the command without --overwrite."
        ) from None
    log.info(f"The new run has replaced the old one in {folder}")
    for stage in (folder / name for name in STAGES):
        if (stage / TUNED).exists() and (stage / MANIFEST).is_file():
            set_aside_stale_tuning(stage, run_folder.open_run_of(Config, stage).fingerprint)


def _our_files(folder: Path) -> list[str]:
    return files_named(folder, [re.compile(stage + name) for stage in STAGES for name in OUR_FILES])
