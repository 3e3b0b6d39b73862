"""The records of modules that are changing nodes, from their source's detaching until a node attaches."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Receipt
from hcrt.node.inbox import Untaken
from hcrt.node.outbox import Unsettled
from hcrt.node.output import StreamState
from hcrt.node.uplink import Uplink
from hcrt.wire.agent import Left
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Remainder, encode
from hcrt.wire.control import Attach, Detach, Detached, Failed, Forget, Report
from hcrt.wire.mail import Lookup
from hcrt.wire.requests import Message
from hcrt.wire.transcript import Transcript, encode_with_blobs


class ModuleRecord(Struct, array_like=True):
    """All that a node knows of a running worker, beside the descriptors that the agent keeps."""

    streams: list[StreamState]
    failure: Failed | None
    transcript: Transcript
    # The rest is only for a worker of hcrt's own.
    channel: Remainder | None = None
    last_report: tuple[Report, list[bytes]] | None = None
    lookup: Lookup | None = None
    inbox: list[Untaken] = []
    outbox: Unsettled | None = None


class RecordHeader(Message):
    """Says on the fabric whose record the body is."""

    crew: int
    move: int
    rank: int


_Key = tuple[int, int, int]  # A crew, a move and a rank.
_decode_record = msgspec.msgpack.Decoder(ModuleRecord).decode
_decode_state = msgspec.msgpack.Decoder(tuple[list[Transcript], list[tuple[_Key, bytes]]]).decode


def unpack(left: Left) -> tuple[list[Transcript], dict[_Key, bytes]]:
    """Return all transcripts that a node's predecessor has left, and the records of the workers that live."""
    transcripts, records = _decode_state(left.state)
    kept = {key: body for key, body in records if key in left.detached}
    for (_, move, _), body in kept.items():
        transcripts.append(replace(_decode_record(body).transcript, move=move))
    return transcripts, kept


class Records:
    def __init__(self, uplink: Uplink, inherited: dict[_Key, bytes]) -> None:
        self._uplink = uplink
        self._kept: dict[_Key, bytes | Blob] = {**inherited}
        self._unwanted: set[_Key] = set()  # Their moves were given up before they arrived.

    def send(self, command: Detach, rank: int, record: ModuleRecord) -> None:
        """Send a record to its target, and keep a copy in case the move is given up."""
        header = RecordHeader(command.crew, command.move, rank)
        body = self._kept[_key(header)] = encode_with_blobs(record)

        def done(receipt: Receipt | Unreachable) -> None:
            answer = Detached(command.crew, command.move, len(body))
            if isinstance(receipt, Unreachable):
                answer.error = f"could not send its record: {receipt}"
            else:
                answer.path = tuple(receipt.paths[0])
            self._uplink.tell(answer)

        if command.node == self._uplink.address:
            done(Receipt([[command.node]], 0.0))
        else:
            self._uplink.fabric.send(command.node, encode(header), body, done=done)

    def arrive(self, header: RecordHeader, body: bytes | Blob) -> None:
        if (key := _key(header)) in self._unwanted:
            self._unwanted.remove(key)
        else:
            self._kept[key] = body

    def take(self, command: Attach) -> ModuleRecord | None:
        """Return None if the worker ended before it could be detached."""
        if (body := self._kept.pop(_key(command), None)) is None:
            return None
        return _decode_record(body if isinstance(body, bytes) else body.view)

    def pack(self) -> Left:
        """Return what this node's successor is to have, once every module is detached."""
        return Left(encode_with_blobs((self._uplink.transcriber.earlier, list(self._kept.items()))))

    def forget(self, command: Forget) -> None:
        if self._kept.pop(_key(command), None) is None:
            self._unwanted.add(_key(command))


def _key(message: RecordHeader | Attach | Forget) -> _Key:
    return message.crew, message.move, message.rank
