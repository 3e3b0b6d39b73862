"""All that the host writes to the run directory."""

import contextlib
import os
import queue
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from hcrt.schedule.records import Record
from hcrt.schedule.state import JobEntry
from hcrt.store import checkpoints, logs
from hcrt.store.files import make_folder, sync
from hcrt.store.journal import Journal
from hcrt.store.rundir import RunDirectory
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Callback, Loop

# A record survives the host's death at once, and the machine's after this long.
_SYNC_DELAY = 1.0
_SYNCERS = 16  # A file system commits syncs that are under way together in one go.


class Recorder:
    def __init__(self, loop: Loop, rundir: RunDirectory, durable: bool) -> None:
        self.rundir = rundir
        self.journal = Journal(rundir)
        self.printed: set[int] = set()  # The jobs whose logs have grown in this round.
        self._loop = loop
        self._durable = durable
        self._sync_due = False
        self._results: list[Path] = []  # Those of this round.
        self._logs: set[Path] = set()  # Those that have grown since the last sync.
        # The folders decide, not the journal: a host can die between writing a checkpoint and recording it.
        self._checkpointed = {
            int(path.name) for path in rundir.all_checkpoints.glob("*") if path.name.isdecimal()
        }
        self._thread = ThreadPoolExecutor(1)  # One, so that its work is done in order.
        self._syncers = ThreadPoolExecutor(_SYNCERS)
        self._finished: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        loop.watch(self._bell, self._on_bell)

    def write(self, records: Sequence[Record]) -> None:
        if self._results:  # The journal could reach the disk at any time, so what it refers to goes first.
            list(self._syncers.map(_sync, _with_folders(self._results)))
            self._results.clear()
        self.journal.append(records)
        if self._durable and not self._sync_due:
            self._sync_due = True
            self._loop.after(_SYNC_DELAY, self._sync)

    def log(self, job: int, lines: bytes) -> None:
        _write(path := self.rundir.log(job), "ab", lines)
        self.printed.add(job)
        if self._durable:
            self._logs.add(path)

    def remark(self, job: int, text: str) -> None:
        """Add a line to a job's log, if it has one."""
        if self.rundir.log(job).exists():
            self.log(job, logs.frame(0, "h", f"{text}\n".encode()))

    def store_result(self, job: int, pickle: bytes | Blob, rank: int = 0, is_call: bool = False) -> None:
        path = self.rundir.result(job, rank, packed=is_call and isinstance(pickle, Blob))
        _write(path, "wb", pickle if isinstance(pickle, bytes) else pickle.view)
        if self._durable:
            self._results.append(path)

    def read_checkpoint(self, job: JobEntry) -> Sequence[Blob]:
        if job.id not in self._checkpointed or job.checkpoint is None:
            return ()
        return checkpoints.read_newest(self.rundir.checkpoints(job.id)) or ()

    def write_checkpoint(
        self, job: int, states: Sequence[Blob], done: Callable[[OSError | None], object]
    ) -> None:
        self._checkpointed.add(job)
        self.in_background(partial(checkpoints.write, self.rundir.checkpoints(job), states), done)

    def discard_checkpoints(self, job: int) -> None:
        if job in self._checkpointed:
            self._checkpointed.remove(job)
            self._thread.submit(checkpoints.discard, self.rundir.checkpoints(job))

    def in_background(self, work: Callback, done: Callable[[OSError | None], object]) -> None:
        def conclude(future: Future[object]) -> None:
            try:
                future.result()
            except OSError as error:
                done(error)
            else:
                done(None)

        def ring(future: Future[object]) -> None:
            self._finished.put(partial(conclude, future))
            os.eventfd_write(self._bell, 1)

        self._thread.submit(work).add_done_callback(ring)

    def close(self) -> None:
        self._thread.shutdown()
        self._syncers.shutdown()
        if self._durable:
            self._make_durable(self._logs)
        self.journal.close()

    def _on_bell(self) -> None:
        os.eventfd_read(self._bell)
        self._finished.get()()

    def _sync(self) -> None:
        self._sync_due = False
        logs, self._logs = self._logs, set()
        self.in_background(partial(self._make_durable, logs), _raise)

    def _make_durable(self, logs: Collection[Path]) -> None:
        for path in _with_folders(logs):
            _sync(path)
        with _naming(self.rundir.journal):
            self.journal.sync()


def _with_folders(files: Collection[Path]) -> list[Path]:
    return [*files, *{file.parent for file in files}]


def _sync(path: Path) -> None:
    with _naming(path), contextlib.suppress(FileNotFoundError):
        sync(path)


def _raise(error: OSError | None) -> None:
    """A network file system may report a full disk only when it is told to sync."""
    if error:
        raise error


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _write(path: Path, mode: str, data: bytes | memoryview) -> None:
    """Write all or nothing: half a line of a log would swallow the line that a resumed run adds."""
    make_folder(path.parent)
    with _naming(path):
        file = path.open(mode)
        size = file.tell()
        try:
            with file:
                file.write(data)
        except OSError:
            os.truncate(path, size)
            raise
