"""All that the host writes to the run directory, in threads, so that a slow disk does not hold up its loop.

What the loop hands over collects in a round. One thread writes a round at a time, the journal last, while the
next one collects. So the slower the disk is, the more each write carries. Whatever must not be known before
it is written waits in `when_written`.
"""

import contextlib
import os
import queue
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from hcrt.schedule.records import Record
from hcrt.schedule.state import JobEntry
from hcrt.store import checkpoints, logs
from hcrt.store.files import make_folder, sync
from hcrt.store.journal import Journal
from hcrt.store.rundir import RunDirectory
from hcrt.wire import system
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Callback, Loop

T = TypeVar("T")

# A record survives the host's death once it is written, and the machine's after this long.
_SYNC_DELAY = 1.0
_MOST_SYNCED_SINGLY = 256  # For more logs than this it is quicker to sync their whole file system.
_HELPERS = 16  # A network file system answers many requests in the time of one, and any commits syncs so.
_SLOW_WRITE = 0.001  # Seconds. Quicker files are not worth handing to the helpers.


class _Round:
    def __init__(self) -> None:
        self.logs: defaultdict[int, list[bytes]] = defaultdict(list)
        self.printed: set[int] = set()  # The other jobs in `logs` have only remarks, which start no log.
        self.files: list[Callback] = []  # Each writes, measures or deletes one, once the logs are written.
        self.records: list[Record] = []
        self.size = 0
        self.callbacks: list[Callback] = []
        self.error: BaseException | None = None

    def __bool__(self) -> bool:
        return bool(self.records or self.logs or self.files)


