"""One rank's letters, in and out. It is part of the module's state, and so moves with it."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hcrt.errors import Refused, Unreachable
from hcrt.wire import pickles
from hcrt.wire.blob import Blob
from hcrt.wire.mail import Addressee, Cleared, Letter, Mail, Post, Posted, Taken
from hcrt.worker.here import here
from hcrt.worker.link import Link

# A sender waits once this much of its mail has not been taken, which is what bounds the nodes' memory.
_WINDOW_BYTES, _WINDOW_LETTERS = 32 << 20, 1024
_MOST_REPLAYED_BYTES = 64 << 20

Source = tuple[int, int, int | str]  # The sender's job and rank, and what it calls this job.


class Body:
    """A payload that can be kept, or pickled with a job's state, without holding a file open."""

    def __init__(self, payload: bytes | Blob) -> None:
        self.is_packed = isinstance(payload, Blob)
        self.data = bytes(payload.view) if isinstance(payload, Blob) else payload

    def open(self) -> Any:
        return (
            pickles.assemble(pickles.unpack(memoryview(self.data)))
            if self.is_packed
            else pickles.loads(self.data)
        )

    def payload(self) -> bytes | Blob:
        return Blob.of(self.data) if self.is_packed else self.data


@dataclass
class Letters:
    """All that a move must not lose."""

    sent: dict[Addressee, tuple[int, int]] = field(default_factory=dict)  # The last tried, and the last sent.
    untaken: dict[Addressee, dict[int, tuple[Letter, str, Body]]] = field(default_factory=dict)
    had: dict[Source, int] = field(default_factory=dict)
    early: dict[Source, dict[int, tuple[Letter, Body]]] = field(default_factory=dict)  # By the one before.
    # By the sending rank for collectives, and under None for `recv`.
    ready: dict[int | None, deque[Body]] = field(default_factory=dict)
    # What the job has received outside its loops, to be received again when that code runs again.
    replay: list[Body | None] | None = field(default_factory=list)


class Mailbox:
    def __init__(self, node: Link, letters: Letters | None) -> None:
        self.letters = letters or Letters()
        self.replaying = deque(letters.replay or ()) if letters else None
        self.inside_loop = False
        self._node = node
        place = here()
        assert place.job
        self.job, self._rank, self._attempt = place.job, place.rank, place.attempt
        self._replay_bytes = sum(len(body.data) for body in self.replaying or () if body)
        self._untaken_bytes = self._untaken_count = 0
        self._posted: Posted | None = None

    def resume(self) -> None:
        """The job is back where it was saved. What had not been taken by then may have been lost."""
        self.replaying = None
        for letter, mode, body in [
            kept for untaken in self.letters.untaken.values() for kept in untaken.values()
        ]:
            letter.attempt = self._attempt
            self._untaken_bytes += len(body.data)
            self._untaken_count += 1
            self._post([letter], body.payload(), mode, again=True)

    def send(self, value: object, addressees: Sequence[Addressee], mode: str, collective: bool) -> None:
        if self.replaying is not None or not addressees:
            return
        payload, state = pickles.dumps(value), self.letters
        self._sort()
        while self._untaken_bytes >= _WINDOW_BYTES or self._untaken_count >= _WINDOW_LETTERS:
            self._await_mail(None)  # Taking letters meanwhile is what lets ranks that all send first go on.
        body, letters = Body(payload), []
        for to in addressees:
            tried, sent = state.sent.get(to, (0, 0))
            untaken = state.untaken.setdefault(to, {})
            taken = next(iter(untaken.values()))[0].previous if untaken else sent
            letters.append(
                Letter((self.job, self._rank), self._attempt, to, tried + 1, sent, taken, collective)
            )
            untaken[tried + 1] = letters[-1], mode, body
            self._untaken_bytes += len(body.data)
            self._untaken_count += 1
        self._post(letters, payload, mode, again=False)
        while (posted := self._posted) is None:
            self._await_mail(None)
        self._posted = None
        for letter in letters:
            state.sent[letter.to] = letter.number, letter.previous if posted.error else letter.number
            if posted.error:
                self._clear(letter.to, letter.number)
        if posted.error:
            raise (Unreachable if posted.unreachable else Refused)(f"cannot send: {posted.error}")

    def receive(self, source: int | None, timeout: float | None) -> Any:
        """Return the next object: from this rank's part in a collective, or for None from any `send`."""
        if self.replaying is None:
            body = self._next(source, timeout)
            self._remember(body)
        elif self.replaying:
            body = self.replaying.popleft()
        else:
            raise RuntimeError("entered again, the job receives more before its loop than it did at first")
        if body is None:
            raise TimeoutError(f"no message came in {timeout} s")
        return body.open()

    def _next(self, source: int | None, timeout: float | None) -> Body | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        ready = self.letters.ready.setdefault(source, deque())
        self._sort()
        while not ready:
            if not self._await_mail(deadline):
                return None
        return ready.popleft()

    def _remember(self, body: Body | None) -> None:
        if not self.inside_loop and self.letters.replay is not None:
            self.letters.replay.append(body)
            self._replay_bytes += 256 + (len(body.data) if body else 0)
            if self._replay_bytes > _MOST_REPLAYED_BYTES:
                self.letters.replay = None

    def _post(self, letters: list[Letter], payload: bytes | Blob, mode: str, again: bool) -> None:
        if isinstance(payload, Blob):
            self._node.send(Post(letters, 0, mode, again), [payload])
        else:
            self._node.send(Post(letters, payload, mode, again))

    def _await_mail(self, deadline: float | None) -> bool:
        node = self._node
        while not node.mail:
            if not node.wait(deadline):
                return False
            node.receive()
        self._sort()
        return True

    def _sort(self) -> None:
        node = self._node
        while node.pending():
            node.receive()
        while node.mail:
            item, blobs = node.mail.popleft()
            if isinstance(item, Posted):
                self._posted = item
            elif isinstance(item, Cleared) and item.job == self.job:
                self._clear(item.to, item.number)
            elif isinstance(item, Mail) and item.parcel.job == self.job:
                self._file(item.parcel.letter, Body(blobs[0] if isinstance(item.body, int) else item.body))
                node.send(Taken(item.origin, item.parcel.serial))

    def _clear(self, to: Addressee, number: int) -> None:
        if kept := self.letters.untaken.get(to, {}).pop(number, None):
            self._untaken_bytes -= len(kept[2].data)
            self._untaken_count -= 1

    def _file(self, letter: Letter, body: Body) -> None:
        state, source = self.letters, (*letter.sender, letter.to[0])
        had = state.had.get(source, 0)
        if letter.number <= had or (letter.sender[0] == self.job and letter.attempt != self._attempt):
            return
        if letter.taken > had:
            raise Unreachable(
                f"messages {had + 1} to {letter.taken} from rank {source[1]} of job {source[0]} went to an "
                "earlier attempt of this job, and are lost: run both jobs again"
            )
        early = state.early.setdefault(source, {})
        early[letter.previous] = letter, body
        while ready := [previous for previous in early if previous <= had]:
            letter, body = early.pop(min(ready))
            if letter.number > had:
                state.had[source] = had = letter.number
                state.ready.setdefault(source[1] if letter.collective else None, deque()).append(body)
