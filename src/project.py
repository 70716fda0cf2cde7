"""Read the user's params.py and configs.py: the working folder's copies, else the shipped ones."""

import ast
import re
import runpy
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .common.logging import log
from .common.remote import as_path
from .common.settings import override
from .common.storage import write_text
from .errors import UserError, did_you_mean, first_line, some
from .schema import HOOKS, Config, Paths

USER_FILES = ("params.py", "configs.py")
SINGLE_PATHS = {"DATA_PATH": "data", "OUTPUT_PATH": "output", "CACHE_PATH": "cache"}
PATH_LISTS = {
    "AUDIO_PATH": "audio",
    "EXTRA_AUDIO_PATH": "extra_audio",
    "BACKGROUND_PATH": "background",
    "ATTACHED_CACHE_PATH": "attached_caches",
}


def shipped(name: str) -> Path:
    """Return the path of a top-level file of the checkout, or of its copy in the installed wheel."""
    package = Path(__file__).resolve().parent
    return (package / "defaults" if (package / "defaults").is_dir() else package.parent) / name


def load_config(name: str, changes: Sequence[str] = ()) -> Any:
    """Load and validate a config from the working folder's configs.py, or else from the shipped one.

    Args:
        name: The config's name there, such as `laptop`.
        changes: Fields to change, each as `--set` takes it: `epochs=1` or `front_end.n_mels=64`.

    Returns:
        An audio, audiovisual or detector config.

    Example:
        import fieldmark

        config = fieldmark.load_config("resnext50_extra", ["epochs=5", "front_end.n_mels=64"])
    """
    names = _run("configs.py")
    configs = {key: value for key, value in names.items() if isinstance(value, Config)}
    if name not in configs and isinstance(shipped_config := _run("configs.py", own=False).get(name), Config):
        log.info(f"Your configs.py has no {name}, so the shipped one is used")
        return override(shipped_config, changes)
    if name not in configs:
        raise UserError(
            f"There is no config '{name}'.{did_you_mean(name, configs)} configs.py has: {', '.join(configs)}."
        )
    config = configs[name]
    # A run stores names and never code, so an object becomes its variable's name, or else "CONFIG.FIELD".
    for field in HOOKS:
        if callable(hook := getattr(config, field, None)):
            variable = next((key for key, value in names.items() if value is hook), f"{name}.{field}")
            config = replace(config, **{field: variable})  # type: ignore[arg-type]
    return override(config, changes)


def load_user_callable(field: str, name: str, built_in: Sequence[str] = ()) -> Any:
    """Return the function or class called `name` in the working folder's configs.py, for the config's `field`.

    A run stores only the name, so loading a run never executes code from it.
    """
    names = _run("configs.py")
    inline = {
        f"{key}.{field}": getattr(value, field, None) for key, value in names.items() if isinstance(value, Config)
    }
    callables = {key: value for key, value in (names | inline).items() if callable(value)}
    if name not in callables:
        known = f"is none of {', '.join(built_in)}, and " if built_in else ""
        raise UserError(
            f"The {field} '{name}' {known}is not defined in {Path('configs.py').absolute()}."
            f"{did_you_mean(name, [*built_in, *callables])} A run with a {field} of its own needs the configs.py that "
            "defines it in the working folder. An export of the run does not need it."
        )
    return callables[name]


def load_paths(data: Path | str | None = None) -> Paths:
    """Load the paths from the working folder's params.py, or else the shipped one, and warn of unused variables.

    Args:
        data: A folder in which to look for every part of the data instead.

    Returns:
        Where the data, the runs and the cache are.

    Example:
        import fieldmark

        print(fieldmark.load_paths("my_birds").cache)
    """
    names = _run("params.py")
    _warn_of_unused(_find_user_file("params.py"), [*SINGLE_PATHS, *PATH_LISTS])
    values: dict[str, Any] = {}
    for name, value in names.items():
        try:
            if name in SINGLE_PATHS:
                values[SINGLE_PATHS[name]] = as_path(value)
            elif name in PATH_LISTS and value is not None:
                folders = value if isinstance(value, list | tuple) else [value]
                values[PATH_LISTS[name]] = tuple(Path(folder).expanduser() for folder in folders)
        except TypeError:
            raise UserError(f"params.py: {name} must be a path in quotes, not {value!r}.") from None
    paths = Paths(**values)
    return paths if data is None else in_folder(paths, Path(data))


def in_folder(paths: Paths, data: Path) -> Paths:
    """Return `paths` changed to look for all of the data inside the folder `data`."""
    return replace(paths, data=as_path(data), audio=(), extra_audio=(), background=())


def absolute(paths: Paths) -> Paths:
    """Return `paths` with every path made absolute."""
    lists: dict[str, Any] = {
        name: tuple(path.absolute() for path in getattr(paths, name)) for name in PATH_LISTS.values()
    }
    return replace(paths, **lists, **{name: getattr(paths, name).absolute() for name in SINGLE_PATHS.values()})


def write_user_files() -> list[str]:
    """Copy the shipped params.py and configs.py to the working folder if missing, and return the names written."""
    missing = [name for name in USER_FILES if not Path(name).exists()]
    for name in missing:
        write_text(Path(name), shipped(name).read_text(encoding="utf-8"))
    return missing


def _warn_of_unused(path: Path, known: Sequence[str]) -> None:
    """Warn of variables in params.py that are neither a setting nor used to compute one."""
    tree = ast.parse(path.read_bytes())
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    # A variable that is read outside these assignments (in a condition, a call or a function) counts as used.
    local = {
        node for body in ast.walk(tree) if isinstance(body, ast.FunctionDef | ast.ClassDef) for node in ast.walk(body)
    }
    assignments = [node for node in assignments if node not in local and _names(ast.walk(node), ast.Store)]
    assigning = {node for assignment in assignments for node in ast.walk(assignment)}
    used = {*known, *_names(set(ast.walk(tree)) - assigning, ast.Load)}
    flows = [(_names(ast.walk(node), ast.Store), _names(ast.walk(node), ast.Load)) for node in assignments]
    while more := {name for stored, read in flows if stored & used for name in read} - used:
        used |= more
    for name in sorted({name for stored, _ in flows if not stored & used for name in stored}):
        if not name.startswith("_"):
            hint = did_you_mean(re.sub("DIRECTORY|DIR|FOLDER", "PATH", name.upper()), known)
            log.warning(f"{path} sets {name}, which has no effect.{hint or f' The settings are {some(known)}.'}")


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    """Return the variable names among `nodes` that are read (`ast.Load`) or assigned (`ast.Store`)."""
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _find_user_file(name: str) -> Path:
    return Path(name) if Path(name).is_file() else shipped(name)


def _run(name: str, *, own: bool = True) -> dict[str, Any]:
    """Execute a user file and return its globals. Use the shipped copy if there is no other, or `own` is false."""
    path = _find_user_file(name) if own else shipped(name)
    try:
        return runpy.run_path(str(path))
    except Exception as error:  # the user's own Python can fail in any way
        raise UserError(describe_failure(error, path)) from None


def describe_failure(error: Exception, path: Path) -> str:
    """Describe an error that the user's own code raised, with its last line in the file `path`."""
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == path.name
    ]
    return f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {first_line(error)}"
