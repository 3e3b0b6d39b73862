"""One node's part of the fabric, whole and pure: frames and ticks go in, frames and deliveries come out."""

from hcrt.fabric.frames import INLINE, Ack, Bytes, LinkBeat, LinkNews, Packet, unpack
from hcrt.fabric.health import LinkHealth
from hcrt.fabric.outside import Outside
from hcrt.fabric.receiver import Receiver
from hcrt.fabric.router import Router
from hcrt.fabric.sender import Sender
from hcrt.topology.network import Network
from hcrt.wire.blob import Blob


class Endpoint:
    def __init__(self, network: Network, node: int, outside: Outside) -> None:
        self.health = LinkHealth(network, node, outside.faults_changed)
        self.router = Router(network, node, self.health, outside)
        self.sender = Sender(network, node, self.health, self.router, outside)
        self.receiver = Receiver(self.router, outside)
        self._node = node
        self._announced: dict[int, Packet] = {}  # By neighbour, the packet whose body comes next.
        self._landing: dict[int, Blob] = {}  # Held so that it is not reused while a link writes to it.

    def receive(self, neighbour: int, data: Bytes) -> None:
        match frame := unpack(data):
            case Packet(piece=piece):
                frame.path.append(self._node)
                if piece and piece.length > INLINE:
                    self._announced[neighbour] = frame
                else:
                    self._arrive(neighbour, frame, None)
            case Ack(hop=0):
                self.sender.acknowledged(frame)
            case Ack():
                self.router.send_back(frame)
            case LinkBeat():
                self.router.hear(neighbour, frame)
            case LinkNews():
                self.router.spread(self.health.learn(frame.reports), neighbour)

    def place(self, neighbour: int, size: int) -> bytearray | memoryview:
        """Return the buffer for the body that follows a neighbour's latest frame."""
        packet = self._announced.get(neighbour)
        if packet and packet.target == self._node and (place := self.receiver.place(packet)):
            self._landing[neighbour], view = place
            return view
        return bytearray(size)

    def receive_body(self, neighbour: int, body: Bytes) -> None:
        if packet := self._announced.pop(neighbour, None):
            self._arrive(neighbour, packet, body)
        self._landing.pop(neighbour, None)

    def _arrive(self, neighbour: int, packet: Packet, body: Bytes | None) -> None:
        self.router.relay(neighbour, packet, body)
        if packet.target == self._node and packet.seq:
            self.receiver.take(packet, packet.seq, body)

    def tick(self) -> None:
        self.health.age += 1
        self.router.tick(self.sender.is_obsolete)
        self.sender.tick()
        self.receiver.tick()