class Recorder:
    def __init__(self, loop: Loop, rundir: RunDirectory, durable: bool, locked: int | None = None) -> None:
        self.rundir = rundir
        self.journal = Journal(rundir, locked)
        self._loop = loop
        self._durable = durable
        self._free = shutil.disk_usage(rundir.path).free
        self._next = _Round()
        self._writing: _Round | None = None
        self._has_failed = self._sync_due = False
        self._unsynced: set[int] = set()  # The jobs whose logs have grown since the last sync.
        # The folders decide, not the journal: a host can die between writing a checkpoint and recording it.
        self._checkpointed = {
            int(path.name) for path in rundir.all_checkpoints.glob("*") if path.name.isdecimal()
        }
        self._to_write: queue.SimpleQueue[_Round | None] = queue.SimpleQueue()
        self._busy = threading.Lock()  # Held from a round's hand-over until it is written.
        self._writer = threading.Thread(target=self._write_rounds, name="hcrt recorder", daemon=True)
        self._helpers = ThreadPoolExecutor(_HELPERS)
        self._syncer = ThreadPoolExecutor(1)
        self._checkpointer = ThreadPoolExecutor(1)  # One, so that its work is done in order.
        self._finished: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        loop.watch(self._bell, self._on_bell)
        self._writer.start()

    @property
    def unwritten(self) -> int:
        """The bytes of logs and results that are held in memory."""
        return self._next.size + (self._writing.size if self._writing else 0)

    @property
    def free(self) -> int:
        """The bytes that will be left on the disk once those are written."""
        return self._free - self.unwritten

    def write(self, records: Sequence[Record]) -> None:
        self._next.records += records

    def log(self, job: int, lines: bytes) -> None:
        self._next.logs[job].append(lines)
        self._next.printed.add(job)
        self._next.size += len(lines)

    def remark(self, job: int, text: str) -> None:
        """Add a line to a job's log, if it has one."""
        self._next.logs[job].append(logs.remark(text))

    def delete_log(self, job: int) -> None:
        self._next.files.append(lambda: self.rundir.log(job).unlink(missing_ok=True))

    def read_log(self, job: int) -> bytes:
        """Return all of a job's log. This is the one call that makes the loop wait for the disk."""
        written = b""
        with self._busy, contextlib.suppress(FileNotFoundError):
            written = self.rundir.log(job).read_bytes()
        return written + b"".join(self._next.logs.get(job, ()))

    def store_result(self, job: int, pickle: bytes | Blob, rank: int = 0, is_call: bool = False) -> None:
        self._next.files.append(partial(self._store_result, job, pickle, rank, is_call))
        self._next.size += len(pickle)

    def when_written(self, callback: Callback) -> None:
        """Call back, in order and from the loop, once all that has been handed over so far is written."""
        if last := self._next or self._writing:
            last.callbacks.append(callback)
        else:
            callback()

    def flush(self) -> None:
        """Begin to write what has been handed over, unless an earlier round is still under way."""
        if self._writing or not (round := self._next):
            return
        self._writing, self._next = round, _Round()
        if self._durable or round.logs or round.files:
            self._busy.acquire()
            self._to_write.put(round)
        else:  # A temporary folder is on a local disk, which is quicker than a change of threads.
            self._write(round)
            self._conclude(round)

    def wait(self) -> None:
        """Return once everything is written, or raise the reason why it cannot be."""
        while not self._has_failed and (self._next or self._writing):
            if self._writing:
                self._on_bell()
            self.flush()

    def has_checkpoint(self, job: JobEntry) -> bool:
        return job.id in self._checkpointed and job.checkpoint is not None

    def read_checkpoint(self, job: int, done: Callable[[checkpoints.WholeCheckpoint], object]) -> None:
        reading = self._checkpointer.submit(checkpoints.read_newest, self.rundir.checkpoints(job))
        self._then(reading, lambda _: done(reading.result()))

    def expect_checkpoint(self, job: int) -> None:
        """From now on its workers may keep files in its folder of checkpoints, even if none is written."""
        self._checkpointed.add(job)

    def make_parts_folder(self, job: int, done: Callable[[Path | None], object]) -> None:
        def conclude(making: Future[Path]) -> None:
            done(None if isinstance(making.exception(), OSError) else making.result())

        make = partial(checkpoints.make_parts_folder, self.rundir.checkpoints(job))
        # Behind any earlier checkpoint, whose parts it would take for unused.
        self.when_written(lambda: self._then(self._checkpointer.submit(make), conclude))

    def write_checkpoint(
        self,
        job: int,
        states: Sequence[Blob | checkpoints.StatePart],
        copies: dict[str, int],
        done: Callable[[OSError | None], object],
    ) -> None:
        """`copies` are the sizes of the job's `stdout` and `stderr` files."""
        round, log, printed = self._next, self.rundir.log(job), dict(copies)
        before = len(round.logs.get(job, ()))

        def measure_log() -> None:  # The job runs on, so its round may get later lines too.
            later = sum(map(len, round.logs.get(job, ())[before:]))
            printed["log"] = log.stat().st_size - later if log.exists() else 0

        def write() -> None:
            _sync(log)
            checkpoints.write(self.rundir.checkpoints(job), states, printed)

        def conclude(writing: Future[None]) -> None:
            try:
                writing.result()
            except OSError as error:
                done(error)
            else:
                done(None)

        round.files.append(measure_log)
        # Behind any earlier discarding.
        self.when_written(lambda: self._then(self._checkpointer.submit(write), conclude))

    def discard_checkpoints(self, job: int) -> None:
        if job in self._checkpointed:
            self._checkpointed.remove(job)
            folder = self.rundir.checkpoints(job)
            self.when_written(partial(self._checkpointer.submit, checkpoints.discard, folder))

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._to_write.put(None)
            self._writer.join()
            for threads in (self._checkpointer, self._syncer):
                threads.shutdown()
            if self._durable:
                self._make_durable(self._unsynced)
            self._helpers.shutdown()
            self.journal.close()

    def _then(self, future: Future[T], callback: Callable[[Future[T]], object]) -> None:
        future.add_done_callback(lambda _: self._tell_loop(partial(callback, future)))

    def _tell_loop(self, callback: Callback) -> None:
        self._finished.put(callback)
        os.eventfd_write(self._bell, 1)

    def _on_bell(self) -> None:
        os.eventfd_read(self._bell)
        self._finished.get()()

    def _conclude(self, round: _Round) -> None:
        if round.error:
            self._has_failed = True
            raise round.error
        self._writing = None
        if self._durable:
            self._unsynced |= round.printed
            if not self._sync_due:
                self._sync_due = True
                self._loop.after(_SYNC_DELAY, self._sync)
        for callback in round.callbacks:
            callback()

    def _sync(self) -> None:
        self._sync_due = False
        jobs, self._unsynced = self._unsynced, set()
        # A network file system may report a full disk only when it is told to sync.
        self._then(self._syncer.submit(self._make_durable, jobs), Future.result)

    # What follows runs in the threads.

    def _write_rounds(self) -> None:
        while (round := self._to_write.get()) is not None:
            self._write(round)
            self._busy.release()
            self._tell_loop(partial(self._conclude, round))
            del round

    def _write(self, round: _Round) -> None:
        try:
            if round.logs or round.files:
                self._do_all([partial(self._append_log, round, job) for job in round.logs], parallel=False)
                self._do_all(round.files, parallel=self._durable)
                self._free = shutil.disk_usage(self.rundir.path).free
            if round.records:
                self.journal.append(round.records)
        except BaseException as error:
            round.error = error

    def _do_all(self, tasks: Sequence[Callback], parallel: bool) -> None:
        """Do tasks in turn, and side by side as soon as they prove slow."""
        done, began = 0, time.monotonic()
        while done < len(tasks) and not (parallel and len(tasks) > done + 1):
            tasks[done]()
            done += 1
            parallel = time.monotonic() - began > (done + 4) * _SLOW_WRITE
        list(self._helpers.map(lambda task: task(), tasks[done:]))

    def _append_log(self, round: _Round, job: int) -> None:
        path = self.rundir.log(job)
        if job in round.printed or path.exists():
            _write(path, os.O_APPEND, b"".join(round.logs[job]))

    def _store_result(self, job: int, pickle: bytes | Blob, rank: int, is_call: bool) -> None:
        path = self.rundir.result(job, rank, packed=is_call and isinstance(pickle, Blob))
        _write(path, os.O_TRUNC, pickle if isinstance(pickle, bytes) else pickle.view)
        if self._durable:  # The journal could reach the disk at any time, so what it refers to goes first.
            _sync(path)
            _sync(path.parent)

    def _make_durable(self, jobs: Collection[int]) -> None:
        if len(jobs) > _MOST_SYNCED_SINGLY:
            with _naming(self.rundir.path):
                system.sync_file_system(self.rundir.path)
        else:
            files = [self.rundir.log(job) for job in jobs]
            for path in (*files, *{file.parent for file in files}):
                _sync(path)
        with _naming(self.rundir.journal):
            self.journal.sync()


def _sync(path: Path) -> None:
    with _naming(path), contextlib.suppress(FileNotFoundError):
        sync(path)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _write(path: Path, flags: int, data: bytes | memoryview) -> None:
    """Write all or nothing: half a line of a log would swallow the line that a resumed run adds."""
    flags |= os.O_WRONLY | os.O_CREAT
    try:
        fd = os.open(path, flags, 0o666)
    except FileNotFoundError:
        make_folder(path.parent)
        fd = os.open(path, flags, 0o666)
    written = 0
    with _naming(path):
        try:
            while written < len(data):
                written += os.write(fd, memoryview(data)[written:])
        except OSError:
            os.ftruncate(fd, os.fstat(fd).st_size - written)
            raise
        finally:
            os.close(fd)
