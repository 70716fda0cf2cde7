"""The `tables` job, with which every scan ends: stored scores to tables and a summary. It reads no audio."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..common.logging import log, progress
from ..common.storage import clear_drafts, digest
from ..errors import UserError
from .edits import is_as_written, replacing_unless_edited
from .findings import Findings
from .options import TableOptions
from .records import ScannedFile
from .settings import ScanSettings
from .store import ScanStore, open_store
from .summary import summarise
from .writers import DISAGREEMENTS, FORMATS, TABLES, TABLES_VERSION, UNLIKELY, write_disagreements, write_unlikely

LAST_TABLES = "tables"  # the store's document of what they were made from, and of their summary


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
    """Formats that were written before are written again, so that no two tables disagree.

    `settings` become the scan's own only once every table is written.
    """
    folder = store.folder
    clear_drafts(folder)
    writers = dict(TABLES)
    for name, files in FORMATS.items():
        if name in formats or (folder / next(iter(files))).exists():
            writers |= files
    revision = store.verdicts.revision()  # first, as a page may add verdicts meanwhile
    findings = Findings(store, settings)
    if findings.needs_range_model or (folder / UNLIKELY).exists():
        writers[UNLIKELY] = write_unlikely
    if revision:
        writers[DISAGREEMENTS] = write_disagreements
    adapted = sorted(store.recordings_in(settings.layer)) if settings.adapted else []

    def state(files: Iterable[ScannedFile]) -> str:
        return digest(TABLES_VERSION, settings, list(writers), revision, adapted, *map(digest, files))

    last = store.read_document(LAST_TABLES) if only_if_changed else None
    unchanged = isinstance(last, dict) and last.get("state") == state(findings.files)
    if last and unchanged and all(is_as_written(folder / file) for file in writers):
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
                write(findings, drafts.enter_context(replacing_unless_edited(folder / file)))
            summary = summarise(findings)
        if not unfiltered:  # or the next command would not try again
            store.write_document(LAST_TABLES, {"state": state(found.file for found in findings), "summary": summary})
        outcome = f"Wrote {', '.join(writers)} to {folder}"
    store.write_settings(settings)
    store.drop_layers_except(settings.layer)
    for level, text in summary:
        log.log(level, text)
    log.info(outcome)
