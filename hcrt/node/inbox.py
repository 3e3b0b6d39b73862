"""The letters that have come for a node's workers, and that these have not yet taken."""

from collections import defaultdict

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Delivery, Receipt
from hcrt.node.uplink import Uplink
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.mail import Mail, Parcels, Taken


class Inbox:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        # By crew, and then by origin and serial: the job that each is for.
        self._untaken: defaultdict[int, dict[tuple[int, int], int]] = defaultdict(dict)

    def arrive(self, header: Parcels, delivery: Delivery) -> None:
        origin, body = delivery.source, delivery.body
        for parcel in header.parcels:
            if parcel.node != self._uplink.address:
                continue
            job = parcel.letter.to[0]
            channel, page = self._uplink.workers.get(parcel.crew, (None, None))
            if not (channel and page and page[slots.JOB] == job and page[slots.SINCE]):
                self._answer(Taken(origin, [parcel.serial], bounced=True))
                continue
            self._untaken[parcel.crew][origin, parcel.serial] = job
            if header.is_blob:
                channel.send(Mail(parcel, origin, 0), [Blob.of(body)])
            else:
                channel.send(Mail(parcel, origin, body if isinstance(body, bytes) else bytes(body.view)))

    def taken(self, crew: int, taken: Taken) -> None:
        untaken = self._untaken.get(crew, {})
        for serial in taken.serials:
            untaken.pop((taken.origin, serial), None)
        self._answer(taken)

    def close(self, crew: int, running: int) -> None:
        """Send back the letters of the module's jobs that have ended here, to be addressed anew."""
        if crew not in self._untaken:
            return
        bounced = defaultdict(list)
        for (origin, serial), job in self._untaken.pop(crew).items():
            if job == running:
                self._untaken[crew][origin, serial] = job
            else:
                bounced[origin].append(serial)
        for origin, serials in bounced.items():
            self._answer(Taken(origin, serials, bounced=True))

    def _answer(self, taken: Taken) -> None:
        fabric = self._uplink.fabric

        def done(result: Receipt | Unreachable) -> None:
            if isinstance(result, Unreachable) and taken.origin not in fabric.dead:
                self._answer(taken)  # The fabric takes seconds to give up, which paces this.

        fabric.send(taken.origin, encode(taken), done=done)
