"""The `tables` job, which ends every scan: it writes tables and a summary from the stored scores, without audio."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from logging import WARNING
from pathlib import Path

from ..common.logging import log, progress
from ..common.storage import (
    clear_drafts,
    digest,
    files_in,
    fingerprint,
    fingerprints_in,
    free_name,
    is_unedited,
    read_file_list,
    replacing,
    replacing_folder,
    write_file_list,
)
from ..errors import UserError, plural
from .detections import Findings
from .methods import methods_text
from .migrations import migrate_record_of_tables
from .options import TableOptions
from .outputs import DISAGREEMENTS, FORMATS, TABLES, TABLES_VERSION, UNLIKELY, write_disagreements, write_unlikely
from .records import ScannedFile
from .settings import ScanSettings
from .store import ScanStore, open_store
from .summary import Line, summarise

WARNINGS = "warnings"  # the stored document with the warnings of the last summary
LAST_TABLES = "tables"  # the stored document with a digest of the last tables' inputs, and their summary


def warn_if_unfinished(store: ScanStore, settings: ScanSettings) -> None:
    if not settings.finished:
        log.warning(f"the scan in {store.folder} is not finished, so files are missing. Run its command again.")


def rebuild_tables(scan: Path | str, options: TableOptions | None = None) -> None:
    """Write the tables of the folder `scan` again."""
    options = options or TableOptions()
    with open_store(Path(scan), exclusive=True) as store:
        added = {verdict.confirmed for verdict in store.verdicts.history()} if options.withhold else ()
        settings = options.applied_to(store.read_settings(), list(filter(None, added)))
        warn_if_unfinished(store, settings)
        write_tables(store, settings, options.format_names())


def write_tables(
    store: ScanStore, settings: ScanSettings, formats: Sequence[str] = (), *, only_if_changed: bool = False
) -> None:
    """Write a scan's tables and log its summary. With `only_if_changed`, skip writing if they are up to date.

    Formats that were written before are written again, so that no two tables disagree. `settings` are stored only after
    every table is written.
    """
    folder = store.folder
    clear_drafts(folder)
    migrate_record_of_tables(folder)
    writers = dict(TABLES)
    for name, files in FORMATS.items():
        if name in formats or (folder / next(iter(files))).exists():
            writers |= files
    revision = store.verdicts.revision()  # read first, as a review page may add verdicts meanwhile
    findings = Findings(store, settings)
    if findings.needs_range_model or (folder / UNLIKELY).exists():
        writers[UNLIKELY] = write_unlikely
    if revision:
        writers[DISAGREEMENTS] = write_disagreements
    adapted = sorted(store.recordings_in(settings.layer)) if settings.adapted else []

    def digest_of(files: Iterable[ScannedFile]) -> str:
        return digest(TABLES_VERSION, settings, list(writers), revision, adapted, *map(digest, files))

    last = store.read_document(LAST_TABLES) if only_if_changed else None
    unchanged = isinstance(last, dict) and last.get("state") == digest_of(findings.files)
    if last and unchanged and all(_is_unedited(folder / file) for file in writers):
        summary = last["summary"]
        outcome = f"The tables in {folder} are up to date"
    else:
        unfiltered = findings.needs_range_model and findings.range_filter is None
        if unfiltered and settings.selection.position:
            raise UserError(f"The tables in {folder} stay as they are, since --lat and --lon need a range model.")
        if unfiltered and not (folder / UNLIKELY).exists():
            del writers[UNLIKELY]
        store.write_document(LAST_TABLES, None)
        with ExitStack() as drafts:
            for file, write in progress(writers.items(), what="Writing results", unit="table"):
                write(findings, drafts.enter_context(_replacing_unless_edited(folder / file)))
            summary = summarise(findings)
            _check_closed(folder / file for file in writers)
        if not unfiltered:  # otherwise the next command would not try the range model again
            store.write_document(
                LAST_TABLES, {"state": digest_of(found.file for found in findings), "summary": summary}
            )
        outcome = f"Wrote {', '.join(writers)} to {folder}"
    store.write_settings(settings)
    store.drop_layers_except(settings.layer)
    _log_summary(store, summary)
    log.info(outcome)


def _log_summary(store: ScanStore, summary: Sequence[Line]) -> None:
    """Log a summary without the warnings that the last command gave too."""
    earlier = store.read_document(WARNINGS) or []
    warnings = [text for level, text in summary if level == WARNING]
    store.write_document(WARNINGS, warnings)
    for level, text in summary:
        if text not in earlier:
            log.log(level, text)
    if repeated := sum(text in earlier for text in warnings):
        log.info(
            f"{plural(repeated, 'earlier warning holds', 'earlier warnings hold')}: see fieldmark info {store.folder}"
        )


def describe_scan(scan: Path) -> str:
    """Return the text of `fieldmark info` for a scan: its method, and the warnings that still hold."""
    with open_store(scan) as store:
        settings = store.read_settings()
        warn_if_unfinished(store, settings)
        warnings = "".join(f"\nWarning: {text}" for text in store.read_document(WARNINGS) or [])
        return (methods_text(Findings(store, settings)) + warnings).rstrip()


@contextmanager
def _replacing_unless_edited(path: Path) -> Iterator[Path]:
    """Yield a draft that replaces a table, or a folder if `path` has no suffix. An edited one is renamed and kept."""
    with replacing(path) if path.suffix else replacing_folder(path) as draft:
        yield draft
        new = _fingerprint_file_or_folder(draft)
        if path.exists() and not _is_unedited(path) and _fingerprint_file_or_folder(path) != new:
            aside = path.rename(free_name(path, "edited"))
            log.warning(f"{path} was edited, so it is kept as {aside}")
    if path.suffix:
        write_file_list(path.parent, read_file_list(path.parent) | {path.name: fingerprint([path])})


def _check_closed(outputs: Iterable[Path]) -> None:
    """Check that every table can be replaced before any is. Windows cannot rename a file that Excel has open."""
    for output in filter(Path.exists, outputs):
        for path in [output] if output.is_file() else [output / name for name in files_in(output)]:
            try:
                path.replace(path)
            except PermissionError:
                raise UserError(
                    f"{path} cannot be replaced, so no table was. If it is open in Excel or another program, close it. "
                    "Then run the same command again; nothing is scanned twice."
                ) from None


def _is_unedited(path: Path) -> bool:
    return read_file_list(path) == fingerprints_in(path) if path.is_dir() else is_unedited(path.parent, path.name)


def _fingerprint_file_or_folder(path: Path) -> object:
    return fingerprints_in(path) if path.is_dir() else fingerprint([path])
