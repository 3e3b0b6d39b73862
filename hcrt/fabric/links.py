"""Pipes between MPI ranks: first in, first out, never blocking, and asleep when idle.

A short message is one MPI send, which the library completes without the receiver's help. A long one goes
in pieces: a short announcement each, then the bytes on a second communicator, received straight into their
place. Each short message or piece costs a credit, and credits come back in the tags of the traffic going
the other way. So a peer that stops reading ties up only a fixed part of MPI's buffers, which all peers share.

MPI cannot sleep until a message comes. On one machine a sender therefore rings the receiver's doorbell, an
empty datagram, after sending. Across machines, the lowest rank of each is its *listener*: it alone keeps
testing, with a backoff, and rings the doorbells that ranks elsewhere ask it to. Other ranks test in that way
only during a long transfer, and for a short while after traffic with another machine.

The loss of a machine can crash MPI. So in a world that spans machines only the poller calls it.
"""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from mpi4py import MPI

from hcrt.wire.loop import Callback, Loop

Bytes = bytes | bytearray | memoryview
Handler = Callable[[int, Any], object]
Placer = Callable[[int, int], bytearray | memoryview]

_SHORT = 8000  # From 8 KiB on, MPICH makes a send wait for its receiver.
_PIECE = 1 << 20
_CREDITS = 16
# A tag is `credits returned << _CREDIT_SHIFT | _QUIET? | _ANNOUNCES? | channel`. A quiet one wakes nobody.
_CHANNEL, _ANNOUNCES, _QUIET, _CREDIT_SHIFT = 7, 8, 16, 5
_RINGS, _CREDITS_ONLY = 6, 7  # The highest channels are the pipe's own.
_EMPTY_TESTS = 3  # One test may spend itself on a message of MPI's own.
_BATCH = 64  # Messages handled before the loop's other work gets a turn.
_TESTS_PER_PIECE = 72  # Without cross-memory attach, one test moves one cell.
_NAP, _LONGEST_NAP = 0.01, 0.05  # Naps grow quickly to the first, and then stay under 1% of the silence.
_ALERT = 0.1  # Seconds for which a rank keeps testing after traffic with another machine.


class _Pipe:
    def __init__(self, rank: int, bell: socket.socket | None) -> None:
        self.rank = rank
        self.bell = bell
        self.alive = True
        self.woken = -inf  # When a message that is not quiet last left for a rank on another machine.
        self.heard = time.monotonic()
        self.credits = _CREDITS
        self.owed = 0
        self.queue: deque[tuple[int, Bytes, memoryview | None]] = deque()  # tag, short message, piece
        self.backlog = 0
        self.drained: list[Callback] = []
        self.sending: deque[MPI.Request] = deque()  # Each keeps its buffer alive.
        self.inbox: deque[tuple[int, bytes]] = deque()  # What waits behind the piece being received.
        self.announced = False  # From a piece's announcement until its last byte.
        self.receiving: MPI.Request | None = None
        self.long: bytearray | memoryview = bytearray()
        self.long_channel = 0
        self.filled = 0


