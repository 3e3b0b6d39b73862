"""The host's part in `hcrt.net`: it finds receivers, ends hopeless waits, and keeps undelivered messages."""

from collections.abc import Callable, Sequence

from hcrt.fabric.control import ToNode
from hcrt.host.directory import Directory
from hcrt.host.lifecycle.core import Blamed
from hcrt.host.lifecycle.machine import LifeCycle
from hcrt.host.stalls import Stalls
from hcrt.host.undelivered import UndeliveredMessages
from hcrt.schedule.state import RunState
from hcrt.store.rundir import RunDirectory
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Loop
from hcrt.wire.mail import ForHost, Locate, Lookup, Stalled, Undelivered


class MessageRouter:
    def __init__(
        self,
        loop: Loop,
        rundir: RunDirectory,
        run_state: RunState,
        life: LifeCycle,
        send: ToNode,
        blame: Callable[[Blamed], None],
    ) -> None:
        self._send = send
        self._directory = Directory(run_state.jobs, life.run_of)
        self._stalls = Stalls(loop, run_state, life.runs, send)
        self._undelivered = UndeliveredMessages(
            loop, rundir.undelivered, run_state, self._directory, send, blame
        )
        self.keep = self._undelivered.keep
        self.close = self._undelivered.discard_ended

    def handle(self, node: int, event: ForHost, blobs: Sequence[Blob]) -> None:
        match event:
            case Locate():
                self._send(node, self._directory.locate(event.to))
            case Lookup():
                self._send(node, self._directory.look_up(event))
            case Stalled():
                self._stalls.handle(node, event)
            case Undelivered():
                self._undelivered.keep(node, event, blobs)
