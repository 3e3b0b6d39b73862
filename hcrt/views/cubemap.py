"""A network as a map for a terminal.

Each constituent cube is a tile, laid out as a Karnaugh map: an address's high bits choose the row and its low
bits the column, both in Gray order. So cells that touch are neighbours, and a subcube is a block, or blocks
that mirror each other. Tiles stand side by side in bands: a torus's row, or a tree's level.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.text import Text

from hcrt.topology.network import Network, TorusCube
from hcrt.topology.subcube import Subcube, gray

_WIDEST_CELL = 18
_NARROWEST_BOX = 3
_CORNERS = " ╷╵│╶┌└├╴┐┘┤─┬┴┼"  # By the arms that they have: 1 down, 2 up, 4 right, 8 left.

Grid = list[list[int | None]]  # Of nodes; None where an incomplete cube has none.


class Look(NamedTuple):
    """How a node is drawn. Nodes that touch and look alike make one block."""

    mark: str  # One character.
    title: str = ""
    style: str = ""


class _Shape(NamedTuple):
    bands: list[list[Grid]]
    regular: bool  # Whether a column of the map means the same in every band.
    gap: int  # Between tiles.


class CubeMap:
    """The most legible layout that fits in a space or, if none does, the lowest."""

    def __init__(self, network: Network, width: int, height: int) -> None:
        self._network = network
        self._margin = max(len(network.name(cube.base)) for cube in network.cubes) + 1
        room = max(width - self._margin, 1)
        layouts = [
            (shape, boxed, cell)
            for boxed in (True, False)
            for shape in _shapes(network, room)
            if (cell := _cell_width(shape, boxed, room)) >= (_NARROWEST_BOX if boxed else 1)
        ]
        fitting = (layout for layout in layouts if _height(*layout[:2]) <= height)
        self._shape, self._boxed, self._cell = next(fitting, None) or min(
            layouts, key=lambda layout: _height(*layout[:2])
        )

    def draw(self, look: Callable[[int], Look]) -> list[Text]:
        shape = self._shape
        lines = [Text(" " * self._margin + self._header(), "dim")] if shape.regular else []
        for band in shape.bands:
            tiles = [self._tile([[None if n is None else look(n) for n in row] for row in g]) for g in band]
            labels = [self._label(rows) for rows in zip(*band, strict=True)]
            if self._boxed:
                labels = [*(text for label in labels for text in ("", label)), ""]
            for label, *parts in zip(labels, *tiles, strict=True):
                margin = (label.rjust(self._margin - 1) + " ", "dim")
                lines.append(Text.assemble(margin, Text(" " * shape.gap).join(parts)))
        return lines

    def _names(self, nodes: Sequence[int | None]) -> list[str]:
        return [self._network.name(node) for node in nodes if node is not None]

    def _label(self, rows: Sequence[list[int | None]]) -> str:
        """Name a line of the map by what its addresses share or, in an irregular map, by its first cube."""
        nodes = [node for row in (rows if self._shape.regular else rows[:1]) for node in row]
        if len(nodes) == self._network.size:
            return ""
        width = len(rows[0]).bit_length() - 1
        pattern = _pattern(self._names(nodes))
        return pattern[: len(pattern) - width] + "*" * width

    def _header(self) -> str:
        """Give the bits that fill in the rows' stars, for as many columns as there is room for."""
        rows = [grid[0] for grid in self._shape.bands[-1]]
        whole = _pattern(self._names([node for row in rows for node in row]))
        stars = [at for at, digit in enumerate(whole) if digit == "*"]
        pitch, columns = self._cell + self._boxed, len(rows[0])
        step = next((n for n in (1, 2, 4, 8, 16) if n <= columns and n * pitch > len(stars)), 0)
        if not step:
            return ""

        def heading(nodes: list[int | None]) -> str:
            pattern = _pattern(self._names(nodes))
            return "".join(pattern[at] for at in stars if pattern).ljust(step * pitch)

        tiles = ["".join(heading(row[at : at + step]) for at in range(0, columns, step)) for row in rows]
        return (" " * self._shape.gap).join(" " * self._boxed + tile for tile in tiles)

    def _tile(self, looks: list[list[Look | None]]) -> list[Text]:
        if self._boxed:
            return list(_boxes(looks, self._cell))
        return [
            Text.assemble(*((at.mark * self._cell, at.style) if at else " " * self._cell for at in row))
            for row in looks
        ]


