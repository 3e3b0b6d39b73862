"""The host's socket, and its end of each client's connection."""

import contextlib
import logging
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hcrt.host.lifecycle.core import Pickle
from hcrt.schedule.records import Ended
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel
from hcrt.wire.loop import Callback, Loop
from hcrt.wire.requests import Answer, Ending, Farewell, News, Payload, Refusal, Reply, Request

_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_PATIENCE = 1.0

_log = logging.getLogger(__name__)


class Session:
    def __init__(self, listener: "Listener", sock: socket.socket | None, pid: int) -> None:
        """One without a socket collects the news for a client of the last host, until that is back."""
        self.id = 0  # The client's own number, if it follows jobs.
        self.pid = pid
        self.context = 0
        self.shares: set[int] = set()
        # Results stay until the client has them, because it may meanwhile submit a job that needs one.
        self.unseen: dict[int, Pickle] = {}
        self._listener = listener
        self.channel = sock and LoopChannel(listener.loop, sock, Request, self._on_request, self._on_close)
        self._tickets = 0
        self._replies: list[Reply | Refusal] = []
        self._news, self._blobs = News([], [], []), list[Blob]()
        self._told: deque[int] = deque()
        self._seen = 0

    def reply(self, ticket: int, value: Any = None) -> None:
        self._replies.append(Reply(ticket, value))
        self._listener.owed.add(self)

    def refuse(self, ticket: int, message: str) -> None:
        self._replies.append(Refusal(ticket, message))
        self._listener.owed.add(self)

    @property
    def news(self) -> News:
        if self.channel:
            self._listener.owed.add(self)
        return self._news

    def take_place_of(self, absent: "Session") -> None:
        self.unseen, self._told, self._news, self._blobs = (
            absent.unseen,
            absent._told,
            absent._news,
            absent._blobs,
        )
        self._listener.owed.add(self)

    def tell_ending(self, record: Ended, values: list[Pickle], weight: int) -> None:
        payloads = [value if isinstance(value, bytes) else self._enclose(value) for value in values]
        ending = Ending(record.id, record.state, payloads, record.reason, record.exit_code, weight)
        self.news.endings.append(ending)
        self._told.append(record.id)
        if values and record.state == "done":
            self.unseen[record.id] = values[0]

    def has_seen(self, endings: int) -> list[int]:
        """Return the jobs whose endings the client has had since it last said so."""
        jobs = [self._told.popleft() for _ in range(min(endings - self._seen, len(self._told)))]
        self._seen += len(jobs)
        for job in jobs:
            self.unseen.pop(job, None)
        return jobs

    def take_answers(self) -> Callback:
        """Return a function that sends what the client is owed now."""
        send = partial(self._send, self._replies, self._news, self._blobs)
        self._replies, self._news, self._blobs = [], News([], [], []), []
        return send

    def close(self, reason: str) -> None:
        assert self.channel
        self.channel.send(Farewell(reason))
        self.channel.close()

    def _send(self, replies: Sequence[Answer], news: News, blobs: Sequence[Blob]) -> None:
        assert self.channel
        for reply in replies:  # First, because they hold the ids that the news is about.
            self.channel.send(reply)
        if news.endings or news.started or news.printed:
            self.channel.send(news, blobs)

    def _enclose(self, blob: Blob) -> Payload:
        self._blobs.append(blob)
        return len(self._blobs) - 1

    def _on_request(self, request: Request, blobs: Sequence[Blob]) -> None:
        self._tickets += 1
        self._listener.on_request(self, self._tickets, request, blobs)

    def _on_close(self) -> None:
        if self.channel and self.channel.error:
            _log.info("client %d is dropped: %s", self.pid, self.channel.error)
        self._listener.sessions.remove(self)
        self._listener.on_leave(self)


class Listener:
    """Accepts the owner's processes and no others: jobs are code."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        on_request: Callable[[Session, int, Request, Sequence[Blob]], object],
        on_leave: Callable[[Session], object],
    ) -> None:
        self.loop = loop
        self.on_request = on_request
        self.on_leave = on_leave
        self.sessions: set[Session] = set()
        self.owed: set[Session] = set()  # Those with something to be sent once the journal is written.
        self._socket = sock  # The agent's, so that clients can connect while one host follows another.
        sock.listen(socket.SOMAXCONN)  # SO_PEERCRED then names this process to clients, and not the agent.
        loop.watch(self._socket.fileno(), self._accept)

    def flush(self, when_written: Callable[[Callback], object]) -> None:
        while self.owed:
            when_written(self.owed.pop().take_answers())

    def when_sent(self, callback: Callback) -> None:
        """Call back once the clients have all that they have been sent, but for any that is not reading."""
        writes = {each.channel: each.channel.queued for each in self.sessions if each.channel}
        deadline = time.monotonic() + _PATIENCE

        def look() -> None:
            if (
                all(channel.has_sent(count) for channel, count in writes.items())
                or time.monotonic() > deadline
            ):
                callback()
            else:
                self.loop.after(_PATIENCE / 500, look)

        look()

    def close(self, reason: str) -> None:
        self.loop.unwatch(self._socket.fileno())
        self._socket.close()
        for session in self.sessions:
            session.close(reason)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            sock, _ = self._socket.accept()
            peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, _ = _CREDENTIALS.unpack(peer)
            if uid == os.geteuid():
                self.sessions.add(Session(self, sock, pid))
            else:
                _log.info("client %d is dropped: it belongs to another user, %d", pid, uid)
                sock.close()
