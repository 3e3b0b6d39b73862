"""Starts the ranks of a run, or makes use of those that the user's own launcher has started."""

import atexit
import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hcrt.client.connection import Connection
from hcrt.errors import CubeLost, Refused
from hcrt.ranks.keeper import READY, STOP_SIGNALS, STOPPED, WRONG_LAUNCHER, Keeper, Owner
from hcrt.ranks.launchers import allocation_size, foreign_rank, is_alone, launcher_environment
from hcrt.schedule.checks import check_queue, check_size
from hcrt.schedule.records import Options
from hcrt.store.rundir import RunDirectory
from hcrt.topology.network import parse_network
from hcrt.wire import system
from hcrt.wire.requests import Settings, Stop

# Every node is three processes, so far more nodes than cores is a typing error that would swamp the machine.
MOST_NODES_PER_CORE = 64
_STOP_TIMEOUT = 60.0
_LAUNCHER_TIMEOUT = 10.0  # After the host's end. It would wait for ever for a machine that does not answer.
_HYDRA_STACK = re.compile("callback returned error status|error waiting for (event|completion)")


class _Pipes:
    """Between the owner and the host, which opens its ends through /proc."""

    def __init__(self) -> None:
        self._their_settings, self.settings = os.pipe()
        self.verdicts, self._their_verdicts = os.pipe()
        inode = os.fstat(self.settings).st_ino
        self.owner = Owner(os.getpid(), self._their_settings, self._their_verdicts, inode)

    def offer(self, settings: Settings | None) -> None:
        os.write(self.settings, msgspec.json.encode(settings) + b"\n")

    def verdict(self, pidfd: int) -> str | None:
        """Wait for the host's next word, or for the end of this process."""
        line = b""
        while not line.endswith(b"\n") and self.verdicts in _readable([self.verdicts, pidfd], None):
            line += os.read(self.verdicts, 1)  # The next stays in the pipe, where `Launch.wait` sees it.
        return msgspec.json.decode(line, type=str) if line else None

    def close(self) -> None:
        for fd in (self._their_settings, self.settings, self.verdicts, self._their_verdicts):
            os.close(fd)


_joined: tuple[_Pipes, Keeper] | None = None


def join_launch() -> int | None:
    """Take this process's part in a user's `mpirun`. Only rank 0 returns, with the number of nodes."""
    global _joined
    env = os.environ
    if is_alone():
        return None
    if "PMI_FD" not in env:
        if (rank := foreign_rank()) is not None:
            raise SystemExit(0) if rank else Refused(WRONG_LAUNCHER)
        return None
    if int(env["PMI_SIZE"]) < 2:
        raise Refused(
            "one rank is too few, since rank 0 is the host: launch one more than the nodes, as in -n 9"
        )
    pipes = _Pipes()
    keeper = Keeper(pipes.owner)
    if env["PMI_RANK"] != "0":
        keeper.finish()
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    atexit.register(keeper.finish)
    atexit.register(pipes.offer, None)  # The ranks go home if this process ends without a `Launch`.
    _joined = pipes, keeper
    return int(env["PMI_SIZE"]) - 1


def default_size() -> int:
    """Return the number of cores of the batch allocation, or else of this process's physical cores."""
    if size := allocation_size():
        return size
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    return len(cores)


def find_mpiexec() -> str:
    """Return the launcher that belongs to the MPI library in use."""
    own = (
        None
        if "MPI4PY_LIBMPI" in os.environ
        else shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    )
    wanted = os.environ.get("HCRT_MPIEXEC") or own or "mpiexec"
    if not (found := shutil.which(wanted)):
        raise Refused(
            f"cannot find {wanted}: install the `mpich` package, or name a launcher in HCRT_MPIEXEC"
        )
    return found


def checked(settings: Settings) -> Settings:
    """Return the settings with their size filled in, or refuse them before anything has started."""
    size = settings.size
    if size is None and settings.topology == "hypercube":
        size = default_size()
    size = parse_network(settings.topology, size).size
    system.check_kernel()
    check_queue(settings.queue)
    check_size(Options(), size, settings.topology, settings.allocator)
    most = MOST_NODES_PER_CORE * len(os.sched_getaffinity(0))
    if size > max(most, default_size()) and not (_joined or settings.mpiexec_args):
        raise Refused(f"{size} nodes would swamp this machine: ask for {most} at most, or name more machines")
    return replace(settings, size=size, path=(os.getcwd(), *map(os.path.abspath, sys.path)))


class Launch:
    """A run's ranks, from the moment that its host is ready. They stop if this process dies."""

    def __init__(self, settings: Settings) -> None:
        settings = checked(settings)
        self.rundir = RunDirectory(settings.dir)
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._pipes = _joined[0] if _joined else _Pipes()
        self._pidfd = system.process_handle(_joined[1].child if _joined else self._start(settings))
        try:
            self._pipes.offer(settings)
            verdict = self._pipes.verdict(self._pidfd)
        except BaseException:
            self._end(0)
            raise
        if verdict != READY:
            self._end(_LAUNCHER_TIMEOUT)
            system.check_mpi_library()
            raise Refused(verdict) if verdict else CubeLost(f"the launch did not start{self._last_words()}")

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.rundir)

    def wait(self, timeout: float | None) -> bool:
        """Return whether the host has ended."""
        return bool(_readable([self._pidfd, self._pipes.verdicts], timeout))

    def close(self) -> None:
        """Stop the launch and wait for it. Raises CubeLost if the host has had to give up."""
        with contextlib.suppress(CubeLost), contextlib.closing(self.connection):
            self.connection.ask(Stop("its client has finished"))
        verdict = self._pipes.verdict(self._pidfd) if self.wait(_STOP_TIMEOUT) else None
        self._end(_LAUNCHER_TIMEOUT if verdict else 0)
        if verdict and verdict != STOPPED:
            raise CubeLost(verdict)

    def _start(self, settings: Settings) -> int:
        assert settings.size
        ranks = [sys.executable, "-P", "-m", "hcrt.ranks", *map(str, self._pipes.owner)]
        with self.rundir.launch_log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [find_mpiexec(), *settings.mpiexec_args, "-n", str(settings.size + 1), *ranks],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=launcher_environment(),
                start_new_session=True,  # Ctrl-C is for the client, which decides what it means.
            )
        return self._process.pid

    def _end(self, timeout: float) -> None:
        if self._process:
            if not _readable([self._pidfd], timeout):
                self._process.kill()  # Its proxies then end the ranks.
            self._process.wait()
            self._pipes.close()
            os.close(self._pidfd)

    def _last_words(self) -> str:
        text = ""
        with contextlib.suppress(OSError):
            text = self.rundir.launch_log.read_bytes()[self._log_start :].decode(errors="replace")
        # Hydra follows each cause with the calls that led to it.
        lines = [line for line in dict.fromkeys(text.splitlines()) if line and not _HYDRA_STACK.search(line)]
        if "Launch proxy failed" in text:
            lines.append("A machine does not answer: leave it out, or check that ssh reaches it unasked.")
        return "".join([":" if lines else "", *(f"\n  {line}" for line in lines[-12:])])


def _readable(fds: list[int], timeout: float | None) -> list[int]:
    poll = select.poll()  # Unlike select, it takes descriptors of any number.
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(None if timeout is None else 1000 * timeout)]
