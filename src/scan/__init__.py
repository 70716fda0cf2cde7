"""The `scan` job, which turns an archive of recordings into tables of detections. An interrupted scan can resume."""

import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ..common.file_search import Listing, common_folder, list_sources, name_from, printable
from ..common.logging import hours_bar, log
from ..common.machine import keep_freed_memory, one_thread_for_each_call, usable_cores
from ..common.remote import RemotePath, as_path, forget_copies
from ..common.storage import DRAFT, clear_drafts, digest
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
from .file_identity import read_probe
from .inventory import check_same_card, is_there, plan
from .options import TableOptions
from .outputs import FORMATS, TABLES
from .records import FileEntry
from .scoring import ScanScheduler, log_time_estimate
from .settings import ScanSettings, describe
from .sites import Site, for_later_card
from .store import ScanStore, open_store
from .tables import write_tables
from .workers import Workers

if TYPE_CHECKING:
    from pandas import DataFrame

SHORTEST_STEP_S = 0.1
PROBED_FILES = 32
MAX_NAMED = 100

NUMBERS = (
    "start_s", "end_s", "score", "seconds", "detected", "detections", "hours_recorded", "days", "best_score",
    "confirmed", "best_start_s", "evidence", "year", "hour",
)  # fmt: skip


@dataclass(frozen=True)
class ScanResult:
    """The result of a scan: the tables in `folder`, each of which is read on demand."""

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
            name: The table's file name without `.csv`, such as `occupancy`.

        Returns:
            The table. Seconds, scores and counts are numbers, and all other columns are text.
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
    cluster: str | None = None,
) -> ScanResult:
    """Score recordings and write tables of detections. If `out` already holds a scan, resume or extend it.

    Args:
        sources: Files, and folders that are searched at any depth. They may be `s3://`, `gs://` or `az://` URLs.
        model: A model's name or path. None uses the model that `out` was scanned with, or else the default.
        out: The folder of the scan.
        options: The thresholds, filters and formats of the tables.
        overlap_s: The overlap of consecutive windows, in seconds. None keeps the scan's earlier value, or else uses 0.
        channel: The only channel to scan, counted from 1. None keeps the earlier value, or else chooses per file.
        embeddings: Whether to store embeddings. True also rescans files that lack them. None keeps the earlier value.
        only_these: Whether to drop files from the tables that were scanned earlier but are gone or not in `sources`.
        shard: `I/N`, to scan only the I-th of N parts of the files.
        threads: The number of threads. None uses one per core.
        device: The device on which the model runs.
        cluster: The address or scheduler file of a Dask cluster, whose workers then decode and score.

    Returns:
        The scan, whose tables are read as DataFrames on demand.

    Example:
        import fieldmark

        options = fieldmark.TableOptions(latitude=53, longitude=-7.5, formats=["occupancy", "birdnet"])
        scan = fieldmark.scan_audio(["recorders"], "birdnet-3", "season", options)
        print(scan.detections.groupby("common_name")["score"].max())
    """
    out = Path(out)
    options = options or TableOptions()
    part = _parse_shard(shard) if shard else None
    if channel is not None and channel < 1:
        raise UserError("--channel must be 1 or higher.")
    check_scan_folder(out)
    paths, listing = list_sources(
        [sources] if isinstance(sources, str | Path) else sources, AUDIO_SUFFIXES, "recordings"
    )
    root = common_folder(paths)
    earlier = _earlier_settings(out)
    stored_model = find_model(model or _earlier_or_default_model(earlier, out))
    predictor = stored_model.open_audio_model("cpu" if cluster else device, 1)
    adapted = predictor if predictor.head.corrections else None
    base = predictor.base
    scan_model = describe(base, stored_model.base.source, _step_s(base, overlap_s, earlier))
    settings = ScanSettings(model=scan_model, root=printable(root.as_posix()), shard=part, channel=channel)
    of_other_shards = None
    if part:
        names = {name_from(root, file): file for file in listing.files}
        settings = replace(settings, archive=digest(*sorted(names)), probes=_sample_probes(names))
        listing.files, of_other_shards = _split_for_shard(names, part)
    if earlier:
        settings = _resumed_settings(earlier, settings, out)
    if embeddings is False and (adapted or settings.adapted):
        raise UserError("An adapted model needs the embeddings. Leave --no-embeddings out.")
    if embeddings is not None or adapted:
        settings = replace(settings, embeddings=embeddings is not False)
    shown = describe(adapted, "", scan_model.step_s) if adapted else settings.adapted
    requested = options.applied_to(replace(settings, adapted=shown))
    _warn_of_skipped_audio(listing, root)

    with open_store(out, create=True) as store:
        if store.has_scores:  # another command may have scanned since the settings were read
            check_same_scoring(store.read_settings(), settings, out)
        if earlier and part and not only_these and set(earlier.probes).isdisjoint(settings.probes):
            check_same_card(store, [*listing.files, *(of_other_shards or ())])
        stored_settings = replace(settings, embeddings=earlier.embeddings if earlier else settings.embeddings)
        store.write_settings(stored_settings)
        to_scan = plan(
            store,
            paths,
            listing,
            only_these=only_these,
            add_embeddings=embeddings is True,
            of_other_shards=of_other_shards,
        )
        if options.sites and earlier:
            requested = replace(requested, sites=_with_earlier_cards(requested.sites, earlier.sites, store, listing))
        if to_scan:
            check_range_model(requested, to_scan)
        if adapted:  # before any audio is read, so that a killed scan resumes with this model
            settings = with_adaptation(store, settings, adapted)
            store.write_settings(replace(settings, embeddings=stored_settings.embeddings))
        if to_scan and settings.adapted and not adapted:
            adapted = open_adapted(settings, out)
        n_scanned = len(listing.files) - len(to_scan)
        log.info(f"{plural(len(listing.files), 'file')}: {n_scanned:,} scanned before, {len(to_scan):,} to scan")
        if to_scan:
            with _open_workers(store, settings, to_scan, base, threads or usable_cores(), device, cluster) as workers:
                _score_files(store, settings, to_scan, workers)
        if settings.adapted and not adapted and _lacks_adapted_scores(store, settings):
            adapted = open_adapted(settings, out)
        if adapted:
            settings = with_adaptation(store, settings, adapted)
            add_adapted_scores(store, settings, adapted)
        settings = replace(requested, finished=True, adapted=settings.adapted, layer=settings.layer)
        write_tables(store, settings, options.format_names(), only_if_changed=True)
    return ScanResult(out)


