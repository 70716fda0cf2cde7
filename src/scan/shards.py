"""The `merge` job, which combines the shards of a scan into one scan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..common.logging import progress
from ..errors import UserError, some
from . import check_same_scoring, check_scan_folder
from .adaptation import add_adapted_scores, open_adapted, with_adaptation
from .database import DATABASE
from .inventory import list_merged_files
from .options import TableOptions
from .records import FileEntry, StoredRecording
from .settings import BASE, ScanSettings
from .store import ScanStore, open_store
from .tables import write_tables


def merge_shards(sources: Sequence[Path | str], out: Path | str, options: TableOptions | None = None) -> None:
    """Merge a complete set of shards into the scan `out`. `sources` are the shards' folders or their parents."""
    out = Path(out)
    options = options or TableOptions()
    check_scan_folder(out)
    shards = _complete_set([folder for source in sources for folder in _scans_in(Path(source), out)])
    first = next(iter(shards.values()))
    with open_store(out, create=True) as store:
        settings = replace(first, shard=None, adapted=None, layer=BASE)
        if not store.is_new:
            if (settings := store.read_settings()).shard:
                raise UserError(f"{out} holds a shard. Choose another --out.")
            check_same_scoring(settings, first, out)
        store.write_settings(replace(settings, finished=False))
        adapted = None
        if first.adapted or settings.adapted:
            adapted = open_adapted(first, next(iter(shards))) if first.adapted else open_adapted(settings, out)
            settings = with_adaptation(store, settings, adapted)
        settings = options.applied_to(replace(settings, finished=True))
        by_content = {recording.content: recording for recording in store.recordings()}
        files = []
        for folder in progress(shards, what="Merging", unit="shard"):
            with open_store(folder) as shard:
                files += _copy_shard(shard, store, by_content)
        stored = store.placements()
        recordings = {recording.id: recording for recording in by_content.values()}
        listed = list_merged_files(files, [file for file in stored if file.listed], recordings)
        in_tables = {file.recording for file in listed}
        unlisted = [
            replace(file, listed=False) for file in stored if file.recording and file.recording not in in_tables
        ]
        store.replace_file_entries(sorted(listed, key=lambda file: file.name) + unlisted)
        if adapted:
            add_adapted_scores(store, settings, adapted)
        write_tables(store, settings, options.format_names())


def _copy_shard(shard: ScanStore, store: ScanStore, by_content: dict[str, StoredRecording]) -> list[FileEntry]:
    """Copy a shard's recordings, verdicts and rules into `store`, update `by_content`, and return its files."""
    ids = {}
    last_id = max((recording.id for recording in by_content.values()), default=0)
    for theirs in shard.recordings():
        ours = by_content.get(theirs.content)
        if ours is None or ours.retry or (theirs.embedded and not theirs.retry and not ours.embedded):
            if ours is None:
                last_id += 1
            ours = by_content[theirs.content] = replace(theirs, id=ours.id if ours else last_id)
            store.copy_blocks(shard, theirs.id, ours.id)
            store.put_recording(ours)
            store.save_if_due()
        ids[theirs.id] = ours.id
    known = {*store.verdicts.history(), *store.verdicts.rule_history()}
    verdicts = [verdict for verdict in shard.verdicts.history() if verdict not in known]
    store.verdicts.add(verdicts, [rule for rule in shard.verdicts.rule_history() if rule not in known])
    return [replace(file, recording=ids.get(file.recording or 0)) for file in shard.placements() if file.listed]


def _scans_in(source: Path, out: Path) -> list[Path]:
    """Return the scan folders directly inside `source`, except `out`, or else `source` itself."""
    inside = [file.parent for file in sorted(source.glob(f"*/{DATABASE}")) if file.parent.resolve() != out.resolve()]
    return inside or [source]


def _complete_set(folders: Sequence[Path]) -> dict[Path, ScanSettings]:
    """Check that `folders` hold every shard of one scan, all finished, and return the settings of each."""
    shards: dict[Path, ScanSettings] = {}
    numbers: dict[tuple[int, int], Path] = {}
    for folder in {folder.resolve(): folder for folder in folders if folder.exists()}.values():
        with open_store(folder) as store:
            shards[folder] = settings = store.read_settings()
        if settings.shard is None:
            raise UserError(f"{folder} was scanned without --shard, so it cannot be merged.")
        if numbers.setdefault(settings.shard, folder) != folder:
            raise UserError(f"{numbers[settings.shard]} and {folder} hold the same shard. Name one of them.")
        first_folder, first = next(iter(shards.items()))
        check_same_scoring(first, settings, first_folder)
        is_other_audio = first.probes and settings.probes and set(first.probes).isdisjoint(settings.probes)
        if first.archive != settings.archive or is_other_audio:
            raise UserError(f"{first_folder} and {folder} are shards of different files. Run every shard again.")
    totals = sorted({total for _, total in numbers})
    if len(totals) != 1:
        raise UserError(
            f"These shards are from different splits, into {some(totals)} parts. Name the shards of one split."
            if totals
            else f"There is no {some(folders)}."
        )
    every = [(number, totals[0]) for number in range(1, totals[0] + 1)]
    if missing := [shard for shard in every if shard not in numbers or not shards[numbers[shard]].finished]:
        named = some((f"{number}/{total}" for number, total in missing), 30)
        raise UserError(f"Missing or unfinished: shard {named}. Run scan with that --shard, then merge again.")
    return shards
