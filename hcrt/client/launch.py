"""Starts a run's agents: by itself on one machine, through mpiexec, or under the user's own launcher."""

import atexit
import contextlib
import logging
import os
import select
import socket
import subprocess
import sys
import time
import weakref
from typing import IO, Any

from msgspec.structs import replace

from hcrt.client.connection import last_words
from hcrt.client.options import as_text
from hcrt.errors import CubeLost, Refused
from hcrt.ranks.arrival import is_alone, launcher_place
from hcrt.ranks.batch import MOST_NODES_PER_CORE, default_size
from hcrt.ranks.launchers import AGENT, launch_command, launcher_environment
from hcrt.schedule.checks import check_queue, check_size
from hcrt.schedule.records import Options
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from hcrt.topology.network import parse_network
from hcrt.wire import inheritance
from hcrt.wire.agent import HOST_LOST, READY, STOPPED, Verdict
from hcrt.wire.channel import Channel
from hcrt.wire.requests import Settings, Stop

_ARRIVAL_TIMEOUT = (
    300.0  # srun is told to outlive its tasks, so it would wait for ever for one that has failed.
)
_STOP_TIMEOUT = 60.0
_LAUNCHER_TIMEOUT = 10.0  # After the host's end. It would wait for ever for a machine that does not answer.
_LAST_WORDS_TIMEOUT = 1.0
_OWNER_SOCKET = "owner"


class _FirstAgent:
    """The owner's connection to the agent of the host's machine, and the process that led to that agent."""

    def __init__(self, process: subprocess.Popen[bytes], sock: socket.socket) -> None:
        self.process = process
        self.channel = Channel(sock, Verdict)
        _agents.add(self)

    def has_spoken(self, timeout: float | None) -> bool:
        return self.channel.buffered or _is_readable(self.channel.socket, timeout)

    def verdict(self) -> str:
        try:
            text: str = self.channel.receive()[0].text
        except EOFError:
            return HOST_LOST
        return text

    def end(self, timeout: float = _LAUNCHER_TIMEOUT) -> None:
        sys.stdout.flush()  # A user's launcher may now end this process too.
        self.channel.socket.close()
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()  # A launcher's proxies then end the agents.
            self.process.wait()


_agents: weakref.WeakSet[_FirstAgent] = weakref.WeakSet()
_joined: _FirstAgent | None = None


def _disown_agents() -> None:
    """A launch stops when its owner's socket closes, so a forked child must not keep that open."""
    for agent in _agents:
        agent.channel.socket.close()


os.register_at_fork(after_in_child=_disown_agents)


def _start_agent(*inherited: int, **how: Any) -> _FirstAgent:
    ours, theirs = socket.socketpair()
    with theirs:
        argv = [*AGENT, str(theirs.fileno())]
        fds = theirs.fileno(), *inherited
        return _FirstAgent(subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=fds, **how), ours)


def join_launch() -> int | None:
    """Take this process's part in a user's `mpirun`. Only rank 0 returns, with the number of nodes."""
    global _joined
    if is_alone() or not (place := launcher_place()):
        return None
    if place.size < 2:
        raise Refused(
            "one rank is too few, since rank 0 is the host: launch one more than the nodes, as in -n 9"
        )
    if place.rank:
        os.execv(sys.executable, [*AGENT, ""])
    _joined = _start_agent(*place.pmi)
    atexit.register(_joined.end)  # The others go home even if this process ends without a `Launch`.
    return place.size - 1


def checked(settings: Settings) -> Settings:
    """Return the settings with their size filled in, or refuse them before anything has started."""
    size = settings.size
    if size is None and settings.topology == "hypercube":
        size = default_size()
    size = parse_network(settings.topology, size).size
    check_queue(settings.queue)
    check_size(Options(), size, settings.topology, settings.allocator)
    most = MOST_NODES_PER_CORE * len(os.sched_getaffinity(0))
    if size > max(most, default_size()) and not (_joined or settings.mpiexec_args):
        raise Refused(f"{size} nodes would swamp this machine: ask for {most} at most, or name more machines")
    level = os.environ.get("HCRT_LOG", "info").upper()
    if level not in logging.getLevelNamesMapping():
        raise Refused(f"HCRT_LOG is {level.lower()}: choose debug, info or warning")
    return replace(
        settings,
        dir=as_text(os.path.abspath(settings.dir)),
        size=size,
        path=tuple(as_text(os.path.abspath(folder)) for folder in (os.curdir, *sys.path)),
        umask=inheritance.umask(),
        limits=inheritance.soft_limits(),
        log_level=level,
        silence=_silence(),
    )