def check_scan_folder(out: Path) -> None:
    """Check that `out` can hold a scan, and that no unrelated file in it would be overwritten."""
    if isinstance(as_path(out), RemotePath):
        raise UserError("A scan is written to a disk, and not to a bucket. Choose another --out.")
    if out.is_file():
        raise UserError(f"{out} is a file, and a scan needs a folder. Choose another --out.")
    output_names = (*TABLES, *(next(iter(files)) for files in FORMATS.values()))
    if not (out / DATABASE).exists() and (present := [name for name in output_names if (out / name).exists()]):
        raise UserError(f"{out} is no scan folder, and a scan may overwrite its {some(present)}. Choose another --out.")


def check_same_scoring(earlier: ScanSettings, settings: ScanSettings, folder: Path) -> None:
    """Check that two sets of scan settings use the same model, windows and channel."""
    old = earlier.model
    new = settings.model
    if old.fingerprint != new.fingerprint or old.species != new.species:
        raise UserError(
            f"{folder} holds a scan with another model ({old.name}, {old.fingerprint[:8]}; this is {new.name}, "
            f"{new.fingerprint[:8]}). Results of two models are never mixed: give each model its own folder."
        )
    if (old.window_s, old.step_s) != (new.window_s, new.step_s):
        raise UserError(
            f"{folder} holds a scan with other windows (--overlap {old.window_s - old.step_s:g}). "
            "Use that overlap, or give each overlap its own folder."
        )
    if earlier.channel != settings.channel:
        holds = f"channel {earlier.channel}" if earlier.channel else "no single channel"
        raise UserError(f"{folder} holds a scan of {holds}. Give each --channel its own folder.")


def _earlier_settings(out: Path) -> ScanSettings | None:
    """Return the settings of the scan in `out`, or None if there is none or it stopped before scoring anything."""
    if not (out / DATABASE).exists():
        return None
    with open_store(out, exclusive=True) as store:
        if store.is_new:
            return None
        settings = store.read_settings()
        if settings.is_imported:
            raise UserError(
                f"{out} holds imported results. Scan into another --out, and carry verdicts over with `review`."
            )
        return settings if settings.finished or store.has_scores else None


def _earlier_or_default_model(earlier: ScanSettings | None, out: Path) -> str:
    if earlier and not earlier.model.source:
        raise UserError(f"{out} was scanned with {earlier.model.name}. Name that model with --model.")
    return earlier.model.source if earlier else DEFAULT_MODEL


def _resumed_settings(earlier: ScanSettings, new: ScanSettings, out: Path) -> ScanSettings:
    """Return the earlier scan's settings updated with the `new` ones, after checking that they agree."""
    if earlier.shard != new.shard:
        holds = "shard {}/{}".format(*earlier.shard) if earlier.shard else "a scan without --shard"
        raise UserError(f"{out} holds {holds}. Give each shard its own --out.")
    if earlier.channel and not new.channel:
        log.info(f"Using --channel {earlier.channel} as before")
    channel = new.channel or earlier.channel
    settings = replace(earlier, model=new.model, root=new.root, archive=new.archive, probes=new.probes, channel=channel)
    check_same_scoring(earlier, settings, out)
    return replace(settings, finished=False)


