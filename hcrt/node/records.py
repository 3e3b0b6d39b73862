"""The records of modules that are changing nodes, from their source's detaching until a node attaches."""

import msgspec
from msgspec import Struct

from hcrt.errors import Unreachable
from hcrt.fabric.fabric import Receipt
from hcrt.node.inbox import Untaken
from hcrt.node.outbox import Unsettled
from hcrt.node.output import StreamState
from hcrt.node.uplink import Uplink
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Remainder, encode
from hcrt.wire.control import Attach, Detach, Detached, Failed, Forget, Report
from hcrt.wire.mail import Lookup
from hcrt.wire.requests import Message


class ModuleRecord(Struct, array_like=True):
    """All that a node knows of a running worker, beside the descriptors that the agent keeps."""

    streams: list[StreamState]
    failure: Failed | None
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


class Records:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._kept: dict[tuple[int, int, int], bytes | Blob] = {}  # By crew, move and rank, as below.
        self._unwanted: set[tuple[int, int, int]] = set()  # Their moves were given up before they arrived.

    def send(self, command: Detach, rank: int, record: ModuleRecord) -> None:
        """Send a record to its target, and keep a copy in case the move is given up."""
        header = RecordHeader(command.crew, command.move, rank)
        body = self._kept[_key(header)] = encode(record)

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
        return msgspec.msgpack.decode(body if isinstance(body, bytes) else body.view, type=ModuleRecord)

    def forget(self, command: Forget) -> None:
        if self._kept.pop(_key(command), None) is None:
            self._unwanted.add(_key(command))


def _key(message: RecordHeader | Attach | Forget) -> tuple[int, int, int]:
    return message.crew, message.move, message.rank
