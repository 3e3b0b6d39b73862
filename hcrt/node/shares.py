"""A node's copies of shared objects and large arguments."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.control import Hold, Want

if TYPE_CHECKING:
    from hcrt.node.node import Node

# After this long the broadcast is presumed lost with its root, and the host is asked.
_TIMEOUT = 3.0


class HeldShares:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._blobs: dict[int, Blob | None] = {}  # None: announced, and on its way.
        self._newest = 0
        self._waiting: list[tuple[Sequence[int], Callable[[list[Blob]], None]]] = []

    def hold(self, order: Hold, blobs: Sequence[Blob]) -> None:
        self._newest = max(self._newest, order.share)
        self._blobs.setdefault(order.share, None)
        if blobs:
            if len(order.members) > 1:
                self._node.fabric.broadcast(order.members, encode(Hold(order.share, ())), blobs[0])
            self.arrived(order.share, blobs[0])

    def arrived(self, share: int, blob: Blob) -> None:
        # A broadcast can overtake the host's announcement, or come after its `Drop`.
        if (share in self._blobs or share > self._newest) and self._blobs.get(share) is None:
            self._blobs[share] = blob
            self._recheck()

    def drop(self, share: int) -> None:
        self._blobs.pop(share, None)
        self._waiting = [waiter for waiter in self._waiting if share not in waiter[0]]

    def when_held(self, shares: Sequence[int], callback: Callable[[list[Blob]], None]) -> None:
        self._waiting.append((shares, callback))
        self._recheck()
        if self._waiting:
            self._node.loop.after(_TIMEOUT, lambda: self._ask_host(shares))

    def _recheck(self) -> None:
        waiting, self._waiting = self._waiting, []
        for shares, callback in waiting:
            held = [blob for share in shares if (blob := self._blobs.get(share)) is not None]
            if len(held) == len(shares):
                callback(held)
            else:
                self._waiting.append((shares, callback))

    def _ask_host(self, shares: Sequence[int]) -> None:
        for share in shares:
            if share in self._blobs and self._blobs[share] is None:
                self._node.tell(Want(share))
