"""The workers of a Dask cluster, which decode and score for a scan. The command alone writes the store."""

import errno
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Event, Lock
from typing import Any

from ..common.file_search import printable
from ..common.logging import log
from ..common.machine import keep_freed_memory, one_thread_for_each_call
from ..common.storage import fingerprint
from ..errors import UserError, first_line, needing, plural, some
from ..models.base import Predictor
from ..models.registry import find_model
from ..schema import Device
from .records import BLOCK_WINDOWS, FileEntry
from .settings import ScanModel
from .workers import Decoding, Identified, Job, ScoredWindows, Workers

PART_WINDOWS = 4 * BLOCK_WINDOWS  # a task's share of a long file, and so the most that a dying worker loses
MAX_TASKS = 1024
POLL_S = 2.0

_loading = Lock()
_limits = ExitStack()  # a worker never lifts them


class UnfitWorker(Exception):
    """The error of a worker that cannot do this scan's work. Its arguments are the worker's address and the reason."""


@dataclass(frozen=True)
class _Needs:
    """What a worker must have to give the same scores as the command would."""

    source: str
    model_fingerprint: str
    release: str
    device: Device


class ClusterWorkers(Workers):
    """Workers that run the same steps on a cluster. Each of the scheduler's threads waits for one task there."""

    def __init__(self, client: Any, predictor: Predictor, model: ScanModel, device: Device) -> None:
        super().__init__(predictor, MAX_TASKS)
        self._client = client
        self._needs = _Needs(model.source, model.fingerprint, _release(), device)
        self._unfit: dict[str, str] = {}
        self._members: dict[str, int] = {}
        self._polled = 0.0
        self._lock = Lock()
        self._stopping = Event()
        if not self._fit_members():
            log.info("The cluster has no worker yet. The scan starts when one joins.")

    def slots(self) -> int:
        return min(2 * max(sum(self._fit_members().values()), 1), MAX_TASKS)

    def stop(self) -> None:
        self._stopping.set()

    def identify(self, file: FileEntry) -> Identified:
        return self._run(_identify, file.path, file)

    def read(self, job: Job, decoding: Decoding) -> Iterator[Sized]:
        """Yield the file's parts, already scored. A task starts within the file just as a resumed scan does."""
        while True:
            try:
                scored, part, has_ended = self._run(_score_part, job.path, job)
            except OSError as error:
                decoding.failure = f"it could not be read ({error.strerror})"
                decoding.retry = True
                return
            problem = decoding.decoder.problem or decoding.earlier_problem
            vars(decoding).update(vars(part), earlier_problem=problem)
            if scored:
                yield scored
            if has_ended:
                return
            job = replace(job, first=job.first + len(scored))

    def score(self, job: Job, first: int, batch: Sized) -> ScoredWindows:
        assert isinstance(batch, ScoredWindows)
        return batch

    def _run(self, task: Callable[..., Any], path: Path, argument: object) -> Any:
        """Run a task on a fit worker, and wait for its result. Dask starts it again if that worker dies."""
        from distributed import KilledWorker

        while not self._stopping.is_set():
            allowed = list(self._fit_members()) if self._unfit else None
            if allowed == []:
                raise UserError(
                    f"No worker can do this scan: {some(self._unfit.values(), 3)}. The same command resumes."
                )
            try:
                future = self._client.submit(task, self._needs, argument, workers=allowed, pure=False)
                if self._wait_for(future, allowed):
                    return future.result()
            except UnfitWorker as error:
                self._leave_out(path, *error.args)
            except KilledWorker:
                raise OSError(errno.EIO, "several workers died on it") from None
            except Exception as error:  # Dask's errors share no base class
                if isinstance(error, OSError) and error.strerror and self._client.status == "running":
                    raise
                raise UserError(
                    f"The cluster failed ({type(error).__name__}: {first_line(error)}). Its scheduler and workers need "
                    "the same fieldmark and Dask as this command. The same command resumes."
                ) from None
        raise UserError("The scan was stopped.")

    def _wait_for(self, future: Any, allowed: list[str] | None) -> bool:
        """Wait for a task to end. Return False if the scan stops, or if all the `allowed` workers have left."""
        done = Event()
        future.add_done_callback(lambda _: done.set())
        while not done.wait(POLL_S / 4):
            if self._stopping.is_set() or (allowed and not self._fit_members().keys() & allowed):
                future.cancel()
                return False
        return True

    def _leave_out(self, path: Path, worker: str, reason: str) -> None:
        if not path.exists():  # then it is no fault of the worker's
            raise FileNotFoundError(errno.ENOENT, "it is gone")
        with self._lock:
            if worker not in self._unfit:
                self._unfit[worker] = f"the worker {worker} {reason}"
                log.warning(f"{self._unfit[worker]}, so it gets no more work")

    def _fit_members(self) -> dict[str, int]:
        """Return the number of threads of each worker that is not known to be unfit."""
        with self._lock:
            if time.monotonic() - self._polled > POLL_S:
                try:
                    self._members = self._client.nthreads()
                except Exception as error:  # Dask's errors share no base class
                    raise UserError(f"The cluster is gone ({first_line(error)}). The same command resumes.") from None
                self._polled = time.monotonic()
            return {worker: threads for worker, threads in self._members.items() if worker not in self._unfit}


