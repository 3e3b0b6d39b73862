"""The letters that have come for a node's workers, and that these have not yet taken."""

from collections import defaultdict
from typing import TYPE_CHECKING

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Delivery, Receipt
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.mail import Mail, Parcels, Taken

if TYPE_CHECKING:
    from hcrt.node.node import Node

_RETRY, _MOST_RETRIES = 1.0, 600


class Inbox:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._untaken: defaultdict[int, set[tuple[int, int]]] = defaultdict(
            set
        )  # Origins and serials, by crew.

    def arrive(self, header: Parcels, delivery: Delivery) -> None:
        node, body = self._node, delivery.body
        for parcel in header.parcels:
            if parcel.node != node.address:
                continue
            module = node.modules.get(parcel.crew)
            if not (module and module.page[slots.JOB] == parcel.job and module.page[slots.SINCE]):
                self._answer(Taken(delivery.source, parcel.serial, bounced=True))
                continue
            self._untaken[parcel.crew].add((delivery.source, parcel.serial))
            if header.is_blob:
                module.channel.send(Mail(parcel, delivery.source, 0), [Blob.of(body)])
            else:
                module.channel.send(
                    Mail(parcel, delivery.source, body if isinstance(body, bytes) else bytes(body.view))
                )

    def taken(self, crew: int, taken: Taken) -> None:
        self._untaken[crew].discard((taken.origin, taken.serial))
        self._answer(taken)

    def close(self, crew: int, running: int = 0) -> None:
        """The module's job has ended here, so its letters go back to be addressed anew."""
        if running:
            return
        for origin, serial in self._untaken.pop(crew, ()):
            self._answer(Taken(origin, serial, bounced=True))

    def _answer(self, taken: Taken, retries: int = _MOST_RETRIES) -> None:
        def done(result: Receipt | Unreachable) -> None:
            if isinstance(result, Unreachable) and retries:
                self._node.loop.after(_RETRY, lambda: self._answer(taken, retries - 1))

        self._node.fabric.send(taken.origin, encode(taken), done=done)
