"""Large payloads that nodes hold for their workers. Each goes to one node, and from there over the fabric."""

import itertools
import resource
from collections.abc import Callable, Sequence

from hcrt.errors import Refused
from hcrt.fabric.control import ToNode
from hcrt.wire.blob import Blob
from hcrt.wire.control import Drop, Hold
from hcrt.wire.roster import Roster


class Shares:
    def __init__(self, roster: Roster, send: ToNode, is_up: Callable[[int], bool]) -> None:
        self._roster = roster
        self._send = send
        self._is_up = is_up
        self._ids = itertools.count(1)
        self._held: dict[int, tuple[Blob, tuple[int, ...]]] = {}

    def publish(self, blob: Blob) -> int:
        """Give every node a client's object."""
        # A node needs up to three descriptors for each share, and dies if it runs out of them.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        if len(self._held) >= most:
            raise Refused(
                f"a cube holds at most {most} shared objects: share one list of them, or raise `ulimit -Hn`"
            )
        return self.spread(blob, self._roster.network.nodes)

    def spread(self, blob: Blob, nodes: Sequence[int]) -> int:
        share, members = next(self._ids), tuple(nodes)
        self._held[share] = blob, members
        root = next((node for node in members if self._is_up(node)), None)
        for node in members:
            self._send(node, Hold(share, members if node == root else ()), [blob] * (node == root))
        return share

    def resend(self, share: int, node: int) -> None:
        if share in self._held:
            self._send(node, Hold(share, ()), [self._held[share][0]])

    def drop(self, share: int) -> None:
        for node in self._held.pop(share)[1]:
            self._send(node, Drop(share))
