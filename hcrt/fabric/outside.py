"""What the delivery code asks of the world around it, and what it hands back.

That code has no MPI, clock or randomness. Time reaches it as ticks, which a node counts only while it runs.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from hcrt.fabric.frames import Bytes
from hcrt.wire.blob import Blob

TICK_SECONDS = 0.5


class Delivery(NamedTuple):
    source: int
    header: bytes
    body: bytes | Blob
    path: list[int]


class Receipt(NamedTuple):
    paths: list[list[int]]  # As stamped by the nodes on the way, the first to arrive first.
    seconds: float  # Until the first acknowledgement.


class Coverage(NamedTuple):
    reached: frozenset[int]  # The members that acknowledged a broadcast.
    steps: int  # The most hops that it took to one of them.
    seconds: float  # Until the last of them acknowledged.


class Outside(Protocol):
    def transmit(self, neighbour: int, frame: bytes, body: Bytes | None, urgent: bool) -> None:
        """Send over a link that keeps the order, but may lose or damage a frame with its body."""

    def allocate(self, size: int, then: Callable[[Blob | None], None]) -> None:
        """Call back later with a blob, or with None if there is no room."""

    def deliver(self, delivery: Delivery) -> None: ...

    def faults_changed(self) -> None: ...

    def now(self) -> float:
        """Return seconds. They are reported, and decide nothing."""
