"""Carries out a move: all of its jobs go on at their targets, or all go on where they were.

1. A crew starts at each target, and both ends make memory ready, while the jobs keep running.
2. The jobs pause, and each module's state crosses the fabric to its successor.
3. The successors enter the jobs again, and hold at the same safe points.
4. Only then are the old crews ended, and the new ones let go.
"""

import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hcrt.host.crews import Crew
from hcrt.host.pause import Pause
from hcrt.host.run import Run
from hcrt.schedule.commands import Move
from hcrt.schedule.mover import Reports
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.control import (
    NEVER,
    Failed,
    Gone,
    HoldAt,
    ModuleMessage,
    Prepare,
    Prepared,
    Report,
    Restored,
    Waiting,
    unspool,
)

if TYPE_CHECKING:
    from hcrt.host.host import Host

_TIMEOUT = 60.0  # For a crew to start, for the ranks to meet, and for the new ones to get back to the loop.
_HURRIED_TIMEOUT = 8.0  # For the ranks to meet while a queued job waits.
_SLOWEST_RATE = 10e6  # Bytes a second that a state is allowed for being opened.


class Migration:
    def __init__(self, host: "Host", move: Move, on_end: Callable[[str], object] = lambda why: None) -> None:
        """`on_end` is told why the jobs stayed, or nothing if they moved."""
        self._host = host
        self._move = move
        self._on_end = on_end
        self._over = False
        self._successors: dict[Run, Crew] = {}
        self._pauses: list[Pause] = []
        self._paused_at = 0.0
        self._timer = host.loop.after(_TIMEOUT, lambda: self.abort("the new crew did not start in time"))
        self._waiting = 0  # The successors' ranks that are ready for a state.
        self._unprepared: set[tuple[Crew, int]] = set()
        runs = [host.runs.get(transfer.grant.id) for transfer in move.transfers]
        for run, transfer in zip(runs, move.transfers, strict=True):
            if not (run and run.job and run.job.id == transfer.job and run.can_pause):
                self.abort("the job has left its loop")
                return
            self._engage(run)
        self._ranks = self._to_restore = sum(len(crew.nodes) for crew in self._successors.values())

    def handle(self, crew: Crew, rank: int, event: ModuleMessage, blobs: Sequence[Blob]) -> None:
        match event:
            case Waiting():
                self._waiting += 1
                if self._waiting == self._ranks:
                    self._prepare()
            case Prepared() if (crew, rank) in self._unprepared:
                self._unprepared.remove((crew, rank))
                if not self._unprepared:
                    self._pause()
            case Restored():
                self._to_restore -= 1
                self._commit_if_ready()
            case Report(idle=True, outcomes=b"") if crew.used:  # A file that it had imported has changed.
                self._host.crews.lay_off(crew, keep=False)
                self._engage(next(run for run, successor in self._successors.items() if successor is crew))
            case Report() if event.outcomes or event.idle:
                errors = (outcome.error for outcome in unspool(event.outcomes))
                self.abort(f"entered again, rank {rank} {next(errors, '') or 'did not get back to its loop'}")
            case Failed():
                self.abort(f"entered again, rank {rank} {event.cause}")
            case Gone():
                self.abort(f"entered again, rank {rank} did not get back to its loop")

    def involves(self, node: int) -> bool:
        return any(node in transfer.source + transfer.target for transfer in self._move.transfers)

    def abort(self, why: str) -> None:
        if self._over:
            return
        self._finish(go_on=True)
        for crew in self._successors.values():
            crew.dismiss(signal.SIGKILL)
            self._host.crews.leave(crew)
        self._host.scheduler.move_failed(time.time(), self._move.id, why)
        self._on_end(why)

    def _engage(self, run: Run) -> None:
        assert run.job
        target = next(transfer.target for transfer in self._move.transfers if transfer.grant is run.grant)
        crew, _ = run.engage([run.job], target, resumes=True)
        run.migration = crew.employer = self
        self._successors[run] = crew

    def _allow(self, seconds: float, failure: str) -> None:
        self._timer.cancel()
        self._timer = self._host.loop.after(seconds, lambda: self.abort(f"{failure} in {seconds:.0f} s"))

    def _prepare(self) -> None:
        """New memory takes several times as long to touch as a state to cross, so it is made ahead."""
        for run, successor in self._successors.items():
            if run.pace and run.pace.state_bytes >= LARGE:
                for crew in (run.crew, successor):
                    crew.order(Prepare(crew.id, run.pace.state_bytes + LARGE, crew is run.crew))
                    self._unprepared.update((crew, rank) for rank in range(len(crew.nodes)))
        if not self._unprepared:
            self._pause()

    def _pause(self) -> None:
        # Ranks that seldom talk can be hours apart, and the targets lie idle until they have met.
        step = max(run.pace.step_seconds for run in self._successors if run.pace)
        timeout = _HURRIED_TIMEOUT if self._move.awaited else _TIMEOUT
        self._allow(timeout + 3 * step, "its slowest rank did not catch up with its fastest")
        self._paused_at = time.monotonic()
        for run in self._successors:
            if run.pause:
                run.pause.abort("it is being moved")
            self._pauses.append(Pause(run, self._save_if_held, self._await_restoring, self.abort))

    def _save_if_held(self) -> None:
        if all(pause.held for pause in self._pauses):
            self._timer.cancel()  # The fabric delivers a state or says that it cannot.
            for pause, successor in zip(self._pauses, self._successors.values(), strict=True):
                pause.save(successor)

    def _await_restoring(self) -> None:
        size = max(saved.size for pause in self._pauses for saved, _ in pause.saves.values())
        prelude = max(run.pace.prelude_seconds for run in self._successors if run.pace)
        self._allow(_TIMEOUT + 3 * prelude + size / _SLOWEST_RATE, "entered again, it did not reach its loop")
        self._commit_if_ready()

    def _commit_if_ready(self) -> None:
        if self._to_restore or sum(len(pause.saves) for pause in self._pauses) < self._ranks:
            return
        self._finish(go_on=False)
        seconds = time.monotonic() - self._paused_at
        reports: Reports = {}
        for (run, crew), pause in zip(self._successors.items(), self._pauses, strict=True):
            assert run.job
            crew.order(HoldAt(crew.id, 0, NEVER))
            run.hand_over(crew)
            saves = [pause.saves[rank][0] for rank in range(len(crew.nodes))]
            reports[run.job.id] = tuple(s.path for s in saves), sum(s.size for s in saves), seconds
        self._host.scheduler.moved(time.time(), self._move.id, reports)
        self._on_end("")

    def _finish(self, go_on: bool) -> None:
        self._over = True
        self._timer.cancel()
        for run in self._successors:
            run.migration = None
        for pause in self._pauses:
            pause.end(go_on)
