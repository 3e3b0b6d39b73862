"""Brings every rank of a job to the same safe point, and has them save their state there.

Each rank holds at the first safe point that it comes to. The target is the furthest point that any rank has
reached or is bound to reach, and rises as the host learns more. So a rank is never held for long at a step
that a peer has already entered, and no step costs a collective.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hcrt.wire.blob import Blob
from hcrt.wire.control import NEVER, HoldAt, Position, Save, Saved
from hcrt.wire.loop import Callback

if TYPE_CHECKING:
    from hcrt.host.crews import Crew
    from hcrt.host.run import Run

# A pause is given up when no rank has finished a step for this long, plus a few of its usual steps.
_TIMEOUT, _TIMEOUT_IN_STEPS = 5.0, 3
_serials = itertools.count(1)


class Pause:
    def __init__(
        self, run: "Run", on_held: Callback, on_saved: Callback, on_abort: Callable[[str], object]
    ) -> None:
        assert run.pace and not run.pause
        run.pause = self
        self.point = 0
        self.held = False
        self.saves: dict[int, tuple[Saved, Sequence[Blob]]] = {}
        self._run = run
        self._crew = run.crew
        self._on_held, self._on_saved, self._on_abort = on_held, on_saved, on_abort
        self._serial = next(_serials)
        self._holding: set[int] = set()
        self._timeout = _TIMEOUT + _TIMEOUT_IN_STEPS * run.pace.step_seconds
        self._progressed = time.monotonic()
        self._timer = run.host.loop.after(self._timeout, self._check_progress)
        self._crew.order(HoldAt(self._crew.id, self._serial, 0))

    def handle(self, rank: int, event: Position | Saved, blobs: Sequence[Blob]) -> None:
        if event.pause != self._serial:
            return
        if isinstance(event, Position):
            self._on_position(rank, event)
        elif event.error:
            self.abort(f"rank {rank} {event.error}")
        else:
            self.saves[rank] = event, blobs
            if len(self.saves) == len(self._crew.nodes):
                self._on_saved()

    def save(self, successor: "Crew | None" = None) -> None:
        """Send each rank's state to the same rank of another crew, or else to the host."""
        crew = self._crew
        for rank, node in enumerate(crew.nodes):
            target = (successor.nodes[rank], successor.id) if successor else ()
            self._run.host.order(node, Save(crew.id, self._serial, *target))

    def end(self, go_on: bool = True) -> None:
        if self._run.pause is self:
            self._run.pause = None
            self._timer.cancel()
            if go_on:
                self._crew.order(HoldAt(self._crew.id, self._serial, NEVER))

    def abort(self, why: str) -> None:
        self.end()
        self._on_abort(why)

    def _on_position(self, rank: int, position: Position) -> None:
        if self.held:
            return
        self._progressed = time.monotonic()
        if position.point > self.point:
            self.point = position.point
            self._holding.clear()
            self._crew.order(HoldAt(self._crew.id, self._serial, self.point))
        if position.holding and position.point == self.point:
            self._holding.add(rank)
            if len(self._holding) == len(self._crew.nodes):
                self.held = True
                self._timer.cancel()
                self._on_held()

    def _check_progress(self) -> None:
        left = self._progressed + self._timeout - time.monotonic()
        if left > 0:
            self._timer = self._run.host.loop.after(left, self._check_progress)
        else:
            # Which of them hangs, and which only wait for it, cannot be told from here.
            late = sorted(set(range(len(self._crew.nodes))) - self._holding)
            listed = ", ".join(map(str, late[:8])) + ", ..." * (len(late) > 8)
            self.abort(f"a step did not end in {self._timeout:.0f} s, on rank {listed}")
