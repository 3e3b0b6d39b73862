"""A launch as an executor."""

import atexit
import concurrent.futures
import contextlib
import operator
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Literal

from msgspec.structs import replace

from hcrt.client.client import Client
from hcrt.client.connection import await_stopping_host, last_words
from hcrt.client.executor import Executor
from hcrt.client.initializer import Initializer
from hcrt.client.job import Job, Shared
from hcrt.client.job_index import JobIndex
from hcrt.client.launch import Launch, checked
from hcrt.client.options import as_text, as_words
from hcrt.errors import CubeLost, Refused
from hcrt.schedule.records import FORMAT, Created, Options
from hcrt.store.rundir import RunDirectory
from hcrt.wire.pickles import Pickler, pack
from hcrt.wire.requests import Compact, Drain, Fault, Heal, Migrate, Ping, Resize, Settings, Share, Unshare


class _Hold:
    """All that must be let go of when a cube ends, which may be after the `Cube` itself has been dropped."""

    def __init__(self, rundir: RunDirectory, launch: Launch | None, temporary: bool) -> None:
        self.client = Client(rundir, launch.last_words if launch else partial(last_words, rundir))
        self.pid = os.getpid()
        self._launch = launch
        self.temporary = temporary
        self._lock = threading.Lock()

    def release(self) -> None:
        self.client.close("the cube was shut down")
        with self._lock:
            launch, self._launch = self._launch, None
            if launch:
                with contextlib.suppress(CubeLost):
                    launch.close()
                if self.temporary:  # The agent removes it, unless it has been killed.
                    shutil.rmtree(launch.rundir.path, ignore_errors=True)
            _holds.discard(self)


_holds: set[_Hold] = set()


@atexit.register
def _release_all() -> None:
    # A script's jobs are waited for, as by any executor; not so after Ctrl-C, nor a notebook's.
    impatient = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) or "ipykernel" in sys.modules
    for hold in [hold for hold in list(_holds) if hold.pid == os.getpid()]:
        try:
            hold.client.finish_maps(submit_rest=not impatient)
            concurrent.futures.wait([] if impatient else hold.client.unfinished())
        finally:
            hold.release()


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
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if size is not None and (isinstance(size, bool) or not hasattr(size, "__index__")):
            raise Refused(f"size is a number of nodes, not {size!r}")
        words = as_words(preload), as_words(mpiexec_args)
        settings = checked(Settings("", size and int(size), topology, allocator, queue, *words))
        rundir = RunDirectory(tempfile.mkdtemp(prefix="hcrt-") if dir is None else dir)
        temporary = dir is None
        try:
            if not rundir.exists():
                RunDirectory.create(rundir.path, [Created(time.time(), FORMAT)])
            await_stopping_host(rundir)
            launch = Launch(replace(settings, dir=str(rundir.path), temporary=temporary))
        except BaseException:
            if temporary:
                shutil.rmtree(rundir.path, ignore_errors=True)
            raise
        self._attach(_Hold(rundir, launch, temporary), settings.size, initializer, initargs)

    def _attach(
        self,
        hold: _Hold,
        size: int | None,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
    ) -> None:
        self._hold, self._client = hold, hold.client
        _holds.add(hold)
        # A job refers to its cube, so this waits for the last of them.
        weakref.finalize(self, hold.client.soon, hold.release).atexit = False
        self.dir = hold.client.rundir.path
        self._job_index = JobIndex(hold.client, hold.temporary)
        self.size = size or len(self.nodes())
        try:
            setup = Initializer(initializer, initargs, self._share) if initializer else None
        except BaseException:
            hold.release()
            raise
        super().__init__(self._client, self._job_index, setup, Options(), self.size, None)

    def share(self, value: object) -> Any:
        """Send an object to every machine once. A job that is given the handle gets it, arrays read-only."""
        self._check_open()
        return self._share(value, out_of_band_from=0)

    def _share(self, value: object, out_of_band_from: int = sys.maxsize) -> Shared:
        """Buffers of at least that size arrive read-only, and others as copies."""
        client, blob = self._client, pack(Pickler(out_of_band_from).parts(value))
        handle = Shared(client, client.ask(Share(), [blob]), None if self._job_index.temporary else blob)
        weakref.finalize(handle, client.soon, partial(client.ask, Unshare(handle.id))).atexit = False
        return handle

    def job(self, which: str | int) -> Job[Any]:
        """Return a future for any job of the run: by its id, or the latest of that name."""
        return self._job_index.job(which if isinstance(which, str) else operator.index(which), self)

    def jobs(self) -> list[dict[str, Any]]:
        """Return what `hcrt jobs --json` prints."""
        with self._job_index.current() as run_state:
            return [run_state.job_record(job) for job in run_state.jobs.values()]

    def nodes(self) -> list[dict[str, Any]]:
        """Return what `hcrt nodes --json` prints."""
        with self._job_index.current() as run_state:
            return run_state.node_records()

    def migrate(self, job: Job[Any] | int, to: str | None = None) -> list[str]:
        """Move a running job, and return its new nodes. Raises Refused, with the reason, if it stays."""
        number = operator.index(self._id_of(job))
        nodes: list[str] = self._client.ask(Migrate(number, None if to is None else as_text(to)))
        return nodes

    def compact(self) -> list[int]:
        """Move jobs so that the free nodes lie together, and return the ids of those that moved."""
        moved: list[int] = self._client.ask(Compact())
        return moved

    def drain(self, node: str, undo: bool = False) -> int | None:
        """Give a node no more jobs, and move its job away. Return the id of a job that is still on it."""
        stays: int | None = self._client.ask(Drain(as_text(node), bool(undo)))
        return stays

    def resize(self, size: int, mpiexec_args: Sequence[str] = ()) -> None:
        """Grow or shrink the cube while its jobs run on. Those on nodes that go are moved, or waited for."""
        self._client.ask(Resize(operator.index(size), as_words(mpiexec_args)))
        self.size = self._size = size

    def ping(
        self,
        source: str,
        target: str | None = None,
        *,
        mode: str = "single",
        route: str = "sdf",
        size: int = 0,
        tree: str | None = None,
    ) -> dict[str, Any]:
        """Send `size` bytes to a node, or with no target to all. Return what `hcrt ping --json` prints."""
        target, tree = (None if text is None else as_text(text) for text in (target, tree))
        ping = Ping(as_text(source), target, as_text(mode), as_text(route), operator.index(size), tree)
        findings: dict[str, Any] = self._client.ask(ping)
        return findings

    def fault(self, node: str, neighbour: str | None = None, *, corrupt: bool = False) -> None:
        """Make a node, or its link to a neighbour, silently drop or corrupt the fabric's messages."""
        ends = [node] if neighbour is None else [node, neighbour]
        self._client.ask(Fault([as_text(end) for end in ends], bool(corrupt)))

    def heal(self) -> None:
        """Undo every `fault`."""
        self._client.ask(Heal())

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
        self._hold.release()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self.close()
        self.shutdown()
        return False


def connect(dir: str | os.PathLike[str] | None = None) -> Cube:
    """Return an executor for the live cube in this run directory. Inside a job, the default is its own."""
    if dir is None and not (dir := os.environ.get("HCRT_CUBE")):
        raise Refused("this process is no job of hcrt's: give connect() the cube's run directory")
    cube = Cube.__new__(Cube)
    cube._attach(_Hold(RunDirectory(dir), None, False), None)
    return cube
