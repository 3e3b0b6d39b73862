"""Saves a running job's state to the run directory now and then, and gives it back to a new attempt."""

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from hcrt.host.pause import Pause
from hcrt.schedule.records import Checkpointed, Noted
from hcrt.schedule.state import JobEntry
from hcrt.wire.blob import Blob
from hcrt.wire.control import NEVER, STEP_BITS, HoldAt, Restore

if TYPE_CHECKING:
    from hcrt.host.run import Run

DEFAULT_PERIOD = 300.0
_MISSED = "could not be checkpointed: "


class Checkpointer:
    def __init__(self, run: "Run", job: JobEntry, states: Sequence[Blob] = ()) -> None:
        self.busy = False
        self._run = run
        self._job = job
        self._period = (
            DEFAULT_PERIOD if job.options.checkpoint_every is None else job.options.checkpoint_every
        )
        self._last = time.monotonic()
        self._restoring = set(range(len(states)))
        for node, state in zip(run.crew.nodes, states, strict=False):
            run.host.order(node, Restore(run.crew.id), [state])

    def restored(self, rank: int) -> None:
        self._restoring.discard(rank)
        if not self._restoring:
            self._run.crew.order(HoldAt(self._run.crew.id, 0, NEVER))

    def save_if_due(self) -> None:
        if self._period and time.monotonic() - self._last >= self._period and not self._run.host.stopping:
            self.save()

    def save(self, go_on: bool = True) -> None:
        run = self._run
        if self.busy or run.pause or run.migration or not run.can_pause:
            return
        self.busy = True

        def write() -> None:
            pause.end(go_on)
            states = [pause.saves[rank][1][0] for rank in range(len(pause.saves))]
            step = pause.point % (1 << STEP_BITS)
            run.host.recorder.write_checkpoint(self._job.id, states, partial(self._written, step))

        pause = Pause(run, lambda: pause.save(), write, self._missed)

    def _written(self, step: int, error: OSError | None) -> None:
        if error:
            self._missed(f"cannot write it: {error.strerror}")
            return
        self.busy, self._last = False, time.monotonic()
        self._run.host.scheduler.record(Checkpointed(time.time(), self._job.id, step))
        if self._job.note.startswith(_MISSED):
            self._note("")

    def _missed(self, why: str) -> None:
        self.busy, self._last = False, time.monotonic()
        self._note(_MISSED + why)

    def _note(self, note: str) -> None:
        if self._job.state == "running" and self._job.note != note:
            self._run.host.scheduler.record(Noted(time.time(), self._job.id, note))
