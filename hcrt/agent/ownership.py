"""What the first agent holds for all of a launch's hosts in turn: the run's lock, and the clients' socket."""

import contextlib
import os
import socket

from hcrt.errors import Refused
from hcrt.store.rundir import RunDirectory
from hcrt.wire.channel import Channel


class Ownership:
    """So a run stays live between two hosts, and a client that connects meanwhile is served by the next."""

    def __init__(self, rundir: RunDirectory, owner: Channel) -> None:
        self.owner = owner
        self.lock = rundir.lock()
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._rundir = rundir
        try:
            self._unlink()  # A killed launch's.
            with rundir.socket_address() as address:
                self.listener.bind(address)
        except OSError as error:
            os.close(self.lock)
            raise Refused(f"cannot make a socket in {rundir.path}: {error.strerror}") from None
        self.listener.listen(socket.SOMAXCONN)

    def let_go(self) -> None:
        """For the process that has forked the agent."""
        self.owner.close()
        self.listener.close()
        os.close(self.lock)

    def close(self) -> None:
        self._unlink()
        self.listener.close()
        os.close(self.lock)

    def _unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._rundir.socket_address() as address:
            os.unlink(address)
