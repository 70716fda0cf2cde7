"""The `scan` job: an archive of recordings to detections. The same command resumes where it stopped."""

import os
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.file_search import Listing, common_folder, list_sources, name_from, printable
from ..common.logging import hours_bar, log
from ..common.machine import keep_freed_memory, one_thread_for_each_call, usable_cores
from ..common.storage import digest
from ..errors import UserError, plural, some
from ..formats.tables import read_results
from ..media.audio import AUDIO_SUFFIXES
from ..media.audio_file import looks_like_audio
from ..models.base import Predictor
from ..models.pretrained import DEFAULT_MODEL
from ..models.registry import find_model
from ..schema import Device
from .adaptation import add_adapted_scores, open_adapted, with_adaptation
from .database import DATABASE
from .detections import check_range_model
from .file_identity import probe_of
from .inventory import check_same_card, is_there, plan
from .options import TableOptions
from .outputs import FORMATS, TABLES
from .records import FileEntry
from .scoring import ScanScheduler, say_duration
from .settings import ScanSettings, describe
from .sites import Site, for_later_card
from .store import ScanStore, open_store
from .tables import write_tables

if TYPE_CHECKING:
    from pandas import DataFrame

SHORTEST_STEP_S = 0.1
PROBED_FILES = 32
MAX_NAMED = 100

NUMBERS = (
    "start_s", "end_s", "score", "seconds", "detected", "detections", "hours_recorded", "days", "best_score",
    "confirmed", "best_start_s",
)  # fmt: skip


@dataclass(frozen=True)
class ScanResult:
    """The tables in a scan's `folder`. Each is read when it is asked for."""

    folder: Path

    @property
    def detections(self) -> "DataFrame":
        return self.table("detections")

    @property
    def files(self) -> "DataFrame":
        return self.table("files")

    @property
    def species(self) -> "DataFrame":
        return self.table("species")

    def table(self, name: str) -> "DataFrame":
        """Read one of the scan's tables.

        Args:
            name: Its file's name without `.csv`, such as `occupancy`.

        Returns:
            Its rows. Seconds, scores and counts are numbers, and the rest is text.
        """
        path = self.folder / f"{name}.csv"
        if not path.is_file():
            tables = sorted(file.stem for file in self.folder.glob("*.csv"))
            raise UserError(f"{self.folder} has no table '{name}'. It has: {some(tables)}.")
        return read_results(path, numbers=NUMBERS)


