"""Pauses a job between two steps, and brings its state to the host."""

from collections.abc import Sequence
from math import inf

from hcrt.host.lifecycle.core import CheckpointWritten, Core, WriteCheckpoint
from hcrt.host.lifecycle.pause import Pause
from hcrt.host.lifecycle.run import NO_CHECKPOINT, Run
from hcrt.schedule.records import Checkpointed
from hcrt.wire.blob import Blob
from hcrt.wire.control import STEP_BITS, ModuleMessage

DEFAULT_PERIOD = 300.0


def is_due(core: Core, run: Run) -> bool:
    if not (run.job and run.phase == "running" and run.can_pause):
        return False
    period = run.job.options.checkpoint_every
    return period != 0 and core.steady - run.saved_at >= (period or DEFAULT_PERIOD)


class Checkpoint:
    def __init__(self, core: Core, run: Run) -> None:
        self._core = core
        self._run = run
        run.detour = self
        self._pause = Pause(core, run)

    def handle(self, run: Run, rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None:
        core, pause = self._core, self._pause
        if error := pause.handle(rank, message, blobs):
            self.abort(error)
        elif pause.is_held and run.phase == "pausing":
            pause.save()
        elif pause.is_saved:
            assert run.job
            states = [pause.saves[rank][1][0] for rank in range(len(pause.saves))]
            step = pause.point % (1 << STEP_BITS)
            core.commands.append(WriteCheckpoint(run.grant.id, run.job.id, step, states))
            core.writing += 1
            run.saved_at = inf
            self._end()

    def expire(self, run: Run) -> None:
        self.abort(self._pause.why_late())

    def abort(self, why: str) -> None:
        if self._run.job and self._run.job.state == "running":  # After a move, it is tried again at once.
            self._run.saved_at = self._core.steady
            self._run.note(NO_CHECKPOINT + why)
        self._end()

    def _end(self) -> None:
        self._run.detour = None
        if self._core.stopping:  # The job stays at its step, since any further one would be repeated.
            self._run.stop_gently("the launch is stopping")
        else:
            self._pause.end()


def written(core: Core, run: Run | None, event: CheckpointWritten) -> None:
    core.writing -= 1
    if not event.error:
        core.scheduler.record(Checkpointed(core.now, event.job, event.step))
    if run and run.job and run.job.id == event.job:
        run.saved_at = core.steady
        if event.error or run.job.note.startswith(NO_CHECKPOINT):
            run.note(event.error and f"{NO_CHECKPOINT}cannot write it: {event.error}")
