"""Control messages, with their blobs, between the host and a node."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from hcrt.fabric.links import Links
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.requests import Message

CONTROL_CHANNEL = 0


class ToNode(Protocol):
    """Sends a message from the host to the node with this address."""

    def __call__(self, node: int, message: Message, blobs: Sequence[Blob] = ()) -> None: ...


class _Handle(Message):
    """A blob for the next message, which the receiver can open because it is on the same machine."""

    pid: int
    fd: int
    size: int


class _Bytes(Message):
    """What comes next is the content of a blob for the next message."""


class _Taken(Message):
    """The sender can let go of its oldest blob."""


class ControlChannel:
    def __init__(
        self,
        links: Links,
        nearby: Callable[[int], bool],
        kinds: Any,
        deliver: Callable[[int, Any, Sequence[Blob]], object],
    ) -> None:
        self._links = links
        self._nearby = nearby
        self._deliver = deliver
        self._decode = msgspec.msgpack.Decoder(kinds | _Handle | _Bytes | _Taken).decode
        self._lent: defaultdict[int, deque[Blob]] = defaultdict(deque)
        self._enclosed: dict[int, list[Blob]] = {}
        self._filling: dict[int, Blob | None] = {}
        links.listen(CONTROL_CHANNEL, self._receive, self._place)

    def send(self, rank: int, message: Message, blobs: Sequence[Blob] = (), *, wake: bool = True) -> None:
        for blob in blobs:
            self._lent[rank].append(blob)
            if self._nearby(rank):
                self.send(rank, _Handle(os.getpid(), blob.fd, blob.size))
            else:
                self.send(rank, _Bytes())
                self._links.send(rank, CONTROL_CHANNEL, blob.view)
        self._links.send(rank, CONTROL_CHANNEL, encode(message), wake=wake)

    def forget(self, rank: int) -> None:
        self._links.forget(rank)
        self._lent.pop(rank, None)

    def _place(self, rank: int, size: int) -> bytearray | memoryview:
        if rank not in self._filling:
            return bytearray(size)
        blob = self._filling[rank] = Blob.allocate(size)
        return blob.view

    def _receive(self, rank: int, data: bytes) -> None:
        if rank in self._filling:
            self._enclose(rank, self._filling.pop(rank) or Blob.of(data))
            return
        match message := self._decode(data):
            case _Handle(pid, fd, size):
                try:
                    self._enclose(rank, Blob.open(pid, fd, size))
                except (FileNotFoundError, PermissionError, ProcessLookupError):  # The sender has just died.
                    self.forget(rank)
            case _Bytes():
                self._filling[rank] = None
            case _Taken():
                self._lent[rank].popleft()
            case _:
                self._deliver(rank, message, self._enclosed.pop(rank, ()))

    def _enclose(self, rank: int, blob: Blob) -> None:
        self._enclosed.setdefault(rank, []).append(blob)
        self.send(rank, _Taken())
