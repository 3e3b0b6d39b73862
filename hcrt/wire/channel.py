"""Typed messages, with blobs, over a Unix stream socket."""

import os
import socket
import struct
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from hcrt.wire.blob import Blob
from hcrt.wire.loop import Callback, Loop

# A frame is this header, then each blob's size, then the message. Descriptors ride on its first bytes.
_HEADER = struct.Struct("<II")
_SIZE = struct.Struct("<Q")
_MOST_DESCRIPTORS = 64  # With one write.
_ROOM_FOR_DESCRIPTORS = socket.CMSG_LEN(4 * _MOST_DESCRIPTORS)
_CLOSE_ON_EXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)

encode = msgspec.msgpack.Encoder().encode


class Remainder(msgspec.Struct, array_like=True):
    """What one end of a channel has half read and not yet written, each with the contents of its blobs."""

    received: tuple[bytes, list[bytes]]
    unsent: list[tuple[bytes, list[bytes]]]


class Channel:
    """The blocking end. It receives messages of the union `kinds`."""

    def __init__(self, sock: socket.socket, kinds: Any) -> None:
        self.socket = sock
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._buffer = bytearray()
        self._descriptors: deque[int] = deque()

    def send(self, message: object, blobs: Sequence[Blob] = ()) -> None:
        data = encode(message)
        header = _HEADER.pack(len(data), len(blobs))
        if not blobs:
            self._write(header + data)
            return
        frame = b"".join([header, *(_SIZE.pack(blob.size) for blob in blobs), data])
        while len(blobs) > _MOST_DESCRIPTORS:
            self._write(frame[:1], blobs[:_MOST_DESCRIPTORS])
            frame, blobs = frame[1:], blobs[_MOST_DESCRIPTORS:]
        self._write(frame, blobs)

    def receive(self) -> tuple[Any, list[Blob]]:
        """Wait for a message. Raises EOFError once the other end has gone."""
        while (received := self._next()) is None:
            self._read()
        return received

    @property
    def buffered(self) -> bool:
        """Whether a message has been read from the socket, or begun to be, and not yet received."""
        return bool(self._buffer)

    def close(self) -> None:
        self.socket.close()

    def _write(self, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        if sent := self._send_with(data, blobs) if blobs else 0:
            data = data[sent:]
        if data:
            self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def _send_with(self, data: bytes | memoryview, blobs: Sequence[Blob]) -> int:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [blob.fd for blob in blobs])
        return self.socket.sendmsg([data], [rights], socket.MSG_NOSIGNAL)

    def _read(self) -> None:
        try:
            data, attached, flags, _ = self.socket.recvmsg(100_000, _ROOM_FOR_DESCRIPTORS, _CLOSE_ON_EXEC)
        except ConnectionResetError:
            raise EOFError from None
        if flags & _TRUNCATED:
            raise EOFError("too many open files: raise `ulimit -n`")
        if not data:
            raise EOFError
        self._buffer += data
        for _, _, descriptors in attached:
            self._descriptors.extend(array("i", descriptors))

    def _next(self) -> tuple[Any, list[Blob]] | None:
        buffer = self._buffer
        if len(buffer) < _HEADER.size:
            return None
        length, count = _HEADER.unpack_from(buffer)
        start = _HEADER.size + count * _SIZE.size
        if len(buffer) < start + length:
            return None
        sizes = _SIZE.iter_unpack(buffer[_HEADER.size : start]) if count else ()
        blobs = [Blob(self._descriptors.popleft(), size) for (size,) in sizes]
        data = buffer[start : start + length]
        del buffer[: start + length]
        return self._decode(data), blobs


class LoopChannel(Channel):
    """The end that an event loop serves. It never blocks: what the peer has not read waits in memory."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        kinds: Any,
        on_message: Callable[[Any, list[Blob]], object],
        on_close: Callback,
    ) -> None:
        super().__init__(sock, kinds)
        sock.setblocking(False)
        self.closed = False
        self.error = ""  # Why it was closed, unless the peer simply hung up.
        self.queued = 0  # How many writes there have been.
        self._loop = loop
        self._on_message = on_message
        self._on_close = on_close
        self._unsent: deque[tuple[bytes | memoryview, Sequence[Blob]]] = deque()
        loop.watch(sock.fileno(), self.serve)

    def serve(self) -> bool:
        """Send and receive what can be at once, and return whether anything came."""
        if self._unsent:
            self._flush()
            if not self._unsent:
                self._loop.watch(self.socket.fileno(), self.serve)
        try:
            self._read()
            while not self.closed and (received := self._next()):
                self._on_message(*received)
        except BlockingIOError:
            return False
        except (EOFError, msgspec.DecodeError) as error:
            self.error = str(error)
            self.close()
            self._on_close()
        return not self.closed

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.unwatch(self.socket.fileno())
            self.socket.close()
            self._unsent.clear()
            while self._descriptors:
                Blob(self._descriptors.pop(), 0)  # Closes it.

    def has_sent(self, writes: int) -> bool:
        """Whether so many writes are in the socket, where they outlast this process."""
        return self.queued - len(self._unsent) >= writes

    def detach(self) -> Remainder:
        """Close this end, and return what another process needs to `resume` it on the same socket."""
        received = [bytes(Blob(os.dup(fd), os.fstat(fd).st_size).view) for fd in self._descriptors]
        unsent = [(bytes(data), [bytes(blob.view) for blob in blobs]) for data, blobs in self._unsent]
        self.close()
        return Remainder((bytes(self._buffer), received), unsent)

    def resume(self, remainder: Remainder) -> None:
        self._buffer += remainder.received[0]
        self._descriptors.extend(Blob.of(content).release() for content in remainder.received[1])
        for data, contents in remainder.unsent:
            self._write(data, list(map(Blob.of, contents)))

    def _write(self, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        if self.closed:
            return
        self._unsent.append((data, blobs))
        self.queued += 1
        if len(self._unsent) == 1:
            self._flush()
            if self._unsent:
                self._loop.watch(self.socket.fileno(), self.serve, writing=True)

    def _flush(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                data, blobs = unsent[0]
                sent = self._send_with(data, blobs) if blobs else self.socket.send(data)
                if sent < len(data):
                    unsent[0] = memoryview(data)[sent:], ()
                    return
                unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # Reading will find the end, after the peer's last words.
            unsent.clear()
