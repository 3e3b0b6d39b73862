"""The journal: one writer appends records, and any number of readers follow it without a lock.

A record counts once its newline is written. Whatever follows the last newline is a write still under way, or
one that a crash tore: readers leave it, and the next writer drops it.
"""

import mmap
import os
import re
from collections.abc import Iterable

import msgspec

from hcrt.errors import Refused
from hcrt.schedule.records import FORMAT, Record, Stopped
from hcrt.schedule.state import RunState
from hcrt.store.rundir import RunDirectory

_decoder = msgspec.json.Decoder(Record)


class _Heading(msgspec.Struct):
    """The one thing that the first line holds in every format."""

    format: int


class Journal:
    """The one writer of a run's journal."""

    def __init__(self, rundir: RunDirectory, locked: int | None = None) -> None:
        """`locked` is what `rundir.lock` has returned, if that has been called."""
        self._rundir = rundir
        self._encoder = msgspec.json.Encoder()
        self._fd = rundir.lock() if locked is None else locked
        try:
            self._format = _check_format(rundir)
            self._size = _whole_size(self._fd)
            os.ftruncate(self._fd, self._size)
        except BaseException:
            self.close()
            raise

    def replay(self) -> RunState:
        return _fold(JournalReader(self._rundir).read())

    def append(self, records: Iterable[Record]) -> None:
        """Write all of these records or, raising OSError, none."""
        lines = self._encoder.encode_lines(records)
        try:
            if self._format < FORMAT:
                _upgrade(self._rundir)
                self._format = FORMAT
            written = os.write(self._fd, lines)
            while written < len(lines):  # A disk that fills takes a part, and reports it at the next write.
                written += os.write(self._fd, lines[written:])
        except OSError as error:
            os.ftruncate(self._fd, self._size)
            error.filename = str(self._rundir.journal)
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

    def read(self) -> list[Record]:
        """Return the records that are new since the last call."""
        # Opening it anew is what makes NFS show another machine's writes.
        with open(self._rundir.open_journal(), "rb") as file:
            file.seek(self._offset)
            data = file.read()
        lines = memoryview(data)[: data.rfind(b"\n") + 1]
        try:
            records: list[Record] = _decoder.decode_lines(lines)
        except ValueError:
            raise self._damage() from None
        self._offset += len(lines)
        return records

    def skip(self) -> None:
        """Pass over the records written so far, without the cost of decoding them."""
        with open(self._rundir.open_journal(), "rb") as file:
            self._offset = _whole_size(file.fileno())

    def _damage(self) -> Refused:
        journal = self._rundir.journal
        for number, line in enumerate(journal.read_bytes().split(b"\n")[:-1], start=1):
            try:
                _decoder.decode_lines(line)
            except ValueError as error:
                return Refused(
                    f"{journal}: line {number} is damaged ({error}); "
                    "delete it and the lines after it to go on from there"
                )
        return Refused(f"{journal} was rewritten while it was read: try again")


def load(rundir: RunDirectory) -> RunState:
    """Return the state of a run. One that is not live shows nothing as running."""
    live = rundir.is_live()  # Asked first, or a launch that stops in between would seem to have died.
    records = JournalReader(rundir).read()
    run_state = _fold(records)
    if not live and run_state.launch and not run_state.stopped:
        run_state.apply(Stopped(records[-1].time, "the launch died"))
    return run_state


def _fold(records: list[Record]) -> RunState:
    run_state = RunState()
    for record in records:
        run_state.apply(record)
    return run_state


def _whole_size(fd: int) -> int:
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as lines:
        return lines.rfind(b"\n") + 1


def _upgrade(rundir: RunDirectory) -> None:
    """Formats only add to format 1, so its number is all that changes. It warns an older hcrt off."""
    with rundir.journal.open("r+b") as file:
        if number := re.search(rb'"format": *(\d)', file.readline()):
            os.pwrite(file.fileno(), b"%d" % FORMAT, number.start(1))


def _check_format(rundir: RunDirectory) -> int:
    with open(rundir.open_journal(), "rb") as file:
        line = file.readline()
    try:
        found = msgspec.json.decode(line[: line.rfind(b"\n") + 1], type=_Heading).format
    except ValueError:
        raise Refused(f"{rundir.journal} is not a journal of hcrt's, or its first line is damaged") from None
    if found > FORMAT:
        raise Refused(
            f"{rundir.journal} has format {found}, and this hcrt reads up to {FORMAT}: upgrade hcrt"
        )
    return found
