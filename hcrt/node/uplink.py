"""What each part of a node needs of it: its loop, its fabric, and its ways to the host and to its workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hcrt.fabric.control import ControlChannel
from hcrt.fabric.fabric import Fabric
from hcrt.fabric.links import Links
from hcrt.node.transcriber import Transcriber
from hcrt.topology.network import Network
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel
from hcrt.wire.control import ModuleMessage
from hcrt.wire.loop import Callback, Loop
from hcrt.wire.requests import Message
from hcrt.wire.roster import HOST

_BACKLOG_LIMIT = 1 << 20


class WorkerEnd(NamedTuple):
    rank: int
    channel: LoopChannel
    page: memoryview


@dataclass
class Uplink:
    loop: Loop
    links: Links
    control: ControlChannel
    fabric: Fabric
    network: Network
    address: int
    transcriber: Transcriber
    workers: dict[int, WorkerEnd] = field(default_factory=dict)  # Those of hcrt's own, by crew.

    def tell(self, event: Message, blobs: Sequence[Blob] = ()) -> None:
        if isinstance(event, ModuleMessage):
            self.transcriber.event(event.crew, event, blobs)
        self.control.send(HOST, event, blobs)

    def host_is_behind(self) -> bool:
        return self.links.backlog(HOST) > _BACKLOG_LIMIT

    def when_host_catches_up(self, callback: Callback) -> None:
        self.links.on_drained(HOST, callback)
