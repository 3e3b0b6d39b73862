"""A launch as an executor."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import Any, Literal

from msgspec.structs import replace

from hcrt.client.client import Client
from hcrt.client.executor import Executor
from hcrt.client.job import Job, Shared
from hcrt.client.launch import Launch, checked
from hcrt.client.options import as_words
from hcrt.errors import CubeLost, Refused
from hcrt.schedule.ledger import Ledger
from hcrt.schedule.records import FORMAT, Created, Options
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.wire.pickles import Pickler, pack
from hcrt.wire.requests import Compact, Migrate, Settings, Share, Unshare, Wait


class Cube(Executor):
    """Starts an MPI launch of `size` nodes and a host, and runs jobs on it.

    Without `dir` the run directory is temporary, and the jobs' output appears as this process's own.
    """

    def __init__(
        self,
        size: int | None = None,
        dir: str | os.PathLike[str] | None = None,
        topology: str = "hypercube",
        allocator: str = "auto",
        queue: str = "backfill",
        preload: Sequence[str] = (),
        mpiexec_args: Sequence[str] = (),
    ) -> None:
        if size is not None and (isinstance(size, bool) or not hasattr(size, "__index__")):
            raise Refused(f"size is a number of nodes, not {size!r}")
        words = as_words(preload), as_words(mpiexec_args)
        settings = checked(Settings("", size and int(size), topology, allocator, queue, *words))
        rundir = RunDirectory(tempfile.mkdtemp(prefix="hcrt-") if dir is None else dir)
        self._temporary = dir is None
        try:
            if not rundir.exists():
                RunDirectory.create(rundir.path, [Created(time.time(), FORMAT)])
            launch = Launch(replace(settings, dir=str(rundir.path), temporary=self._temporary))
        except BaseException:
            if self._temporary:
                shutil.rmtree(rundir.path, ignore_errors=True)
            raise
        self._attach(rundir, launch, settings.size)

    def _attach(self, rundir: RunDirectory, launch: Launch | None, size: int | None) -> None:
        self.dir = rundir.path
        self._launch = launch
        self._client = Client(rundir)
        self._journal, self._ledger = JournalReader(rundir), Ledger()
        self._reading, self._ending = threading.Lock(), threading.Lock()
        self._pid = os.getpid()
        self.size = size or len(self.nodes())
        super().__init__(self._client, Options(), self.size, None)
        atexit.register(self._at_exit)

    def share(self, value: object) -> Any:
        """Send an object to every node once. A job that is given the handle gets it, arrays read-only."""
        self._check_open()
        client = self._client
        handle = Shared(client, client.ask(Share(), [pack(Pickler(out_of_band_from=0).parts(value))]))
        weakref.finalize(handle, client.soon, partial(client.ask, Unshare(handle.id))).atexit = False
        return handle

    def jobs(self) -> list[dict[str, Any]]:
        """Return what `hcrt jobs --json` prints."""
        with self._reading:
            ledger = self._read_journal()
            return [ledger.job_record(job) for job in ledger.jobs.values()]

    def nodes(self) -> list[dict[str, Any]]:
        """Return what `hcrt nodes --json` prints."""
        with self._reading:
            return self._read_journal().node_records()

    def migrate(self, job: Job[Any] | int, to: str | None = None) -> list[str]:
        """Move a running job, and return its new nodes. Raises Refused, with the reason, if it stays."""
        nodes: list[str] = self._client.ask(Migrate(job.id if isinstance(job, Job) else job, to))
        return nodes

    def compact(self) -> list[int]:
        """Move jobs so that the free nodes lie together, and return the ids of those that moved."""
        moved: list[int] = self._client.ask(Compact())
        return moved

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the launch once its jobs have ended. A cube that was only connected to keeps running."""
        if not wait:
            super().shutdown(wait=False, cancel_futures=cancel_futures)
            threading.Thread(target=self.shutdown, name="hcrt shutdown").start()
            return
        try:
            super().shutdown(cancel_futures=cancel_futures)
        finally:  # Ctrl-C during the wait ends the jobs.
            self.close()

    def close(self) -> None:
        """End the launch at once, with every job that it still has. Their futures raise CubeLost."""
        self._closed = True
        with self._ending:
            atexit.unregister(self._at_exit)
            launch, self._launch = self._launch, None
            self._client.close("the cube was shut down")
            if launch:
                with contextlib.suppress(CubeLost):
                    launch.close()
                if self._temporary:  # The host removes it, unless it has been killed.
                    shutil.rmtree(self.dir, ignore_errors=True)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self.close()
        self.shutdown()
        return False

    def _read_journal(self) -> Ledger:
        with contextlib.suppress(CubeLost):
            self._client.ask(Wait([]))  # Once it is answered, every job so far is in the journal.
        if self._client.rundir.exists():
            for record in self._journal.read():
                self._ledger.apply(record)
        return self._ledger

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            # A script's jobs are waited for, as by any executor; not so after Ctrl-C, nor a notebook's.
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) or "ipykernel" in sys.modules:
                self.close()
            self.shutdown()


def connect(dir: str | os.PathLike[str]) -> Cube:
    """Return an executor for the standing cube in this run directory, as `hcrt start` makes one."""
    cube = Cube.__new__(Cube)
    cube._temporary = False
    cube._attach(RunDirectory(dir), None, None)
    return cube
