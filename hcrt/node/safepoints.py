"""A node's part in pausing a module between steps, and in sending its state away."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Receipt
from hcrt.node.uplink import Uplink
from hcrt.store import checkpoints
from hcrt.wire import memory
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel, encode
from hcrt.wire.control import (
    NEVER,
    STEP_BITS,
    HoldAt,
    Pace,
    Position,
    Prepare,
    Prepared,
    Preview,
    Restore,
    Save,
    Saved,
)
from hcrt.wire.loop import Timer
from hcrt.wire.threads import in_thread

_POSITION_PERIOD = 0.02
_ROOM_SECONDS = 60.0


class SafePoints:
    def __init__(self, uplink: Uplink, crew: int, page: memoryview, channel: LoopChannel) -> None:
        self._uplink = uplink
        self._crew = crew
        self._page = page
        self._channel = channel
        self._timer: Timer | None = None
        self._command: Save | None = None
        self._room: list[Blob] = []
        self._last_pace: Pace | None = None

    def report_pace(self) -> None:
        page, crew = self._page, self._crew
        job, entered = page[slots.JOB], page[slots.LOOP_SINCE]
        embedded = page[slots.EMBEDDED] == job
        if entered:
            step = page[slots.NEXT_POINT] % (1 << STEP_BITS)
            seconds = (time.monotonic_ns() - entered) / 1e9 / max(step - page[slots.FIRST_STEP], 1)
            left = (page[slots.STEPS] - step + 1) * seconds if page[slots.STEPS] else None
            prelude = page[slots.PRELUDE] / 1e9
            self._uplink.tell(
                Pace(crew, job, True, page[slots.STATE_BYTES], seconds, left, prelude, embedded)
            )
        elif page[slots.SINCE] and self._last_pace != Pace(crew, job, False, embedded=embedded):
            self._uplink.tell(Pace(crew, job, False, embedded=embedded))
        self._last_pace = Pace(crew, job, bool(entered), embedded=embedded)

    def prepare(self, command: Prepare) -> None:
        def done(blob: Blob | None) -> None:
            # One that is let go of stays in the pool, where the fabric finds it.
            self._room = [blob] if blob and command.leaves else []
            self._uplink.loop.after(_ROOM_SECONDS, self._room.clear)  # The move may be given up.
            if command.leaves:
                self._uplink.tell(Prepared(command.crew))
            else:
                self._channel.send(command)  # The new worker has memory to make ready too.

        # At the destination the state is held twice: as it arrives, and in the new process.
        if error := memory.shortage(command.size * (1 if command.leaves else 2) * command.ranks):
            self._uplink.tell(Prepared(command.crew, error))
        else:
            self._uplink.fabric.allocate(command.size, done)

    def hold_at(self, command: HoldAt) -> None:
        self._channel.send(command)  # First, so that it is there when the page makes the worker look.
        self._page[slots.HOLD_AT] = command.point
        self.close()
        if command.point != NEVER:
            self._report_position(command.pause, -1)

    def _report_position(self, pause: int, reported: int) -> None:
        """A worker inside a step cannot speak for itself, and may need its peers to take that step too."""
        point = self._page[slots.NEXT_POINT]
        if point != reported:
            self._uplink.tell(Position(self._crew, pause, point, False))
        self._timer = self._uplink.loop.after(_POSITION_PERIOD, lambda: self._report_position(pause, point))

    def save(self, command: Save) -> None:
        self._command = command
        self._channel.send(command, self._room)

    def saved(self, saved: Saved, blobs: Sequence[Blob]) -> None:
        command, room = self._command, self._room.pop() if self._room else None
        if command is None or command.pause != saved.pause:
            return

        def written(xxh3: str | None) -> None:
            saved.xxh3 = xxh3 or ""
            self._uplink.tell(saved, () if xxh3 else blobs)  # The host writes what cannot be written here.

        if command.file and not saved.error:
            in_thread(
                self._uplink.loop, partial(checkpoints.write_part, Path(command.file), blobs[0]), written
            )
            return
        if saved.error or command.node is None:
            self._uplink.tell(saved, blobs)
            return

        def done(receipt: Receipt | Unreachable) -> None:
            if isinstance(receipt, Unreachable):
                saved.error = f"could not send its state: {receipt}"
            else:
                saved.path = tuple(receipt.paths[0])
            self._uplink.tell(saved)

        state = blobs[0]
        heading = os.pread(state.fd, state.size - saved.heading, saved.heading)
        # The room is mapped already, whereas the worker's blob of the same file would have to be.
        if room and state.size <= room.size and os.path.sameopenfile(room.fd, state.fd):
            room.view, room.size, state = room.view[: state.size], state.size, room
        self._uplink.fabric.send(command.node, encode(Preview(command.successor)), heading)
        self._uplink.fabric.send(command.node, encode(Restore(command.successor)), state, done=done)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
