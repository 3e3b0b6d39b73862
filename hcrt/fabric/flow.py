"""All that one node sends to one other, as a numbered sequence of pieces."""

from collections import deque
from collections.abc import Callable

from hcrt.errors import Unreachable
from hcrt.fabric.frames import CHUNK, INLINE, Branch, Bytes, Piece, Sequencing, checksum, chunk_of, last_index
from hcrt.fabric.outside import Receipt
from hcrt.wire.blob import Blob

FLOW_WINDOW = 8 * CHUNK

Done = Callable[[int, Receipt | Unreachable], object]


class Transmission:
    def __init__(self, header: bytes, body: bytes | Blob, way: object, done: Done, started: float) -> None:
        self.header = header
        self.body = body  # A blob is not reused while it is held.
        self.view = memoryview(body) if isinstance(body, bytes) else body.view
        self.last = last_index(len(body))
        self.way = way  # "single", "redundant", "kini" or a Tree.
        self.done = done
        self.started = started
        self.all_copies = False
        self.copies = 1

    def cut(self, index: int) -> tuple[Piece, Bytes | None]:
        """Return a piece, and the bytes that follow its frame."""
        header = b"" if index else self.header
        part = chunk_of(self.view, index) if index else self.view[:0] if self.last else self.view
        inline, body = (bytes(part), None) if len(part) <= INLINE else (b"", part)
        return Piece(index, len(self.view), len(part), checksum(header, part), header, inline), body


class Tree:
    """The flows that a broadcast serves with one packet for each piece. They advance in step."""

    def __init__(self, kind: str, flows: "list[Flow]") -> None:
        self.kind = kind
        self.flows = dict.fromkeys(flows)  # An ordered set, so that runs repeat.
        self.ready: dict[Flow, None] = {}  # Those that have room for the next piece.
        self.branches: list[Branch] | None = None  # Laid out when the first piece leaves.
        self.parents: dict[int, int] = {}

    def path_to(self, node: int) -> list[int]:
        path = [node]
        while path[-1] in self.parents:
            path.append(self.parents[path[-1]])
        return path[::-1]


class Flow:
    def __init__(self, target: int, epoch: int = 0) -> None:
        self.target = target
        self.epoch = epoch
        self.attempt = 0
        self.acknowledged = 0
        self.flying: deque[tuple[Transmission, int, int]] = deque()  # With each piece's index and cost.
        self.pending: deque[tuple[Transmission, int]] = deque()
        self.stalled = 0  # Ticks without progress.
        self.cut_off = 0  # Those of the latest of them in which no route was known.
        self._load = 0

    def add(self, message: Transmission) -> None:
        self.pending.extend([(message, index) for index in range(message.last + 1)])

    def may_send(self) -> bool:
        if not self.pending or not self.flying:
            return bool(self.pending)
        message, index = self.pending[0]
        # Chunks wait until the target has room for them. A message that goes another way could overtake.
        return self._load < FLOW_WINDOW and index != 1 and message.way == self.flying[-1][0].way

    def seq(self, index: int = 0) -> Sequencing:
        """Return the sequence numbers of the message whose piece `index` is the next to be sent."""
        return Sequencing(self.epoch, self.attempt, self.acknowledged + len(self.flying) - index)

    def sent(self, cost: int) -> None:
        self.flying.append((*self.pending.popleft(), cost))
        self._load += cost

    def acknowledge(self, expected: int) -> list[tuple[int, Transmission]]:
        """Return the messages that are now complete, each with the number of its last piece."""
        complete = []
        for number in range(self.acknowledged, expected):
            if self.flying:
                message, index, cost = self.flying.popleft()
                self._load -= cost
            else:  # It was not lost after all.
                message, index = self.pending.popleft()
            if index == message.last:
                complete.append((number, message))
            self.acknowledged = number + 1
            self.stalled = self.cut_off = 0
        return complete

    def go_back(self) -> None:
        self.attempt += 1
        self.pending.extendleft([(message, index) for message, index, _ in reversed(self.flying)])
        self.flying.clear()
        self._load = 0

    def messages(self) -> list[Transmission]:
        return list(dict.fromkeys([piece[0] for piece in self.flying] + [piece[0] for piece in self.pending]))
