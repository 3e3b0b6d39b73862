"""A node's end of its fork server, and what the two say to each other."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence

from hcrt.errors import Refused
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel, LoopChannel
from hcrt.wire.environment import own_environment, with_job_defaults
from hcrt.wire.loop import Loop
from hcrt.wire.spawning import FENCE, SERVER_FD, Exited, Fork, Preload, Preloaded, Signal, Unfence


class ForkServer:
    """Make it before MPI_Init, and before the node changes its own environment or limits."""

    def __init__(self) -> None:
        self.environment = own_environment()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "hcrt.node", str(SERVER_FD)],
                with_job_defaults(self.environment),
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), SERVER_FD)],
                setsigmask=[signal.SIGTERM, FENCE],  # Until it has its handlers.
            )

    def preload(self, modules: Sequence[str], path: Sequence[str]) -> None:
        """Have it import what workers need now rather than for the first of them."""
        channel = Channel(self._socket, Preloaded)
        channel.send(Preload(tuple(modules), tuple(path)))
        if modules and (error := channel.receive()[0].error):
            raise Refused(error)

    def attach(self, loop: Loop, on_exit: Callable[[Exited], None]) -> None:
        self._channel = LoopChannel(loop, self._socket, Exited, lambda exited, _: on_exit(exited), self._lost)

    def send(self, message: Fork | Signal | Unfence, descriptors: Sequence[int] = ()) -> None:
        """The descriptors are closed once they are sent."""
        self._channel.send(message, [Blob(fd, 0) for fd in descriptors])

    def close(self) -> None:
        """End every worker that is left, and the server."""
        self._socket.close()
        os.waitpid(self.pid, 0)

    def _lost(self) -> None:
        raise SystemExit("hcrt: a node has lost its fork server")
