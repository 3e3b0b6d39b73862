"""The state machine's entry: an event goes in, and the commands that it causes come out.

Nothing here reads a clock, a file or a socket. The machine tells the scheduler, which is pure too, what has
become of its grants. So a test can drive both from a seed, with any delay or death at any point.
"""

from math import inf

from hcrt.host.lifecycle import checkpoints
from hcrt.host.lifecycle.checkpoints import Checkpoint
from hcrt.host.lifecycle.core import (
    TICK_PERIOD,
    Blamed,
    CheckpointWritten,
    Core,
    Effect,
    FromNode,
    Granted,
    Inheritance,
    Input,
    MoveEnded,
    NodeLost,
    PartsFolderMade,
    Shutdown,
    Tick,
)
from hcrt.host.lifecycle.crews import WARM_SECONDS, Crews
from hcrt.host.lifecycle.handover import Handover
from hcrt.host.lifecycle.moves import StateMove
from hcrt.host.lifecycle.run import Run
from hcrt.host.lifecycle.takeover import Takeover
from hcrt.schedule.commands import Halt, Move
from hcrt.schedule.records import Call
from hcrt.wire.control import Crowded, Pace


class LifeCycle:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.runs: dict[int, Run] = {}  # By grant.
        self.crews = Crews(core)
        self._ticked = inf

    def step(self, now: float, steady: float, event: Input) -> list[Effect]:
        core = self.core
        core.now, core.steady = now, steady
        match event:
            case FromNode():
                self.crews.handle(event.node, event.message, event.blobs)
                if type(event.message) is Pace:
                    self._checkpoint_if_due(event.message.job)
            case Granted():
                Run(core, self.crews, self.runs, event)
            case Tick():
                self._tick()
            case Halt() if event.grant.id in self.runs:
                self.runs[event.grant.id].cancel()
            case Move():
                self._move(event)
            case NodeLost():
                self._lose(event)
            case Crowded():
                self.crews.retire_warm("its machine is short of room", event.idle, event.node)
            case Blamed() if run := self.run_of(event.job):
                run.blame(event.job, event.reason)
            case PartsFolderMade() if run := self.runs.get(event.request.grant):
                if isinstance(run.detour, Checkpoint):
                    run.detour.use_folder(event)
            case CheckpointWritten():
                checkpoints.written(core, self.runs.get(event.grant), event)
            case Inheritance():
                Takeover(core, self.crews, self.runs, event).play()
            case Shutdown():
                core.stopping = event.reason
                self._shut_down(event.checkpoint)
        commands, core.commands = core.commands, []
        return commands

    def run_of(self, job: int) -> Run | None:
        grant = self.core.scheduler.grant_of(job)
        return self.runs.get(grant.id) if grant else None

    @property
    def is_saving(self) -> bool:
        return bool(self.core.writing) or any(run.detour for run in self.runs.values())

    def _tick(self) -> None:
        core = self.core
        # What the nodes have said while the host stood still is yet to be read, so nobody is late by that.
        gap, self._ticked = core.steady - self._ticked, core.steady
        stalled = gap if gap > 2 * TICK_PERIOD else 0.0
        core.wake_at = inf
        self.crews.retire_warm(f"it has been idle for {WARM_SECONDS:g} s", WARM_SECONDS)
        for run in list(self.runs.values()):
            run.tick(stalled)
        self.crews.accounts.record()

    def _checkpoint_if_due(self, job: int) -> None:
        if (run := self.run_of(job)) and checkpoints.is_due(self.core, run):
            Checkpoint(self.core, run)

    def _move(self, move: Move) -> None:
        core = self.core
        found = (self.run_of(transfer.job) for transfer in move.transfers)
        runs = [run for run in found if run and (run.can_pause if move.by_state else run.is_alone)]
        if len(runs) < len(move.transfers):
            why = "the job has left its loop" if move.by_state else "the job ended first"
            core.scheduler.move_failed(core.now, move.id, why)
            core.commands.append(MoveEnded(move.id, why))
            return
        for run in runs:
            if run.detour:
                run.detour.abort("it is being moved")
        (StateMove if move.by_state else Handover)(core, self.crews, move, runs)

    def _lose(self, lost: NodeLost) -> None:
        scheduler, node = self.core.scheduler, lost.node
        why = f"node {scheduler.network.name(node)} went down"
        for move in scheduler.mover.involving(node):
            if (run := self.runs.get(move.transfers[0].grant.id)) and run.detour:
                run.detour.abort(why)
        for grant in scheduler.node_down(self.core.now, node, lost.reason, lost.for_good):
            if grant.id in self.runs:
                self.runs[grant.id].stop(why)
        for run in self.runs.values():  # A worker that has yet to be attached dies with its old node.
            if run.crew.left and any(old == node for _, old in run.crew.left.values()):
                run.stop(why)
        for crew in [crew for crew in self.crews.all.values() if node in crew.present]:
            self.crews.give_up(crew, node)

    def _shut_down(self, checkpoint: bool) -> None:
        why = "the launch is stopping"
        self.crews.retire_warm(why)
        for run in list(self.runs.values()):
            if run.detour and not isinstance(run.detour, Checkpoint):
                run.detour.abort(why)
            # A call cannot be resumed, so its state is not worth the wait.
            if not (checkpoint and run.job and run.can_pause) or isinstance(run.job.task, Call):
                run.stop_gently(why)
            elif not run.detour:
                Checkpoint(self.core, run)
