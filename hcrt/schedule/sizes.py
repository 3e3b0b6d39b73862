"""Amounts of memory, as users write and read them. As in Slurm, every unit is a power of 1024."""

import re

from hcrt.errors import Refused

MIB = 1 << 20
_UNITS = " KMGT"
_LARGEST = 1 << 60


def parse_size(value: object) -> int:
    """Return the bytes in a number, or in text with a unit.

    >>> parse_size("2G") == 2 << 30, parse_size("1.5 GiB") == 1536 * MIB
    (True, True)
    """
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])I?)?B?", str(value).strip().upper())
    if not found:
        raise Refused(f'{value!r} is no size: give text such as "500M", "2G" or "1.5GiB"')
    size = float(found[1]) * 1024 ** _UNITS.index(found[2] or " ")
    if not MIB <= size <= _LARGEST:
        raise Refused(f'{value!r} is {size:g} bytes: give at least 1 MiB and a unit, as in "500M" or "2G"')
    return int(size)


def size_text(size: int) -> str:
    """Write bytes in a few characters, which `parse_size` can read.

    >>> size_text(300 * MIB), size_text(1536 * MIB), size_text(200_000)
    ('300 MiB', '1.5 GiB', '0.2 MiB')
    """
    if size >= 1 << 30:
        return f"{round(size / (1 << 30), 2):g} GiB"
    return f"{round(size / MIB, None if size >= 10 * MIB else 1):g} MiB"
