"""The process that the launcher starts for each rank. It forks the real one, and answers for it.

A launcher ends every rank when one dies without a word. The keeper holds the same PMI connection, and says
`finalize` on it however its child has ended, so the launch outlives a node. That also spares the ranks
MPI_Finalize, which would wait for the dead.
"""

import contextlib
import os
import signal
import sys
from typing import NamedTuple

from hcrt.wire.system import die_with_parent

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
JOINED, ENDED_WELL = b"j", b"e"  # What a child writes to its keeper: after MPI_Init, and as its last act.
READY, STOPPED = "ready", "stopped"  # The host's first and last verdicts, if all is well.
WRONG_LAUNCHER = (
    "the launcher has started separate processes rather than one MPI launch, so it is not MPICH's: "
    f"use {os.path.join(os.path.dirname(sys.executable), 'mpiexec')} or `srun --mpi=pmi2`, "
    "or leave the launcher out and HCRT_MPIEXEC unset, and hcrt starts its own"
)
_ABORT_CODE = 3


class Owner(NamedTuple):
    """The process that wants the launch, on the host's machine."""

    pid: int
    settings: int  # Its descriptor of the pipe from which the host reads its settings.
    verdicts: int  # And of the one on which the host says that it is ready, or why it is not.
    inode: int  # Of the first pipe. On another machine the same pid may be any process's.

    def path(self, fd: int) -> str:
        """Return the way to one of its pipes, or raise OSError if it is not here."""
        if os.readlink(f"/proc/{self.pid}/fd/{self.settings}") != f"pipe:[{self.inode}]":
            raise ProcessLookupError
        return f"/proc/{self.pid}/fd/{fd}"


class Keeper:
    def __init__(self, owner: Owner) -> None:
        self._is_host = os.environ.get("PMI_RANK", "0") == "0"
        self._news, tell = os.pipe()
        die_with_parent()
        # Held back until the child has its own handlers: SIGTERM must stop a launch in good order.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self.child = os.fork()
        if not self.child:
            die_with_parent()
            from hcrt.ranks.start import live

            live(owner, tell)
        os.close(tell)

    def finish(self) -> None:
        """Wait for the child, passing on the signals that ask it to stop, and then answer for it."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: self._pass_on(number))
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Hydra's notice that a rank has failed.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        status = os.waitpid(self.child, 0)[1]
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) != signal.SIGKILL:
            who = f"{'the host' if self._is_host else 'a node'} (pid {self.child} on {os.uname().nodename})"
            with contextlib.suppress(OSError):
                os.write(2, f"hcrt: {who} crashed: {signal.strsignal(os.WTERMSIG(status))}\n".encode())
        os.set_blocking(self._news, False)
        news = b""
        with contextlib.suppress(BlockingIOError):
            news = os.read(self._news, 16)
        sys.stdout.flush()
        if "PMI_FD" not in os.environ:
            return
        # The others cannot go on without the host, nor get through MPI_Init without every rank.
        can_go_on = ENDED_WELL in news if self._is_host else JOINED in news
        with contextlib.suppress(OSError):
            pmi = int(os.environ["PMI_FD"])
            if can_go_on:
                os.write(pmi, b"cmd=finalize\n")
                os.read(pmi, 1024)
            else:
                os.write(pmi, f"cmd=abort exitcode={_ABORT_CODE}\n".encode())

    def _pass_on(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.child, number)
