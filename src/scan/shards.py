"""The `merge` job: the shards of a scan as one scan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..common.logging import progress
from ..errors import UserError, some
from .job import check_same_scoring, check_scan_folder
from .store import DATABASE, ScanSettings, open_store
from .tables import TableOptions, write_tables


def merge_shards(sources: Sequence[Path | str], out: Path | str, options: TableOptions | None = None) -> None:
    """`sources` are the shards' folders, or folders that hold those."""
    out = Path(out)
    options = options or TableOptions()
    check_scan_folder(out)
    shards = _complete_set([folder for source in sources for folder in _scans_in(Path(source), out)])
    first = next(iter(shards.values()))
    settings = options.applied_to(replace(first, shard=None))
    with open_store(out, create=True) as store:
        if not store.is_new:
            if (earlier := store.read_settings()).shard:
                raise UserError(f"{out} holds a shard. Choose another --out.")
            check_same_scoring(earlier.model, first.model, out)
        store.write_settings(replace(settings, finished=False))
        store.plan({})
        for folder in progress(shards, what="Merging", unit="shard"):
            with open_store(folder) as shard:
                for file in shard.files():
                    store.add(file)
        write_tables(store, settings, options.format_names)


def _scans_in(source: Path, out: Path) -> list[Path]:
    inside = [file.parent for file in sorted(source.glob(f"*/{DATABASE}")) if file.parent.resolve() != out.resolve()]
    return inside or [source]


def _complete_set(folders: Sequence[Path]) -> dict[Path, ScanSettings]:
    shards: dict[Path, ScanSettings] = {}
    numbers: dict[tuple[int, int], Path] = {}
    for folder in {folder.resolve(): folder for folder in folders if folder.exists()}.values():
        with open_store(folder) as store:
            shards[folder] = settings = store.read_settings()
        if settings.shard is None:
            raise UserError(f"{folder} was scanned without --shard, so it has nothing to be merged with.")
        if numbers.setdefault(settings.shard, folder) != folder:
            raise UserError(f"{numbers[settings.shard]} and {folder} hold the same shard. Name one of them.")
        first_folder, first = next(iter(shards.items()))
        check_same_scoring(first.model, settings.model, first_folder)
        if first.archive != settings.archive:
            raise UserError(f"{first_folder} and {folder} are shards of different files. Run every shard again.")
    totals = sorted({total for _, total in numbers})
    if len(totals) != 1:
        raise UserError(f"These are shards of {some(totals)} parts." if totals else f"There is no {some(folders)}.")
    every = [(number, totals[0]) for number in range(1, totals[0] + 1)]
    if missing := [shard for shard in every if shard not in numbers or not shards[numbers[shard]].finished]:
        named = some((f"{number}/{total}" for number, total in missing), 30)
        raise UserError(f"Missing or unfinished: shard {named}. Run scan with that --shard, then merge again.")
    return shards
