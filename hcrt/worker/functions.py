"""A warm worker: it runs batches of function jobs until one leaves something that could reach the next."""

import atexit
import contextlib
import ctypes
import os
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import cloudpickle
import mpi4py
import msgspec

from hcrt.schedule.records import Function
from hcrt.store import logs
from hcrt.store.results import sketch_of_call, to_stored
from hcrt.wire import calls, pickles, system
from hcrt.wire import page as slots
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.control import Assignment, Batch, Outcome, Output, Report, Returned, spool
from hcrt.wire.requests import Payload
from hcrt.worker import generators, leftovers, purity, sources, unfinished
from hcrt.worker.barriers import FlagBarrier, MarkerBarrier
from hcrt.worker.causes import describe, exit_code
from hcrt.worker.cuda import GpuCheck
from hcrt.worker.growth import Growth
from hcrt.worker.link import Link, live_mpi
from hcrt.worker.process import ProcessState
from hcrt.worker.progress import LoopProgress
from hcrt.worker.resuming import await_snapshot
from hcrt.worker.streams import StandardStreams
from hcrt.worker.usage import SHORTEST_JOB, STALE, JobUsage

_decode_assignments = msgspec.msgpack.Decoder(list[Assignment]).decode
_classes_by_value = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.data
_FAILED_EXIT_SECONDS = 3
_MOST_RETURNED = 4 * LARGE  # By one batch. The host can hold back only the jobs that it has not given out.
_JOBS_PER_COUNT = 16  # Of communicators, within a batch: such short jobs cannot leak them by the hundred.


