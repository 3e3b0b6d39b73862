"""Plain tables, one line a row."""

import shutil
import sys
import unicodedata
from collections.abc import Sequence

from hcrt.views.words import label as label
from hcrt.views.words import printable, shorten
from hcrt.views.words import subcubes as subcubes


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print aligned columns, those named in `right` to the right. On a terminal, the last is cut to fit."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    room = max(shutil.get_terminal_size().columns - sum(width + 2 for width in widths[:-1]), 20)
    on_terminal = sys.stdout.isatty()
    for *cells, last in lines:
        padded = [
            " " * (width - _width(cell)) + cell if title in right else cell + " " * (width - _width(cell))
            for title, cell, width in zip(header, cells, widths, strict=False)
        ]
        print("  ".join([*padded, shorten(last, room) if on_terminal else last]).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
