"""A node's loop: it carries out the host's commands, serves its workers, and relays for the fabric."""

import gc
import socket
from collections.abc import Sequence
from typing import Any

import msgspec

from hcrt.fabric.control import ControlChannel
from hcrt.fabric.fabric import Delivery, Fabric
from hcrt.fabric.links import Links
from hcrt.node.inbox import Inbox
from hcrt.node.lease import Lease
from hcrt.node.modules import Modules
from hcrt.node.outbox import Outbox
from hcrt.node.probes import inject, probe
from hcrt.node.records import RecordHeader, Records
from hcrt.node.shares import ShareFetcher
from hcrt.node.transcriber import Transcriber
from hcrt.node.uplink import Uplink
from hcrt.topology.faults import Faults
from hcrt.wire.agent import (
    Attached,
    Broken,
    Exited,
    Generation,
    Keep,
    Leave,
    Rejoin,
    Released,
    Remark,
    Suspend,
)
from hcrt.wire.blob import Blob, trim_pool
from hcrt.wire.channel import LoopChannel
from hcrt.wire.control import (
    BarrierIn,
    Beat,
    Crowded,
    Drop,
    Failed,
    FaultView,
    Hold,
    Inject,
    Joined,
    ModuleMessage,
    NodeCommand,
    NodeNews,
    Preview,
    Probe,
    Quit,
    Restore,
    Settled,
    Tally,
    Usage,
)
from hcrt.wire.loop import Loop
from hcrt.wire.mail import Envelopes, ForNode, Taken
from hcrt.wire.requests import Message
from hcrt.wire.roster import HOST, Roster
from hcrt.wire.transcript import Transcript

_FromAgent = (
    Leave | Attached | Released | Remark | Exited | Joined | BarrierIn | Failed | Usage | Crowded | Keep
)
_decode_header = msgspec.msgpack.Decoder(
    Hold | Preview | Restore | RecordHeader | Probe | Envelopes | Taken
).decode


class Node:
    def __init__(
        self,
        loop: Loop,
        links: Links,
        roster: Roster,
        agent: socket.socket,
        generation: Generation,
        beat_period: float,
        transcripts: list[Transcript],
        records: dict[tuple[int, int, int], bytes],
    ) -> None:
        """The transcripts and records are those that the node's predecessor has left."""
        network, address = roster.network, roster.nodes[roster.rank]
        self._fabric = Fabric(loop, links, network, address, roster.ranks, self._deliver, self._on_faults)
        control = ControlChannel(links, roster.nearby, NodeCommand, self._handle_host)
        transcriber = Transcriber(roster.places)
        transcriber.earlier = [transcript for transcript in transcripts if not transcript.move]
        self._uplink = uplink = Uplink(loop, links, control, self._fabric, network, address, transcriber)
        self._agent = LoopChannel(loop, agent, _FromAgent, self._handle_agent, self._on_agent_lost)
        self._shares = ShareFetcher(uplink, self._agent)
        self._inbox, self._outbox = Inbox(uplink), Outbox(uplink, generation.first_id)
        self._modules = Modules(
            uplink, self._agent, self._inbox, self._outbox, self._shares, Records(uplink, records)
        )
        self._generation = generation
        self._is_leaving = False
        self._view = FaultView([])
        self._quitting = False
        loop.every(beat_period, self._beat)
        if not roster.nearby(HOST):
            Lease(
                loop,
                beat_period,
                links,
                lambda held: self._agent.send(Suspend(held)),
                self.break_off if generation.can_end else None,
            )

    def run(self) -> None:
        gc.freeze()
        self._uplink.loop.run(until=lambda: self._quitting or (self._is_leaving and not self._modules))
        if self._is_leaving:
            self._agent.send(self._modules.records.pack())
            self._uplink.loop.run(until=lambda: self._agent.has_sent(self._agent.queued))

    def break_off(self) -> None:
        """MPI is of no more use. Have the agents form a new world, in which the workers go on."""
        self._agent.send(Broken())
        self._leave()

    def _leave(self) -> None:
        self._uplink.links.mute()
        if not self._is_leaving:
            self._is_leaving = True
            self._modules.detach_all(-self._generation.first_id)  # No host numbers a move like that.

    def _handle_host(self, _: int, command: Message, blobs: Sequence[Blob]) -> None:
        match command:
            case ModuleMessage():
                self._uplink.transcriber.command(command)
                self._modules.handle_host(command, blobs)
            case Settled():
                self._uplink.transcriber.settle(command)
            case Drop():
                self._agent.send(command)
            case Hold():
                self._shares.hold(command, blobs[0])
            case NodeNews():
                self._hear_news(command)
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

    def _hear_news(self, news: NodeNews) -> None:
        others = [node for node in news.nodes if node != self._uplink.address]
        if not news.up:
            self._outbox.lose(set(others))
        elif others != news.nodes:  # This marks the end of the commands from before it was given up.
            self._agent.send(Rejoin())
        for node in others:
            if news.up:
                self._fabric.node_up(node)
            else:
                self._fabric.node_down(node, news.for_good)

    def _handle_agent(self, event: Any, blobs: Sequence[Blob]) -> None:
        match event:
            case Leave():
                while self._uplink.loop.poller() == 0:  # The host's last commands.
                    pass
                self._leave()
            case Keep():
                self._shares.fetched(event.share, blobs)
            case Joined() | BarrierIn() | Usage() | Crowded():
                self._uplink.tell(event)
            case _:
                self._modules.handle_agent(event, blobs)

    def _deliver(self, delivery: Delivery) -> None:
        match header := _decode_header(delivery.header):
            case Hold() | Preview() | Restore():
                self._handle_host(HOST, header, [Blob.of(delivery.body)])
            case RecordHeader():
                self._modules.records.arrive(header, delivery.body)
            case Envelopes():
                self._inbox.arrive(header, delivery)
            case Taken():
                self._outbox.taken(header)

    def _on_faults(self, faults: Faults) -> None:
        """Only a link's own ends tell the host of it, so that a fault costs a few messages."""
        own, network = self._uplink.address, self._uplink.network
        view = FaultView([other for other in network.neighbours(own) if not faults.allow(own, other)])
        if view != self._view:
            self._view = view
            self._uplink.tell(view)

    def _beat(self) -> None:
        if not self._uplink.links.backlog(HOST):  # A host that is not reading needs no more of them.
            self._uplink.control.send(HOST, Beat(self._fabric.take_traffic()), wake=False)
        trim_pool()

    def _on_agent_lost(self) -> None:
        self._modules.kill_remnants()
        self._quitting = True
