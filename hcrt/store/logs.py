"""A job's log: the output of all its ranks in one file, as lines ``<rank><mark> <text>``.

The mark is ``o`` for stdout, ``e`` for stderr and ``h`` for a remark of hcrt's own, in upper case if the text
had no newline. So each stream of each rank can be put together again byte for byte.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

Stream = Literal["o", "e", "h"]

_TAIL = 1 << 16
_STREAMS: dict[bytes, Stream] = {b"o": "o", b"e": "e", b"h": "h"}
_LINE = re.compile(rb"^(-?\d+)([oehOEH]) (.*\n)", re.MULTILINE)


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


def parse(data: bytes) -> Iterator[Line]:
    """Yield the whole lines of a log; a torn one at its end is left out."""
    for match in _LINE.finditer(data):
        rank, mark, text = match.groups()
        yield Line(int(rank), _STREAMS[mark.lower()], text if mark.islower() else text[:-1])


def last_lines(log: Path, count: int) -> list[Line]:
    """Return the last lines that are not blank. A job that printed nothing has no log."""
    if not log.exists():
        return []
    with log.open("rb") as file:
        if file.seek(max(log.stat().st_size - _TAIL, 0)):
            file.readline()
        return [line for line in parse(file.read()) if line.text.strip()][-count:]
