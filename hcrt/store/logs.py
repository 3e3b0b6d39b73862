"""A job's log: the output of all its ranks in one file, as lines ``<rank><mark> <text>``.

The mark is ``o`` for stdout, ``e`` for stderr and ``h`` for a remark of hcrt's own, in upper case if the text
had no newline. So each stream of each rank can be put together again byte for byte.
"""

import contextlib
import mmap
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

Stream = Literal["o", "e", "h"]

NEW_ATTEMPT = b"0h queued again"  # How the remark between two attempts begins.
GOES_ON = "goes on from a checkpoint, at byte {} of this log"  # The remark that then may follow.
_ATTEMPTS = re.compile(b"\n(?:%b|0h %b)" % (NEW_ATTEMPT, GOES_ON.format(r"(\d+)").encode()))

_STREAMS: dict[bytes, Stream] = {b"o": "o", b"e": "e", b"h": "h"}
_LINE = re.compile(rb"^(-?\d+)([oehOEH]) (.*\n)", re.MULTILINE)
_RANK = re.compile(rb"^(\d+)[oehOEH] ", re.MULTILINE)
_CHUNK = 1 << 20


class Line(NamedTuple):
    rank: int
    stream: Stream
    text: bytes  # With its newline, if it had one.


def frame(rank: int, stream: Stream, data: bytes) -> bytes:
    """Turn a piece of one stream into whole lines of a log."""
    prefix = f"{rank}{stream} ".encode()
    whole, newline, rest = data.rpartition(b"\n")
    lines = prefix + whole.replace(b"\n", b"\n" + prefix) + b"\n" if newline else b""
    return lines + prefix.upper() + rest + b"\n" if rest else lines


def remark(text: str) -> bytes:
    return frame(0, "h", f"{text}\n".encode())


def runs(data: bytes) -> Iterator[Line]:
    """Like `parse`, but join the lines that follow each other in one stream, which is far quicker."""
    at, whole = 0, data.rfind(b"\n") + 1
    while first := _LINE.search(data, at):
        rank, mark, _ = first.groups()
        joint = b"\n%b%b " % (rank, mark)
        other = re.compile(b"\n(?!%b)" % joint[1:]).search(data, first.end() - 1, whole)
        assert other
        at = other.end()
        text = data[first.start(3) : at]
        text = text.replace(joint, b"\n") if mark.islower() else text.replace(joint, b"")[:-1]
        yield Line(int(rank), _STREAMS[mark.lower()], text)


def parse(data: bytes) -> Iterator[Line]:
    """Yield the whole lines of a log; a torn one at its end is left out."""
    for match in _LINE.finditer(data):
        rank, mark, text = match.groups()
        yield Line(int(rank), _STREAMS[mark.lower()], text if mark.islower() else text[:-1])


def _last_attempt(data: bytes) -> bytes:
    _, found, rest = (b"\n" + data).rpartition(b"\n" + NEW_ATTEMPT)
    return rest.partition(b"\n")[2] if found else data


def output_spans(chunks: Iterable[bytes]) -> list[tuple[int, int]]:
    """Return where a log has the job's output: in the last attempt, and in others up to their checkpoints.

    Each chunk is whole lines.
    """
    earlier: list[tuple[int, int]] = []  # As it was when the last attempt began.
    kept: list[tuple[int, int]] = []
    start = at = 0
    for chunk in chunks:
        for found in _ATTEMPTS.finditer(b"\n" + chunk):
            if found[1]:
                kept = [(first, min(last, int(found[1]))) for first, last in earlier if first < int(found[1])]
            else:
                earlier, kept = [*kept, (start, at + found.start())], []
                start = at + found.start()
        at += len(chunk)
    return [*kept, (start, at)]


def count_lines(log: Path) -> Counter[int]:
    """Return how many lines each rank has in the last attempt, and cut off a line that a crash has torn."""
    counts: Counter[bytes] = Counter()
    with contextlib.suppress(FileNotFoundError), log.open("r+b") as file:
        while chunk := file.read(_CHUNK) + file.readline():
            if torn := len(chunk) - chunk.rfind(b"\n") - 1:
                file.truncate(file.tell() - torn)
            if len(lines := _last_attempt(chunk)) < len(chunk):
                counts.clear()
            counts.update(_RANK.findall(lines, 0, len(lines) - torn))
    return Counter({int(rank): count for rank, count in counts.items()})


def last_printed(log: Path) -> bytes:
    """Return the last line of rank 0's stdout in the job's output, however much came after it."""
    if not log.exists() or not log.stat().st_size:
        return b""
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        text, end = b"", data.rfind(b"\n") + 1
        while end and b"\n" not in text.rstrip():
            start = data.rfind(b"\n", 0, end - 1) + 1
            if data[start : start + 3] in (b"0o ", b"0O "):
                text = next(parse(data[start:end])).text + text
            elif data[start : start + 2] == b"0h" and (found := _ATTEMPTS.match(b"\n" + data[start:end])):
                start = min(int(found[1] or 0), start)
            end = start
    return (text.strip().splitlines() or [b""])[-1].strip()