class Worker:
    def __init__(self, node: Link) -> None:
        self._node = node
        self._setup = setup = node.setup
        self._pid = os.getpid()
        self._marker = generators.Marker()
        self._barrier: FlagBarrier | MarkerBarrier | None = None
        self._mpi_is_clean = False
        self._finalise_at_exit = False
        self._was_pure = False  # Whether the last job is known to have left the process as it was.
        sys.path[:] = dict.fromkeys([*setup.path, *sys.path])
        sys.argv[:] = [""]
        sources.forget_shadowed(setup.path)
        mpi4py.rc.finalize = False  # It would wait for peers that have failed, or are being ended.
        atexit.register(self._arrange_finalise)
        if setup.size > 1:
            from mpi4py import MPI

            if setup.reusable:
                # Now, while every rank is here and no job has left anything.
                self._barrier = leftovers.of(MPI, setup.on_one_machine).markers or FlagBarrier(MPI.COMM_WORLD)
        self._growth = Growth() if setup.reusable else None
        self._streams = StandardStreams()
        self._process = ProcessState()
        self._usage = JobUsage(node.page, setup.memory)
        self._gpus = None if setup.gpus is None else GpuCheck(has_them_alone=setup.gpus >= 1)
        calls.lasting = self._lasting
        self._unfinished = unfinished.UnfinishedWork()

    def serve(self) -> None:
        """Run batches until the node closes the link, or a job needs this process to exit."""
        node, retired = self._node, False
        with contextlib.suppress(EOFError):
            while True:
                command, blobs = node.receive(serve_mpi=retired)
                if isinstance(command, Batch):
                    retired = not self._run_batch(command, dict(zip(command.shares, blobs, strict=True)))
                    calls.shares.clear()
                    calls.results.clear()
                    node.send(Report(self._setup.crew, idle=True, retire=retired))
                del command, blobs

    def _run_batch(self, batch: Batch, shares: dict[int, Blob]) -> bool:
        """Return whether this worker is still fit for more."""
        for share, blob in shares.items():
            calls.shares[share] = partial(pickles.loads_shared, blob)
        barrier, leads = self._barrier, self._setup.rank == 0
        fit = not sources.changed()
        returned = 0
        home = self._setup.home if barrier and batch.count > 1 else None
        for index, assignment in enumerate(_decode_assignments(batch.assignments)):
            if home is not None:
                system.go_to_cpu(home)
            stop = (
                not fit or returned > _MOST_RETURNED or (index > 0 and leads and not self._node.take_ticket())
            )
            if barrier.wait(stop) if barrier else stop:
                break
            outcome, payload = self._run(assignment, batch.cwd, shares)
            if not self._finish(outcome, payload):
                return False
            returned += len(payload)
            del payload
            fit = self._left_nothing_behind(count_communicators=not index % _JOBS_PER_COUNT)
        return fit

    def _run(self, assignment: Assignment, cwd: str, shares: dict[int, Blob]) -> tuple[Outcome, bytes | Blob]:
        node = self._node
        snapshot = await_snapshot(node) if assignment.resumes else None
        began = time.time()
        if not 0 <= began - self._usage.counted_from < STALE:
            self._usage.restart(began)
        node.begin(assignment.job)
        outcome = Outcome(assignment.job, began, began, b"")
        doing = "raised"
        try:
            self._was_pure = False
            self._unfinished.begin()
            self._process.enter(assignment, cwd)
            progress = LoopProgress(node, snapshot)  # First, since importing a module may write files.
            try:
                function, args, kwargs = _open(assignment, shares)
                self._was_pure = purity.is_pure(function, args, kwargs)
                progress.begin(self._marker.mark)
                if not self._was_pure and (sources.may_loop or _mentions_iterate(assignment, function)):
                    progress.expect_loop()
                value = function(*args, **kwargs)
            finally:
                self._was_pure &= not self._process.has_imported
                if not self._was_pure:
                    self._process.cancel_timers()
                    self._unfinished.protect_files()
                if os.getpid() == self._pid:
                    progress.close()
            del function, args, kwargs
            doing = "returned a value that cannot be pickled:"
            payload = self._wrap(value, assignment, outcome) if os.getpid() == self._pid else b""
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            payload = self._wrap_error(error, doing, assignment, outcome)
        if os.getpid() != self._pid:  # A child that the job forked has come back here.
            sys.exit()
        node.progress = None
        node.mail.clear()
        _classes_by_value.clear()  # Or the next job would get this one's classes, with what it has added.
        outcome.ended = ended = time.time()
        if ended - began >= SHORTEST_JOB:
            self._usage.measure(outcome)
        return outcome, payload

    def _finish(self, outcome: Outcome, payload: bytes | Blob) -> bool:
        """Report a job once all its work is written, and return whether it succeeded.

        If a rank has left work that only the end of a process does, the whole crew exits.
        """
        crew, barrier = self._setup.crew, self._barrier
        blobs = [payload] if isinstance(payload, Blob) else []
        outcome.value = 0 if isinstance(payload, Blob) else payload
        data = spool(outcome)
        if outcome.error:  # Peers may be waiting for this rank, so the failure must not wait for them.
            if must_exit := self._setup.size == 1:
                self._limit_exit(outcome.job, data, blobs)
        else:
            seconds = outcome.ended - outcome.began
            must_exit = not self._setup.reusable or (not self._was_pure and self._unfinished.exists(seconds))
        if must_exit:
            if self._setup.size > 1:
                self._node.send(Returned(crew))
            if barrier:
                barrier.flush(True, self._search_mpi)
            self._exit(data, blobs)
        if not self._was_pure:
            self._streams.restore()
        self._streams.await_reader()
        self._node.page[slots.SINCE] = 0
        if blobs or outcome.error or not self._node.spool(data):
            self._node.send(Report(crew, data), blobs)
        if not outcome.error and barrier and barrier.flush(False, self._search_mpi):
            self._exit(b"", [])
        return not outcome.error

    def _exit(self, outcomes: bytes, blobs: list[Blob]) -> NoReturn:
        """End as Python always does. The node holds the report back until that has succeeded."""
        self._node.send(Report(self._setup.crew, outcomes, idle=True, retire=True, at_exit=True), blobs)
        self._finalise_at_exit = True
        sys.exit()

    def _limit_exit(self, job: int, outcome: bytes, blobs: list[Blob]) -> None:
        """Report a failure after a while in any case, since the job's threads may wait for it for ever."""

        def report() -> None:
            remark = "the job has failed, and its threads or children still run: ending them\n"
            self._node.send(Output(self._setup.crew, job, logs.frame(0, "h", remark.encode())))
            self._node.send(Report(self._setup.crew, outcome), blobs)

        timer = threading.Timer(_FAILED_EXIT_SECONDS, report)
        timer.daemon = True
        timer.start()

    def _arrange_finalise(self) -> None:
        """Have MPI finalised when mpi4py would do it: after every exit handler and destructor."""
        if self._finalise_at_exit and (mpi := live_mpi()) and os.getpid() == self._pid:
            ctypes.pythonapi.Py_AtExit(ctypes.CDLL(mpi.__file__).MPI_Finalize)

    def _wrap(self, value: object, assignment: Assignment, outcome: Outcome) -> bytes | Blob:
        if not isinstance(assignment.call, Function):
            if assignment.kept and not self._setup.rank:
                outcome.summary = sketch_of_call(value)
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
        if not isinstance(error, Exception):
            outcome.exit_code = exit_code(error)
        if isinstance(assignment.call, Function):
            self._streams.print_error(text)
            return b""
        pickled = None
        if doing == "raised" and isinstance(error, Exception):
            with contextlib.suppress(Exception):  # The client has the text in any case.
                pickled = cloudpickle.dumps(error)
        return pickles.dumps((self._setup.rank, text, pickled))

    def _search_mpi(self) -> None:
        mpi = live_mpi()
        self._mpi_is_clean = bool(mpi) and leftovers.of(mpi, self._setup.on_one_machine).is_clean()

    @contextlib.contextmanager
    def _lasting(self) -> Iterator[None]:
        with self._process.lasting():
            yield
        if self._gpus:
            self._gpus.keep()

    def _left_nothing_behind(self, count_communicators: bool) -> bool:
        pure = self._was_pure
        if not (pure or (self._process.restore() and self._streams.are_intact())):
            return False
        if self._growth and self._growth.is_too_much(self._process.has_imported):
            return False
        if self._gpus and not pure and not self._gpus.is_fit():
            return False
        if self._setup.memory and not self._usage.has_left_little(self._process.imported_bytes):
            return False
        if "mpi4py.MPI" not in sys.modules:
            return True
        if not self._barrier:
            self._search_mpi()
        if not (self._mpi_is_clean and (mpi := live_mpi())):
            return False
        check = leftovers.of(mpi, self._setup.on_one_machine)
        return (pure or not check.has_buffer()) and not (count_communicators and check.is_crowded())


def _mentions_iterate(assignment: Assignment, function: object) -> bool:
    """A small call's pickle holds the code of all the functions that it takes along."""
    if isinstance(assignment.call, bytes):
        return b"iterate" in assignment.call
    return "iterate" in getattr(getattr(function, "__code__", None), "co_names", ())


def _open(assignment: Assignment, shares: dict[int, Blob]) -> tuple[Callable[..., Any], Any, Any]:
    if isinstance(assignment.call, Function):
        return pkgutil.resolve_name(assignment.call.target), (), assignment.call.kwargs

    def load(payload: Payload) -> Any:
        return pickles.loads(shares[payload] if isinstance(payload, int) else payload)

    if assignment.inputs:
        calls.results.update({job: partial(load, payload) for job, payload in assignment.inputs.items()})
    function, args, kwargs = load(assignment.call)
    return calls.constant_function(function) if type(function) is bytes else function, args, kwargs
