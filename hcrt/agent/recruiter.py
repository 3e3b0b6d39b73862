"""Starts the launchers that bring new agents: to a machine that was lost, or to those that a resize names."""

import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf

from hcrt.errors import Refused
from hcrt.ranks.launchers import AGENT, command_for, launcher_environment
from hcrt.store.rundir import RunDirectory
from hcrt.wire.requests import Settings

log = logging.getLogger(__name__)

# In units of the silence after which a machine is given up, the time between two tries to reach one.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0


class Recruiter:
    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        self.pids: dict[int, str] = {}  # The launchers that live, each with its machine if it has only one.
        self.mpiexec_args = settings.mpiexec_args
        self._silence = settings.silence
        self._rundir = RunDirectory(settings.dir)
        self._env = env
        self._tries: dict[str, tuple[float, float, int]] = {}  # By machine: when, the next pause, the pid.

    def seek(self, machine: str) -> None:
        """Try to start an agent on a machine, unless the last try was too recent."""
        since, pause, pid = self._tries.get(machine, (-inf, _FIRST_PAUSE / 2, 0))
        if time.monotonic() - since < self._silence * (_LONGEST_PAUSE if pid in self.pids else pause):
            return
        self.end(pid)
        try:
            pid = self.launch(command_for(machine, self.mpiexec_args), machine)
        except Refused as error:
            log.warning("cannot start an agent on %s: %s", machine, error)
        self._tries[machine] = time.monotonic(), min(2 * pause, _LONGEST_PAUSE), pid

    def found(self, machine: str) -> None:
        self._tries.pop(machine, None)

    def launch(self, words: Sequence[str], machine: str = "") -> int:
        argv, flags = [*words, *AGENT, str(self._rundir.agents)], os.O_WRONLY | os.O_APPEND
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull if machine else str(self._rundir.launch_log), flags, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        env = launcher_environment(words, self._env)
        try:
            pid = os.posix_spawnp(argv[0], argv, env, file_actions=streams, setsid=True, setsigmask=())
        except OSError as error:
            raise Refused(f"cannot start {argv[0]}: {error.strerror}") from None
        self.pids[pid] = machine
        return pid

    def end(self, pid: int) -> None:
        if pid in self.pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
