"""What neighbours send each other. Every frame has a checksum, and a damaged one counts as lost."""

from typing import Literal

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from hcrt.topology.kini import Walk
from hcrt.wire.blob import LARGE

Bytes = bytes | bytearray | memoryview

CHUNK = LARGE  # So a message is either one piece, or chunks that fill a blob.
INLINE = 4096  # A longer body follows its frame, and can be received straight into place.
_OVERHEAD = 16 << 10  # What a piece is charged besides its bytes. It bounds the number of short ones.


class _Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Piece(_Record):
    """Piece 0 of a message has its header, and its body if that is below a chunk. The rest are chunks."""

    index: int
    size: int  # Of the message's whole body.
    length: int  # Of this piece's part of it.
    checksum: int  # From end to end, of the header and that part.
    header: bytes
    inline: bytes

    @property
    def cost(self) -> int:
        return _OVERHEAD + len(self.header) + self.length


class Sequencing(_Record):
    """A message's place among all that its source sends to one target."""

    epoch: int  # Rises when the source gives up. Numbers then start again from 0.
    attempt: int  # Rises when it goes back, so that one loss makes it go back once.
    first: int  # The number of the message's piece 0.


class Branch(_Record):
    node: int
    seq: Sequencing | None  # None for a node that only relays.
    branches: list["Branch"]


class Packet(_Record, tag=0):
    """A piece on its way. With no piece it is a probe, which asks whether all earlier pieces have come."""

    path: list[int]  # Stamped by each node on the way, the source first.
    target: int
    seq: Sequencing | None
    piece: Piece | None
    route: list[int] | None = None  # Chosen by the source. With none, each node decides the next hop.
    walk: Walk | None = None  # Present if they decide by Kini's rule.
    branches: list[Branch] | None = None  # Where a broadcast goes on from the target.
    redundant: bool = False
    lane: int = 0
    mark: int = 0  # The cost of all that this lane of this link has carried, this packet included.

    @property
    def cost(self) -> int:
        return self.piece.cost if self.piece else _OVERHEAD


class Ack(_Record, tag=1):
    """The answer to a packet, which retraces that packet's path."""

    path: list[int]
    hop: int  # Where on the path it is.
    epoch: int
    attempt: int
    answers: int | None  # The number of the piece; None for a probe.
    expected: int  # Every piece with a lower number has come.
    last_path: list[int]  # By which the latest of them came.
    verdict: Literal["fine", "gap", "refused"]


class LinkBeat(_Record, tag=2):
    """A sign of life. Its counts are totals by lane, so the next one makes up for anything lost."""

    sent: dict[int, int]
    freed: dict[int, int]
    digest: int  # Of the reports that the sender knows.


class LinkReport(_Record):
    """The neighbours that one node does not hear."""

    version: int
    silent: frozenset[int]


class LinkNews(_Record, tag=3):
    reports: dict[int, LinkReport]


Frame = Packet | Ack | LinkBeat | LinkNews

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


def pack(frame: Frame) -> bytes:
    data = _encode(frame)
    return xxh3_64_digest(data) + data


def unpack(data: Bytes) -> Frame | None:
    """Return the frame, or None if it is damaged."""
    content = data[8:]
    return _decode(content) if xxh3_64_digest(content) == data[:8] else None


def damage(frame: bytes, body: Bytes | None) -> tuple[bytes, Bytes | None]:
    """Flip one bit: of the body if there is one, where only the target can notice."""
    data = bytearray(body or frame)
    data[len(data) // 2] ^= 1
    return (frame, data) if body else (bytes(data), None)


def checksum(header: bytes, body: Bytes) -> int:
    return xxh3_64_intdigest(body, xxh3_64_intdigest(header))


def last_index(size: int) -> int:
    """Return the index of the last piece of a message."""
    return 0 if size < CHUNK else -(-size // CHUNK)


def chunk_of(view: memoryview, index: int) -> memoryview:
    return view[(index - 1) * CHUNK : index * CHUNK]
