"""The messages that a node's workers have sent, kept until their receivers have taken them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Coverage, Receipt
from hcrt.node.uplink import Uplink
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel, encode
from hcrt.wire.mail import (
    Address,
    Answer,
    Cleared,
    Envelope,
    Envelopes,
    ForNode,
    Locate,
    Located,
    MessageHeader,
    Party,
    Post,
    Posted,
    Taken,
    Undelivered,
)

_FIRST_RETRY, _LONGEST_RETRY = 0.002, 0.25
_MOST_ADDRESSES = 4096


class Unsettled(NamedTuple):
    """What a job that changes nodes has sent, and nobody has taken yet. Its new node sends it again."""

    posts: list[tuple[Post, bytes | None]]  # Each with the content of its blob.
    last: list[tuple[Party, Party, int]]  # By sender and receiver in another job, the last number.


@dataclass(eq=False)
class _Sending:
    """One body, and those of its messages that are to be sent next."""

    messages: dict[int, MessageHeader]  # By serial.
    body: bytes | Blob
    mode: str
    channel: LoopChannel | None  # To its sender, if that has ever been here.
    owes_answer: bool = False
    delay: float = _FIRST_RETRY


@dataclass
class _Held:
    """What waits for one receiver's address."""

    sendings: list[_Sending] = field(default_factory=list)
    polls: int = 0  # How often the host has said that the job has not begun.


@dataclass
class _Thread:
    """The messages from one rank to a rank of another job."""

    last: int = 0
    untaken: dict[int, tuple[MessageHeader, _Sending]] = field(default_factory=dict)  # By serial.


