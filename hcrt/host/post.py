"""The host's part in `hcrt.net`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hcrt.host.bequests import Bequests
from hcrt.host.directory import Directory
from hcrt.host.stalls import Stalls
from hcrt.wire.blob import Blob
from hcrt.wire.mail import Bequest, ForHost, Locate, Lookup, Stalled

if TYPE_CHECKING:
    from hcrt.host.host import Host


class PostOffice:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self._directory = Directory(host)
        self._stalls = Stalls(host)
        self._bequests = Bequests(host, self._directory)

    def handle(self, rank: int, event: ForHost, blobs: Sequence[Blob]) -> None:
        node = self._host.roster.nodes[rank]
        match event:
            case Locate():
                self._host.order(node, self._directory.locate(event.to))
            case Lookup():
                self._host.order(node, self._directory.look_up(event))
            case Stalled():
                self._stalls.handle(node, event)
            case Bequest():
                self._bequests.keep(node, event, blobs)

    def close(self) -> None:
        self._bequests.discard_ended()