def _step_s(predictor: Predictor, overlap_s: float | None, earlier: ScanSettings | None) -> float:
    """Return the seconds between window starts, from `overlap_s` or else as in the earlier scan."""
    if overlap_s is None:
        if earlier and earlier.model.step_s != earlier.model.window_s:
            log.info(f"Using --overlap {earlier.model.window_s - earlier.model.step_s:g} as before")
        return earlier.model.step_s if earlier else round(predictor.window_s, 3)
    if not 0 <= overlap_s <= predictor.window_s - SHORTEST_STEP_S + 1e-9:
        raise UserError(f"--overlap is in seconds, from 0 to {predictor.window_s - SHORTEST_STEP_S:g} for this model.")
    return round(predictor.window_s - overlap_s, 3)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--shard takes I/N with I from 1 to N, such as 1/4, not '{text}'.")
    return int(match[1]), int(match[2])


def _split_for_shard(names: Mapping[str, Path], part: tuple[int, int]) -> tuple[list[Path], list[Path]]:
    """Return a shard's files and all others. Only the name decides, so adding files moves none to another shard."""
    number, total = part
    in_shard = {file: zlib.crc32(name.encode()) % total == number - 1 for name, file in names.items()}
    return [file for file in in_shard if in_shard[file]], [file for file in in_shard if not in_shard[file]]


def _sample_probes(names: Mapping[str, Path]) -> tuple[str, ...]:
    """Return the probe digests of a few files. Names are not enough: recorders on one schedule use the same ones."""
    probes = []
    for name in sorted(names, key=lambda name: zlib.crc32(name.encode()))[:PROBED_FILES]:
        with suppress(OSError):
            if names[name].is_file() and (probe := read_probe(names[name])).distinctive:
                probes.append(probe.digest)
    return tuple(probes)


def _with_earlier_cards(
    given: Sequence[Site], earlier: Sequence[Site], store: ScanStore, listing: Listing
) -> tuple[Site, ...]:
    """Return the `given` sites, adjusted so that a later memory card's table does not rename the earlier cards."""
    files = [file for file in store.placements() if file.listed]
    present = set(listing.files)
    labels = {file.root.label for file in files if file.path in present and is_there(file)}
    if len(labels) != 1 or not (label := labels.pop()):
        return tuple(given)
    return for_later_card(given, earlier, label, {file.root.label for file in files})


def _warn_of_skipped_audio(listing: Listing, root: Path) -> None:
    """Warn of audio with a hidden name or unknown extension. Scanning `x.wav.bak` would count a recording twice."""
    named = set(listing.files) if listing.others else set()
    if names := [name_from(root, file) for file in listing.others if file not in named and looks_like_audio(file)]:
        log.warning(
            f"{plural(len(names), 'file holds', 'files hold')} audio under a hidden name or an unknown extension, "
            f"and will be left out: {some(names, MAX_NAMED)}. To scan one, rename it or pass its own path."
        )


def _lacks_adapted_scores(store: ScanStore, settings: ScanSettings) -> bool:
    done = store.recordings_in(settings.layer)
    return any(file.windows and file.embedded and file.recording not in done for file in store.files())


@contextmanager
def _open_workers(
    store: ScanStore,
    settings: ScanSettings,
    files: Sequence[FileEntry],
    predictor: Predictor,
    threads: int,
    device: Device,
    cluster: str | None,
) -> Iterator[Workers]:
    """Yield the workers of the cluster, or else this computer's threads."""
    if cluster:
        from .cluster import connect

        with connect(cluster, predictor, settings.model, device) as workers:
            yield workers
        return
    keep_freed_memory()
    with ExitStack() as stack:
        stack.enter_context(one_thread_for_each_call())
        sizes = [(file.path, file.stamp.size) for file in files]
        log_time_estimate(sizes, predictor, settings.model.step_s, threads)
        scratch = None
        if any(isinstance(file.path, RemotePath) for file in files):
            clear_drafts(store.folder)
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix=DRAFT, dir=store.folder)))
            stack.callback(forget_copies)
        yield Workers(predictor, threads, scratch)


def _score_files(store: ScanStore, settings: ScanSettings, files: Sequence[FileEntry], workers: Workers) -> None:
    """Score `files` into the store, with a progress bar. Raise UserError if a drive vanishes meanwhile."""
    began = time.perf_counter()
    scorer = ScanScheduler(store, settings, workers)
    with hours_bar("Scanning") as bar:

        def show_progress(done_s: float, all_s: float) -> None:
            bar.total = all_s / 3600 + 1e-6  # tqdm drops the total once the count passes it
            bar.update(done_s / 3600 - bar.n)

        scorer.run(files, show_progress)
    if seconds := scorer.scored_s:
        took_s = time.perf_counter() - began
        log.info(f"Scored {seconds / 3600:,.2f} hours in {took_s:,.1f} s, {seconds / took_s:,.0f} times real time")
    folders = {
        Path(os.path.realpath(file.path)).parent for file in scorer.unread if not isinstance(file.path, RemotePath)
    }
    if gone := sorted(filter(_is_gone, folders)):
        raise UserError(
            f"{some(gone, 3)} vanished during the scan, which is not finished. "
            "Plug the drive in again, then run the same command to resume."
        )


def _is_gone(folder: Path) -> bool:
    """Check whether a folder is missing or empty. An unplugged drive leaves an empty mount point behind."""
    try:
        return not any(folder.iterdir())
    except OSError:
        return True