def scan_audio(
    sources: Sequence[Path | str],
    model: Path | str | None,
    out: Path | str,
    options: TableOptions | None = None,
    *,
    overlap_s: float | None = None,
    channel: int | None = None,
    embeddings: bool | None = None,
    only_these: bool = False,
    shard: str | None = None,
    threads: int | None = None,
    device: Device = "auto",
) -> ScanResult:
    """Score recordings and write their tables. A scan that is in `out` already is resumed, or added to.

    Args:
        sources: Files, and folders that are searched at any depth.
        model: A model's name or path. None is the one that `out` was scanned with, or else the default.
        out: The folder of the scan.
        options: What the tables hold.
        overlap_s: The seconds that a window shares with the next. None is as before, or else 0.
        channel: The only channel to scan, from 1. None is as before, or else chosen for each file.
        embeddings: False leaves them out, and True also reads again the files that lack them. None is as before.
        only_these: Whether files that were scanned earlier, and are gone or not in `sources` now, leave the tables.
        shard: `I/N`, to scan only the I-th of N parts of the files.
        threads: None is one for each core.
        device: Where networks run.

    Returns:
        The scan, whose tables are read as DataFrames when they are asked for.

    Example:
        import fieldmark

        options = fieldmark.TableOptions(latitude=53, longitude=-7.5, formats=["occupancy"])
        scan = fieldmark.scan_audio(["recorders"], "birdnet-3", "season", options)
        print(scan.detections.groupby("common_name")["score"].max())
    """
    out = Path(out)
    options = options or TableOptions()
    part = _parse_shard(shard) if shard else None
    if channel is not None and channel < 1:
        raise UserError("--channel counts from 1.")
    check_scan_folder(out)
    paths, listing = list_sources(
        [sources] if isinstance(sources, str | Path) else sources, AUDIO_SUFFIXES, "recordings"
    )
    root = common_folder(paths)
    earlier = _earlier_settings(out)
    stored_model = find_model(model or _model_of(earlier, out))
    predictor = stored_model.open_audio_model(device, 1)
    adapted = predictor if predictor.head.corrections else None
    base = predictor.base
    described = describe(base, stored_model.base.source, _step_s(base, overlap_s, earlier))
    settings = ScanSettings(model=described, root=printable(root.as_posix()), shard=part, channel=channel)
    of_other_shards = None
    if part:
        names = {name_from(root, file): file for file in listing.files}
        settings = replace(settings, archive=digest(*sorted(names)), probes=_probes(names))
        listing.files, of_other_shards = _split(names, part)
    if earlier:
        settings = _continued(earlier, settings, out)
    if embeddings is False and (adapted or settings.adapted):
        raise UserError("An adapted model needs the embeddings. Leave --no-embeddings out.")
    if embeddings is not None or adapted:
        settings = replace(settings, embeddings=embeddings is not False)
    shown = describe(adapted, "", described.step_s) if adapted else settings.adapted
    wished = options.applied_to(replace(settings, adapted=shown))
    _warn_of_other_endings(listing, root)

    with open_store(out, create=True) as store:
        if store.has_scores:  # another command may have come between
            check_same_scoring(store.read_settings(), settings, out)
        if earlier and part and not only_these and set(earlier.probes).isdisjoint(settings.probes):
            check_same_card(store, [*listing.files, *(of_other_shards or ())])
        stored = replace(settings, embeddings=earlier.embeddings if earlier else True)
        store.write_settings(stored)
        left = plan(
            store,
            paths,
            listing,
            only_these=only_these,
            add_embeddings=embeddings is True,
            of_other_shards=of_other_shards,
        )
        if options.sites and earlier:
            wished = replace(wished, sites=_with_earlier_cards(wished.sites, earlier.sites, store, listing))
        if left:
            check_range_model(wished, left)
        if adapted:  # before any audio is read, so that a killed scan resumes with this model
            settings = with_adaptation(store, settings, adapted)
            store.write_settings(replace(settings, embeddings=stored.embeddings))
        if left and settings.adapted and not adapted:
            adapted = open_adapted(settings, out)
        known = len(listing.files) - len(left)
        log.info(f"{plural(len(listing.files), 'file')}: {known:,} scanned before, {len(left):,} to scan")
        _score(store, settings, left, base, threads or usable_cores())
        if settings.adapted and not adapted and _lacks_adapted_scores(store, settings):
            adapted = open_adapted(settings, out)
        if adapted:
            settings = with_adaptation(store, settings, adapted)
            add_adapted_scores(store, settings, adapted)
        settings = replace(wished, finished=True, adapted=settings.adapted, layer=settings.layer)
        write_tables(store, settings, options.format_names(), only_if_changed=True)
    return ScanResult(out)


def check_scan_folder(out: Path) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file, and a scan needs a folder. Choose another --out.")
    ours = (*TABLES, *(next(iter(files)) for files in FORMATS.values()))
    if not (out / DATABASE).exists() and (present := [name for name in ours if (out / name).exists()]):
        raise UserError(f"{out} is no scan, yet holds {some(present)}, which a scan may replace. Choose another --out.")


def check_same_scoring(earlier: ScanSettings, settings: ScanSettings, folder: Path) -> None:
    held = earlier.model
    new = settings.model
    if held.fingerprint != new.fingerprint or held.species != new.species:
        raise UserError(
            f"{folder} holds a scan with another model ({held.name}, {held.fingerprint[:8]}; this is {new.name}, "
            f"{new.fingerprint[:8]}). Results of two models are never mixed: give each its own folder."
        )
    if (held.window_s, held.step_s) != (new.window_s, new.step_s):
        raise UserError(
            f"{folder} holds a scan with other windows (--overlap {held.window_s - held.step_s:g}). "
            "Give that overlap, or give each its own folder."
        )
    if earlier.channel != settings.channel:
        holds = f"channel {earlier.channel}" if earlier.channel else "no single channel"
        raise UserError(f"{folder} holds a scan of {holds}. Give each --channel its own folder.")


def _earlier_settings(out: Path) -> ScanSettings | None:
    """A command that got no score binds the next to nothing."""
    if not (out / DATABASE).exists():
        return None
    with open_store(out, exclusive=True) as store:
        if store.is_new:
            return None
        settings = store.read_settings()
        return settings if settings.finished or store.has_scores else None


def _model_of(earlier: ScanSettings | None, out: Path) -> str:
    if earlier and not earlier.model.source:
        raise UserError(f"{out} was scanned with {earlier.model.name}. Name that with --model.")
    return earlier.model.source if earlier else DEFAULT_MODEL


def _continued(earlier: ScanSettings, asked: ScanSettings, out: Path) -> ScanSettings:
    """The scan's own settings, with what this command brings."""
    if earlier.shard != asked.shard:
        holds = "shard {}/{}".format(*earlier.shard) if earlier.shard else "a scan without --shard"
        raise UserError(f"{out} holds {holds}. Give each shard its own --out.")
    if earlier.channel and not asked.channel:
        log.info(f"Using --channel {earlier.channel} as before")
    channel = asked.channel or earlier.channel
    settings = replace(
        earlier, model=asked.model, root=asked.root, archive=asked.archive, probes=asked.probes, channel=channel
    )
    check_same_scoring(earlier, settings, out)
    return replace(settings, finished=False)


