"""A client's connection to the host of a run."""

import contextlib
import os
import re
import socket
import sys
import time
from typing import Any

from hcrt.client.options import as_text
from hcrt.errors import CubeLost, Refused
from hcrt.store.rundir import RunDirectory
from hcrt.wire import inheritance
from hcrt.wire.channel import Channel
from hcrt.wire.environment import own_environment
from hcrt.wire.requests import Answer, Farewell, IsStopping, Refusal, Request, Submit, Submitter

LOST = "the launch has ended"
_SILENT_SECONDS = 2.0  # A host that holds a run for longer, and does not answer, is on another machine.
_TAIL = 1 << 16
_SURROGATE = re.compile("[\ud800-\udfff]")
# hcrt's routine lines, and the calls with which Hydra follows each cause.
_NOISE = re.compile(" (INFO|DEBUG) hcrt|callback returned error status|error waiting for (event|completion)")


def open_channel(rundir: RunDirectory) -> Channel:
    sock = socket.socket(socket.AF_UNIX)
    try:
        with rundir.socket_address() as address:
            sock.connect(address)
    except OSError as error:
        sock.close()
        if isinstance(error, PermissionError):
            raise Refused(f"{rundir.path} is another user's run: only its owner may use it") from None
        if rundir.is_live():
            raise CubeLost(f"the host of {rundir.path} is on another machine, or not ready yet") from None
        raise CubeLost(f"no cube is live in {rundir.path}: start one with `hcrt start`") from None
    return Channel(sock, Answer)


def submitter() -> Submitter:
    """Return what a job inherits from this process."""
    path = tuple(as_text(os.path.abspath(entry)) for entry in sys.path)
    env = own_environment()
    raw = [name for name, value in env.items() if _SURROGATE.search(name + value)]
    raw_env = tuple(os.fsencode(f"{name}={env.pop(name)}") for name in raw)
    return Submitter(as_text(os.getcwd()), path, env, raw_env, inheritance.umask(), inheritance.soft_limits())


def own_job(rundir: RunDirectory) -> int:
    """Return the id of the job of this run that this process is part of, or 0."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        if rundir.path.samefile(os.environ["HCRT_CUBE"]):
            return int(os.environ["HCRT_JOB"])
    return 0


def last_words(rundir: RunDirectory, start: int = 0) -> str:
    """Return the end of the launch's log, to follow a message. The file may be empty, or about to go."""
    text = ""
    with contextlib.suppress(OSError), rundir.launch_log.open("rb") as log:
        log.seek(max(start, log.seek(0, os.SEEK_END) - _TAIL))
        text = log.read().decode(errors="replace")
    lines = [line for line in dict.fromkeys(text.splitlines()) if line and not _NOISE.search(line)]
    if "Launch proxy failed" in text:
        lines.append("A machine does not answer: leave it out, or check that ssh reaches it unasked.")
    return "".join([":" if lines else "", *(f"\n  {line}" for line in lines[-12:])])


class Connection:
    """Asks one thing at a time."""

    def __init__(self, rundir: RunDirectory) -> None:
        self._rundir = rundir
        self._channel = open_channel(rundir)

    def ask(self, request: Request) -> Any:
        """If the host is lost meanwhile, the next is asked, unless that might queue a job twice."""
        while (answer := self._try(request)) is None:
            self.close()
            try:
                self._channel = open_channel(self._rundir)
            except CubeLost:
                raise CubeLost(LOST) from None
            if isinstance(request, Submit):
                raise CubeLost(
                    "the host was lost before it answered: `hcrt jobs` shows whether it took the job"
                )
        if isinstance(answer, Farewell):
            raise CubeLost(answer.reason)
        if isinstance(answer, Refusal):
            raise Refused(answer.message)
        return answer.value

    def close(self) -> None:
        self._channel.socket.close()

    def _try(self, request: Request) -> Any:
        with contextlib.suppress(ConnectionError):  # A farewell may still be there to read.
            self._channel.send(request)
        with contextlib.suppress(EOFError):
            return self._channel.receive()[0]
        return None


def await_stopping_host(rundir: RunDirectory) -> None:
    """Wait while the run's launch is stopping, as it is for a while after its driver has been killed."""
    heard_at = time.monotonic()
    while rundir.is_live() and time.monotonic() - heard_at < _SILENT_SECONDS:
        with contextlib.suppress(CubeLost), contextlib.closing(Connection(rundir)) as host:
            if not host.ask(IsStopping()):
                return
            heard_at = time.monotonic()
        time.sleep(0.02)
