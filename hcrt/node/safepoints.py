"""A node's part in pausing a module between steps, and in sending its state away."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hcrt.errors import Unreachable
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.control import (
    NEVER,
    STEP_BITS,
    HoldAt,
    Pace,
    Position,
    Prepare,
    Prepared,
    Restore,
    Save,
    Saved,
)
from hcrt.wire.loop import Timer

if TYPE_CHECKING:
    from hcrt.fabric.fabric import Receipt
    from hcrt.node.module import Module

_POSITION_PERIOD = 0.02
_ROOM_SECONDS = 60.0


class SafePoints:
    def __init__(self, module: "Module") -> None:
        self._module = module
        self._node = module.node
        self._page = module.page
        self._timer: Timer | None = None
        self._order: Save | None = None
        self._room: list[Blob] = []
        self._was_looping = False

    def report_pace(self) -> None:
        page, crew = self._page, self._module.crew
        job, entered = page[slots.JOB], page[slots.LOOP_SINCE]
        if entered:
            step = page[slots.NEXT_POINT] % (1 << STEP_BITS)
            seconds = (time.monotonic_ns() - entered) / 1e9 / max(step - page[slots.FIRST_STEP], 1)
            left = (page[slots.STEPS] - step + 1) * seconds if page[slots.STEPS] else None
            prelude, embedded = page[slots.PRELUDE] / 1e9, page[slots.EMBEDDED] == job
            self._node.tell(Pace(crew, job, True, page[slots.STATE_BYTES], seconds, left, prelude, embedded))
        elif self._was_looping:
            self._node.tell(Pace(crew, job, False))
        self._was_looping = bool(entered)

    def prepare(self, order: Prepare) -> None:
        def done(blob: Blob | None) -> None:
            # One that is let go of stays in the pool, where the fabric finds it.
            self._room = [blob] if blob and order.leaves else []
            self._node.loop.after(_ROOM_SECONDS, self._room.clear)  # The move may be given up.
            self._node.tell(Prepared(order.crew))

        self._node.fabric.allocate(order.size, done)

    def hold_at(self, order: HoldAt) -> None:
        self._module.channel.send(order)  # First, so that it is there when the page makes the worker look.
        self._page[slots.HOLD_AT] = order.point
        self.close()
        if order.point != NEVER:
            self._report_position(order.pause, -1)

    def _report_position(self, pause: int, reported: int) -> None:
        """A worker inside a step cannot speak for itself, and may need its peers to take that step too."""
        point = self._page[slots.NEXT_POINT]
        if point != reported:
            self._node.tell(Position(self._module.crew, pause, point, False))
        self._timer = self._node.loop.after(_POSITION_PERIOD, lambda: self._report_position(pause, point))

    def save(self, order: Save) -> None:
        self._order = order
        self._module.channel.send(order, self._room)
        self._room.clear()

    def saved(self, saved: Saved, blobs: Sequence[Blob]) -> None:
        order = self._order
        if order is None or order.pause != saved.pause:
            return
        if saved.error or order.node is None:
            self._node.tell(saved, blobs)
            return

        def done(receipt: "Receipt | Unreachable") -> None:
            if isinstance(receipt, Unreachable):
                saved.error = f"could not send its state: {receipt}"
            else:
                saved.path = tuple(receipt.paths[0])
            self._node.tell(saved)

        self._node.fabric.send(order.node, encode(Restore(order.successor)), blobs[0], done=done)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