class Links:
    """This rank's pipes. Making it is collective; `machines` is by rank, and `token` names the launch."""

    def __init__(self, loop: Loop, comm: MPI.Intracomm, machines: Sequence[str], token: str) -> None:
        self._machines = machines
        self._machine = machines[comm.rank]
        self.spans_machines = len(set(machines)) > 1
        self._listeners = {machine: rank for rank, machine in reversed(list(enumerate(machines)))}
        self._alert_until = inf if self.spans_machines and self._listeners[self._machine] == comm.rank else 0
        self._address = f"\0hcrt-{token}-"
        self._bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._bell.bind(f"{self._address}{comm.rank}")
        self._short, self._bulk = comm.Dup(), comm.Dup()
        self._short.Barrier()  # Every doorbell exists from here on.
        self._status = MPI.Status()
        self._buffer = memoryview(bytearray(_SHORT))
        self._pipes: dict[int, _Pipe] = {}
        self._handlers: dict[int, Handler] = {}
        self._placers: dict[int, Placer] = {}
        self._to_ring: set[_Pipe] = set()
        self._busy: set[_Pipe] = set()  # Those with an MPI request that is not complete.
        self._unsent: deque[tuple[_Pipe, int, Bytes, memoryview | None]] = deque()  # Each has its credit.
        self.is_muted = False
        self._active = time.monotonic()
        self.listen(_RINGS, self._ring_for_another)
        loop.watch(self._bell.fileno(), self._answer_bell)
        loop.poller = self._poll

    def listen(self, channel: int, handler: Handler, place: Placer | None = None) -> None:
        """Call `handler(rank, data)` for each message on a channel from 0 to 5.

        A long message is received into `place(rank, size)`, by default a new bytearray, and that is its data.
        """
        self._handlers[channel] = handler
        self._placers[channel] = place or (lambda _, size: bytearray(size))

    def send(self, rank: int, channel: int, data: Bytes, *, wake: bool = True) -> None:
        """Queue a message. Without `wake`, a sleeping receiver finds it when it next wakes by itself."""
        pipe = self._pipes.get(rank) or self._open(rank)
        if not pipe.alive:
            return
        size = len(data)
        if size > _SHORT:
            view, announcement = memoryview(data), size.to_bytes(8)
            for start in range(0, size, _PIECE):
                pipe.queue.append((channel | _ANNOUNCES, announcement, view[start : start + _PIECE]))
        elif pipe.credits and not pipe.queue:
            pipe.credits -= 1
            # Both ends must be awake to make a connection, which the first message to another machine does.
            wake = wake or pipe.credits < _CREDITS // 4 or (not pipe.bell and pipe.woken < 0)
            self._post(pipe, channel if wake else channel | _QUIET, data)
            if wake:
                self._to_ring.add(pipe)
            return
        else:
            pipe.queue.append((channel, data, None))
        pipe.backlog += size
        self._pump(pipe)

    def backlog(self, rank: int) -> int:
        """Return the number of bytes that wait for credit."""
        return self._pipe(rank).backlog

    def on_drained(self, rank: int, callback: Callback) -> None:
        """Call back once, when the backlog is gone: at once if there is none."""
        pipe = self._pipe(rank)
        pipe.drained.append(callback)
        self._tell_if_drained(pipe)

    def heard(self, rank: int) -> float:
        """Return the `time.monotonic()` of the last arrival, or else of the pipe's first use."""
        return self._pipe(rank).heard

    def forget(self, rank: int) -> None:
        """Stop all traffic with a dead rank. Its requests stay, because MPI may still use their buffers."""
        pipe = self._pipe(rank)
        pipe.alive = False
        pipe.queue.clear()
        pipe.inbox.clear()
        pipe.backlog = 0
        self._busy.discard(pipe)
        self._tell_if_drained(pipe)

    def mute(self) -> None:
        """Never call MPI again, and drop what is queued or sent from now on. A handler may call this."""
        self.is_muted = True
        self._unsent.clear()
        for rank in list(self._pipes):
            self.forget(rank)

    @property
    def flushed(self) -> bool:
        """Whether nothing is queued for a live rank or on its way to one."""
        waiting = (pipe.alive and (pipe.queue or pipe.sending) for pipe in self._pipes.values())
        return not (self._unsent or any(waiting))

    def _pipe(self, rank: int) -> _Pipe:
        return self._pipes.get(rank) or self._open(rank)

    def _open(self, rank: int) -> _Pipe:
        bell = None
        if self._machines[rank] == self._machine:
            # One socket for each peer: unread datagrams count against the socket that sent them.
            bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            with contextlib.suppress(ConnectionRefusedError):  # It has died already.
                bell.connect(f"{self._address}{rank}")
        pipe = self._pipes[rank] = _Pipe(rank, bell)
        pipe.alive = not self.is_muted
        return pipe

    def _post(self, pipe: _Pipe, tag: int, data: Bytes, piece: memoryview | None = None) -> None:
        tag |= pipe.owed << _CREDIT_SHIFT
        pipe.owed = 0
        if self.spans_machines:
            self._unsent.append((pipe, tag, data, piece))
        else:
            self._start_send(pipe, tag, data, piece)

    def _start_send(self, pipe: _Pipe, tag: int, data: Bytes, piece: memoryview | None) -> None:
        request = self._short.Isend(data, pipe.rank, tag)
        if not request.Test():
            pipe.sending.append(request)
            self._busy.add(pipe)
        if piece:
            pipe.sending.append(self._bulk.Isend(piece, pipe.rank))
            self._busy.add(pipe)

    def _send_and_ring(self) -> None:
        while self._unsent or self._to_ring:  # Ringing for a rank on another machine is one more message.
            while self._unsent:
                if (message := self._unsent.popleft())[0].alive:
                    self._start_send(*message)
            self.ring()

    def _pump(self, pipe: _Pipe) -> None:
        while pipe.credits and pipe.queue:
            tag, data, piece = pipe.queue.popleft()
            pipe.credits -= 1
            self._post(pipe, tag, data, piece)
            pipe.backlog -= len(piece or data)
            self._to_ring.add(pipe)

    def _tell_if_drained(self, pipe: _Pipe) -> None:
        while pipe.drained and not pipe.queue:
            pipe.drained.pop(0)()

    def _answer_bell(self) -> None:
        if self._bell.recv(1):  # Any further rings keep the socket readable.
            self._stay_alert()  # The ring is from another machine, and may have overtaken its message.

    def _ring_for_another(self, _: int, rank: bytes) -> None:
        if bell := self._pipe(int.from_bytes(rank)).bell:
            with contextlib.suppress(OSError):
                bell.send(b"!")

    def _ring_far(self, pipe: _Pipe) -> None:
        """Have a rank on another machine woken, unless an earlier message still keeps it alert."""
        self._stay_alert()  # An answer may come soon.
        listener = self._listeners[self._machines[pipe.rank]]
        if listener != pipe.rank and self._active - pipe.woken > _ALERT / 2 and not self.backlog(listener):
            self.send(listener, _RINGS, pipe.rank.to_bytes(4))
        pipe.woken = self._active

    def _stay_alert(self) -> None:
        self._active = time.monotonic()
        self._alert_until = max(self._alert_until, self._active + _ALERT)

    def ring(self) -> None:
        """Wake the ranks that have been sent something. The loop does so before it waits."""
        if self._unsent:  # They would find nothing yet.
            return
        pipes, self._to_ring = self._to_ring, set()
        for pipe in pipes:
            if pipe.bell:
                try:  # noqa: SIM105  # `suppress` would cost as much as the send.
                    pipe.bell.send(b"")
                except OSError:  # It has rings enough to wake it, or is dead.
                    pass
            else:
                self._ring_far(pipe)

    def _poll(self) -> float | None:
        if self.is_muted:
            return None
        if self._to_ring or self._unsent:
            self._send_and_ring()
        status, handled, empty = self._status, 0, 0
        while empty < _EMPTY_TESTS and handled < _BATCH and not self.is_muted:
            if message := self._short.Improbe(status=status):
                message.Recv(self._buffer)
                self._arrive(status.source, status.tag, bytes(self._buffer[: status.count]))
                handled += 1
            else:
                empty += 1
                if handled:  # The loop comes back at once, and answers should leave first.
                    break
        if self._busy and (self._advance_all() or (not handled and self._persist())):
            handled += 1
            self._active = time.monotonic()
        if self._to_ring or self._unsent:
            self._send_and_ring()
        if handled:
            return 0
        if self._busy or (self._alert_until and time.monotonic() < self._alert_until):
            silence = time.monotonic() - self._active
            return min(silence / 8, max(_NAP, silence / 100), _LONGEST_NAP)
        return None

    def _arrive(self, rank: int, tag: int, data: bytes) -> None:
        pipe = self._pipes.get(rank) or self._open(rank)
        if not pipe.alive:
            return
        pipe.heard = time.monotonic()
        if not tag & _QUIET:
            self._active = pipe.heard
            if not pipe.bell:
                self._stay_alert()
        pipe.credits += tag >> _CREDIT_SHIFT
        if pipe.queue:
            self._pump(pipe)
            self._tell_if_drained(pipe)
        if tag & _CHANNEL == _CREDITS_ONLY:
            return
        if pipe.announced:
            pipe.inbox.append((tag, data))
        else:
            self._take(pipe, tag, data)

    def _take(self, pipe: _Pipe, tag: int, data: bytes) -> None:
        channel = tag & _CHANNEL
        if not tag & _ANNOUNCES:
            pipe.owed += 1
            self._handlers[channel](pipe.rank, data)
            self._repay(pipe, tag & _QUIET)
            return
        if not pipe.filled:
            pipe.long_channel = channel
            pipe.long = self._placers[channel](pipe.rank, int.from_bytes(data))
        pipe.announced = True
        self._busy.add(pipe)

    def _receive_piece(self, pipe: _Pipe) -> None:
        # With cross-memory attach, reading from a sender that has died is an error. After a probe it comes
        # from this call; with a receive posted ahead, from whichever call happens to make progress.
        if message := self._bulk.Improbe(pipe.rank):
            try:
                pipe.receiving = message.Irecv(memoryview(pipe.long)[pipe.filled : pipe.filled + _PIECE])
                if not pipe.receiving.Get_status():  # The sender has to push the bytes.
                    self._to_ring.add(pipe)
            except MPI.Exception:
                self.forget(pipe.rank)

    def _repay(self, pipe: _Pipe, quiet: int = 0) -> None:
        """Return credits. A sender that is short of them sends nothing quiet, and so is woken for them."""
        if pipe.owed >= _CREDITS // 2 and pipe.alive:
            self._post(pipe, _CREDITS_ONLY | quiet, b"")
            if not quiet:
                self._to_ring.add(pipe)

    def _persist(self) -> bool:
        for _ in range(0 if self.is_muted else _TESTS_PER_PIECE):
            if self._short.Iprobe():
                return True
        return self._advance_all()

    def _advance_all(self) -> bool:
        return any([self._advance(pipe) for pipe in list(self._busy)])  # noqa: C419  # Each gets its turn.

    def _advance(self, pipe: _Pipe) -> bool:
        """Test a pipe's requests, and return whether any has completed."""
        moved = False
        while pipe.alive and pipe.sending and pipe.sending[0].Test():
            pipe.sending.popleft()
            moved = True
        if pipe.alive and pipe.announced and pipe.receiving is None:
            self._receive_piece(pipe)
        if pipe.alive and pipe.receiving is not None and pipe.receiving.Test():
            moved = True
            self._finish_piece(pipe)
        if not pipe.sending and not pipe.announced:
            self._busy.discard(pipe)
        return moved

    def _finish_piece(self, pipe: _Pipe) -> None:
        pipe.announced, pipe.receiving = False, None
        pipe.heard = time.monotonic()
        pipe.owed += 1
        pipe.filled += _PIECE
        if pipe.filled >= len(pipe.long):
            data, pipe.long, pipe.filled = pipe.long, bytearray(), 0
            self._handlers[pipe.long_channel](pipe.rank, data)
        self._repay(pipe)
        while pipe.inbox and not pipe.announced:
            self._take(pipe, *pipe.inbox.popleft())
