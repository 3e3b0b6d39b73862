"""A node's loop: it obeys the host, serves its workers, and relays for the fabric."""

from collections.abc import Sequence

import msgspec

from hcrt.fabric.control import ControlChannel
from hcrt.fabric.fabric import Delivery, Fabric
from hcrt.fabric.links import Links
from hcrt.node.forks import ForkServer
from hcrt.node.inbox import Inbox
from hcrt.node.module import Module
from hcrt.node.outbox import Outbox
from hcrt.node.probes import inject, probe
from hcrt.node.shares import HeldShares
from hcrt.topology.faults import Faults
from hcrt.wire import system
from hcrt.wire.blob import Blob, trim_pool
from hcrt.wire.control import (
    Beat,
    Drop,
    FaultView,
    Hold,
    Inject,
    ModuleMessage,
    NodeCommand,
    NodeNews,
    Probe,
    Quit,
    Restore,
    Spawn,
    Tally,
)
from hcrt.wire.loop import Callback, Loop
from hcrt.wire.mail import ForNode, Parcels, Taken
from hcrt.wire.requests import Message
from hcrt.wire.roster import HOST, Roster
from hcrt.wire.spawning import Exited, Unfence

BEAT_PERIOD = 1.0
_BACKLOG_LIMIT = 1 << 20

_decode_header = msgspec.msgpack.Decoder(Hold | Restore | Probe | Parcels | Taken).decode


class Node:
    def __init__(self, loop: Loop, links: Links, roster: Roster, forks: ForkServer, hardware: str) -> None:
        self.loop = loop
        self.forks = forks
        self.hardware = hardware  # The path of hwloc's description of this machine, if there is one.
        self.network = roster.network
        self.address = roster.nodes[roster.rank]
        self.modules: dict[int, Module] = {}
        self.shares = HeldShares(self)
        self.inbox, self.outbox = Inbox(self), Outbox(self)
        self.fabric = Fabric(
            loop, links, roster.network, self.address, roster.ranks, self._deliver, self._on_faults
        )
        self._links = links
        self._control = ControlChannel(links, roster.nearby, NodeCommand, self._obey)
        self._quitting = False
        forks.attach(loop, self._on_exit)
        if roster.nearby(HOST):
            loop.watch(system.process_handle(roster.members[HOST].pid), self._quit)
        loop.every(BEAT_PERIOD, self._beat)

    def run(self) -> None:
        self.loop.run(until=lambda: self._quitting)

    def tell(self, event: Message, blobs: Sequence[Blob] = ()) -> None:
        self._control.send(HOST, event, blobs)

    def host_is_behind(self) -> bool:
        return self._links.backlog(HOST) > _BACKLOG_LIMIT

    def when_host_catches_up(self, callback: Callback) -> None:
        self._links.on_drained(HOST, callback)

    def _obey(self, _: int, order: Message, blobs: Sequence[Blob]) -> None:
        match order:
            case Spawn():
                self.modules[order.crew] = Module(self, order)
            case ModuleMessage():
                if module := self.modules.get(order.crew):  # It may have ended meanwhile.
                    module.obey(order, blobs)
            case Hold():
                self.shares.hold(order, blobs)
            case Drop():
                self.shares.drop(order.share)
            case NodeNews(self.address):
                self.forks.send(Unfence())
            case NodeNews(node, up=True):
                self.fabric.node_up(node)
            case NodeNews(node, for_good=for_good):
                self.outbox.lose(node)
                self.fabric.node_down(node, for_good)
            case ForNode():
                self.outbox.obey(order, blobs)
            case Probe():
                probe(self, order)
            case Inject():
                inject(self, order)
            case Tally():
                self.tell(Beat(self.fabric.take_traffic(), last=True))
            case Quit():
                self._quit()

    def _deliver(self, delivery: Delivery) -> None:
        match header := _decode_header(delivery.header):
            case Hold():
                self.shares.arrived(header.share, Blob.of(delivery.body))
            case Parcels():
                self.inbox.arrive(header, delivery)
            case Taken():
                self.outbox.taken(header)
            case Restore():
                self._obey(HOST, header, [Blob.of(delivery.body)])

    def _on_exit(self, exited: Exited) -> None:
        self.modules.pop(exited.crew).exited(exited.code)

    def _on_faults(self, faults: Faults) -> None:
        self.tell(FaultView(sorted(faults.nodes), sorted(faults.links)))

    def _beat(self) -> None:
        if not self._links.backlog(HOST):  # A host that is not reading needs no more of them.
            self._control.send(HOST, Beat(self.fabric.take_traffic()), wake=False)
        trim_pool()

    def _quit(self) -> None:
        self._quitting = True
