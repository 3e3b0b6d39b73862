"""The process that forks a machine's workers. It has imported what they need, and never initialises MPI."""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial

from hcrt.errors import Refused
from hcrt.wire import descendants, inheritance, memory, system
from hcrt.wire.agent import TEMPLATE_FD, WORKER_FDS, Fork, Forked, Preload, Preloaded, Reaped
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel
from hcrt.wire.mpi import mpi_library
from hcrt.worker import preload, sources


class Forker:
    def __init__(self) -> None:
        os.set_inheritable(TEMPLATE_FD, False)
        self._channel = Channel(socket.socket(fileno=TEMPLATE_FD), Preload | Fork)
        self._tags: dict[int, int] = {}  # By pid.
        self._error = ""

    def serve(self) -> Callable[[], None]:
        """Return only in a new worker, with what it is to do."""
        request: Preload = self._channel.receive()[0]
        try:
            self._warm_up(request)
            while True:
                waits = not self._channel.buffered
                ready = select.select([TEMPLATE_FD, self._signals], [], [])[0] if waits else [TEMPLATE_FD]
                if self._signals in ready:
                    self._reap()
                if TEMPLATE_FD in ready and (work := self._take_request()):
                    return work
        except (EOFError, ConnectionError):
            system.unlink_mpi_memory(request.world)
            os._exit(0)

    def _warm_up(self, request: Preload) -> None:
        gc.disable()
        sources.watch()
        from hcrt.worker.main import work

        self._work = work
        with contextlib.suppress(Refused):  # The agent reports that.
            mpi_library()
        if request.modules:
            system.die_with_parent()  # An import that hangs would not see the agent go.
            self._channel.socket.send(b"")  # Raises if it has gone already.
            self._error = preload.load(request.modules, request.path)
            system.die_with_parent(False)
        self._own = inheritance.current(os.curdir)
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
        gc.freeze()  # Or each worker's collections would copy every page that holds an object.
        gc.enable()
        self._channel.send(Preloaded(self._error))

    def _take_request(self) -> Callable[[], None] | None:
        request, descriptors = self._channel.receive()
        if sources.changed():
            os._exit(0)
        try:
            pid = os.fork()
        except OSError:
            self._channel.send(Forked(request.inheritance.tag, 0))
            return None
        if not pid:
            return self._become_worker(request, descriptors)
        self._tags[pid] = request.inheritance.tag
        return None

    def _reap(self) -> None:
        os.read(self._signals, 4096)
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                if tag := self._tags.pop(ended.si_pid, 0):
                    self._channel.send(Reaped(tag, code))
                usage = os.wait4(ended.si_pid, 0)[2]  # If this process dies first, the agent finds the child.
                if tag:
                    self._channel.send(Reaped(tag, code, system.usage_of(usage)))

    def _become_worker(self, request: Fork, descriptors: Sequence[Blob]) -> Callable[[], None]:
        wanted = request.inheritance
        os.setpgid(0, 0)
        descendants.set_tag(wanted.tag)
        # The worker says this itself, so that none can run unknown to the agent.
        self._channel.send(Forked(wanted.tag, os.getpid()))
        self._channel.close()
        signal.set_wakeup_fd(-1)
        os.close(self._signals)
        os.close(self._wakeup)
        _place(descriptors, request.places)
        descendants.tie(WORKER_FDS.lifeline, os.getpid())
        if select.select([WORKER_FDS.lifeline], [], [], 0)[0]:  # The agent gave it up before it was tied.
            os._exit(1)
        with contextlib.suppress(OSError), open(memory.OOM_SCORE, "wb", buffering=0) as score:
            score.write(memory.FIRST_TO_BE_KILLED)
        inheritance.adopt(wanted, self._own)
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in request.env.items()}
        if not self._can_stand_in(request, env):
            argv = [*request.python, "-P", "-m", "hcrt.worker", *request.script]
            os.execve(argv[0], argv, request.env)
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update(env.items() - os.environ.items())
        preload.after_fork()
        return partial(self._work, request.script)

    def _can_stand_in(self, request: Fork, env: dict[str, str]) -> bool:
        # The kernel lays out a process for the stack limit that it has at `exec`.
        same_stack = resource.getrlimit(resource.RLIMIT_STACK)[0] == self._own.limits["STACK"]
        plain = set(request.python[1:]) <= {"-u"}
        return plain and same_stack and not self._error and preload.suits(env, os.getcwd(), request.script)


def _place(descriptors: Sequence[Blob], places: Sequence[int]) -> None:
    """Move descriptors to their numbers. None has such a number yet, as the template holds only a few."""
    for descriptor, place in zip(descriptors, places, strict=True):
        os.dup2(descriptor.fd, place)


if __name__ == "__main__":
    # A worker runs from here, with nothing of the template on its stack, and exits as Python always does.
    Forker().serve()()
