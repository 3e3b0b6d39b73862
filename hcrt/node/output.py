"""A worker's stdout or stderr, on its way to the job's log in whole lines."""

import os
from collections.abc import Callable

from hcrt.store.logs import Stream, frame
from hcrt.wire import page as slots

_LONGEST_LINE = 1 << 20


class OutputPipe:
    def __init__(
        self, rank: int, stream: Stream, page: memoryview, send: Callable[[int, bytes], None]
    ) -> None:
        self.fd, self.worker_end = os.pipe()
        os.set_blocking(self.fd, False)
        self._rank = rank
        self._stream = stream
        self._page = page
        self._send = send
        self._job = 0
        self._unfinished = b""

    def read(self) -> bool:
        """Pass on what is in the pipe, and return False if it has no writer left."""
        # A worker starts no job while there is output to read, so this must be looked up first.
        job = self._page[slots.JOB]
        try:
            data = os.read(self.fd, _LONGEST_LINE)
        except BlockingIOError:
            return True
        if job != self._job:
            self.flush()
            self._job = job
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._send(job, frame(self._rank, self._stream, lines + newline))
        if len(self._unfinished) >= _LONGEST_LINE:
            self.flush()
        return bool(data)

    def flush_if_returned(self) -> None:
        if self._unfinished and (self._page[slots.JOB] != self._job or not self._page[slots.SINCE]):
            self.flush()

    def flush(self) -> None:
        if self._unfinished:
            self._send(self._job, frame(self._rank, self._stream, self._unfinished))
            self._unfinished = b""

    def close(self) -> None:
        self.read()
        self.flush()
        os.close(self.fd)
