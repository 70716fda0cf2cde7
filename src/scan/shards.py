"""The `merge` job: the shards of a scan as one scan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..common.logging import log, progress
from ..errors import UserError, plural, some
from .adaptation import add_adapted_scores, open_adapted, with_adaptation
from .database import DATABASE
from .job import check_same_scoring, check_scan_folder
from .options import TableOptions
from .records import Placement, Recording
from .settings import BASE, ScanSettings
from .store import ScanStore, open_store
from .tables import write_tables


def merge_shards(sources: Sequence[Path | str], out: Path | str, options: TableOptions | None = None) -> None:
    """`sources` are the shards' folders, or folders that hold those."""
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
        held = {each.content: each for each in store.recordings()}
        files = []
        for folder in progress(shards, what="Merging", unit="shard"):
            with open_store(folder) as shard:
                files += _copy(shard, store, held)
        store.replace_placements(sorted(files, key=lambda file: file.name) + _left_out(store, files))
        if adapted:
            add_adapted_scores(store, settings, adapted)
        write_tables(store, settings, options.format_names())


def _copy(shard: ScanStore, store: ScanStore, held: dict[str, Recording]) -> list[Placement]:
    """Add a shard's recordings, verdicts and rules to those `held`, by content. Returns its files."""
    ids = {}
    last_id = max((each.id for each in held.values()), default=0)
    for theirs in shard.recordings():
        ours = held.get(theirs.content)
        if ours is None or ours.retry or (theirs.embedded and not theirs.retry and not ours.embedded):
            if ours is None:
                last_id += 1
            ours = held[theirs.content] = replace(theirs, id=ours.id if ours else last_id)
            store.copy_blocks(shard, theirs.id, ours.id)
            store.put_recording(ours)
            store.save_if_due()
        ids[theirs.id] = ours.id
    known = set(store.verdicts.history())
    store.verdicts.add(each for each in shard.verdicts.history() if each not in known)
    known_rules = set(store.verdicts.rule_history())
    for rule in shard.verdicts.rules():
        if rule not in known_rules:  # or merging again would bring back one that was lifted since
            store.verdicts.add_rule(rule)
    return [replace(each, recording=ids.get(each.recording or 0)) for each in shard.placements() if each.listed]


def _left_out(store: ScanStore, files: Sequence[Placement]) -> list[Placement]:
    """The scan's earlier files whose audio is in no shard, now unlisted."""
    merged = {each.recording for each in files}
    others = [each for each in store.placements() if each.recording and each.recording not in merged]
    if names := [each.name for each in others if each.listed]:
        log.warning(
            f"{plural(len(names), 'recording is', 'recordings are')} in none of these shards, and now left out of the "
            f"tables: {some(names, 3)}. Scores and verdicts are kept. To list them again, scan their folder with "
            f"--out {store.folder}."
        )
    return [replace(each, listed=False) for each in others]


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
        check_same_scoring(first, settings, first_folder)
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
