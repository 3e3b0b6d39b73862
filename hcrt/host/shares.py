"""Large payloads that agents hold for their workers. Each goes to one machine, and on over the fabric."""

import itertools
import resource
from collections.abc import Callable, Sequence

from hcrt.errors import Refused
from hcrt.fabric.control import ToNode
from hcrt.wire.blob import Blob
from hcrt.wire.control import Drop, Hold
from hcrt.wire.roster import Roster


class Shares:
    def __init__(self, roster: Roster, send: ToNode, is_up: Callable[[int], bool], first_id: int) -> None:
        self._roster = roster
        self._send = send
        self._is_up = is_up
        self._ids = itertools.count(first_id)
        self._held: dict[int, tuple[Blob, Sequence[int]]] = {}

    def publish(self, blob: Blob, share: int) -> int:
        """Give every machine a client's object, under the id that it has, if any."""
        # A process needs up to three descriptors for each share, and dies if it runs out of them.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        if len(self._held) >= most:
            raise Refused(
                f"a cube holds at most {most} shared objects: share one list of them, or raise `ulimit -Hn`"
            )
        return self.spread(blob, self._roster.network.nodes, share)

    def spread(self, blob: Blob, nodes: Sequence[int], share: int = 0) -> int:
        """Give a blob to the machines of these nodes, and return its id."""
        share = share or next(self._ids)
        self._held[share] = blob, nodes
        if members := self._roster.first_on_each_machine(filter(self._is_up, nodes)):
            # A node beside the host gets the blob without a copy.
            root = max(members, key=lambda node: self._roster.nearby(self._roster.ranks[node]))
            self._send(root, Hold(share, tuple(members)), [blob])
        return share

    def resend(self, share: int, node: int) -> None:
        if share in self._held:
            self._send(node, Hold(share, ()), [self._held[share][0]])

    def drop(self, share: int) -> None:
        nodes = self._held.pop(share)[1]
        # A node that is down may yet wake, and may be the only one of its machine.
        for node in self._roster.first_on_each_machine(sorted(nodes, key=self._is_up, reverse=True)):
            self._send(node, Drop(share))
