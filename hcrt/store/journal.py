"""The journal: one writer appends records, and any number of readers follow it without a lock.

A record counts once its newline is written. Whatever follows the last newline is a write still under way, or
one that a crash tore: readers leave it, and the next writer drops it.
"""

import mmap
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from hcrt.errors import Refused
from hcrt.schedule.records import FORMAT, Record, Stopped
from hcrt.store.rundir import RunDirectory

if TYPE_CHECKING:
    from hcrt.schedule.ledger import Ledger

_decoder = msgspec.json.Decoder(Record)


class _Heading(msgspec.Struct):
    """The one thing that the first line holds in every format."""

    format: int


class Journal:
    """The one writer of a run's journal."""

    def __init__(self, rundir: RunDirectory) -> None:
        self._rundir = rundir
        self._encoder = msgspec.json.Encoder()
        self._fd = rundir.lock()
        try:
            _check_format(rundir)
            with mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ) as lines:
                self._size = lines.rfind(b"\n") + 1
            os.ftruncate(self._fd, self._size)
        except BaseException:
            self.close()
            raise

    def replay(self) -> "Ledger":
        return _fold(JournalReader(self._rundir).read())

    def append(self, records: Iterable[Record]) -> None:
        """Write all of these records or, raising OSError, none."""
        lines = self._encoder.encode_lines(records)
        try:
            written = os.write(self._fd, lines)
            while written < len(lines):  # A disk that fills takes a part, and reports it at the next write.
                written += os.write(self._fd, lines[written:])
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += written

    def sync(self) -> None:
        os.fdatasync(self._fd)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class JournalReader:
    def __init__(self, rundir: RunDirectory) -> None:
        _check_format(rundir)
        self._rundir = rundir
        self._offset = 0
        self._lines_read = 0

    def read(self) -> list[Record]:
        """Return the records that are new since the last call."""
        # Opening it anew is what makes NFS show another machine's writes.
        with open(self._rundir.open_journal(), "rb") as file:
            file.seek(self._offset)
            data = file.read()
        lines = memoryview(data)[: data.rfind(b"\n") + 1]
        try:
            records: list[Record] = _decoder.decode_lines(lines)
        except (msgspec.DecodeError, UnicodeDecodeError):
            records = [self._decode(index, line) for index, line in enumerate(data.split(b"\n")[:-1]) if line]
        self._offset += len(lines)
        self._lines_read += len(records)
        return records

    def _decode(self, index: int, line: bytes) -> Record:
        try:
            record: Record = _decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refused(
                f"{self._rundir.journal}: line {self._lines_read + index + 1} is damaged ({error}); "
                "delete it and the lines after it to go on from there"
            ) from None
        return record


def load(rundir: RunDirectory) -> "Ledger":
    """Return the state of a run. One that is not live shows nothing as running."""
    live = rundir.is_live()  # Asked first, or a launch that stops in between would seem to have died.
    records = JournalReader(rundir).read()
    ledger = _fold(records)
    if not live and ledger.launch and not ledger.stopped:
        ledger.apply(Stopped(records[-1].time, "the launch died"))
    return ledger


def _fold(records: list[Record]) -> "Ledger":
    from hcrt.schedule.ledger import Ledger

    ledger = Ledger()
    for record in records:
        ledger.apply(record)
    return ledger


def _check_format(rundir: RunDirectory) -> None:
    with open(rundir.open_journal(), "rb") as file:
        line = file.readline()
    try:
        found = msgspec.json.decode(line[: line.rfind(b"\n") + 1], type=_Heading).format
    except msgspec.DecodeError:
        raise Refused(f"{rundir.journal} is not a journal of hcrt's, or its first line is damaged") from None
    if found > FORMAT:
        raise Refused(
            f"{rundir.journal} has format {found}, and this hcrt reads up to {FORMAT}: upgrade hcrt"
        )
