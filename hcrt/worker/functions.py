"""A warm worker: it runs batches of function jobs until one leaves something that could reach the next."""

import contextlib
import fcntl
import os
import pkgutil
import sys
import termios
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import mpi4py
import msgspec

from hcrt.schedule.records import Function
from hcrt.store.results import to_stored
from hcrt.wire import calls, pickles, system
from hcrt.wire import page as slots
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.control import Assignment, Batch, Outcome, Report, spool
from hcrt.wire.requests import Payload
from hcrt.worker import generators, leftovers, sources
from hcrt.worker.causes import describe, exit_code
from hcrt.worker.flags import FlagBarrier
from hcrt.worker.link import Link, live_mpi
from hcrt.worker.process import ProcessState
from hcrt.worker.progress import LoopProgress, await_snapshot

_decode_assignments = msgspec.msgpack.Decoder(list[Assignment]).decode
_JOBS_PER_COUNT = 16  # Of communicators, within a batch: such short jobs cannot leak them by the hundred.


class Worker:
    def __init__(self, node: Link) -> None:
        self._node = node
        self._setup = setup = node.setup
        self._pid = os.getpid()
        self._marker = generators.Marker()
        self._barrier: FlagBarrier | None = None
        self._pipes = os.dup(1), os.dup(2)
        self._streams = sys.stdout, sys.stderr
        sys.path[:] = dict.fromkeys([*setup.path, *sys.path])
        sys.argv[:] = [""]
        mpi4py.rc.finalize = False  # It would wait for peers that are being dismissed as well.
        if setup.size > 1:
            from mpi4py import MPI

            if setup.reusable:
                leftovers.of(MPI)  # Now, while every rank is here and no job has left anything.
                self._barrier = FlagBarrier(MPI.COMM_WORLD)
        self._process = ProcessState()

    def serve(self) -> None:
        node, retired = self._node, False
        with contextlib.suppress(EOFError):
            while True:
                order, blobs = node.receive(serve_mpi=retired)
                if isinstance(order, Batch):
                    retired = not self._run_batch(order, dict(zip(order.shares, blobs, strict=True)))
                    calls.shares.clear()
                    calls.results.clear()
                    node.send(Report(self._setup.crew, idle=True, retire=retired))
                del order, blobs

    def _run_batch(self, batch: Batch, shares: dict[int, Blob]) -> bool:
        """Return whether this worker is still fit for more."""
        for share, blob in shares.items():
            calls.shares[share] = partial(pickles.loads_shared, blob)
        barrier, leads = self._barrier, self._setup.rank == 0
        fit = not sources.changed()
        home = self._setup.home if barrier and batch.count > 1 else None
        for index, assignment in enumerate(_decode_assignments(batch.assignments)):
            if home is not None:
                system.go_to_cpu(home)
            stop = not fit or (index > 0 and leads and not self._node.take_ticket())
            if barrier.wait(stop) if barrier else stop:
                break
            if not self._run(assignment, batch.cwd, shares) or not self._setup.reusable:
                return False
            if barrier:
                barrier.wait()
            fit = self._left_nothing_behind(count_communicators=not index % _JOBS_PER_COUNT)
        return fit

    def _run(self, assignment: Assignment, cwd: str, shares: dict[int, Blob]) -> bool:
        node = self._node
        snapshot = await_snapshot(node) if assignment.resumes else None
        node.begin(assignment.job)
        began = time.time()
        outcome = Outcome(assignment.job, began, began, b"")
        doing = "raised"
        try:
            self._process.restore(assignment, cwd)
            function, args, kwargs = _open(assignment, shares)
            node.progress = LoopProgress(node, snapshot, self._marker.mark)
            value = function(*args, **kwargs)
            del function, args, kwargs
            doing = "returned a value that cannot be pickled:"
            payload = self._wrap(value, assignment, outcome)
        except BaseException as error:
            payload = self._wrap_error(error, doing, assignment, outcome)
        if os.getpid() != self._pid:  # A child that the job forked has come back here.
            os._exit(bool(outcome.error))
        node.progress = None
        node.mail.clear()
        outcome.ended = time.time()
        self._await_output()
        node.page[slots.SINCE] = 0
        self._hand_in(outcome, payload)
        return not outcome.error

    def _wrap(self, value: object, assignment: Assignment, outcome: Outcome) -> bytes | Blob:
        if not isinstance(assignment.call, Function):
            return pickles.dumps(value)
        if self._setup.rank:
            return b""
        outcome.summary, pickled = to_stored(value)
        return Blob.of(pickled) if pickled and len(pickled) >= LARGE else pickled or b""

    def _wrap_error(
        self, error: BaseException, doing: str, assignment: Assignment, outcome: Outcome
    ) -> bytes | Blob:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        outcome.error = describe(error, doing)
        if isinstance(error, SystemExit):
            outcome.exit_code = exit_code(error)
        if isinstance(assignment.call, Function):
            print(text, end="", file=self._streams[1])
            return b""
        pickled = None
        if doing == "raised" and isinstance(error, Exception):
            with contextlib.suppress(Exception):  # The client has the text in any case.
                pickled = cloudpickle.dumps(error)
        return pickles.dumps((self._setup.rank, text, pickled))

    def _await_output(self) -> None:
        """Wait until the node has read all that this job wrote, so that none is taken for the next one's."""
        sys.stdout, sys.stderr = self._streams
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        while any(map(_is_unread, self._pipes)):
            time.sleep(20e-6)

    def _hand_in(self, outcome: Outcome, payload: bytes | Blob) -> None:
        blobs = [payload] if isinstance(payload, Blob) else []
        outcome.value = 0 if isinstance(payload, Blob) else payload
        data = spool(outcome)
        if blobs or outcome.error or not self._node.spool(data):
            self._node.send(Report(self._setup.crew, data), blobs)

    def _left_nothing_behind(self, count_communicators: bool) -> bool:
        if threading.active_count() > 1 and sum(not thread.daemon for thread in threading.enumerate()) > 1:
            return False
        if _has_children() or self._streams[0].closed or self._streams[1].closed:
            return False
        if "mpi4py.MPI" not in sys.modules:
            return True
        if not (mpi := live_mpi()):
            return False
        check = leftovers.of(mpi)
        return check.is_clean() and not (count_communicators and check.is_crowded())


def _open(assignment: Assignment, shares: dict[int, Blob]) -> tuple[Callable[..., Any], Any, Any]:
    if isinstance(assignment.call, Function):
        return pkgutil.resolve_name(assignment.call.target), (), assignment.call.kwargs

    def load(payload: Payload) -> Any:
        return pickles.loads(shares[payload] if isinstance(payload, int) else payload)

    if assignment.inputs:
        calls.results.update({job: partial(load, payload) for job, payload in assignment.inputs.items()})
    function, args, kwargs = load(assignment.call)
    return calls.constant_function(function) if type(function) is bytes else function, args, kwargs


def _is_unread(pipe: int) -> bool:
    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
