"""Sends and receives one rank's messages. Its state is part of a snapshot, and so moves with the job."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hcrt.errors import Refused, Unreachable
from hcrt.wire import pickles
from hcrt.wire.blob import Blob
from hcrt.wire.mail import (
    Answer,
    Cleared,
    Incoming,
    Lookup,
    MessageHeader,
    Party,
    Post,
    Posted,
    Stalled,
    Taken,
)
from hcrt.worker.here import here
from hcrt.worker.link import Link

# A sender waits once one rank has this much of its messages untaken, which bounds everyone's memory.
_WINDOW_BYTES, _WINDOW_MESSAGES = 32 << 20, 1024
_MOST_REPLAYED_BYTES = 64 << 20
_STALL_REPORT_PERIOD = 1.0
_NAME_TIMEOUT, _NAME_RETRY = 10.0, 0.05  # A job may write to one that is submitted a moment after it.

_serials = itertools.count(1)  # Of questions. An answer may come when a later job has the worker.


class Body:
    """A payload that can be kept, or pickled with a job's state, without holding a file open."""

    def __init__(self, payload: bytes | Blob) -> None:
        self.is_packed = isinstance(payload, Blob)
        self.data = bytes(payload.view) if isinstance(payload, Blob) else payload

    def open(self) -> Any:
        if self.is_packed:
            return pickles.assemble(pickles.unpack(memoryview(self.data)))
        return pickles.loads(self.data)

    def payload(self) -> bytes | Blob:
        return Blob.of(self.data) if self.is_packed else self.data


Received = Body | OSError  # What a call that receives returns, or raises.


@dataclass
class Outgoing:
    """The messages to one rank."""

    tried: int = 0
    sent: int = 0
    untaken: dict[int, tuple[MessageHeader, str, Body]] = field(default_factory=dict)
    untaken_bytes: int = 0

    def has_room(self) -> bool:
        return self.untaken_bytes < _WINDOW_BYTES and len(self.untaken) < _WINDOW_MESSAGES


@dataclass
class MailboxState:
    """What a snapshot keeps of a mailbox. Checkpoints hold it as a pickle, so its fields keep their names."""

    names: dict[str, int] = field(default_factory=dict)
    outgoing: defaultdict[Party, Outgoing] = field(default_factory=lambda: defaultdict(Outgoing))
    had: dict[Party, int] = field(default_factory=dict)
    # By the sending rank for collectives, and under None for `recv`.
    ready: defaultdict[int | None, deque[Received]] = field(default_factory=lambda: defaultdict(deque))
    # What the job has received outside its loops, to be received again when that code runs again.
    replay: list[Received] | None = field(default_factory=list)


