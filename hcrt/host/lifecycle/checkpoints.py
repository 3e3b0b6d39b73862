"""Pauses a job between two steps, and has its state written: by the host, or by nodes on other machines."""

from collections.abc import Sequence
from math import inf
from pathlib import Path

from hcrt.host.lifecycle.core import (
    CheckpointWritten,
    Core,
    ExpectCheckpoint,
    MakePartsFolder,
    PartsFolderMade,
    WriteCheckpoint,
)
from hcrt.host.lifecycle.pause import Pause
from hcrt.host.lifecycle.run import NO_CHECKPOINT, Run
from hcrt.schedule.records import Checkpointed
from hcrt.store.checkpoints import StatePart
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
        assert run.job
        run.detour = self
        core.commands.append(ExpectCheckpoint(run.job.id))
        self._pause = Pause(core, run)
        self._far = [rank for rank, node in enumerate(run.crew.nodes) if not core.is_nearby(node)]
        self._files: dict[int, Path] = {}  # By rank.
        self._request: MakePartsFolder | None = None  # Until it is answered.
        if self._far:
            self._request = MakePartsFolder(run.grant.id, run.job.id)
            core.commands.append(self._request)

    def use_folder(self, event: PartsFolderMade) -> None:
        if event.request is self._request:
            self._request = None
            self._files = {rank: event.path / str(rank) for rank in self._far} if event.path else {}
            if self._pause.is_held:
                self._pause.save(files=self._files)

    def handle(self, run: Run, rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None:
        core, pause = self._core, self._pause
        if error := pause.handle(rank, message, blobs):
            self.abort(error)
        elif pause.is_held and run.phase == "pausing" and not self._request:
            pause.save(files=self._files)
        elif pause.is_saved:
            assert run.job
            states = [
                StatePart(self._files[rank], saved.size, saved.xxh3) if saved.xxh3 else blobs[0]
                for rank, (saved, blobs) in sorted(pause.saves.items())
            ]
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