def _pattern(names: list[str]) -> str:
    return "".join(digits[0] if len(set(digits)) == 1 else "*" for digits in zip_longest(*names))


def _grid(network: Network, cube: Subcube, columns: int) -> Grid:
    columns = min(columns, cube.size)
    rows = -(-min(cube.size, network.size) // columns)
    nodes = [[cube.base | gray(y) * columns | gray(x) for x in range(columns)] for y in range(rows)]
    return [[node if node in network else None for node in row] for row in nodes]


def _shapes(network: Network, room: int) -> Iterator[_Shape]:
    """Yield ways to lay a network out, the best first: squarish, then wider, then with tiles packed."""
    dimension = network.cubes[-1].dimension
    widest = min(dimension, room.bit_length() - 1)
    abreast = network.columns if isinstance(network, TorusCube) else 1
    for bits in range(min((dimension + 1) // 2, widest), widest + 1):
        grids = [_grid(network, cube, 1 << bits) for cube in network.cubes]
        yield _Shape([grids[at : at + abreast] for at in range(0, len(grids), abreast)], True, 1)
    for gap in (1, 0):
        bands, used = [[grids[0]]], len(grids[0][0])
        for grid in grids[1:]:
            used += gap + len(grid[0])
            if used > room or len(grid) > 1:
                bands.append([])
                used = len(grid[0])
            bands[-1].append(grid)
        yield _Shape(bands, False, gap)


def _cell_width(shape: _Shape, boxed: bool, room: int) -> int:
    if boxed and not shape.regular:
        return 0
    widths = (
        (room + shape.gap - len(band) * (shape.gap + boxed)) // sum(len(grid[0]) for grid in band) - boxed
        for band in shape.bands
    )
    return min(*widths, _WIDEST_CELL if boxed else 4)


def _height(shape: _Shape, boxed: bool) -> int:
    return shape.regular + sum(len(band[0]) * (1 + boxed) + boxed for band in shape.bands)


def _boxes(looks: list[list[Look | None]], cell: int) -> Iterator[Text]:
    """Draw a tile with a wall around each block, and each block's title in its first row."""
    columns = len(looks[0])

    def at(y: int, x: int) -> Look | None:
        return looks[y][x] if 0 <= y < len(looks) and 0 <= x < columns else None

    for y in range(len(looks) + 1):
        walls = Text()
        for x in range(columns + 1):
            nw, ne, sw, se = at(y - 1, x - 1), at(y - 1, x), at(y, x - 1), at(y, x)
            arms = (sw != se) + 2 * (nw != ne) + 4 * (ne != se) + 8 * (nw != sw)
            inside = se.style if se else ""
            walls.append(_CORNERS[arms], "dim" if arms else inside)
            if x < columns:
                walls.append(*((" " * cell, inside) if ne == se else ("─" * cell, "dim")))
        yield walls
        if y == len(looks):
            return
        line, x = Text(), 0
        while x <= columns:
            look, first = at(y, x), x
            line.append("│" if at(y, x - 1) != look else " ", "dim")
            while (x := x + 1) < columns and at(y, x) == look:
                pass
            if first < columns:
                width = (x - first) * (cell + 1) - 1
                titled = (
                    look and look.title and width > 9 and look not in (at(y - 1, n) for n in range(first, x))
                )
                words = Text(f" {look.mark} {look.title if titled else ''}".rstrip() if look else "")
                words.truncate(width, overflow="ellipsis", pad=True)
                line.append(words.plain, look.style if look else "")
        yield line
