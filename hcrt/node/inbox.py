"""The messages that have come for a node's workers, and that these have not yet taken."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Delivery, Receipt
from hcrt.node.uplink import Uplink
from hcrt.wire import page as slots
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.mail import Envelopes, Incoming, Taken

Copy = tuple[int, int]  # A node that keeps a message until it is taken, and its serial there.


class Untaken(NamedTuple):
    job: int
    message: bytes  # Encoded, so that it can be a key.
    copies: list[Copy]  # The worker was given the first. A sender that moves sends another.


class _Pile:
    """The untaken messages of one worker."""

    def __init__(self, entries: Iterable[Untaken] = ()) -> None:
        self.by_message = {entry.message: entry for entry in entries}
        self.by_copy = {entry.copies[0]: entry for entry in self.by_message.values()}


class Inbox:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._piles: defaultdict[int, _Pile] = defaultdict(_Pile)  # By crew.

    def arrive(self, header: Envelopes, delivery: Delivery) -> None:
        origin, body = delivery.source, delivery.body
        for envelope in header.envelopes:
            if envelope.node != self._uplink.address:
                continue
            worker, to = self._uplink.workers.get(envelope.crew), envelope.message.to
            if not (worker and worker.page[slots.SINCE] and (worker.page[slots.JOB], worker.rank) == to):
                self._answer(Taken(origin, [envelope.serial], bounced=True))
                continue
            pile, message, copy = (
                self._piles[envelope.crew],
                encode(envelope.message),
                (origin, envelope.serial),
            )
            if known := pile.by_message.get(message):
                if copy not in known.copies:
                    known.copies.append(copy)
                continue
            pile.by_message[message] = pile.by_copy[copy] = Untaken(to[0], message, [copy])
            if header.is_blob:
                worker.channel.send(Incoming(envelope, origin, 0), [Blob.of(body)])
            else:
                data = body if isinstance(body, bytes) else bytes(body.view)
                worker.channel.send(Incoming(envelope, origin, data))

    def taken(self, crew: int, taken: Taken) -> None:
        pile = self._piles[crew]
        for serial in taken.serials:
            if entry := pile.by_copy.pop((taken.origin, serial), None):
                del pile.by_message[entry.message]
                self._answer_all(entry.copies[1:], bounced=False)
        self._answer(taken)

    def close(self, crew: int, running: int) -> None:
        """Send back the messages of the module's jobs that have ended here, to be addressed anew."""
        if crew in self._piles:
            entries = self.detach(crew)
            self.resume(crew, [entry for entry in entries if entry.job == running])
            self._answer_all([copy for each in entries if each.job != running for copy in each.copies], True)

    def detach(self, crew: int) -> list[Untaken]:
        return list(self._piles.pop(crew, _Pile()).by_message.values())

    def resume(self, crew: int, entries: list[Untaken]) -> None:
        if entries:
            self._piles[crew] = _Pile(entries)

    def _answer_all(self, copies: list[Copy], bounced: bool) -> None:
        serials: dict[int, list[int]] = {}
        for origin, serial in copies:
            serials.setdefault(origin, []).append(serial)
        for origin, its_serials in serials.items():
            self._answer(Taken(origin, its_serials, bounced))

    def _answer(self, taken: Taken) -> None:
        fabric = self._uplink.fabric

        def done(result: Receipt | Unreachable) -> None:
            if isinstance(result, Unreachable) and taken.origin not in fabric.dead:
                self._answer(taken)  # The fabric takes seconds to give up, which paces this.

        if taken.origin in self._uplink.network:  # It may be from before the cube shrank.
            fabric.send(taken.origin, encode(taken), done=done)