def _step_s(predictor: Predictor, overlap_s: float | None, earlier: ScanSettings | None) -> float:
    if overlap_s is None:
        if earlier and earlier.model.step_s != earlier.model.window_s:
            log.info(f"Using --overlap {earlier.model.window_s - earlier.model.step_s:g} as before")
        return earlier.model.step_s if earlier else round(predictor.window_s, 3)
    if not 0 <= overlap_s <= predictor.window_s - SHORTEST_STEP_S + 1e-9:
        raise UserError(f"--overlap is in seconds, from 0 to {predictor.window_s - SHORTEST_STEP_S:g} for this model.")
    return round(predictor.window_s - overlap_s, 3)


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard takes I/N with I from 1 to N, such as 1/4, not '{text}'.")
    return int(found[1]), int(found[2])


def _split(names: Mapping[str, Path], part: tuple[int, int]) -> tuple[list[Path], list[Path]]:
    """Return a shard's files and the others. It goes by name alone, so that a file stays when others are added."""
    number, total = part
    is_own = {file: zlib.crc32(name.encode()) % total == number - 1 for name, file in names.items()}
    return [file for file in is_own if is_own[file]], [file for file in is_own if not is_own[file]]


def _probes(names: Mapping[str, Path]) -> tuple[str, ...]:
    """Probe a few files, as two recorders on one schedule give theirs the same names."""
    probes = []
    for name in sorted(names, key=lambda name: zlib.crc32(name.encode()))[:PROBED_FILES]:
        with suppress(OSError):
            if names[name].is_file() and (probe := probe_of(names[name])).telling:
                probes.append(probe.digest)
    return tuple(probes)


def _with_earlier_cards(
    given: Sequence[Site], earlier: Sequence[Site], store: ScanStore, listing: Listing
) -> tuple[Site, ...]:
    """Keep a table that comes with a later card from renaming the earlier ones."""
    files = [file for file in store.placements() if file.listed]
    present = set(listing.files)
    labels = {file.root.label for file in files if file.path in present and is_there(file)}
    if len(labels) != 1 or not (label := labels.pop()):
        return tuple(given)
    return for_later_card(given, earlier, label, {file.root.label for file in files})


def _warn_of_other_endings(listing: Listing, root: Path) -> None:
    """They are not scanned unasked, since `x.wav.bak` would count a recording twice."""
    named = set(listing.files) if listing.others else set()
    if names := [name_from(root, file) for file in listing.others if file not in named and looks_like_audio(file)]:
        log.warning(
            f"{plural(len(names), 'file holds', 'files hold')} audio under a hidden name or an unknown extension, "
            f"and will be left out: {some(names, MAX_NAMED)}. To scan one, rename it or name it by itself."
        )


def _lacks_adapted_scores(store: ScanStore, settings: ScanSettings) -> bool:
    done = store.recordings_in(settings.layer)
    return any(file.windows and file.embedded and file.recording not in done for file in store.files())


def _score(
    store: ScanStore, settings: ScanSettings, files: Sequence[FileEntry], predictor: Predictor, threads: int
) -> None:
    if not files:
        return
    keep_freed_memory()
    with one_thread_for_each_call():
        say_duration([(file.path, file.stamp.size) for file in files], predictor, settings.model.step_s, threads)
    began = time.perf_counter()
    scorer = ScanScheduler(store, settings, predictor, threads)
    with hours_bar("Scanning") as bar, one_thread_for_each_call():

        def tell(done_s: float, all_s: float) -> None:
            bar.total = all_s / 3600 + 1e-6  # a bar past its total forgets it
            bar.update(done_s / 3600 - bar.n)

        scorer.run(files, tell)
    if seconds := scorer.scored_s:
        took_s = time.perf_counter() - began
        log.info(f"Scored {seconds / 3600:,.2f} hours in {took_s:,.1f} s, {seconds / took_s:,.0f} times real time")
    if gone := sorted(filter(_is_gone, {Path(os.path.realpath(file.path)).parent for file in scorer.unread})):
        raise UserError(
            f"{some(gone, 3)} vanished during the scan, which is not finished. "
            "Plug the drive in again, and the same command resumes where it stopped."
        )


def _is_gone(folder: Path) -> bool:
    """The folder at which a drive was mounted stays behind, empty."""
    try:
        return not any(folder.iterdir())
    except OSError:
        return True