class Mailbox:
    def __init__(self, node: Link, state: MailboxState | None) -> None:
        place = here()
        assert place.job
        self.job, self._me, self._attempt = place.job, (place.job, place.rank), place.attempt
        self.state = state or MailboxState()
        self.replaying = deque(state.replay or ()) if state else None
        self.inside_loop = False
        self._node = node
        self._replay_bytes = sum(map(_weight, self.replaying or ()))
        self._posted: Posted | None = None
        self._answer: Answer | None = None
        self._question = 0
        # What has come and is not taken, and so is still its senders' to keep: by job, and by the one before.
        self._unopened: defaultdict[int, list[tuple[Incoming, list[Blob]]]] = defaultdict(list)
        self._early: defaultdict[Party, dict[int, list[tuple[Incoming, list[Blob]]]]] = defaultdict(dict)

    def resume(self) -> None:
        """The job is back where it was saved. What had not been taken by then may have been lost."""
        self.replaying = None
        for outgoing in self.state.outgoing.values():
            for message, mode, body in outgoing.untaken.values():
                message.attempt = self._attempt
                self._post([message], body.payload(), mode, again=True)

    def send(self, value: object, job: int | str, ranks: Sequence[int], mode: str, collective: bool) -> None:
        if self.replaying is not None or not ranks:
            return
        payload, state = pickles.dumps(value), self.state
        number = job if isinstance(job, int) else state.names.get(job) or self._look_up(job)
        receivers = {(number, rank): state.outgoing[number, rank] for rank in ranks}
        for to, outgoing in receivers.items():
            self._await_room(to, outgoing)
        body, messages = Body(payload), []
        for to, outgoing in receivers.items():
            taken = next((message.previous for message, _, _ in outgoing.untaken.values()), outgoing.sent)
            outgoing.tried += 1
            messages.append(
                MessageHeader(self._me, self._attempt, to, outgoing.tried, outgoing.sent, taken, collective)
            )
            outgoing.untaken[outgoing.tried] = messages[-1], mode, body
            outgoing.untaken_bytes += len(body.data)
        self._posted = None
        self._post(messages, payload, mode, again=False)
        while (posted := self._posted) is None:
            self._hear(None)
        if posted.unreachable:
            raise Unreachable(f"cannot send: {posted.error}")
        if posted.error:
            state.names = {name: known for name, known in state.names.items() if known != number}
            raise Refused(f"cannot send: {posted.error}")
        for outgoing in receivers.values():
            outgoing.sent = outgoing.tried

    def receive(self, source: int | None, timeout: float | None) -> Any:
        """Return the next object: from this rank's part in a collective, or for None from any `send`."""
        if self.replaying is None:
            received = self._next(source, timeout)
            self._remember(received)
        elif self.replaying:
            received = self.replaying.popleft()
        else:
            raise RuntimeError("entered again, the job receives more before its loop than it did at first")
        if isinstance(received, OSError):
            raise type(received)(*received.args)  # A copy, so that the kept one holds no frames.
        return received.open()

    def _look_up(self, name: str) -> int:
        give_up = time.monotonic() + _NAME_TIMEOUT
        while True:
            self._node.send(Lookup(self._node.setup.crew, self._new_question(), self._me, name))
            while (answer := self._answer) is None:
                self._hear(None)
            if answer.job:
                self.state.names[name] = answer.job
                return answer.job
            if not answer.may_come or time.monotonic() > give_up:
                raise Refused(f"cannot send: {answer.error}")
            time.sleep(_NAME_RETRY)

    def _await_room(self, to: Party, outgoing: Outgoing) -> None:
        def has_room() -> bool:
            if not outgoing.has_room():
                # Ranks that all send first would wait for each other. Other jobs' messages are left,
                # so that a slow stage of a pipeline slows those before it.
                self._take({self.job, *(job for job, _ in self.state.outgoing)})
            return outgoing.has_room()

        if why := self._await(has_room, to):
            raise Unreachable(f"rank {to[1]} of job {to[0]} takes no more messages: {why}")

    def _next(self, source: int | None, timeout: float | None) -> Received:
        ready = self.state.ready[source]

        def has_message() -> bool:
            if not ready:  # Taking more any sooner would let a fast sender fill this process.
                self._take(list(self._unopened) if source is None else [self.job])
            return bool(ready)

        if timeout is None:
            if why := self._await(has_message, None if source is None else (self.job, source)):
                return Unreachable(f"no message can come: {why}")
        else:
            deadline = time.monotonic() + timeout
            while not has_message():
                if not self._hear(deadline):
                    return TimeoutError(f"no message came in {timeout:g} s")
        return ready.popleft()

    def _await(self, condition: Callable[[], bool], peer: Party | None) -> str:
        """Wait until the condition holds, or else return the host's reason why it never will."""
        while not condition():
            serial, seconds = self._new_question(), 0.0
            while not self._hear(time.monotonic() + _STALL_REPORT_PERIOD):
                writers = sorted({job for job, _ in self.state.had})
                seconds += _STALL_REPORT_PERIOD  # Not by the clock, which runs on in a suspended launch.
                self._node.send(Stalled(self._node.setup.crew, serial, self._me, seconds, peer, writers))
            if self._answer and not condition():
                return self._answer.error
        return ""

    def _new_question(self) -> int:
        self._question, self._answer = next(_serials), None
        return self._question

    def _remember(self, received: Received) -> None:
        if not self.inside_loop and self.state.replay is not None:
            self.state.replay.append(received)
            self._replay_bytes += _weight(received)
            if self._replay_bytes > _MOST_REPLAYED_BYTES:
                self.state.replay = None

    def _post(self, messages: list[MessageHeader], payload: bytes | Blob, mode: str, again: bool) -> None:
        if isinstance(payload, Blob):
            self._node.send(Post(messages, 0, mode, again), [payload])
        else:
            self._node.send(Post(messages, payload, mode, again))

    def _hear(self, deadline: float | None) -> bool:
        """Wait for word from the node, and return whether any came in time."""
        node = self._node
        while not node.mail:
            if not node.wait(deadline):
                return False
            node.receive()
        while node.pending():
            node.receive()
        while node.mail:
            item, blobs = node.mail.popleft()
            match item:
                case Incoming(envelope) if envelope.message.to == self._me:
                    self._unopened[envelope.message.sender[0]].append((item, blobs))
                case Posted():
                    self._posted = item
                case Answer() if item.serial == self._question:
                    self._answer = item
                case Cleared():
                    for message in item.messages:
                        self._clear(message)
        return True

    def _clear(self, message: MessageHeader) -> None:
        outgoing = self.state.outgoing.get(message.to) if message.sender == self._me else None
        if outgoing and (kept := outgoing.untaken.pop(message.number, None)):
            outgoing.untaken_bytes -= len(kept[2].data)

    def _take(self, jobs: Iterable[int]) -> None:
        """File what has come from these jobs, and tell the nodes that keep it."""
        serials = defaultdict(list)
        for job in jobs:
            for incoming, blobs in self._unopened.pop(job, ()):
                for filed in self._file(incoming, blobs):
                    serials[filed.origin].append(filed.envelope.serial)
        for origin, taken in serials.items():
            self._node.send(Taken(origin, taken))

    def _file(self, incoming: Incoming, blobs: list[Blob]) -> list[Incoming]:
        """Return the messages that this one completes: none, if an earlier message is still on its way."""
        state, message = self.state, incoming.envelope.message
        sender, early, filed = message.sender, self._early[message.sender], []
        if sender[0] == self.job and message.attempt != self._attempt:
            return [incoming]
        had = state.had.get(sender, 0)
        if message.taken > had:
            state.ready[None].append(_loss(sender, had, message.taken))
            had = message.taken
        early.setdefault(message.previous, []).append((incoming, blobs))
        while early and (previous := min(early)) <= had:
            for incoming, blobs in early.pop(previous):
                message = incoming.envelope.message
                if message.number > had:
                    had = message.number
                    body = Body(blobs[0] if isinstance(incoming.body, int) else incoming.body)
                    state.ready[sender[1] if message.collective else None].append(body)
                filed.append(incoming)
        state.had[sender] = had
        return filed


def _weight(received: Received) -> int:
    return 256 + (len(received.data) if isinstance(received, Body) else 0)


def _loss(sender: Party, had: int, taken: int) -> Unreachable:
    return Unreachable(
        f"messages {had + 1} to {taken} from rank {sender[1]} of job {sender[0]} went to an earlier attempt "
        "of this job, and are lost with it: run both jobs again"
    )
