"""Starts a program without copying the agent, which would cost more than a short program takes to run."""

import contextlib
import errno
import os
import signal
from collections.abc import Mapping

from hcrt.wire import inheritance, memory
from hcrt.wire.agent import WORKER_FDS, ProcessTraits

# Python and the agent ignore these, and a program would inherit that.
IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGXCPU, signal.SIGUSR1)


class Spawner:
    """`posix_spawn` cannot set a folder, a umask, limits or an OOM score, so the agent takes them on briefly.

    Make it early: under a job's own limit on descriptors, only those with low numbers can be handed on.
    """

    def __init__(self) -> None:
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._low = [os.dup(self._null) for _ in WORKER_FDS]
        self._own = inheritance.current(f"/proc/self/fd/{os.open('.', os.O_PATH)}")
        self._score = os.open(memory.OOM_SCORE, os.O_RDWR)
        self._own_score = os.read(self._score, 16)
        signal.signal(signal.SIGXCPU, signal.SIG_IGN)  # The agent may be past a job's limit on CPU time.

    def spawn(
        self,
        path: str,
        argv: list[str],
        env: Mapping[str, str],
        fds: Mapping[int, int],
        wanted: ProcessTraits,
    ) -> int:
        """Start a program in a process group of its own. `fds` has a descriptor for each of its numbers."""
        actions = [
            (os.POSIX_SPAWN_DUP2, os.dup2(fd, low, inheritable=False), place)
            for (place, fd), low in zip(fds.items(), self._low, strict=False)
        ]

        def start(path: str, argv: list[str]) -> int:
            return os.posix_spawn(
                path, argv, env, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=IGNORED_SIGNALS
            )

        try:
            self._set_score(memory.FIRST_TO_BE_KILLED)
            inheritance.adopt(wanted, self._own)
            return start(path, argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(path):
                raise
            # It is a script without #!, which `execvp` too gives to the shell.
            return start("/bin/sh", ["/bin/sh", argv[0] if "/" in argv[0] else path, *argv[1:]])
        finally:
            inheritance.adopt(self._own, wanted)
            self._set_score(self._own_score)
            for low in self._low[: len(fds)]:
                os.dup2(self._null, low, inheritable=False)

    def _set_score(self, score: bytes) -> None:
        with contextlib.suppress(OSError):  # Some sandboxes forbid it.
            os.pwrite(self._score, score, 0)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(80)
