"""Barriers for a crew, at which each rank can search MPI for leftovers and finds no message of the barrier's.

Every rank of the communicator must make one at the same time. `flush` ends a job, and calls `search` once all
that any rank has sent to this one has arrived. `wait` must come between a flush and the next message.
Both return whether any rank has an objection.
"""

import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from hcrt.wire import system
from hcrt.worker.link import poke_mpi

_YIELDING_SECONDS, _LONGEST_NAP = 0.002, 0.005


class FlagBarrier:
    """For ranks that talk through shared memory, where a message has arrived once it is sent."""

    def __init__(self, comm: Any) -> None:
        self._rank, self._size = comm.rank, comm.size
        fd = system.memory_file("hcrt-flags")
        os.ftruncate(fd, 2 * self._size)
        with open(comm.bcast(f"/proc/{os.getpid()}/fd/{fd}"), "r+b") as file:
            self._flags = mmap.mmap(file.fileno(), 0)
        comm.Barrier()
        os.close(fd)
        self._round = 0

    def flush(self, objection: bool, search: Callable[[], object]) -> bool:
        if not (objection := self.wait(objection)):
            search()
        return objection

    def wait(self, objection: bool = False) -> bool:
        self._round = (self._round + 1) % 128
        agreed, objected = 2 * self._round, 2 * self._round + 1
        # Rounds take turns with two rows, because a fast rank can be one round ahead but not two.
        flags, size = self._flags, self._size
        start = size * (self._round & 1)
        flags[start + self._rank] = objected if objection else agreed
        began = 0.0
        while True:
            row = flags[start : start + size]
            arrived = row.count(agreed)
            if arrived + row.count(objected) == size:
                return bool(arrived < size)
            began = _pause(began)


class MarkerBarrier:
    """For ranks on a network. Each sends each a marker, which cannot overtake its earlier messages.

    Rank 0 searches before it sends its markers, and the others after they have all theirs. They then send to
    rank 0 alone until it answers. So no message of the barrier's can reach a rank while it searches.
    """

    def __init__(self, mpi: Any, private: Any) -> None:
        self._mpi, self._comm = mpi, private
        self._leads = private.rank == 0
        self._peers = [(private.rank + step) % private.size for step in range(1, private.size)]

    def flush(self, objection: bool, search: Callable[[], object]) -> bool:
        if self._mpi.Is_finalized():  # By the job, and so on every rank.
            return True
        objection |= self._swap(() if self._leads else self._peers, self._peers, objection)
        if not objection:
            search()
        if self._leads:
            self._swap(self._peers, (), objection)
        return objection

    def wait(self, objection: bool = False) -> bool:
        if not self._leads:
            return self._swap([0], [0], objection)
        objection |= self._swap((), self._peers, objection)
        self._swap(self._peers, (), objection)
        return objection

    def _swap(self, targets: Sequence[int], sources: Sequence[int], objection: bool) -> bool:
        """Send a flag to some ranks, and return whether any of the flags from some others is set."""
        flag, flags, began = bytes([objection]), memoryview(bytearray(len(sources))), 0.0
        requests = [self._comm.Irecv(flags[at : at + 1], source) for at, source in enumerate(sources)]
        requests += [self._comm.Isend(flag, target) for target in targets]
        while not self._mpi.Request.Testall(requests):
            began = _pause(began)
        return any(flags)


def _pause(began: float) -> float:
    """Let others run, for longer as a wait goes on. Return when it began, which is 0 at the first call."""
    began = began or time.monotonic()
    waited = time.monotonic() - began
    if waited < _YIELDING_SECONDS:
        os.sched_yield()
    else:
        poke_mpi()  # A peer may be waiting for the rest of a message that this rank has sent.
        time.sleep(min(waited / 16, _LONGEST_NAP))
    return began
