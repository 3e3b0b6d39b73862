"""All that one rank of a job needs to go on elsewhere, or later, as moves send it and checkpoints hold it.

A snapshot is a file: a mark of its format, the place of its heading, a record for each finished loop and one
for the present loop, and the heading. A record is a pickle followed by the memory of its large arrays. That
memory goes straight between the arrays and the file, so neither end makes a copy of its own.
"""

import io
import mmap
import os
import pickle
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from hcrt.wire import pickles
from hcrt.wire.blob import Blob
from hcrt.wire.mail import MessageHeader
from hcrt.worker import generators
from hcrt.worker.mailbox import MailboxState
from hcrt.worker.reentry import arrays, saving
from hcrt.worker.reentry.files import SavedFiles
from hcrt.worker.reentry.loading import Loader
from hcrt.worker.reentry.survey import Survey

_MAGIC = b"hcrt 2\n\0"  # Format 1 begins with a small count.
_FRONT = struct.Struct("<8sQ")
_PIECE = 8 << 20
_RENAMED = {"hcrt.worker.mailbox.Letters": MailboxState, "hcrt.wire.mail.Letter": MessageHeader}

Record = tuple[int, list[int]]  # Where its pickle begins, and where each block of memory does.


class RecordFile:
    """A file that records are appended to, of which the first `_FRONT.size` bytes are left free."""

    def __init__(self, fd: int, admit: Callable[[int], object]) -> None:
        """`admit` is told each size that the file is about to reach, and raises if it may not."""
        self.fd = fd
        self.size = _FRONT.size
        self._admit = admit
        self._offsets: dict[int, int] = {}  # Of blocks, by their digest.

    def write(self, data: Any) -> None:
        rest = pickle.PickleBuffer(data).raw()
        self._admit(self.size + len(rest))
        if len(rest) > _PIECE and self.size + len(rest) <= os.fstat(self.fd).st_size:
            _in_pieces(partial(_write_mapped, self.fd), rest, self.size)
            self.size += len(rest)
            return
        while rest:
            count = os.pwrite(self.fd, rest, self.size)
            self.size, rest = self.size + count, rest[count:]

    def add(
        self, survey: Survey, roots: dict[str, object], others: list[object], *, once: bool = False
    ) -> tuple[Record, saving.Saving]:
        """Append a record. With `once`, a block that an earlier record holds is not written again."""
        start = self.size

        def restart() -> RecordFile:
            self.size = start
            return self

        saved, offsets = saving.save(survey, roots, others, restart), []
        if not once:
            self._admit(self.size + sum(block.nbytes for block in saved.blocks))
        for memory in map(arrays.raw, saved.blocks):
            digest = xxhash.xxh3_128_intdigest(memory.data) if once else None
            offsets.append(self.size if digest is None else self._offsets.setdefault(digest, self.size))
            if offsets[-1] == self.size:
                self.write(memory)
        return (start, offsets), saved

    def copy(self, other: "RecordFile") -> None:
        """Begin with the records of another file, at the places that they have there."""
        while self.size < other.size:
            self.write(os.pread(other.fd, min(other.size - self.size, 1 << 20), self.size))

    def finish(self, heading: "Heading") -> None:
        os.pwrite(self.fd, _FRONT.pack(_MAGIC, self.size), 0)
        pickle.dump(heading._asdict(), self, 5)


class Heading(NamedTuple):
    mark: generators.Mark  # The random generators as the job was first entered.
    point: int
    records: list[Any]  # One for each loop so far.
    mailbox: MailboxState | None
    files: SavedFiles | None = None  # None in format 1.
    python: str = ""  # Its version, since records hold bytecode.
    is_move: bool = False
    is_aware: bool = False  # The code before the loop asks whether it is being repeated.


class Snapshot:
    def __init__(self, heading: Heading, await_content: Callable[[], Blob]) -> None:
        self.heading = heading
        self._await_content = await_content

    @classmethod
    def of(cls, blob: Blob) -> Self:
        if offset := heading_offset(blob):
            with _open(blob, offset) as file:
                return cls(Heading(**pickle.load(file)), lambda: blob)
        parts = iter(pickles.unpack(blob.view))
        mark, point, mailbox, counts = _Format1(io.BytesIO(next(parts))).load()
        return cls(
            Heading(mark, point, [[next(parts) for _ in range(n)] for n in counts], mailbox), lambda: blob
        )

    @classmethod
    def ahead_of(cls, heading: Blob, await_content: Callable[[], Blob]) -> Self:
        """Return one whose heading has come before the rest."""
        return cls(Heading(**pickle.loads(heading.view)), await_content)

    @cached_property
    def _blob(self) -> Blob:
        return self._await_content()

    def load(self, loop: int, survey: Survey) -> Loader:
        """Restore what a loop's record holds, in place where the survey has found counterparts."""
        start, offsets = self.heading.records[loop - 1]

        def read_block(number: int, memory: memoryview) -> None:
            _in_pieces(lambda piece, at: os.preadv(self._blob.fd, [piece], at), memory, offsets[number])

        with _open(self._blob, start) as file:
            loader = Loader(file, survey, read_block)
            loader.run()
        return loader

    def load_old(self, loop: int) -> Any:
        """Return a loop's state from a checkpoint of format 1, which holds no variables."""
        state, random_state = pickles.assemble(self.heading.records[loop - 1])
        generators.set_state(random_state)
        return state


def heading_offset(snapshot: Blob) -> int:
    """Return where a snapshot's heading begins, or 0 if it is of format 1."""
    magic, offset = _FRONT.unpack(os.pread(snapshot.fd, _FRONT.size, 0))
    return offset if magic == _MAGIC else 0


def _open(blob: Blob, offset: int) -> io.BufferedReader:
    file = open(f"/proc/self/fd/{blob.fd}", "rb")  # noqa: SIM115
    file.seek(offset)
    return file


def _in_pieces(copy: Callable[[memoryview, int], object], memory: memoryview, offset: int) -> None:
    """Copy each piece of memory to or from its place in a file. Two threads shorten the job's pause."""
    if len(memory) <= _PIECE:
        copy(memory, offset)
        return
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda at: copy(memory[at : at + _PIECE], offset + at), range(0, len(memory), _PIECE)))


def _write_mapped(fd: int, piece: memoryview, offset: int) -> None:
    """Write to pages that exist already, which is faster through a mapping."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(fd, lead + len(piece), mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=offset - lead) as pages:
        np.frombuffer(pages, np.uint8)[lead:] = np.frombuffer(piece, np.uint8)


class _Format1(pickle.Unpickler):
    """Reads a heading that names the mailbox's classes as format 1 did."""

    def find_class(self, module: str, name: str) -> Any:
        return _RENAMED.get(f"{module}.{name}") or super().find_class(module, name)
