"""All that the host writes to the run directory."""

import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hcrt.schedule.ledger import Job
from hcrt.schedule.records import Record
from hcrt.store import checkpoints, logs
from hcrt.store.journal import Journal
from hcrt.store.rundir import RunDirectory
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Callback, Loop

# A record survives the host's death at once, and the machine's after this long.
_SYNC_DELAY = 1.0


class Recorder:
    def __init__(self, loop: Loop, rundir: RunDirectory, durable: bool) -> None:
        self.rundir = rundir
        self.journal = Journal(rundir)
        self.printed: set[int] = set()  # The jobs whose logs have grown in this round.
        self._loop = loop
        self._durable = durable
        self._sync_due = False
        self._thread = ThreadPoolExecutor(1)  # One, so that its work is done in order.
        self._finished: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        loop.watch(self._bell, self._on_bell)

    def write(self, records: Sequence[Record]) -> None:
        self.journal.append(records)
        if self._durable and not self._sync_due:
            self._sync_due = True
            self._loop.after(_SYNC_DELAY, self._sync)

    def log(self, job: int, lines: bytes) -> None:
        _write(self.rundir.log(job), "ab", lines)
        self.printed.add(job)

    def remark(self, job: int, text: str) -> None:
        """Add a line to a job's log, if it has one."""
        if self.rundir.log(job).exists():
            self.log(job, logs.frame(0, "h", f"{text}\n".encode()))

    def store_result(self, job: int, summary: bytes, pickle: bytes | Blob) -> Any:
        """Return what the journal is to hold of a function's result."""
        if pickle:
            _write(self.rundir.result(job), "wb", pickle if isinstance(pickle, bytes) else pickle.view)
        return msgspec.json.decode(summary)

    def read_checkpoint(self, job: Job) -> list[Blob] | None:
        return (
            checkpoints.read_newest(self.rundir.checkpoints(job.id)) if job.checkpoint is not None else None
        )

    def discard_checkpoints(self, job: int) -> None:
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
        if self._durable:
            self.journal.sync()
        self.journal.close()

    def _on_bell(self) -> None:
        os.eventfd_read(self._bell)
        self._finished.get()()

    def _sync(self) -> None:
        self._sync_due = False
        self._thread.submit(self.journal.sync)


def _write(path: Path, mode: str, data: bytes | memoryview) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open(mode) as file:
        file.write(data)
