"""The target's half of delivery. It takes only the next piece of each flow, and so needs no buffer to
put pieces in order, and no list of those that it has seen."""

from functools import partial
from typing import Literal

from hcrt.fabric.frames import CHUNK, Ack, Bytes, Packet, Piece, Sequencing, checksum, chunk_of, last_index
from hcrt.fabric.outside import Delivery, Outside
from hcrt.fabric.router import Router
from hcrt.fabric.sender import STALLED_TICKS
from hcrt.wire.blob import Blob

_CHUNKS_PER_ACK = 3


class _Inflow:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.expected = 0
        self.last_path: list[int] = []
        self.refused = False
        self.idle = 0
        # The long message that is coming in:
        self.header = b""
        self.blob: Blob | None = None
        self.landing: memoryview | None = None  # The part of the blob that a link is writing to.
        self.unanswered: list[tuple[Packet, Sequencing]] = []  # What has come while a blob is being made.


class Receiver:
    def __init__(self, router: Router, outside: Outside) -> None:
        self._router = router
        self._outside = outside
        self._inflows: dict[int, _Inflow] = {}

    def place(self, packet: Packet) -> tuple[Blob, memoryview] | None:
        """Return where a packet's body belongs, if it can be received straight into its blob."""
        seq, piece, flow = packet.seq, packet.piece, self._inflows.get(packet.path[0])
        if not (seq and piece and flow) or flow.blob is None or flow.landing or flow.unanswered:
            return None
        if packet.redundant or (seq.epoch, seq.first + piece.index) != (flow.epoch, flow.expected):
            return None
        flow.landing = chunk_of(flow.blob.view, piece.index)
        return flow.blob, flow.landing

    def take(self, packet: Packet, seq: Sequencing, body: Bytes | None) -> None:
        source, piece = packet.path[0], packet.piece
        flow = self._inflows.get(source)
        if flow is None or flow.epoch < seq.epoch:
            flow = self._inflows[source] = _Inflow(seq.epoch)
        elif flow.epoch > seq.epoch:
            return
        flow.idle = 0
        if flow.unanswered:
            flow.unanswered.append((packet, seq))
        elif piece and seq.first + piece.index == flow.expected and not flow.refused:
            self._accept(flow, packet, seq, piece, body or piece.inline)
        else:
            self._answer(flow, packet, seq)

    def _accept(self, flow: _Inflow, packet: Packet, seq: Sequencing, piece: Piece, data: Bytes) -> None:
        landed = data is flow.landing
        if landed:
            flow.landing = None
        if checksum(piece.header, data) != piece.checksum:
            return
        body: bytes | Blob
        if piece.size < CHUNK:
            header, body = piece.header, bytes(data)
        elif flow.blob is None or flow.landing:
            # A second copy has overtaken one that is stuck half-way, and may yet write to the old blob.
            # So that blob is given up, just as if this were the first piece.
            flow.unanswered.append((packet, seq))
            self._outside.allocate(piece.size, partial(self._move_in, flow, piece))
            return
        else:
            header, body = flow.header, flow.blob
            if not landed:
                chunk_of(body.view, piece.index)[:] = data
        flow.expected += 1
        flow.last_path = packet.path
        self._answer(flow, packet, seq)
        if piece.index == last_index(piece.size):
            flow.blob = None
            self._outside.deliver(Delivery(packet.path[0], header, body, packet.path))

    def _move_in(self, flow: _Inflow, piece: Piece, blob: Blob | None) -> None:
        if blob is None or flow.refused:
            flow.refused, blob = True, None
        elif flow.blob is None:
            flow.header = piece.header
            flow.expected += 1
        else:
            filled = (piece.index - 1) * CHUNK
            blob.view[:filled] = flow.blob.view[:filled]
        flow.blob, flow.landing = blob, None
        unanswered, flow.unanswered = flow.unanswered, []
        for packet, seq in unanswered:
            self._answer(flow, packet, seq)

    def _answer(self, flow: _Inflow, packet: Packet, seq: Sequencing) -> None:
        piece = packet.piece
        number = seq.first + piece.index if piece else seq.first
        verdict: Literal["fine", "gap", "refused"] = "fine"
        if flow.refused:
            verdict = "refused"
        elif number > flow.expected:
            if piece and packet.redundant:
                return  # Another path may still bring what is missing.
            verdict = "gap"
        elif piece and piece.index % _CHUNKS_PER_ACK and piece.index != last_index(piece.size):
            return
        answers, hop = number if piece else None, len(packet.path) - 1
        self._router.send_back(
            Ack(packet.path, hop, seq.epoch, seq.attempt, answers, flow.expected, flow.last_path, verdict)
        )

    def abandon(self, source: int) -> None:
        """Free the half of a message that will never be finished."""
        flow = self._inflows.get(source)
        if flow and (flow.blob is not None or flow.unanswered):
            flow.blob, flow.refused = None, True

    def tick(self) -> None:
        for source, flow in self._inflows.items():
            flow.idle += 1
            if flow.idle > 2 * STALLED_TICKS:
                self.abandon(source)
