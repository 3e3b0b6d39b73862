"""The cases of a sweep: every combination of some lists, or the rows of a CSV table."""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hcrt.client.options import as_text
from hcrt.errors import Refused

MAX_JOBS = 1_000_000

_PLAIN_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9][0-9.]*,[0-9]+(?:[eE][-+]?[0-9]+)?")
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)


class Cell(NamedTuple):
    given: Any  # As the run records it.
    text: str  # As it is filled into text.
    value: Any  # As a function gets it.


Case = tuple[Cell, ...]


class Header(tuple[str, ...]):
    """The keys of a table. Placeholders may spell them in any letter case."""


@dataclass(frozen=True)
class Sweep:
    keys: tuple[str, ...] = ()
    columns: tuple[list[Cell], ...] = ()
    crossed: bool = True  # Every combination of the columns' cells, rather than row by row.

    @property
    def size(self) -> int:
        return math.prod(map(len, self.columns)) if self.crossed else len(self.columns[0])

    def __iter__(self) -> Iterator[Case]:
        return product(*self.columns) if self.crossed else zip(*self.columns, strict=True)


def read_sweep(given: object, folder: Path) -> Sweep:
    if isinstance(given, str):
        text = read_text(folder / Path(as_text(given)).expanduser(), "CSV UTF-8")
        try:
            return _from_table(text)
        except Refused as error:
            raise Refused(f"{given}: {error}") from None
    if not isinstance(given, dict) or not given:
        raise Refused('expected lists, as in { alpha = [0.1, 0.2] }, or a table\'s path, as in "cases.csv"')
    for key, values in given.items():
        if not isinstance(values, list) or not values:
            raise Refused(f"{key} must be a list of one or more values, not {values!r}")
    check_plain(given)
    return Sweep(tuple(given), tuple([Cell(v, _spell(v), v) for v in values] for values in given.values()))


def read_text(path: Path, kind: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(f"line {line} of {path.name} is not UTF-8: save the file as {kind}") from None
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None


def check_plain(value: object) -> None:
    """Refuse the values of TOML that the journal's JSON would not give back as they are."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_plain(item)
    elif not (
        isinstance(value, str)
        or (isinstance(value, int) and -(2**63) <= value < 2**64)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        raise Refused(f"{value} cannot be recorded as it is: put it in quotes, to pass it as text")


def _spell(value: object) -> str:
    if isinstance(value, bool | list | dict):
        return msgspec.json.encode(value).decode()
    return str(value)


def _from_table(text: str) -> Sweep:
    delimiter, rows = _delimited(text)
    _, header = next(rows, (0, []))
    columns: list[list[str]] = [[] for _ in header]
    for count, (line, row) in enumerate(rows):
        if count == MAX_JOBS:
            raise Refused(f"it has more than {MAX_JOBS:,} rows, the limit for a job file: split it")
        _check_row(line, row, header, delimiter)
        for column, cell in zip(columns, row, strict=False):
            column.append(cell)
    keys = Header(filter(None, header))
    if not keys or not columns[0]:
        raise Refused("it has no cases: it needs a row that names the keys, and then a row for each case")
    if len(columns[0]) > 2 and _TOTAL.fullmatch(word := next(column[-1] for column in columns if column[-1])):
        raise Refused(f'its last row, "{word}", looks like a sum: delete it or, if it is a case, move it up')
    if len(set(keys)) < len(keys):
        raise Refused(f'two columns are named "{max(keys, key=keys.count)}": rename one')
    named = (_cells(column) for key, column in zip(header, columns, strict=True) if key)
    return Sweep(keys, tuple(named), crossed=False)


def _delimited(text: str) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Return the delimiter, which a spreadsheet picks by its locale, and the rows that are not blank."""
    if declared := re.match(r"sep=(.)\n", text):  # Excel's own way to name it.
        return declared[1], _rows(text[declared.end() - 1 :], declared[1])
    header = re.search(r"^.*\w.*$", text, re.MULTILINE)
    delimiter = max(",;\t", key=re.sub('"[^"]*"', "", header[0] if header else "").count)
    return delimiter, _rows(text, delimiter)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise Refused(f"line {reader.line_num}: {error}; check its quotes") from None


def _check_row(line: int, row: list[str], header: list[str], delimiter: str) -> None:
    if any(header[len(row) :]):
        raise Refused(f'line {line} has no cell for "{next(filter(None, header[len(row) :]))}": add one')
    row += [""] * (len(header) - len(row))
    for index, cell in enumerate(row):
        if cell and (index >= len(header) or not header[index]):
            raise Refused(
                f'line {line} has "{cell}" in column {index + 1}, which has no name: the first row must '
                "name every column, with no title above it"
            )
        if "\0" in cell:
            raise Refused(f"line {line} holds a NUL byte: remove it")
        if delimiter != "," and "," in cell and _DECIMAL_COMMA.fullmatch(cell):
            raise Refused(
                f'line {line}: "{cell}" may be a number with a decimal comma, which programs would misread: '
                "write it with a point or, if it is text, save the table with commas between the cells"
            )


def _cells(column: list[str]) -> list[Cell]:
    if all(_PLAIN_NUMBER.fullmatch(text) and math.isfinite(float(text)) for text in column):
        return [
            Cell(text, text, int(text) if text.lstrip("+-").isdigit() else float(text)) for text in column
        ]
    return [Cell(text, text, text) for text in column]
