"""An endpoint on real links and a real clock, and the place where faults are injected."""

import time
from collections import Counter
from collections.abc import Callable, Mapping

from hcrt.fabric.endpoint import Endpoint
from hcrt.fabric.frames import Bytes, damage
from hcrt.fabric.links import Links
from hcrt.fabric.outside import TICK_SECONDS, Delivery
from hcrt.fabric.router import SPANNING_REPORT_TICKS
from hcrt.topology.faults import Faults
from hcrt.topology.network import Network
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Loop
from hcrt.wire.threads import in_thread

_FRAMES, _BODIES = 1, 2


class Wiring:
    def __init__(
        self,
        loop: Loop,
        links: Links,
        network: Network,
        node: int,
        ranks: Mapping[int, int],
        deliver: Callable[[Delivery], object],
        on_faults: Callable[[Faults], object],
    ) -> None:
        self.ranks = {neighbour: ranks[neighbour] for neighbour in network.neighbours(node)}
        self.injected: dict[int, bool] = {}  # By neighbour: whether frames are damaged rather than dropped.
        self.traffic: Counter[int] = Counter()
        self._neighbours = {rank: neighbour for neighbour, rank in self.ranks.items()}
        self._loop = loop
        self._links = links
        self._deliver = deliver
        self._on_faults = on_faults
        self._told = Faults()
        self.endpoint = Endpoint(network, node, self)
        if links.spans_machines:
            self.endpoint.router.report_ticks = SPANNING_REPORT_TICKS
        links.listen(_FRAMES, self._receive)
        links.listen(_BODIES, self._receive_body, self._place)
        loop.every(TICK_SECONDS, self.endpoint.tick)

    def _receive(self, rank: int, frame: Bytes) -> None:
        neighbour = self._neighbours[rank]
        if self.injected.get(neighbour, True):
            self.endpoint.receive(neighbour, frame)

    def _place(self, rank: int, size: int) -> bytearray | memoryview:
        return self.endpoint.place(self._neighbours[rank], size)

    def _receive_body(self, rank: int, body: Bytes) -> None:
        self.endpoint.receive_body(self._neighbours[rank], body)

    def transmit(self, neighbour: int, frame: bytes, body: Bytes | None, urgent: bool) -> None:
        if neighbour in self.injected:
            if not self.injected[neighbour]:
                return
            frame, body = damage(frame, body)
        rank = self.ranks[neighbour]
        self._links.send(rank, _FRAMES, frame, wake=urgent)
        if body:
            self._links.send(rank, _BODIES, body)
        if urgent:
            self.traffic[neighbour] += len(frame) + len(body or b"")

    def allocate(self, size: int, then: Callable[[Blob | None], None]) -> None:
        in_thread(self._loop, lambda: Blob.allocate(size), then)  # Fresh gigabytes take seconds.

    def deliver(self, delivery: Delivery) -> None:
        self._deliver(delivery)

    def faults_changed(self) -> None:
        self._loop.after(0, self._tell_faults)

    def _tell_faults(self) -> None:
        if self._told != (faults := self.endpoint.health.faults):
            self._told = faults
            self._on_faults(faults)

    def now(self) -> float:
        return time.monotonic()