def _silence() -> float:
    text = os.environ.get("HCRT_SILENCE", str(Settings("").silence))
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 3600:
            return float(text)
    raise Refused(f"HCRT_SILENCE is {text}: give a number of seconds from 1 to 3600")


class Launch:
    """A run's processes, from the moment that its host is ready. They stop if this process dies."""

    def __init__(self, settings: Settings) -> None:
        settings = checked(settings)
        self.rundir = RunDirectory(settings.dir)
        assert settings.size
        launcher, ranks = ([], ()) if _joined else launch_command(settings.size, settings.mpiexec_args)
        with self.rundir.launch_log.open("ab") as log:
            self._log_start = log.tell()
            self._agent = _joined or self._start(launcher, log)
        try:
            with contextlib.suppress(ConnectionError):
                self._agent.channel.send(replace(settings, ranks=ranks))
            verdict = self._agent.verdict()
        except BaseException:
            self._end(0)
            raise
        if verdict != READY:
            error = self._failure() if verdict == HOST_LOST else Refused(verdict)
            self._end(_LAUNCHER_TIMEOUT)
            raise error

    def stop(self, reason: str) -> None:
        """Have the launch stop in good order, under whichever host it has by then."""
        with contextlib.suppress(OSError):
            self._agent.channel.send(Stop(reason))

    def wait(self, timeout: float | None) -> bool:
        """Return whether the host has ended."""
        return self._agent.has_spoken(timeout)

    def last_words(self) -> str:
        self.wait(_LAST_WORDS_TIMEOUT)  # The agent logs how the host has ended, and then says that it has.
        return last_words(self.rundir, self._log_start)

    def close(self) -> None:
        """Stop the launch and wait for it. Raises CubeLost if the host has had to give up."""
        self.stop("its client has finished")
        has_stopped = self.wait(_STOP_TIMEOUT) or self.wait(self._longest_grace())
        verdict = self._agent.verdict() if has_stopped else None
        self._end(_LAUNCHER_TIMEOUT if verdict else 0)
        if verdict not in (None, STOPPED, HOST_LOST):
            raise CubeLost(verdict)

    def _longest_grace(self) -> float:
        with contextlib.suppress(Refused):  # A temporary run directory may have gone this moment.
            return max((job.options.grace for job in load(self.rundir).running.values()), default=0)
        return _LAUNCHER_TIMEOUT

    def _start(self, launcher: list[str], log: IO[bytes]) -> _FirstAgent:
        # In a session of its own, since Ctrl-C is for the client, which decides what it means.
        how: dict[str, Any] = {
            "stdout": log,
            "stderr": log,
            "env": launcher_environment(launcher),
            "start_new_session": True,
        }
        if not launcher:
            return _start_agent(**how)
        path = self.rundir.path / _OWNER_SOCKET
        argv = [*launcher, *AGENT, str(path)]
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, self.rundir.socket_address(path.name) as address:
            listener.bind(address)
            listener.listen()
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, **how)
            try:
                deadline = time.monotonic() + _ARRIVAL_TIMEOUT
                while not _is_readable(listener, 0.05):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise self._failure()
                return _FirstAgent(process, listener.accept()[0])
            except BaseException:
                process.kill()
                process.wait()
                raise
            finally:
                path.unlink()

    def _end(self, timeout: float) -> None:
        if self._agent is not _joined:
            self._agent.end(timeout)

    def _failure(self) -> CubeLost:
        return CubeLost(f"the launch did not start{last_words(self.rundir, self._log_start)}")


def _is_readable(sock: socket.socket, timeout: float | None) -> bool:
    poll = select.poll()  # Unlike select, it takes descriptors of any number.
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(None if timeout is None else 1000 * timeout))
