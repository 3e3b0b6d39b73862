"""A worker's connection to its node, and what it knows of the job that it is running."""

import os
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from hcrt.wire import page as slots
from hcrt.wire.agent import WORKER_FDS, Setup
from hcrt.wire.blob import POOL_SECONDS, Blob, trim_pool
from hcrt.wire.channel import Channel
from hcrt.wire.control import NEVER, STEP_BITS, HoldAt, NodeCommand, Restore
from hcrt.wire.mail import ForWorker
from hcrt.wire.requests import Message

_LONGEST_NAP = 0.02


class Link:
    def __init__(self) -> None:
        for fd in (WORKER_FDS.channel, WORKER_FDS.page, WORKER_FDS.batch):
            os.set_inheritable(fd, False)
        self._channel = Channel(socket.socket(fileno=WORKER_FDS.channel), Setup | NodeCommand)
        self._poll = select.poll()
        self._poll.register(WORKER_FDS.channel, select.POLLIN)
        self.setup: Setup = self._channel.receive()[0]
        self.page = slots.map_page(WORKER_FDS.page)
        self.hold = HoldAt(self.setup.crew, 0, NEVER)  # The latest such command.
        self.progress: Any = None  # The running job's `LoopProgress`, which is built on this link.
        self.mail: deque[tuple[ForWorker, list[Blob]]] = deque()  # Not yet looked at.
        self._states: list[Blob] = []
        os.register_at_fork(after_in_child=_disown)

    def send(self, event: Message, blobs: Sequence[Blob] = ()) -> None:
        self._channel.send(event, blobs)

    def spool(self, outcome: bytes) -> bool:
        """Leave an outcome for the node without waking it, and return whether there was room."""
        try:
            return len(outcome) <= select.PIPE_BUF and bool(os.write(WORKER_FDS.batch, outcome))
        except BlockingIOError:
            return False

    def take_ticket(self) -> bool:
        """Claim the next job of a batch, unless the node has taken it back."""
        try:
            return bool(os.read(WORKER_FDS.batch, 1))
        except BlockingIOError:
            return False

    def pending(self) -> bool:
        return self._channel.buffered or bool(self._poll.poll(0))

    def wait(self, deadline: float | None) -> bool:
        """Wait for a command, completing meanwhile the MPI sends that peers may be waiting for."""
        began = time.monotonic()
        while not (self._channel.buffered or self._poll.poll(0)):
            now = time.monotonic()
            if deadline is not None and now >= deadline:
                return False
            poke_mpi()
            self._poll.poll(1000 * min((now - began) / 16 + 0.001, _LONGEST_NAP))
        return True

    def receive(self, *, serve_mpi: bool = False) -> tuple[Any, list[Blob]]:
        """Return the next command. With `serve_mpi`, wait for it as `wait` does."""
        if serve_mpi:
            self.wait(None)
        while not self._channel.buffered and not self._poll.poll(1000 * POOL_SECONDS) and trim_pool():
            pass
        command, blobs = self._channel.receive()
        if isinstance(command, HoldAt):
            self.hold = command
        elif isinstance(command, Restore):
            self._states.append(blobs[0])
        elif self.progress and isinstance(command, ForWorker):
            self.mail.append((command, blobs))
        return command, blobs

    def await_state(self) -> Blob:
        """Return the state to go on from, which may have come while another command was awaited."""
        while not self._states:
            self.receive(serve_mpi=True)
        return self._states.pop()

    def begin(self, job: int) -> None:
        page = self.page
        page[slots.NEXT_POINT] = 1 << STEP_BITS
        page[slots.JOB] = job
        page[slots.SINCE] = time.monotonic_ns()


current: Link | None = None  # None outside a worker.


def live_mpi() -> Any:
    """Return mpi4py's MPI module if MPI is in use in this process, and otherwise None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def poke_mpi() -> None:
    if mpi := live_mpi():
        mpi.COMM_WORLD.Iprobe()


def _disown() -> None:
    """A process that the job forks is not the module, and must not speak for it."""
    global current
    current = None