@contextmanager
def connect(address: str, predictor: Predictor, model: ScanModel, device: Device) -> Iterator[ClusterWorkers]:
    """Connect to the Dask scheduler at `address`, or to the one that a scheduler file names."""
    with needing("distributed", "cluster"):
        from distributed import Client

    place = {"scheduler_file": address} if Path(address).is_file() else {"address": address}
    try:
        client = Client(**place, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"There is no Dask scheduler at {address} ({first_line(error)}).") from None
    with client:
        log.info(f"Scanning on the cluster at {address}, with {plural(len(client.nthreads()), 'worker')} so far")
        yield ClusterWorkers(client, predictor, model, device)


# --- On a worker


@cache
def _release() -> str:
    """Return the version and a digest of the scoring code, as two checkouts may share a version number."""
    folder = Path(__file__).parents[1]
    files = sorted(file for name in ("scan", "media", "models") for file in (folder / name).rglob("*.py"))
    return f"{version('fieldmark')} ({fingerprint(files)[:8]})"


def _unfit(reason: str) -> UnfitWorker:
    from distributed import get_worker

    return UnfitWorker(get_worker().address, reason)


@cache
def _load(needs: _Needs) -> Workers:
    if needs.release != _release():
        raise _unfit(f"has fieldmark {_release()}, and not {needs.release}")
    try:
        predictor = find_model(needs.source).open_audio_model(needs.device, 1).base
    except (UserError, OSError) as error:
        raise _unfit(f"cannot open the model ({first_line(error)})") from None
    if predictor.fingerprint != needs.model_fingerprint:
        raise _unfit(f"has another model at {needs.source}")
    keep_freed_memory()
    _limits.enter_context(one_thread_for_each_call())
    return Workers(predictor, 1)


def _local_workers(needs: _Needs, path: Path) -> Workers:
    """Return this process's model, which is loaded once, after checking that the file is within reach."""
    with _loading:
        workers = _load(needs)
    try:
        path.stat()
    except (FileNotFoundError, PermissionError, UserError) as error:
        raise _unfit(f"cannot see {printable(path)} ({getattr(error, 'strerror', error)})") from None
    return workers


def _identify(needs: _Needs, file: FileEntry) -> Identified:
    return _local_workers(needs, file.path).identify(file)


def _score_part(needs: _Needs, job: Job) -> tuple[ScoredWindows | None, Decoding, bool]:
    """Score up to PART_WINDOWS windows of a file. Also return how the decoding went, and whether the file ended."""
    workers = _local_workers(needs, job.path)
    decoding = workers.new_decoding(job)
    parts: list[ScoredWindows] = []
    done = 0
    has_ended = True
    for batch in workers.read(job, decoding):
        if done >= PART_WINDOWS:  # known only now, as a task cannot start at the very end of a file
            has_ended = False
            break
        parts.append(workers.score(job, job.first + done, batch))
        done += len(batch)
    return ScoredWindows.join(parts) if parts else None, decoding, has_ended
