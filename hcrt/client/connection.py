"""A client's connection to the host of a run."""

import os
import socket
import sys
from typing import Any

from hcrt.client.options import as_text
from hcrt.errors import CubeLost, Refused
from hcrt.store.rundir import RunDirectory
from hcrt.wire.channel import Channel
from hcrt.wire.environment import own_environment
from hcrt.wire.requests import Answer, Farewell, Refusal, Request, Submitter

LOST = "the launch has ended"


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
    return Submitter(as_text(os.getcwd()), path, own_environment())


class Connection:
    """Asks one thing at a time."""

    def __init__(self, rundir: RunDirectory) -> None:
        self._channel = open_channel(rundir)

    def ask(self, request: Request) -> Any:
        try:
            self._channel.send(request)
            answer, _ = self._channel.receive()
        except (EOFError, OSError):
            raise CubeLost(LOST) from None
        if isinstance(answer, Farewell):
            raise CubeLost(answer.reason)
        if isinstance(answer, Refusal):
            raise Refused(answer.message)
        return answer.value

    def close(self) -> None:
        self._channel.socket.close()
