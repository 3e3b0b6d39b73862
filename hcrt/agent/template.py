"""The agent's end of its template: the process that has numpy and `preload` imported, and forks workers."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from hcrt.agent.spawner import IGNORED_SIGNALS
from hcrt.wire.agent import TEMPLATE_FD, Fork, Forked, Preload, Preloaded, Reaped
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel
from hcrt.wire.loop import Loop

log = logging.getLogger(__name__)


class Template:
    """It ends itself when a file that it has imported is edited, and the next request starts another.

    Its workers then become the agent's own children.
    """

    def __init__(self, loop: Loop, env: Mapping[str, str], preload: Preload) -> None:
        self.pid = 0
        self.preloaded: Preloaded | None = None
        self.on_forked: Callable[[Forked], object] = lambda forked: None
        self.on_reaped: Callable[[Reaped], object] = lambda reaped: None
        self.on_broken: Callable[[int, str], object] = lambda tag, why: None
        self._loop = loop
        self._env = env
        self._preload = preload
        self._unanswered: dict[int, tuple[Fork, Sequence[Blob]]] = {}  # By tag.
        self._last_words = ""
        self._reaping: Reaped | None = None  # Its usage is about to follow.
        self._start(preload)

    def fork(self, request: Fork, descriptors: Sequence[Blob]) -> None:
        if self._channel.closed:
            self._start(self._preload)
        self._unanswered[request.inheritance.tag] = request, descriptors
        self._channel.send(request, descriptors)

    def catch_up(self) -> None:
        while not self._channel.closed and self._channel.serve():
            pass

    def _start(self, preload: Preload) -> None:
        ours, theirs = socket.socketpair()
        output, their_output = (Blob(fd, 0) for fd in os.pipe())  # A pipe, as a worker's streams will be.
        with theirs:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "hcrt.worker.template"],
                self._env,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, their_output.fd, 1),
                    (os.POSIX_SPAWN_DUP2, their_output.fd, 2),
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), TEMPLATE_FD),
                ],
                setpgroup=0,  # A launcher that kills the agent's group leaves it to clean up.
                setsigmask=[signal.SIGTERM, signal.SIGINT, signal.SIGHUP],
                setsigdef=IGNORED_SIGNALS,
            )
        self.preloaded, self._preloading = None, preload.modules
        self._output = output
        os.set_blocking(output.fd, False)
        self._loop.watch(output.fd, lambda: self._read_output(output))
        self._channel = LoopChannel(
            self._loop, ours, Preloaded | Forked | Reaped, self._handle, self._replace
        )
        self._channel.send(preload)

    def _read_output(self, output: Blob) -> None:
        try:
            data = os.read(output.fd, 65536)
        except BlockingIOError:
            return
        if not data:
            self._loop.unwatch(output.fd)
        elif text := data.decode(errors="replace").strip():
            log.info("the template printed: %s", text)
            self._last_words = text.splitlines()[-1]

    def _handle(self, message: Preloaded | Forked | Reaped, _: Sequence[Blob]) -> None:
        if isinstance(message, Preloaded):
            self.preloaded = message
            return
        self._unanswered.pop(message.tag, None)
        if isinstance(message, Forked):
            self.on_forked(message)
        elif message.usage is None:
            self._reaping = message
        else:
            self._reaping = None
            self.on_reaped(message)

    def _replace(self) -> None:
        self._read_output(self._output)
        if reaped := self._reaping:
            self._reaping = None
            self.on_reaped(reaped)
        requests, self._unanswered = self._unanswered, {}
        preload, why = self._preload, f"Python ended as it started. {self._last_words}".strip()
        if self.preloaded is None:
            self.preloaded = Preloaded(f"cannot preload {', '.join(self._preloading)}: {why}")
            if not self._preloading:
                for tag in requests:
                    self.on_broken(tag, why)
                return
            preload = replace(preload, modules=())  # Jobs that need them will show what is wrong.
        if not requests:
            return
        try:
            self._start(preload)
        except OSError:
            for tag in requests:
                self.on_forked(Forked(tag, 0))
        else:
            for request in requests.values():
                self.fork(*request)
