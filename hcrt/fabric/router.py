"""Forwarding from hop to hop, in bounded memory and without deadlock.

Each direction of a link has numbered *lanes*, and each lane a window: the sender stops when the receiver
holds that much of what came by it. A packet starts in lane 0, and moves one lane up whenever its path turns
from rising Gray positions to falling ones or back. So a packet waits either for a higher lane, or for the
same lane further along in the same direction. Neither can lead round in a circle, whatever the routes, and
a target always takes what arrives. SDF routes never turn, and need only lane 0.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from hcrt.errors import Unreachable
from hcrt.fabric.frames import CHUNK, Ack, Bytes, Frame, LinkBeat, LinkNews, LinkReport, Packet, pack
from hcrt.fabric.health import LinkHealth
from hcrt.fabric.outside import Outside
from hcrt.topology.kini import kini_step
from hcrt.topology.network import Network
from hcrt.topology.subcube import position

LANE_WINDOW = 4 * CHUNK
SILENT_TICKS = 4  # Soon, because a false suspicion costs only a detour.
# Across machines the host needs a few seconds to miss a node. It then tells everyone at far less cost than
# a flood of reports, so those wait for longer, and are left for the links that fail between live nodes.
SPANNING_REPORT_TICKS = 10


class _Waiting(NamedTuple):
    packet: Packet
    body: Bytes | None
    came_by: "_Lane | None"  # None at the source.


class _Lane:
    """One lane of a link, in both directions. The counts are total costs."""

    def __init__(self, port: "_Port") -> None:
        self.port = port
        self.queue: deque[_Waiting] = deque()
        self.sent = 0
        self.repaid = 0  # How much of `sent` the neighbour no longer holds.
        self.seen = 0  # What the neighbour has sent, whether it arrived or not.
        self.held = 0  # What came by this lane and waits here for another.
        self.freed = 0  # What the neighbour was last told of `seen - held`.


class _Port(dict[int, _Lane]):
    """The lanes to one neighbour, made as they are needed."""

    def __init__(self, node: int, neighbour: int) -> None:
        self.neighbour = neighbour
        self.rises = position(neighbour) > position(node)
        self.silence = 0
        self.digest = 0

    def __missing__(self, number: int) -> _Lane:
        lane = self[number] = _Lane(self)
        return lane


class Router:
    def __init__(self, network: Network, node: int, health: LinkHealth, outside: Outside) -> None:
        self.report_ticks = SILENT_TICKS
        self._network = network
        self._node = node
        self._health = health
        self._transmit = outside.transmit
        self._ports = {neighbour: _Port(node, neighbour) for neighbour in network.neighbours(node)}

    @property
    def relaying(self) -> int:
        """The cost of the other nodes' packets that wait here."""
        return sum(lane.held for port in self._ports.values() for lane in port.values())

    def is_healthy(self, neighbour: int) -> bool:
        return self._ports[neighbour].silence < SILENT_TICKS and neighbour not in self._health.declared_down

    def launch(self, packet: Packet, body: Bytes | None) -> None:
        """Send a packet of this node's own."""
        self._pass_on(packet, body, None)

    def relay(self, neighbour: int, packet: Packet, body: Bytes | None) -> None:
        """Account for a packet that has arrived, and send on whatever goes further."""
        lane = self._ports[neighbour][packet.lane]
        lane.seen = packet.mark
        self._pass_on(packet, body, lane)
        self._repay(lane)

    def send_back(self, ack: Ack) -> None:
        """Acknowledgements need no window: there is at most one for each packet, and they never wait."""
        ack.hop -= 1
        self._tell(ack.path[ack.hop], ack)

    def _pass_on(self, packet: Packet, body: Bytes | None, came_by: _Lane | None) -> None:
        if packet.target != self._node:
            self._forward(packet, body, came_by)
            return
        for branch in packet.branches or ():
            copy = replace(packet, target=branch.node, seq=branch.seq, branches=branch.branches)
            self._forward(copy, body, came_by)

    def _forward(self, packet: Packet, body: Bytes | None, came_by: _Lane | None) -> None:
        neighbour = self._next_hop(packet)
        if neighbour is None or not self.is_healthy(neighbour):
            return  # The source will find it missing.
        port = self._ports[neighbour]
        if came_by:
            came_by.held += packet.cost
            packet.lane += port.rises == came_by.port.rises
        lane = port[packet.lane]
        lane.queue.append(_Waiting(packet, body, came_by))
        self._drain(lane)

    def _next_hop(self, packet: Packet) -> int | None:
        if packet.route:
            return packet.route[len(packet.path)]
        if packet.walk is None:
            return self._network.next_hop(self._node, packet.target)
        try:
            packet.walk = kini_step(self._network, packet.walk, packet.target, self.is_healthy)
        except Unreachable:
            return None
        return packet.walk.trail[-1]

    def _drain(self, lane: _Lane) -> None:
        while lane.queue and lane.sent - lane.repaid < LANE_WINDOW:
            packet, body, _ = waiting = lane.queue.popleft()
            lane.sent = packet.mark = lane.sent + packet.cost
            self._transmit(lane.port.neighbour, pack(packet), body, True)
            self._release(waiting)

    def _release(self, waiting: _Waiting) -> None:
        if lane := waiting.came_by:
            lane.held -= waiting.packet.cost
            self._repay(lane)

    def _repay(self, lane: _Lane) -> None:
        if lane.seen - lane.held - lane.freed >= LANE_WINDOW // 2:
            self._beat(lane.port, urgent=True)

    def _beat(self, port: _Port, urgent: bool) -> None:
        for lane in port.values():
            lane.freed = max(lane.freed, lane.seen - lane.held)
        sent = {number: lane.sent for number, lane in port.items()}
        freed = {number: lane.freed for number, lane in port.items()}
        self._tell(port.neighbour, LinkBeat(sent, freed, self._health.digest), urgent)

    def _tell(self, neighbour: int, frame: Frame, urgent: bool = True) -> None:
        if neighbour not in self._health.declared_down:
            self._transmit(neighbour, pack(frame), None, urgent)

    def hear(self, neighbour: int, beat: LinkBeat) -> None:
        port = self._ports[neighbour]
        was_silent = port.silence >= SILENT_TICKS
        port.silence, port.digest = 0, beat.digest
        for number, sent in beat.sent.items():
            lane = port[number]
            lane.seen, lane.repaid = sent, beat.freed[number]
            self._drain(lane)
            self._repay(lane)
        if was_silent:
            self._report()

    def spread(self, news: dict[int, LinkReport], told_by: int | None = None) -> None:
        if news:
            for neighbour in self._ports:
                if neighbour != told_by and self.is_healthy(neighbour):
                    self._tell(neighbour, LinkNews(news))

    def _report(self) -> None:
        silent = frozenset(node for node, port in self._ports.items() if port.silence >= self.report_ticks)
        self.spread(self._health.report(silent))

    def tick(self, is_obsolete: Callable[[Packet], bool]) -> None:
        """Beat, look for silent neighbours, and drop what waits for them or is no longer of use."""
        for neighbour, port in self._ports.items():
            port.silence += neighbour not in self._health.declared_down  # Its silence would be no news.
            healthy = self.is_healthy(neighbour)
            for lane in port.values():
                queue, lane.queue = lane.queue, deque()
                for waiting in queue:
                    if healthy and (waiting.came_by or not is_obsolete(waiting.packet)):
                        lane.queue.append(waiting)
                    else:
                        self._release(waiting)
            self._beat(port, urgent=False)
            if healthy and port.digest != self._health.digest:  # One of the two has missed some news.
                self._tell(neighbour, LinkNews(self._health.reports))
        self._report()
