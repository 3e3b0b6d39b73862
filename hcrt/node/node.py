"""A node's loop: it carries out the host's commands, serves its workers, and relays for the fabric."""

import gc
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from hcrt.fabric.control import ControlChannel
from hcrt.fabric.fabric import Delivery, Fabric
from hcrt.fabric.links import Links
from hcrt.node.inbox import Inbox
from hcrt.node.lease import Lease
from hcrt.node.module import Module, OwnModule, failure_of
from hcrt.node.outbox import Outbox
from hcrt.node.probes import inject, probe
from hcrt.node.shares import ShareFetcher
from hcrt.node.uplink import Uplink
from hcrt.topology.faults import Faults
from hcrt.wire import descendants, system
from hcrt.wire.agent import Attached, Exited, Keep, Rejoin, Remark, Signal
from hcrt.wire.blob import Blob, trim_pool
from hcrt.wire.channel import LoopChannel
from hcrt.wire.control import (
    BarrierIn,
    BarrierOut,
    Beat,
    Crowded,
    Drop,
    Failed,
    FaultView,
    Gone,
    Hold,
    Inject,
    Joined,
    ModuleMessage,
    NodeCommand,
    NodeNews,
    Probe,
    Quit,
    Restore,
    Spawn,
    Tally,
    Terminate,
)
from hcrt.wire.loop import Loop
from hcrt.wire.mail import ForNode, Parcels, Taken
from hcrt.wire.requests import Message
from hcrt.wire.roster import HOST, Roster

BEAT_PERIOD = 1.0

_FromAgent = Attached | Remark | Exited | Joined | BarrierIn | Failed | Crowded | Keep
_decode_header = msgspec.msgpack.Decoder(Hold | Restore | Probe | Parcels | Taken).decode


class _Awaited(NamedTuple):
    """A worker that the agent has yet to start, and the commands that have come for it meanwhile."""

    rank: int
    commands: list[tuple[ModuleMessage, Sequence[Blob]]]


class Node:
    def __init__(self, loop: Loop, links: Links, roster: Roster, agent: socket.socket) -> None:
        network, address = roster.network, roster.nodes[roster.rank]
        self._fabric = Fabric(loop, links, network, address, roster.ranks, self._deliver, self._on_faults)
        control = ControlChannel(links, roster.nearby, NodeCommand, self._handle_host)
        self._uplink = uplink = Uplink(loop, links, control, self._fabric, network, address)
        self._agent = LoopChannel(loop, agent, _FromAgent, self._handle_agent, self._on_agent_lost)
        self._shares = ShareFetcher(uplink, self._agent)
        self._inbox, self._outbox = Inbox(uplink), Outbox(uplink)
        self._awaited: dict[int, _Awaited] = {}  # By crew, as below.
        self._modules: dict[int, Module] = {}
        self._quitting = False
        loop.every(BEAT_PERIOD, self._beat)
        if not roster.nearby(HOST):
            Lease(loop, links, self._signal_workers)

    def run(self) -> None:
        gc.freeze()
        self._uplink.loop.run(until=lambda: self._quitting)

    def _handle_host(self, _: int, command: Message, blobs: Sequence[Blob]) -> None:
        match command:
            case Spawn():
                self._awaited[command.crew] = _Awaited(command.rank, [])
                self._agent.send(command)
            case BarrierOut() | Drop():
                self._agent.send(command)
            case ModuleMessage():
                if module := self._modules.get(command.crew):
                    module.handle(command, blobs)
                elif awaited := self._awaited.get(command.crew):
                    awaited.commands.append((command, blobs))
                if isinstance(command, Terminate):
                    self._agent.send(command)
            case Hold():
                self._shares.hold(command, blobs[0])
            case NodeNews(self._uplink.address):
                self._agent.send(Rejoin())
            case NodeNews(node, up=True):
                self._fabric.node_up(node)
            case NodeNews(node, for_good=for_good):
                self._outbox.lose(node)
                self._fabric.node_down(node, for_good)
            case ForNode():
                self._outbox.handle(command, blobs)
            case Probe():
                probe(self._uplink, command)
            case Inject():
                inject(self._uplink, command)
            case Tally():
                self._uplink.tell(Beat(self._fabric.take_traffic(), last=True))
            case Quit():
                self._quitting = True

    def _handle_agent(self, event: Any, blobs: Sequence[Blob]) -> None:
        match event:
            case Attached():
                self._attach(event, blobs)
            case Exited() if self._awaited.pop(event.crew, None):
                failure = (
                    Failed(0, 0, f"could not start: {event.error}", event.code)
                    if event.error
                    else failure_of(event.code)
                )
                failure.crew = event.crew
                self._uplink.tell(failure)
                self._uplink.tell(Gone(event.crew, False))
            case Exited():
                self._modules.pop(event.crew).handle_agent(event)
            case Keep():
                self._shares.fetched(event.share, blobs)
            case Remark() | Failed() if module := self._modules.get(event.crew):
                module.handle_agent(event)
            case Joined() | BarrierIn() | Crowded():
                self._uplink.tell(event)

    def _attach(self, attached: Attached, ends: Sequence[Blob]) -> None:
        rank, commands = self._awaited.pop(attached.crew)
        module = self._modules[attached.crew] = (
            OwnModule(self._uplink, rank, attached, ends, self._inbox, self._outbox, self._shares)
            if ends[2:]
            else Module(self._uplink, rank, attached, ends)
        )
        for command in commands:
            module.handle(*command)

    def _deliver(self, delivery: Delivery) -> None:
        match header := _decode_header(delivery.header):
            case Hold() | Restore():
                self._handle_host(HOST, header, [Blob.of(delivery.body)])
            case Parcels():
                self._inbox.arrive(header, delivery)
            case Taken():
                self._outbox.taken(header)

    def _on_faults(self, faults: Faults) -> None:
        self._uplink.tell(FaultView(sorted(faults.nodes), sorted(faults.links)))

    def _beat(self) -> None:
        if not self._uplink.links.backlog(HOST):  # A host that is not reading needs no more of them.
            self._uplink.control.send(HOST, Beat(self._fabric.take_traffic()), wake=False)
        trim_pool()

    def _signal_workers(self, number: int) -> None:
        for crew in self._modules:
            self._agent.send(Signal(crew, number))

    def _on_agent_lost(self) -> None:
        """The kernel kills each worker's process group. What has left that group is ended here."""
        for module in self._modules.values():
            descendants.kill(pids := descendants.tagged(module.attached.tag))
            system.unlink_mpi_memory(module.attached.world, [module.attached.pid, *pids])
        self._quitting = True
