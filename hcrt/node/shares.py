"""A node relays shares to its agent and to other machines, and fetches them for its jobs."""

from collections.abc import Callable, Sequence

from hcrt.node.uplink import Uplink
from hcrt.wire.agent import Fetch, Keep
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel, encode
from hcrt.wire.control import Hold, Want

# After this long a broadcast is presumed lost with a node on its way, and the host is asked.
_TIMEOUT = 3.0


class ShareFetcher:
    def __init__(self, uplink: Uplink, agent: Channel) -> None:
        self._uplink = uplink
        self._agent = agent
        self._waiting: list[tuple[dict[int, Blob | None], Callable[[list[Blob]], None]]] = []

    def hold(self, command: Hold, blob: Blob) -> None:
        if others := [node for node in command.members if node != self._uplink.address]:
            self._uplink.fabric.broadcast(others, encode(Hold(command.share, ())), blob)
        self._agent.send(Keep(command.share), [blob])

    def fetch(self, shares: Sequence[int], callback: Callable[[list[Blob]], None]) -> None:
        wanted: dict[int, Blob | None] = dict.fromkeys(shares)
        self._waiting.append((wanted, callback))
        for share in shares:
            self._agent.send(Fetch(share))
        self._uplink.loop.after(_TIMEOUT, lambda: self._ask_host(wanted))

    def fetched(self, share: int, blobs: Sequence[Blob]) -> None:
        """Without a blob, the share has been dropped, and so has the batch that wanted it."""
        for waiter in [waiter for waiter in self._waiting if share in waiter[0]]:
            wanted, callback = waiter
            wanted[share] = blobs[0] if blobs else None
            held = [blob for blob in wanted.values() if blob is not None]
            if len(held) == len(wanted):
                callback(held)
            if len(held) == len(wanted) or not blobs:
                wanted.clear()
                self._waiting.remove(waiter)

    def _ask_host(self, wanted: dict[int, Blob | None]) -> None:
        for share, blob in wanted.items():
            if blob is None:
                self._uplink.tell(Want(share))
