"""A warm worker's standard input, output and error, which each job must find as the first did."""

import contextlib
import ctypes
import fcntl
import os
import sys
import termios
import time
from typing import Any

_libc = ctypes.CDLL(None)
_NOTHING = bytes(4)


class StandardStreams:
    def __init__(self) -> None:
        self._fds = [os.dup(fd) for fd in range(3)]
        self._streams: tuple[Any, ...] = sys.stdin, sys.stdout, sys.stderr
        self._modes = self._read_modes()
        os.register_at_fork(after_in_child=self._close_copies)

    def print_error(self, text: str) -> None:
        """Write to the job's log, wherever the job has sent its own stderr."""
        self.flush()
        with open(self._fds[2], "w", errors="backslashreplace", closefd=False) as log:
            log.write(text)

    def flush(self) -> None:
        """Write out what Python's streams and all of C's hold."""
        for stream in (sys.stdout, sys.stderr, *self._streams[1:]):
            try:  # noqa: SIM105  # `suppress` would cost each job 2 µs.
                stream.flush()
            except Exception:
                pass
        _libc.fflush(None)

    def restore(self) -> None:
        """Undo the job's redirections."""
        self.flush()
        sys.stdin, sys.stdout, sys.stderr = self._streams
        for place, fd in enumerate(self._fds):
            os.dup2(fd, place)

    def are_intact(self) -> bool:
        """Return whether no job has closed, detached or reconfigured them."""
        with contextlib.suppress(ValueError):
            return self._read_modes() == self._modes
        return False

    def await_reader(self) -> None:
        """Wait until the node has read all that this job wrote, so that none is taken for the next one's."""
        for pipe in self._fds[1:]:
            nap = 20e-6
            while fcntl.ioctl(pipe, termios.FIONREAD, _NOTHING) != _NOTHING:
                time.sleep(nap)
                nap = min(nap * 1.2, 0.01)  # A slow disk can keep the node from reading for long.

    def _read_modes(self) -> list[object]:
        return [(each.closed, each.encoding, each.errors, each.write_through) for each in self._streams]

    def _close_copies(self) -> None:
        """A child that sends its output elsewhere must not keep the job's open."""
        while self._fds:
            os.close(self._fds.pop())
