"""A job's way through its `iterate` loops: holding at safe points, saving its state, and going on from it."""

import contextlib
import ctypes
import gc
import io
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    NEVER,
    STEP_BITS,
    HoldAt,
    Pace,
    Position,
    Restore,
    Restored,
    Save,
    Saved,
    Waiting,
)
from hcrt.worker import generators, leftovers, sources
from hcrt.worker.causes import describe
from hcrt.worker.link import Link, live_mpi
from hcrt.worker.mailbox import Letters, Mailbox
from hcrt.worker.snapshot import Snapshot, estimate_size, freeze, thaw

# A job that is entered again gets its finished loops' results from copies, which are kept up to this much.
_MOST_KEPT_BYTES = 1 << 30
_MOST_LOOPS = 10_000
_LAST_LOOP, _LAST_STEP = (NEVER >> STEP_BITS) - 1, (1 << STEP_BITS) - 1  # That a safe point can name.

_libc = ctypes.CDLL(None)


def await_snapshot(node: Link) -> Snapshot:
    node.send(Waiting(node.setup.crew))
    while True:
        order, blobs = node.receive()
        if isinstance(order, Restore):
            return Snapshot.unpack(blobs[0])


class LoopProgress:
    def __init__(self, node: Link, snapshot: Snapshot | None, mark: Callable[[], generators.Mark]) -> None:
        self._node = node
        self._snapshot = snapshot
        self._loops = 0
        self._inside = False
        self._looped_ns = 0
        self._kept_bytes = 0
        self._obstacle = ""  # Why no state of this job can be saved any more.
        self._finished = snapshot.finished if snapshot else []
        self._mark = snapshot.mark if snapshot else mark()
        self._mailbox = Mailbox(node, snapshot.letters or Letters()) if snapshot else None
        if snapshot:
            generators.rewind(snapshot.mark)

    def expect_loop(self) -> None:
        """The job's code mentions `iterate`, so follow its files from now on, and not just from its loop."""

    def close(self) -> None:
        """The job's code has returned or raised."""

    def open_mailbox(self) -> Mailbox:
        self._mailbox = self._mailbox or Mailbox(self._node, None)
        self._mailbox.inside_loop = self._inside
        return self._mailbox

    def can_enter(self) -> bool:
        """A loop inside a step, or in another thread, is just a loop."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        return in_main_thread and not self._inside and self._loops < _LAST_LOOP

    def loop(
        self,
        step: Callable[[Any, int], Any],
        initial: Callable[[], Any],
        steps: int | None,
        until: Callable[[Any], object] | None,
    ) -> Any:
        self._loops += 1
        if self._snapshot and self._loops <= len(self._finished):
            self._kept_bytes += sum(map(len, self._finished[self._loops - 1]))
            return thaw(self._finished[self._loops - 1])
        page, first_point = self._node.page, self._loops << STEP_BITS
        last_point = first_point + (_LAST_STEP if steps is None else steps)
        hold_at, next_point = slots.HOLD_AT, slots.NEXT_POINT
        with self._inside_loop():
            resumed = self._snapshot is not None
            point, state = self._resume() if resumed else (first_point, initial())
            page[slots.FIRST_STEP], page[slots.STEPS] = point - first_point, min(steps or 0, _LAST_STEP)
            page[slots.STATE_BYTES] = estimate_size(state) + self._kept_bytes
            page[next_point], page[slots.LOOP_SINCE] = point, time.monotonic_ns()
            if self._loops == 1 and not resumed:
                self._node.send(Pace(self._node.setup.crew, page[slots.JOB], True))
            # `until` was asked before the state was saved, and may be collective or count its calls.
            while point < last_point and (resumed or not (until and until(state))):
                resumed = False
                if point >= page[hold_at]:
                    self._hold(point, state)
                page[next_point] = point + 1
                state = step(state, point - first_point)
                point += 1
            self._keep(state)
        return state

    @contextlib.contextmanager
    def _inside_loop(self) -> Iterator[None]:
        # A batch system sends SIGTERM to every process. This one should live to be checkpointed.
        spared = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if spared:
            signal.signal(signal.SIGTERM, _ignore)
        self._inside = True
        page, entered = self._node.page, time.monotonic_ns()
        page[slots.PRELUDE] = entered - page[slots.SINCE] - self._looped_ns
        try:
            yield
        except BaseException:
            self._obstacle = "went on after an exception in an earlier loop, which cannot be repeated"
            raise
        finally:
            self._inside = False
            self._looped_ns += time.monotonic_ns() - entered
            page[slots.LOOP_SINCE] = 0
            page[slots.NEXT_POINT] = self._loops + 1 << STEP_BITS
            if spared and signal.getsignal(signal.SIGTERM) is _ignore:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _keep(self, state: object) -> None:
        if self._obstacle:
            return
        if self._loops > _MOST_LOOPS or self._kept_bytes + estimate_size(state) > _MOST_KEPT_BYTES:
            self._obstacle = "has finished loops whose results are too many to keep: use one outer loop"
            self._finished = []
            return
        try:
            self._finished.append([bytes(part) for part in freeze(state)])
            self._kept_bytes += sum(map(len, self._finished[-1]))
        except Exception as error:
            self._obstacle = describe(error, "has an earlier loop whose result cannot be pickled:")

    def _resume(self) -> tuple[int, Any]:
        node, snapshot = self._node, self._snapshot
        assert snapshot
        state = thaw(snapshot.state)
        self._snapshot = None
        node.send(Restored(node.setup.crew))
        # Until the host says so, the old module may be the one that goes on.
        while not isinstance(node.receive(serve_mpi=True)[0], HoldAt):
            pass
        self.open_mailbox().resume()
        return snapshot.point, state

    def _hold(self, point: int, state: object) -> None:
        node = self._node
        while node.pending():
            node.receive()
        while point >= node.hold.point:
            node.send(Position(node.setup.crew, node.hold.pause, point, True))
            order = None
            while not isinstance(order, HoldAt):
                order, blobs = node.receive(serve_mpi=True)
                if isinstance(order, Save):
                    self._save(order, point, state, blobs[0] if blobs else None)

    def _save(self, order: Save, point: int, state: object, room: Blob | None) -> None:
        saved, blobs = Saved(order.crew, order.pause, self._obstacle), []
        if (mpi := live_mpi()) and leftovers.of(mpi).has_traffic():
            saved.error = "has MPI messages in flight between steps: receive each in the step that sends it"
        if order.node is not None and (edited := sources.changed()):
            saved.error = f"runs {edited}, which has been edited since and would be run as it is now"
        letters = self._mailbox.letters if self._mailbox else None
        if letters and letters.replay is None:
            saved.error = "has received more through hcrt.net outside its loops than can be kept for a replay"
        if not saved.error:
            try:
                blobs = [Snapshot(self._mark, point, self._finished, freeze(state), letters).pack(room)]
                saved.size = self._node.page[slots.STATE_BYTES] = blobs[0].size
            except Exception as error:
                saved.error = describe(error, "has a state that cannot be pickled:")
        _flush_files()
        self._node.send(saved, blobs)


def _ignore(*_: object) -> None:
    pass


def _flush_files() -> None:
    """A module that has moved is ended without notice, and its steps so far will not be taken again."""
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for item in [sys.stdout, sys.stderr, *(item for item in gc.get_objects() if type(item) in writers)]:
        with contextlib.suppress(OSError, ValueError):
            item.flush()
    _libc.fflush(None)  # What C code has written.
