"""Finds what a job has left unfinished inside MPI.

A pending receive, or a message that nobody has matched, holds one of MPICH's request objects. MPICH counts
those in its pool, but has no call that tells. So the count is found by experiment, among the library's own
variables. It is trusted only once it has shown both kinds of leftover between the job's own ranks, because
a network module may keep unmatched messages to itself. UCX does, and `ucx.py` asks it for them. That, and
Open MPI's count from `free_lists.py`, must pass the same proof.
"""

import contextlib
import ctypes
import functools
import gc
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hcrt.worker import ucx
from hcrt.worker.barriers import MarkerBarrier
from hcrt.worker.free_lists import FreeLists

_Count = Callable[[], int]  # Of the requests and messages that the library holds.

# Leaked communicators cannot reach the next job, but MPICH has only 2,048. Their handles count up.
_MOST_COMMUNICATORS = 128
_MOST_FREE_ITEMS = 4096  # Open MPI's lists never shrink, and each check walks them.
_HANDLE_INDEX = (1 << 26) - 1
_SEARCHED_AT_ONCE, _MOST_SEARCHED = 1 << 16, 1 << 21  # Integers.
_SAMPLE, _TAG = 3, 32767
_UNPROVED, _PROVED, _PROVED_WITH_UCX = range(3)
_WRITABLE_PART = re.compile(r"^(\w+)-(\w+) rw.*/libmpi(?:ch)?\.so.*\n(?:\2-(\w+) rw\S+ \S+ \S+ 0 *$)?", re.M)


class LeftoverCheck:
    """Every rank of the job must make one at the same time."""

    def __init__(self, mpi: Any, on_one_machine: bool) -> None:
        self._mpi = mpi
        self._probe = mpi.COMM_WORLD.Iprobe
        self._lists = FreeLists(mpi) if mpi.get_vendor()[0] == "Open MPI" else None
        self._queue = None if self._lists else ucx.find_queue(mpi)
        self._take_in_messages()  # They would upset the experiments.
        # No receive of the job's can take a message from this communicator. Unlike Dup, making it cannot be
        # confused with a collective that only some ranks have begun.
        group = mpi.COMM_WORLD.Get_group()
        private = mpi.COMM_WORLD.Create_group(group, _TAG)
        group.Free()
        self._held = self._prove(private)
        # It is None where the ranks talk through MPI's own shared memory, in which nothing is under way.
        self.markers: MarkerBarrier | None = None
        if not on_one_machine or "MPIR_CVAR_NOLOCAL" in os.environ or (self._held and self._queue):
            self.markers = MarkerBarrier(mpi, private)
        else:
            private.Free()

    @property
    def proved(self) -> bool:
        """Whether leftovers can be seen. If not, which all ranks agree on, they are taken to be there."""
        return self._held is not None

    def is_clean(self) -> bool:
        """Return whether no message or request is left. Call this as a barrier's `flush` searches."""
        return not (self._take_in_messages() or self._held is None or self._held())

    def has_traffic(self) -> bool:
        """Return the opposite of `is_clean`, except that persistent requests do not count.

        Every rank must call this at the same time, and none may be sending.
        """
        if not self.markers:
            return self._finds_traffic()
        found: list[bool] = []
        self.markers.flush(False, lambda: found.append(self._finds_traffic()))
        self.markers.wait()
        return any(found)

    def _finds_traffic(self) -> bool:
        if self._take_in_messages() or self._held is None:
            return True
        if not self._held():
            return False
        items, kind = gc.get_referents(*gc.get_objects()), self._mpi.Prequest
        return self._held() > len({item.handle for item in items if type(item) is kind and item})

    def is_crowded(self) -> bool:
        """Return whether jobs have leaked so many communicators that MPI could run out."""
        spare = self._mpi.COMM_SELF.Dup()
        index: int = spare.py2f() & _HANDLE_INDEX
        spare.Free()
        return index > _MOST_COMMUNICATORS or bool(self._lists and self._lists.allocated() > _MOST_FREE_ITEMS)

    def has_buffer(self) -> bool:
        """Return whether a buffer for Bsend was attached, and detach it. Call this only if `is_clean`."""
        for owner in (self._mpi, self._mpi.COMM_WORLD, self._mpi.COMM_SELF):
            with contextlib.suppress(NotImplementedError, self._mpi.Exception):  # Before MPI 4.1.
                if (buffer := owner.Detach_buffer()) is self._mpi.BUFFER_AUTOMATIC or len(buffer):
                    return True
        return False

    def _take_in_messages(self) -> bool:
        return bool(self._probe() or self._probe() or (self._queue and self._queue.has_message()))

    def _prove(self, comm: Any) -> _Count | None:
        """Pass one message round the ranks, and return the count if it showed that message on all of them.

        The message says whether every rank so far has seen it, and with the same means. Nothing else is sent
        meanwhile, which could be mistaken for it.
        """
        before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        candidates = [self._lists.in_use] if self._lists else _candidates(comm)
        held = next((held for held in candidates if _shows_receive(held, comm, before)), None)
        queue, seen = self._queue, bytearray(1)
        means = _PROVED_WITH_UCX if queue else _PROVED

        def count() -> int:
            return (held() if held else 0) + bool(queue and queue.has_message(_TAG, mask=_TAG))

        first_send = comm.Isend(bytes([means]), after, _TAG) if comm.rank == 0 else self._mpi.REQUEST_NULL
        comm.Probe(before, _TAG)
        if comm.size > 1:
            first_send.Wait()  # Its own request must not be taken for the message.
        unmatched = count()
        comm.Recv(seen, before, _TAG)
        first_send.Wait()
        if not (held and seen[0] == means and count() < unmatched):
            seen[0] = _UNPROVED
        if comm.rank:
            comm.Send(seen, after, _TAG)
        comm.Bcast(seen)
        return held if seen[0] else None


@functools.cache
def of(mpi: Any, on_one_machine: bool) -> LeftoverCheck:
    """Return this process's check. The first call is collective over the job's ranks."""
    return LeftoverCheck(mpi, on_one_machine)


def _candidates(comm: Any) -> Iterator[_Count]:
    """Yield a count for each pair of MPICH's integers whose second follows its free requests."""
    variables = _variables_of_mpi()
    for start in range(1, len(variables), _SEARCHED_AT_ONCE):
        part = variables[start : start + _SEARCHED_AT_ONCE]
        requests = [comm.Recv_init(bytearray(), comm.rank) for _ in range(_SAMPLE)]
        lowered = part.copy()
        for request in requests:
            request.Free()
        for at in start + np.flatnonzero(part == lowered + _SAMPLE):
            yield functools.partial(_in_use, variables[at - 1 : at + 1].data)


def _shows_receive(held: _Count, comm: Any, source: int) -> bool:
    before = held()
    receive = comm.Irecv(bytearray(), source, _TAG - 1)
    shown = held() > before
    receive.Cancel()
    receive.Wait()
    return shown


def _in_use(pool: memoryview) -> int:
    """Return the requests in use. A pool has the number of all its objects, then that of the free ones."""
    return pool[0] - pool[1]


def _variables_of_mpi() -> "np.ndarray[Any, np.dtype[np.intc]]":
    """Return the library's writable memory: the end of its file, and the zeroed part that follows."""
    with open("/proc/self/maps", errors="replace") as maps:
        found = _WRITABLE_PART.search(maps.read())
    start, end = (int(found[1], 16), int(found[3] or found[2], 16)) if found else (0, 0)
    memory = memoryview((ctypes.c_char * (end - start)).from_address(start))
    return np.frombuffer(memory, np.intc)[:_MOST_SEARCHED]
