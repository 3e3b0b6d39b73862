"""Typed messages, with blobs, over a Unix stream socket."""

import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from hcrt.wire.blob import Blob
from hcrt.wire.loop import Callback, Loop

# A frame is this header, then each blob's size with its descriptor attached, then the message.
_HEADER = struct.Struct("<II")
_SIZE = struct.Struct("<Q")
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_CLOSE_ON_EXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)

encode = msgspec.msgpack.Encoder().encode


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
        self._write(header)
        for blob in blobs:
            self._write(_SIZE.pack(blob.size), blob)
        self._write(data)

    def receive(self) -> tuple[Any, list[Blob]]:
        """Wait for a message. Raises EOFError once the other end has gone."""
        while (received := self._next()) is None:
            self._read()
        return received

    @property
    def buffered(self) -> bool:
        """Whether a message has been read from the socket, or begun to be, and not yet received."""
        return bool(self._buffer)

    def _write(self, data: bytes, blob: Blob | None = None) -> None:
        if blob is None:
            self.socket.sendall(data, socket.MSG_NOSIGNAL)
        else:
            socket.send_fds(self.socket, [data], [blob.fd])

    def _read(self) -> None:
        try:
            data, attached, flags, _ = self.socket.recvmsg(100_000, _ONE_DESCRIPTOR, _CLOSE_ON_EXEC)
        except ConnectionResetError:
            raise EOFError from None
        if flags & _TRUNCATED:
            raise EOFError("too many open files: raise `ulimit -n`")
        if not data:
            raise EOFError
        self._buffer += data
        for _, _, descriptor in attached:
            self._descriptors.append(int.from_bytes(descriptor, sys.byteorder))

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
        self._loop = loop
        self._on_message = on_message
        self._on_close = on_close
        self._unsent: deque[tuple[bytes | memoryview, Blob | None]] = deque()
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
        except (EOFError, msgspec.DecodeError):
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

    def _write(self, data: bytes, blob: Blob | None = None) -> None:
        if self.closed:
            return
        self._unsent.append((data, blob))
        if len(self._unsent) == 1:
            self._flush()
            if self._unsent:
                self._loop.watch(self.socket.fileno(), self.serve, writing=True)

    def _flush(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                data, blob = unsent[0]
                if blob is None:
                    sent = self.socket.send(data)
                else:
                    sent = socket.send_fds(self.socket, [data], [blob.fd])
                if sent < len(data):
                    unsent[0] = memoryview(data)[sent:], None
                    return
                unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # Reading will find the end, after the peer's last words.
            unsent.clear()
