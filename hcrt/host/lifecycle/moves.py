"""Moves jobs by their state: all of them go on at their targets, or all go on where they were.

1. A crew starts at each target, and both ends make memory ready, while the jobs keep running.
2. The jobs pause, and each module's state crosses the fabric to its successor.
3. Meanwhile the successors enter the jobs again. They hold at the same safe points.
4. Only then are the old crews ended, and the new ones let go.
"""

import signal
from collections.abc import Sequence
from functools import partial

from hcrt.host.lifecycle.core import Core, MoveEnded
from hcrt.host.lifecycle.crews import Crew, Crews
from hcrt.host.lifecycle.pause import Pause
from hcrt.host.lifecycle.phases import SLOWEST_RATE
from hcrt.host.lifecycle.run import Run
from hcrt.schedule.commands import Move
from hcrt.schedule.mover import Reports
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.control import (
    NEVER,
    Checked,
    Enter,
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

# For the ranks to meet. The targets lie idle meanwhile, so it is shorter if a queued job waits for nodes.
_TIMEOUT, _HURRIED_TIMEOUT = 60.0, 8.0


class StateMove:
    def __init__(self, core: Core, crews: Crews, move: Move, runs: Sequence[Run]) -> None:
        self._core = core
        self._crews = crews
        self._move = move
        self._targets = {run: transfer.target for run, transfer in zip(runs, move.transfers, strict=True)}
        self._successors: dict[Run, Crew] = {}
        self._pauses: dict[Run, Pause] = {}
        self._paused_at = 0.0
        self._waiting = self._checked = self._restored = 0  # The successors' ranks that have said so.
        self._unprepared: set[tuple[Crew, int]] = set()
        self._ranks = sum(len(run.crew.nodes) for run in runs)
        for run in runs:
            run.detour = self
            run.enter("preparing")
            self._start_successor(run)

    def handle(self, run: Run, rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None:
        if isinstance(message, Prepared):
            self._prepared(run.crew, rank, message.error)
        elif not (pause := self._pauses.get(run)):
            return
        elif error := pause.handle(rank, message, blobs):
            self.abort(error)
        elif run.phase == "pausing" and all(pause.is_held for pause in self._pauses.values()):
            for other, pause in self._pauses.items():
                pause.save(self._successors[other])
        elif run.phase == "saving" and pause.is_saved:
            size = max(saved.size for saved, _ in pause.saves.values())
            run.enter("entering", size / SLOWEST_RATE + 3 * (run.pace.prelude_seconds if run.pace else 0))
            self._commit_if_ready()

    def expire(self, run: Run) -> None:
        if run.phase == "preparing":
            self.abort("the new crew did not start in time")
        elif run.phase == "entering":
            self.abort(f"entered again, it did not reach its loop in {run.allowed:.0f} s")
        elif run.phase == "pausing" and self._pauses[run].is_held:
            run.enter("pausing")  # It waits for another job, which has a deadline of its own.
        else:
            self.abort(self._pauses[run].why_late())

    def abort(self, why: str) -> None:
        for run, crew in self._successors.items():
            run.detour = None
            if run in self._pauses:
                self._pauses[run].end()
            run.enter("running")
            crew.terminate(f"the move failed: {why}", signal.SIGKILL)
            self._crews.release(crew)
        self._core.scheduler.move_failed(self._core.now, self._move.id, why)
        self._core.commands.append(MoveEnded(self._move.id, why))

    def _start_successor(self, run: Run) -> None:
        assert run.job
        crew, _ = self._crews.assign([run.job], self._targets[run], run.grant.gpus, True, run.serial)
        crew.owner = partial(self._from_successor, run)
        self._successors[run] = crew

    def _from_successor(
        self, run: Run, crew: Crew, rank: int, message: ModuleMessage, blobs: Sequence[Blob]
    ) -> None:
        match message:
            case Waiting():
                self._waiting += 1
                if self._waiting == self._ranks:
                    self._prepare()
            case Prepared():
                self._prepared(crew, rank, message.error)
            case Checked():  # So its old rank has been saved, too.
                self._checked += 1
                if self._checked == self._ranks:
                    for successor in self._successors.values():
                        successor.send(Enter(successor.id))
            case Restored() if message.error:
                self.abort(f"entered again, rank {rank} {message.error}")
            case Restored():
                self._restored += 1
                self._commit_if_ready()
            case Report(idle=True, outcomes=b"") if crew.used and run.phase == "preparing":
                self._crews.release(crew, "a file that it had imported has changed")
                self._start_successor(run)
            case Report() if message.outcomes or message.idle:
                errors = (outcome.error for outcome in unspool(message.outcomes))
                self.abort(f"entered again, rank {rank} {next(errors, '') or 'did not get back to its loop'}")
            case Failed():
                self.abort(f"entered again, rank {rank} {message.cause}")
            case Gone():
                self.abort(f"entered again, rank {rank} did not get back to its loop")

    def _prepare(self) -> None:
        """New memory takes several times as long to touch as a state to cross, so it is made ahead."""
        for run, successor in self._successors.items():
            if run.pace and run.pace.state_bytes >= LARGE:
                for crew in (run.crew, successor):
                    size, ranks = run.pace.state_bytes + LARGE, self._crews.most_on_a_machine(crew)
                    crew.send(Prepare(crew.id, size, crew is run.crew, ranks))
                    self._unprepared.update((crew, rank) for rank in range(len(crew.nodes)))
        if not self._unprepared:
            self._pause()

    def _prepared(self, crew: Crew, rank: int, error: str) -> None:
        if error and (crew, rank) in self._unprepared:
            self.abort(f"rank {rank} {error}")
        elif (crew, rank) in self._unprepared:
            self._unprepared.remove((crew, rank))
            if not self._unprepared:
                self._pause()

    def _pause(self) -> None:
        self._paused_at = self._core.steady
        timeout = _HURRIED_TIMEOUT if self._move.awaited else _TIMEOUT
        self._pauses = {run: Pause(self._core, run, timeout) for run in self._successors}

    def _commit_if_ready(self) -> None:
        if self._restored < self._ranks or any(run.phase != "entering" for run in self._successors):
            return
        core = self._core
        reports: Reports = {}
        for run, crew in self._successors.items():
            assert run.job
            crew.send(HoldAt(crew.id, 0, NEVER))
            run.replace_crew(crew)
            run.detour = None
            run.enter("running")
            saves = [self._pauses[run].saves[rank][0] for rank in range(len(crew.nodes))]
            size, seconds = sum(saved.size for saved in saves), core.steady - self._paused_at
            reports[run.job.id] = tuple(saved.path for saved in saves), size, seconds
        core.scheduler.moved(core.now, self._move.id, reports)
        core.commands.append(MoveEnded(self._move.id, ""))
