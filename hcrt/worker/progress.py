"""A job's way through its `iterate` loops: holding at safe points, saving its state, and going on from it."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from hcrt.store.rundir import RunDirectory
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    NEVER,
    STEP_BITS,
    Checked,
    Enter,
    HoldAt,
    Obstacle,
    Pace,
    Position,
    Restored,
    Save,
    Saved,
)
from hcrt.worker import generators, leftovers, sources
from hcrt.worker.causes import describe, exit_code
from hcrt.worker.link import Link, live_mpi
from hcrt.worker.mailbox import Mailbox, MailboxState
from hcrt.worker.reentry import Declined, threads

if TYPE_CHECKING:  # They are imported when a job first needs them, which most never do.
    from hcrt.worker.reentry.files import JobFiles
    from hcrt.worker.reentry.loops import LoopCall, LoopRecorder
    from hcrt.worker.reentry.snapshot import Snapshot
    from hcrt.worker.reentry.undo import UndoLog

_LAST_LOOP, _LAST_STEP = (NEVER >> STEP_BITS) - 1, (1 << STEP_BITS) - 1  # That a safe point can name.
_ENDED_BY_SIGTERM = 128 + signal.SIGTERM
_ENDING_PERIOD = 0.02
_UNSEEN_MESSAGES = (
    "uses an MPI network that hides messages in flight: "
    "use MPICH with UCX, or set MPIR_CVAR_CH4_OFI_ENABLE_TAGGED=0 for its libfabric, "
    "or leave the choice of Open MPI's pml and btl to hcrt"
)


class LoopProgress:
    def __init__(self, node: Link, snapshot: "Snapshot | None") -> None:
        self._node = node
        self._snapshot = snapshot  # Until the job is back where this was taken.
        self._loops = 0
        self._inside = False
        self._looped_ns = 0
        self._first_folder = ""  # The working folder, once the job is expected to loop.
        sources.on_loop = self.expect_loop
        self._holding = self._stopped = self._has_reported = False
        self._attempt = int(os.environ["HCRT_ATTEMPT"])
        self._mailbox = Mailbox(node, snapshot.heading.mailbox or MailboxState()) if snapshot else None
        if snapshot:
            with self._reentering():
                self._begin_again(snapshot)
            node.send(Checked(node.setup.crew))
            while not isinstance(node.receive()[0], Enter):
                pass
        elif self._attempt > 1 and self._log_path.exists():
            self._files.activity.start_over(self._attempt, node.setup.size)

    def begin(self, mark: Callable[[], generators.Mark]) -> None:
        """The job's code is about to be called."""
        self._node.progress = self
        self._mark = self._snapshot.heading.mark if self._snapshot else mark()
        if self._snapshot:
            generators.rewind(self._mark)

    def expect_loop(self) -> None:
        """The job's code mentions `iterate`, so follow its files from now on, and not just from its loop."""
        from hcrt.worker.reentry import audit

        if not self._first_folder:
            self._first_folder = os.getcwd()
            if "_files" not in vars(self):  # Most short jobs touch no file, and are spared the rest.
                audit.listen(lambda *event: self._files.activity.notice(*event))

    def close(self) -> None:
        """The job's code has returned or raised. If hcrt has made it raise, end the process."""
        sources.on_loop = None
        if self._first_folder:
            sys.modules["hcrt.worker.reentry.audit"].listen(None)
        if "_files" not in vars(self):
            return
        returned = not ((error := sys.exception()) and exit_code(error))
        if self._snapshot and not self._snapshot.heading.is_move:
            self._files.give_up(self._crew)
            if self._loops or returned:  # Starting over may help. After other errors it cannot.
                self._decline("did not get back to its loop")
        self._recorder.close()
        self._files.close(returned)
        if self._stopped:
            _exit_in_order()

    def open_mailbox(self) -> Mailbox:
        self._mailbox = self._mailbox or Mailbox(self._node, None)
        self._mailbox.inside_loop = self._inside
        return self._mailbox

    def can_enter(self) -> bool:
        """Return whether a loop that begins now has safe points. One in a step or another thread has none."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        return in_main_thread and not self._inside and self._loops < _LAST_LOOP

    def loop(self, arguments: tuple[Any, Any, int | None], initial: list[Any], caller: FrameType) -> Any:
        """Run a loop. The first state or its function is taken out of `initial`, so that it can be freed."""
        from hcrt.worker.reentry.loops import LoopCall

        self._loops += 1
        loop, recorder, resumed = LoopCall(*arguments), self._recorder, self._snapshot is not None
        self._files.enter_loop()
        recorder.enter(loop, initial[0], caller, restoring=resumed)
        page, first_point = self._node.page, self._loops << STEP_BITS
        point = first_point
        if self._snapshot:
            initial.clear()
            with self._reentering():
                loop, state = recorder.restore(self._snapshot, self._loops, loop)
            point = self._snapshot.heading.point
            if point >> STEP_BITS > self._loops:
                recorder.leave(loop, state)
                return state
        step, until, steps = loop
        last_point = first_point + (_LAST_STEP if steps is None else steps)
        hold_at, next_point = slots.HOLD_AT, slots.NEXT_POINT
        obstacle = recorder.foresee(loop) if self._loops == 1 and not resumed else ""
        activity = self._files.activity
        with self._inside_loop(), recorder.watching_imports():
            if not resumed:
                state = initial.pop()() if callable(initial[0]) else initial.pop()
            page[slots.FIRST_STEP], page[slots.STEPS] = point - first_point, min(steps or 0, _LAST_STEP)
            page[slots.STATE_BYTES] = recorder.estimate(state)
            page[next_point] = point
            if resumed:
                self._take_over(point)
            page[slots.LOOP_SINCE] = time.monotonic_ns()
            if self._loops == 1 and not resumed:
                self._node.send(Pace(self._node.setup.crew, page[slots.JOB], True))
            self._report(obstacle)
            # `until` was asked before the state was saved, and may be collective or count its calls.
            while point < last_point and (resumed or not (until and until(state))):
                resumed = False
                if point >= page[hold_at]:
                    self._hold(point, loop, state)
                page[next_point] = point + 1
                state = step(state, point - first_point)
                point += 1
                if activity.has_news:
                    activity.end_step()
                    self._report(activity.obstacle or activity.steps.warning)
        recorder.leave(loop, state)
        return state

    @property
    def _crew(self) -> str:
        return self._name_of(self._node.setup.crew)

    def _name_of(self, crew: int) -> str:
        return f"crew {crew} of attempt {self._attempt}"  # Each launch numbers its crews anew.

    @property
    def _log_path(self) -> Path:
        return RunDirectory(self._node.setup.dir).undo_logs / f"{self._node.page[slots.JOB]}.undo"

    @cached_property
    def _log(self) -> "UndoLog":
        from hcrt.worker.reentry.undo import UndoLog

        return UndoLog(self._log_path)

    @cached_property
    def _files(self) -> "JobFiles":
        from hcrt.worker.reentry import audit

        audit.listen(None)  # The imports open files too.
        from hcrt.worker.reentry.files import JobFiles

        copies = RunDirectory(self._node.setup.dir).checkpoints(self._node.page[slots.JOB])
        return JobFiles(self._log, copies, lambda: self._first_folder, self._decline)

    @cached_property
    def _recorder(self) -> "LoopRecorder":
        from hcrt.worker.reentry.loops import LoopRecorder

        return LoopRecorder(self._files)

    @contextlib.contextmanager
    def _inside_loop(self) -> Iterator[None]:
        # A batch system sends SIGTERM to every process. This one should live to be checkpointed.
        spared = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if spared:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._inside = self._files.activity.in_loop = True
        page, entered = self._node.page, time.monotonic_ns()
        page[slots.PRELUDE] = entered - page[slots.SINCE] - self._looped_ns
        try:
            yield
        except BaseException:
            self._recorder.obstacle = (
                "went on after an exception in an earlier loop, which cannot be repeated"
            )
            raise
        finally:
            self._inside = self._files.activity.in_loop = False
            self._looped_ns += time.monotonic_ns() - entered
            page[slots.LOOP_SINCE] = 0
            page[slots.NEXT_POINT] = self._loops + 1 << STEP_BITS
            if spared and not self._stopped and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _report(self, obstacle: str) -> None:
        if obstacle and not self._has_reported:  # A checkpoint that is written makes the host forget it.
            self._has_reported = True
            self._node.send(
                Obstacle(self._node.setup.crew, self._node.page[slots.JOB], str(Declined(obstacle)))
            )

    def _on_sigterm(self, *_: object) -> None:
        if not self._holding:  # It may be putting files back, and looks for itself.
            self._stop_if_ending()

    def _stop_if_ending(self) -> None:
        """Unwind the job if its node is ending it, so that `with` and `finally` blocks close its files."""
        if self._node.page[slots.ENDING] and not self._stopped:
            self._stopped = True
            raise SystemExit(_ENDED_BY_SIGTERM)

    def _begin_again(self, snapshot: "Snapshot") -> None:
        from hcrt.worker.reentry.loops import PYTHON

        heading = snapshot.heading
        if heading.files is None:
            return
        if heading.python != PYTHON:
            raise Declined(f"was saved under another Python, {heading.python}")
        if heading.is_move and not self._log.become_successor(self._crew):
            raise Declined("came too late")
        if not heading.is_aware:
            self._node.page[slots.REPEATING] = slots.IN_MOVE if heading.is_move else slots.IN_ATTEMPT
        attempt = None if heading.is_move else self._attempt
        self._files.repeat(heading.files, heading.point, attempt, heading.is_aware)

    @contextlib.contextmanager
    def _reentering(self) -> Iterator[None]:
        try:
            yield
        except Declined as why:
            self._decline(str(why))
        except Exception as error:
            self._decline(describe(error))

    def _decline(self, reason: str) -> NoReturn:
        self._node.send(Restored(self._node.setup.crew, reason))
        with contextlib.suppress(EOFError):
            while True:
                self._node.receive(serve_mpi=True)
        os._exit(1)

    def _take_over(self, point: int) -> None:
        node = self._node
        assert self._snapshot
        has_files = self._snapshot.heading.files is not None
        if has_files:
            with self._reentering():
                self._files.detach(self._recorder.streams)
        if self._snapshot.heading.is_move:  # The host may want a checkpoint as soon as the move is over.
            node.page[slots.LOOP_SINCE] = time.monotonic_ns()
        self._snapshot = None
        node.send(Restored(node.setup.crew))
        # Until the host says so, the old module may be the one that goes on.
        while not isinstance(node.receive(serve_mpi=True)[0], HoldAt):
            pass
        self._holding = True
        if has_files:
            self._files.attach(point, self._crew)
        self._holding = False
        self._recorder.streams.clear()
        self.open_mailbox().resume()
        self._stop_if_ending()

    def _hold(self, point: int, loop: "LoopCall", state: object) -> None:
        node, self._holding = self._node, True
        while node.pending():
            node.receive()
        threads.await_tasks()
        self._files.flush()  # Ranks may share a file, whose size each takes once all are holding.
        while point >= node.hold.point:
            node.send(Position(node.setup.crew, node.hold.pause, point, True))
            with contextlib.ExitStack() as on_release:
                while not isinstance((received := self._await_command())[0], HoldAt):
                    command, blobs = received
                    if isinstance(command, Save):
                        if command.node is not None:
                            on_release.callback(self._files.reclaim, self._name_of(command.successor))
                        self._save(command, point, loop, state, blobs.pop() if blobs else None)
        self._holding = False
        self._stop_if_ending()

    def _await_command(self) -> tuple[object, list[Blob]]:
        while not self._node.wait(time.monotonic() + _ENDING_PERIOD):
            self._stop_if_ending()
        return self._node.receive()

    def _save(self, command: Save, point: int, loop: "LoopCall", state: object, room: Blob | None) -> None:
        from hcrt.worker.reentry.snapshot import Heading, heading_offset

        setup, is_move = self._node.setup, command.node is not None
        saved, blobs = Saved(command.crew, command.pause), []
        heading = Heading(
            self._mark, point, [], self._mailbox.state if self._mailbox else None, is_move=is_move
        )
        neighbours = setup.size if setup.on_one_machine else min(setup.size, os.cpu_count() or 1)
        self._has_reported = False
        try:
            self._check_process(is_move)  # First: what a thread did after the point would be taken back.
            self._files.pass_point(point)
            blobs = [self._recorder.save(loop, state, heading, room, neighbours)]
            saved.size = self._node.page[slots.STATE_BYTES] = blobs[0].size
            saved.heading = heading_offset(blobs[0])
        except Declined as why:
            saved.error = str(why)
        except Exception as error:
            saved.error = describe(error, "cannot be saved:")
        self._node.send(saved, blobs)

    def _check_process(self, is_move: bool) -> None:
        threads.check()
        if mpi := live_mpi():
            check = leftovers.of(mpi, self._node.setup.on_one_machine)
            if not check.proved:
                raise Declined(_UNSEEN_MESSAGES)
            if check.has_traffic():
                raise Declined(
                    "has MPI messages in flight between steps: receive each in the step that sends it"
                )
        if is_move and (edited := sources.changed()):
            raise Declined(f"runs {edited}, which has been edited since and would be run as it is now")
        if self._mailbox and self._mailbox.state.replay is None:
            raise Declined(
                "has received more through hcrt.net outside its loops than can be kept for a replay"
            )


def _exit_in_order() -> NoReturn:
    """Exit as Python would, but without MPI_Finalize, which would wait for peers that may never call it."""
    from hcrt.worker.reentry import descriptors

    atexit._run_exitfuncs()
    descriptors.close_all()
    ctypes.PyDLL(None).exit(_ENDED_BY_SIGTERM)  # HDF5 and Fortran close their files in C's exit handlers.
    raise AssertionError
