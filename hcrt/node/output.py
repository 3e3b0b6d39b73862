"""A worker's stdout and stderr, on their way to the job's log in whole lines."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hcrt.node.uplink import Uplink
from hcrt.store.logs import Stream, frame
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.control import Output

_LONGEST_LINE = 1 << 20
_READ = 1 << 16
_LONGEST_QUOTE = 300


class StreamState(NamedTuple):
    job: int
    unfinished: bytes
    last_lines: bytes


class _Stream:
    def __init__(self, end: Blob, page: memoryview, send: Callable[[int, bytes], None]) -> None:
        self.end = end
        self.last_lines = b""
        os.set_blocking(end.fd, False)
        self._page = page
        self._send = send
        self._job = 0
        self._unfinished = b""

    def read(self) -> int | None:
        """Pass on some of what is in the pipe. Return how much, or None if it has no writer left."""
        # A worker starts no job while there is output to read, so this must be looked up first.
        job = self._page[slots.JOB]
        try:
            data = os.read(self.end.fd, _READ)
        except BlockingIOError:
            return 0
        if job != self._job:
            self.flush()
            self._job = job
        if self._page[slots.REPEATING]:  # Its end is kept, for the code may fail this time.
            self._unfinished = (self._unfinished + data)[-_READ:]
            return len(data) or None
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self.last_lines = (self.last_lines + lines[-_LONGEST_QUOTE:] + newline)[-2 * _LONGEST_QUOTE :]
            self._send(job, lines + newline)
        if len(self._unfinished) >= _LONGEST_LINE:
            self.flush()
        return len(data) or None

    def read_all(self) -> None:
        for _ in range(_LONGEST_LINE // _READ):  # The most that a pipe holds. A live writer may never pause.
            if self.read() != _READ:
                return

    def flush_if_returned(self) -> None:
        if self._unfinished and (self._page[slots.JOB] != self._job or not self._page[slots.SINCE]):
            self.flush()

    def flush(self) -> None:
        # A job goes on unharmed after a move that has failed.
        if self._unfinished and self._page[slots.REPEATING] != slots.IN_MOVE:
            self._send(self._job, self._unfinished)
        self._unfinished = b""

    def drop_unfinished(self) -> None:
        self._unfinished = b""

    def detach(self) -> StreamState:
        os.close(self.end.release())
        return StreamState(self._job, self._unfinished, self.last_lines)

    def resume(self, state: StreamState) -> None:
        self._job, self._unfinished, self.last_lines = state


class Streams:
    def __init__(self, uplink: Uplink, crew: int, rank: int, page: memoryview, ends: Sequence[Blob]) -> None:
        self._uplink = uplink
        self._crew, self._rank, self._page = crew, rank, page
        self._both = (
            _Stream(ends[0], page, partial(self._send, "o")),
            _Stream(ends[1], page, partial(self._send, "e")),
        )
        self._open = list(self._both)
        self._is_held = False
        self._watch()

    @property
    def have_ended(self) -> bool:
        return not self._open

    @property
    def last_error_line(self) -> str:
        lines = self._both[1].last_lines.decode(errors="replace").strip().splitlines()
        return lines[-1].strip()[:_LONGEST_QUOTE] if lines else ""

    def hold(self, held: bool) -> None:
        self._is_held = held
        self._unwatch()
        self._watch()

    def remark(self, text: str) -> None:
        for stream in self._open:
            stream.read_all()
        self._send("h", self._page[slots.JOB], f"{text}\n".encode())

    def flush(self) -> None:
        for stream in self._both:
            if stream in self._open:
                stream.read_all()
            stream.flush()

    def end_repeats(self) -> None:
        """Drop what the code before the loop has printed for the second time."""
        if self._page[slots.REPEATING]:
            for stream in self._open:
                stream.read_all()
            for stream in self._both:
                stream.drop_unfinished()
            self._page[slots.REPEATING] = 0

    def flush_if_returned(self) -> None:
        for stream in self._both:
            stream.flush_if_returned()

    def close(self) -> None:
        self.flush()
        self.detach()

    def detach(self) -> list[StreamState]:
        self._unwatch()
        self._open.clear()
        return [stream.detach() for stream in self._both]

    def resume(self, states: Sequence[StreamState]) -> None:
        for stream, state in zip(self._both, states, strict=True):
            stream.resume(state)

    def _watch(self) -> None:
        for stream in () if self._is_held else self._open:
            self._uplink.loop.watch(stream.end.fd, partial(self._read, stream))

    def _unwatch(self) -> None:
        for stream in self._open:
            self._uplink.loop.unwatch(stream.end.fd)

    def _read(self, stream: _Stream) -> None:
        if stream.read() is None:
            self._open.remove(stream)
            self._uplink.loop.unwatch(stream.end.fd)
        elif self._uplink.host_is_behind():  # The worker waits, rather than the node's memory growing.
            self._unwatch()
            self._uplink.when_host_catches_up(self._watch)

    def _send(self, stream: Stream, job: int, data: bytes) -> None:
        self._uplink.tell(Output(self._crew, job, frame(self._rank, stream, data)))
