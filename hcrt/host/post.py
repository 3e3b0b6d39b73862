"""The host's part in `hcrt.net`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hcrt.host.directory import Directory
from hcrt.wire.blob import Blob
from hcrt.wire.mail import ForHost, Locate

if TYPE_CHECKING:
    from hcrt.host.host import Host


class PostOffice:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self._directory = Directory(host)

    def hear(self, rank: int, tidings: ForHost, blobs: Sequence[Blob]) -> None:
        if isinstance(tidings, Locate):
            self._host.courier.send(rank, self._directory.locate(tidings.to))
