"""The parent of a node's workers. It has imported what they need, and has never initialised MPI.

It outlives its node just long enough to end every worker and all that they started.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from collections.abc import Callable

import msgspec

from hcrt.node.programs import Program, Programs
from hcrt.wire import system
from hcrt.wire.channel import Channel
from hcrt.wire.spawning import (
    FENCE,
    SERVER_FD,
    Descriptors,
    Exited,
    Fork,
    Preload,
    Preloaded,
    Signal,
    Unfence,
)
from hcrt.worker import preload, sources


class _Memory(msgspec.Struct):
    """What the server takes with it when it starts anew."""

    preload: Preload | None = None
    workers: dict[int, tuple[int, str]] = {}  # The crew and the MPI world of each pid.
    fenced: bool = False


class Server:
    def __init__(self, memory: _Memory) -> None:
        self._memory = memory
        self._workers = memory.workers
        self._channel = Channel(socket.socket(fileno=SERVER_FD), Preload | Fork | Signal | Unfence)
        self._programs = Programs()
        self._warm = False
        self._preload_error = ""
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, FENCE):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        system.adopt_orphans()
        sources.watch()

    def serve(self) -> Callable[[], None]:
        try:
            self._reap()
            while True:
                ready = select.select([SERVER_FD, self._signals], [], [])[0]
                if self._signals in ready:
                    self._take_signals()
                if SERVER_FD in ready and (work := self._take_requests()):
                    return work
        except (EOFError, ConnectionError):
            self._kill_workers()
            for pid in list(self._workers):
                os.waitpid(pid, 0)
                self._clear_up_after(pid)
            os._exit(0)

    def _take_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if FENCE in os.read(self._signals, 4096):
                self._memory.fenced = True
                self._kill_workers()
        self._reap()

    def _take_requests(self) -> Callable[[], None] | None:
        if sources.changed():
            self._start_anew()
        while True:
            request, blobs = self._channel.receive()
            match request:
                case Preload():
                    self._memory.preload, self._warm = request, False
                    self._warm_up()
                    if request.modules:
                        self._channel.send(Preloaded(self._preload_error))
                case Signal(crew, number):
                    for pid in (pid for pid, (its_crew, _) in self._workers.items() if its_crew == crew):
                        self._signal(pid, number)
                case Unfence():
                    self._take_signals()  # The signal that this answers may not have been looked at yet.
                    self._memory.fenced = False
                case Fork() if self._memory.fenced:
                    self._channel.send(Exited(request.hire.crew, -signal.SIGKILL))
                case Fork():
                    program = self._choose(request)
                    if not (pid := os.fork()):
                        self._channel.socket.detach()
                        os.close(signal.set_wakeup_fd(-1))
                        os.close(self._signals)
                        return program.enter(Descriptors(*(blob.fd for blob in blobs)))
                    with contextlib.suppress(OSError):  # The child does the same: whichever is first.
                        os.setpgid(pid, pid)
                    self._workers[pid] = request.hire.crew, request.hire.world
            if not self._channel.buffered:
                return None

    def _choose(self, request: Fork) -> Program:
        """A server that only ever starts other programs stays small, and so forks faster."""
        if (program := self._programs.choose(request, forkable=True)).argv is None:
            self._warm_up()
        return self._programs.choose(request, forkable=False) if self._preload_error else program

    def _warm_up(self) -> None:
        if self._warm:
            return
        self._warm = True
        gc.disable()
        importlib.import_module("hcrt.worker.main")
        system.mpi_library()
        if self._memory.preload and self._memory.preload.modules:
            system.die_with_parent(not self._workers)  # An import that hangs would not see the node go.
            self._channel.socket.send(b"")  # Raises if it has gone already.
            self._preload_error = preload.load(self._memory.preload.modules, self._memory.preload.path)
            system.die_with_parent(False)
        gc.freeze()  # Or each worker's collections would copy every page that holds an object.
        gc.enable()

    def _start_anew(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, FENCE])
        os.execv(sys.executable, [*sys.orig_argv[:5], msgspec.json.encode(self._memory).decode()])

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self._workers:
                    crew = self._clear_up_after(pid)
                    self._channel.send(Exited(crew, os.waitstatus_to_exitcode(status)))

    def _clear_up_after(self, pid: int) -> int:
        crew, world = self._workers.pop(pid)
        # A live worker adopts its own orphans, so any child here that is no worker was a dead one's.
        while orphans := [child for child in system.children() if child not in self._workers]:
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
            for orphan in orphans:
                os.waitpid(orphan, 0)
        system.unlink_world_memory(world)
        return crew

    def _kill_workers(self) -> None:
        for pid in self._workers:
            self._signal(pid, signal.SIGKILL)

    @staticmethod
    def _signal(pid: int, number: int) -> None:
        (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, number)


def serve(memory: str = "{}") -> Callable[[], None]:
    """Return only in a new worker, with what it is to do."""
    return Server(msgspec.json.decode(memory, type=_Memory)).serve()