class Outbox:
    def __init__(self, uplink: Uplink, first_serial: int) -> None:
        self._uplink = uplink
        self._serials = itertools.count(first_serial)
        self._addresses: dict[Party, Address] = {}
        self._held: dict[Party, _Held] = {}
        self._out: dict[int, tuple[Envelope, _Sending]] = {}
        self._kept: dict[
            int, _Sending
        ] = {}  # By serial, the first sending of each message that is not taken.
        self._unanswered: dict[LoopChannel | None, _Sending] = {}  # A worker waits for one at a time.
        self._threads: dict[LoopChannel | None, dict[tuple[Party, Party], _Thread]] = {}

    def post(self, channel: LoopChannel | None, post: Post, blobs: Sequence[Blob]) -> None:
        messages = {next(self._serials): message for message in post.messages}
        body = blobs[post.body] if isinstance(post.body, int) else post.body
        sending = _Sending(messages, body, post.mode, channel, not post.again)
        self._kept |= dict.fromkeys(messages, sending)
        if not post.again:
            self._unanswered[channel] = sending
        for serial, message in messages.items():
            if channel and message.to[0] != message.sender[0]:
                threads = self._threads.setdefault(channel, {})
                thread = threads.setdefault((message.sender, message.to), _Thread())
                thread.last, thread.untaken[serial] = message.number, (message, sending)
        self._send(sending)

    def handle(self, command: ForNode, blobs: Sequence[Blob]) -> None:
        match command:
            case Located():
                self._located(command)
            case Undelivered():
                for post in command.posts:
                    self.post(None, post, blobs)
            case Answer() if worker := self._uplink.workers.get(command.crew):
                worker.channel.send(command)

    def taken(self, taken: Taken) -> None:
        cleared: defaultdict[LoopChannel | None, dict[int, MessageHeader]] = defaultdict(dict)
        for serial in filter(self._out.__contains__, taken.serials):
            envelope, sending = self._out.pop(serial)
            if taken.bounced:
                self._addresses.pop(envelope.message.to, None)
                delay = min(2 * sending.delay, _LONGEST_RETRY)
                again = _Sending(
                    {serial: envelope.message}, sending.body, sending.mode, sending.channel, delay=delay
                )
                self._uplink.loop.after(sending.delay, partial(self._send, again))
            else:
                cleared[sending.channel][serial] = envelope.message
        for channel, messages in cleared.items():
            self._clear(channel, messages)

    def lose(self, nodes: set[int]) -> None:
        """What nodes that have gone down were holding is sent again, to wherever their jobs go on."""
        self._addresses = {to: address for to, address in self._addresses.items() if address[0] not in nodes}
        # One that was delivered elsewhere may have moved to that node with its receiver.
        out = self._out.items()
        self._bounce(
            [serial for serial, (envelope, by) in out if envelope.node in nodes or not by.owes_answer]
        )

    def detach(self, channel: LoopChannel, job: int) -> Unsettled:
        """Stop delivering a running job's messages, and return them."""
        left: defaultdict[_Sending, list[MessageHeader]] = defaultdict(list)
        for serial, sending in list(self._kept.items()):
            if sending.channel is channel and (message := sending.messages[serial]).sender[0] == job:
                left[sending].append(message)
                del self._kept[serial]
                self._out.pop(serial, None)
        posts: list[tuple[Post, bytes | None]] = []
        for sending, messages in left.items():
            body, again, sending.owes_answer = sending.body, not sending.owes_answer, False
            payload, content = (0, bytes(body.view)) if isinstance(body, Blob) else (body, None)
            posts.append((Post(messages, payload, sending.mode, again), content))
        if latest := self._unanswered.pop(
            channel, None
        ):  # It may be taken already, and not yet acknowledged.
            self._answer(latest, Posted())
        self.close(channel, job)
        threads = self._threads.pop(channel, {})
        return Unsettled(posts, [(sender, to, thread.last) for (sender, to), thread in threads.items()])

    def resume(self, channel: LoopChannel, unsettled: Unsettled) -> None:
        for post, content in unsettled.posts:
            self.post(channel, post, [] if content is None else [Blob.of(content)])
        for sender, to, last in unsettled.last:
            self._threads.setdefault(channel, {}).setdefault((sender, to), _Thread()).last = last

    def close(self, channel: LoopChannel, running: int) -> None:
        """Give the host a copy of what a worker's ended jobs have sent to others, and is not yet taken."""
        for (sender, to), thread in self._threads.pop(channel, {}).items():
            if sender[0] == running:
                self._threads.setdefault(channel, {})[sender, to] = thread
            elif thread.last:
                self._leave_with_host(channel, sender, to, thread)

    def _leave_with_host(self, channel: LoopChannel, sender: Party, to: Party, thread: _Thread) -> None:
        taken = next((message.previous for message, _ in thread.untaken.values()), thread.last)
        posts = [Post([MessageHeader(sender, 0, to, 0, 0, taken, False)], b"", "single", True)]
        blobs: list[Blob] = []
        for message, sending in thread.untaken.values():
            body = sending.body
            posts.append(Post([message], len(blobs) if isinstance(body, Blob) else body, sending.mode, True))
            if isinstance(body, Blob):
                blobs.append(body)
        self._uplink.tell(copy := Undelivered(to, posts), blobs)
        for crew, worker in self._uplink.workers.items():
            if worker.channel is channel:
                self._uplink.transcriber.event(crew, copy, blobs)

    def _send(self, sending: _Sending) -> None:
        if self._kept.keys().isdisjoint(sending.messages):  # Its sender has moved, and taken it along.
            return
        for message in sending.messages.values():
            if message.to not in self._addresses:
                self._hold(sending, message.to)
                return
        envelopes = [
            Envelope(message, serial, *self._addresses[message.to])
            for serial, message in sending.messages.items()
        ]
        self._out.update({envelope.serial: (envelope, sending) for envelope in envelopes})
        header, fabric = encode(Envelopes(envelopes, isinstance(sending.body, Blob))), self._uplink.fabric
        done = partial(self._sent, sending, envelopes)
        if len(envelopes) == 1:
            fabric.send(envelopes[0].node, header, sending.body, mode=sending.mode, done=done)
        else:
            fabric.broadcast([envelope.node for envelope in envelopes], header, sending.body, done=done)

    def _hold(self, sending: _Sending, to: Party) -> None:
        if to not in self._held:
            self._held[to] = _Held()
            self._uplink.tell(Locate(to))
        self._held[to].sendings.append(sending)
        if self._held[to].polls:
            self._answer(sending, Posted())

    def _located(self, answer: Located) -> None:
        held = self._held[answer.to]
        if answer.address:
            if len(self._addresses) > _MOST_ADDRESSES:
                self._addresses.clear()
            self._addresses[answer.to] = answer.address
            for sending in self._held.pop(answer.to).sendings:
                self._send(sending)
        elif answer.error:
            for sending in self._held.pop(answer.to).sendings:
                self._give_up(sending, Posted(answer.error))
        else:
            for sending in held.sendings:
                self._answer(sending, Posted())
            held.polls += 1
            delay = min(_FIRST_RETRY * held.polls**2, _LONGEST_RETRY)
            self._uplink.loop.after(delay, partial(self._uplink.tell, Locate(answer.to)))

    def _sent(
        self, sending: _Sending, envelopes: list[Envelope], result: Receipt | Unreachable | Coverage
    ) -> None:
        if isinstance(result, Coverage):
            missed = [envelope for envelope in envelopes if envelope.node not in result.reached]
        else:
            missed = envelopes if isinstance(result, Unreachable) else []
        missed = [envelope for envelope in missed if self._out.get(envelope.serial, (None,))[0] is envelope]
        if missed and sending.owes_answer:
            for envelope in envelopes:
                self._out.pop(envelope.serial, None)
                self._addresses.pop(envelope.message.to, None)
            names = ", ".join(self._uplink.network.name(envelope.node) for envelope in missed)
            error = str(result) if isinstance(result, Unreachable) else f"no path leads to {names}"
            self._give_up(sending, Posted(error, unreachable=True))
        else:  # Its sender has been told that it is on its way, so it is never given up.
            self._bounce([envelope.serial for envelope in missed])
            self._answer(sending, Posted())

    def _answer(self, sending: _Sending, posted: Posted) -> None:
        if sending.owes_answer and sending.channel:
            sending.owes_answer = False
            self._unanswered.pop(sending.channel, None)
            sending.channel.send(posted)

    def _give_up(self, sending: _Sending, posted: Posted) -> None:
        self._clear(sending.channel, sending.messages, failed=sending.owes_answer)
        self._answer(sending, posted)

    def _clear(
        self, channel: LoopChannel | None, messages: dict[int, MessageHeader], failed: bool = False
    ) -> None:
        threads = self._threads.get(channel, {})
        for serial, message in messages.items():
            self._kept.pop(serial, None)
            if thread := threads.get((message.sender, message.to)):
                thread.untaken.pop(serial, None)
                if failed:
                    thread.last = message.previous
        if channel:
            channel.send(Cleared(list(messages.values())))

    def _bounce(self, serials: list[int]) -> None:
        self.taken(Taken(self._uplink.address, serials, bounced=True))
