"""The letters that a node's workers have sent, kept until their receivers have taken them."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Coverage, Receipt
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel, encode
from hcrt.wire.mail import (
    Addressee,
    Cleared,
    ForNode,
    Letter,
    Locate,
    Located,
    Parcel,
    Parcels,
    Post,
    Posted,
    Taken,
)

if TYPE_CHECKING:
    from hcrt.node.node import Node

_FIRST_RETRY, _LONGEST_RETRY = 0.002, 0.25
_UNKNOWN_NAME_PATIENCE = 10.0  # A job may write to one that is submitted a moment after it.
_MOST_ADDRESSES = 4096


@dataclass(eq=False)
class _Sending:
    """One body, and those of its letters that are to be sent next."""

    letters: dict[int, Letter]
    body: bytes | Blob
    mode: str
    channel: LoopChannel
    owes_answer: bool
    delay: float = _FIRST_RETRY
    since: float = field(default_factory=time.monotonic)

    def answer(self, posted: Posted) -> None:
        if self.owes_answer:
            self.owes_answer = False
            self.channel.send(posted)


class Outbox:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._serials = itertools.count(1)
        self._addresses: dict[Addressee, tuple[int, int, int]] = {}
        self._locating: dict[Addressee, list[_Sending]] = {}
        self._out: dict[int, tuple[Parcel, _Sending]] = {}

    def post(self, channel: LoopChannel, post: Post, blobs: Sequence[Blob]) -> None:
        letters = {next(self._serials): letter for letter in post.letters}
        body = blobs[0] if isinstance(post.body, int) else post.body
        self._send(_Sending(letters, body, post.mode, channel, not post.again))

    def obey(self, order: ForNode, blobs: Sequence[Blob]) -> None:
        if isinstance(order, Located):
            self.located(order)

    def close(self, crew: int, running: int = 0) -> None:
        pass

    def located(self, answer: Located) -> None:
        if answer.address:
            if len(self._addresses) > _MOST_ADDRESSES:
                self._addresses.clear()
            self._addresses[answer.to] = answer.address
        for sending in self._locating.pop(answer.to, ()):
            if answer.address:
                self._send(sending)
            elif not answer.error:
                sending.answer(Posted())
                self._send_later(sending)
            elif answer.may_come and time.monotonic() - sending.since < _UNKNOWN_NAME_PATIENCE:
                self._send_later(sending)
            else:
                sending.answer(Posted(answer.error))
                for letter in sending.letters.values():
                    sending.channel.send(Cleared(letter.sender[0], letter.to, letter.number))

    def taken(self, taken: Taken) -> None:
        if taken.serial not in self._out:
            return
        parcel, sending = self._out.pop(taken.serial)
        letter = parcel.letter
        if not taken.bounced:
            sending.channel.send(Cleared(letter.sender[0], letter.to, letter.number))
            return
        self._addresses.pop(letter.to, None)
        letters = {taken.serial: letter}
        self._send_later(_Sending(letters, sending.body, sending.mode, sending.channel, False, sending.delay))

    def lose(self, node: int) -> None:
        """What a node that has gone down was holding is sent again, to wherever its job goes on."""
        self._addresses = {to: address for to, address in self._addresses.items() if address[0] != node}
        self._bounce([serial for serial, (parcel, _) in self._out.items() if parcel.node == node])

    def _send(self, sending: _Sending) -> None:
        for letter in sending.letters.values():
            if letter.to not in self._addresses:
                if letter.to not in self._locating:
                    self._node.tell(Locate(letter.to))
                self._locating.setdefault(letter.to, []).append(sending)
                return
        parcels = [
            Parcel(letter, serial, *self._addresses[letter.to]) for serial, letter in sending.letters.items()
        ]
        self._out.update({parcel.serial: (parcel, sending) for parcel in parcels})
        header, fabric = encode(Parcels(parcels, isinstance(sending.body, Blob))), self._node.fabric
        done = partial(self._sent, sending, parcels)
        if len(parcels) == 1:
            fabric.send(parcels[0].node, header, sending.body, mode=sending.mode, done=done)
        else:
            fabric.broadcast(
                [self._node.address, *(p.node for p in parcels)], header, sending.body, done=done
            )

    def _sent(
        self, sending: _Sending, parcels: list[Parcel], result: Receipt | Unreachable | Coverage
    ) -> None:
        if isinstance(result, Coverage):
            missed = [parcel for parcel in parcels if parcel.node not in result.reached]
            error = f"no path leads to {self._node.network.name(missed[0].node)}" if missed else ""
        else:
            missed, error = (parcels, str(result)) if isinstance(result, Unreachable) else ([], "")
        missed = [parcel for parcel in missed if self._out.get(parcel.serial, (None,))[0] is parcel]
        if missed and sending.owes_answer:
            for parcel in missed:
                del self._out[parcel.serial]
                self._addresses.pop(parcel.letter.to, None)
            sending.answer(Posted(error, unreachable=True))
        else:  # Its sender has been told that it is on its way, so it is never given up.
            self._bounce([parcel.serial for parcel in missed])
            sending.answer(Posted())

    def _bounce(self, serials: list[int]) -> None:
        for serial in serials:
            self.taken(Taken(self._node.address, serial, bounced=True))

    def _send_later(self, sending: _Sending) -> None:
        self._node.loop.after(sending.delay, partial(self._send, sending))
        sending.delay = min(2 * sending.delay, _LONGEST_RETRY)
