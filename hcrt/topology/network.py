"""The networks that hcrt runs on. Each is made of hypercubes whose free bits are the lowest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

from hcrt.errors import Refused
from hcrt.topology.subcube import Subcube, bits, cover, gray, position, sdf_hop

KINDS = "hypercube, hypercube:D, torus-cube:LxMxN, tree-cube:D"
MAX_DIMENSION = 20
MAX_NODES = 1 << (MAX_DIMENSION + 1)


class Network(ABC):
    """Nodes, links, default routes and addresses. Nothing is listed until it is asked for."""

    spec: str
    size: int
    _first = 0  # The lowest node.

    @abstractmethod
    def __contains__(self, node: int) -> bool: ...

    @abstractmethod
    def cube_of(self, node: int) -> Subcube:
        """Return the constituent cube that holds a node."""

    @abstractmethod
    def axes(self, node: int) -> list[list[int]]:
        """Return a node's neighbours by axis: the cube's bits from high to low, then the other axes."""

    @abstractmethod
    def distance(self, node: int, target: int) -> int:
        """Return the hops of the default route, which is a shortest one."""

    @abstractmethod
    def next_hop(self, node: int, target: int) -> int:
        """Return the next node of the default route to another node."""

    @abstractmethod
    def name(self, node: int) -> str: ...

    @abstractmethod
    def _address(self, digits: str) -> int:
        """Return the node that a string of bits would name, or -1."""

    @cached_property
    def cubes(self) -> tuple[Subcube, ...]:
        """The constituent cubes, within which jobs get their subcubes."""
        cubes = [self.cube_of(self._first)]
        while (following := cubes[-1].base + cubes[-1].size) < self._first + self.size:
            cubes.append(self.cube_of(following))
        return tuple(cubes)

    @cached_property
    def nodes(self) -> tuple[int, ...]:
        """The nodes in the order in which a launch's ranks take them: cube by cube, by Gray position."""
        return tuple(cube.base | gray(at) for cube in self.cubes for at in range(min(cube.size, self.size)))

    def neighbours(self, node: int) -> list[int]:
        return [neighbour for axis in self.axes(node) for neighbour in axis]

    def pieces(self, nodes: Iterable[int]) -> list[Subcube]:
        """Return few subcubes, each within one constituent cube, that make up the nodes; largest first."""
        by_cube: dict[Subcube, list[int]] = {}
        for node in nodes:
            by_cube.setdefault(self.cube_of(node), []).append(node)
        pieces = [piece for part in by_cube.values() for piece in cover(part)]
        return sorted(pieces, key=lambda piece: (-piece.dimension, piece.base))

    def rank_order(self, nodes: Iterable[int]) -> list[int]:
        """Return a grant's nodes in the order in which a job's ranks take them. Embeddings rely on it."""
        return [node for piece in self.pieces(nodes) for node in piece.nodes]

    def describe(self, nodes: Iterable[int]) -> str:
        """Write nodes as subcubes, such as `00**+110*`."""
        return "+".join(map(self.subcube_name, self.pieces(nodes)))

    def subcube_name(self, subcube: Subcube) -> str:
        digits = reversed(self.name(subcube.base))
        return "".join("*" if subcube.free >> at & 1 else digit for at, digit in enumerate(digits))[::-1]

    def parse_node(self, text: str) -> int:
        node = self._address(text)
        if node not in self:
            raise Refused(
                f"{text!r} is no node of this {self.spec} of {self.size} nodes; "
                f"give an address such as {self.name(self._example().base)}"
            )
        return node

    def parse_subcube(self, text: str) -> Subcube:
        """Read a subcube whose free bits are `*` or `x`. All its nodes must be in one constituent cube."""
        lowest, highest = (self._address(text.replace("*", bit).replace("x", bit)) for bit in "01")
        subcube = Subcube(lowest, lowest ^ highest)
        in_one_cube = lowest in self and highest in self.cube_of(lowest)
        if not in_one_cube or not all(node in self for node in subcube.nodes):
            raise Refused(
                f"{text!r} is no subcube of this {self.spec} of {self.size} nodes; write an address "
                f"with * or x for each free bit, such as {self.subcube_name(self._example())}"
            )
        return subcube

    def _example(self) -> Subcube:
        """Return a small subcube, to show in a message."""
        base, free = self.cube_of(self._first + self.size - 1)
        return Subcube(base, free & 1)


def _is_binary(text: str) -> bool:
    return bool(text) and not text.strip("01")


class Hypercube(Network):
    """The first `size` Gray positions of the smallest cube that holds them."""

    spec = "hypercube"

    def __init__(self, size: int) -> None:
        self.size = size
        self.dimension = (size - 1).bit_length()
        self._cube = Subcube(0, (1 << self.dimension) - 1)
        self._bits = bits(self._cube.free)[::-1]
        self._complete = size == self._cube.size

    def __contains__(self, node: int) -> bool:
        return 0 <= node <= self._cube.free and (self._complete or position(node) < self.size)

    def cube_of(self, node: int) -> Subcube:
        return self._cube

    def axes(self, node: int) -> list[list[int]]:
        return [[node ^ bit] if node ^ bit in self else [] for bit in self._bits]

    def neighbours(self, node: int) -> list[int]:
        if self._complete:
            return [node ^ bit for bit in self._bits]
        at = position(node)  # Flipping a bit of a node flips that bit of its position and all below.
        return [node ^ bit for bit in self._bits if at ^ (2 * bit - 1) < self.size]

    def distance(self, node: int, target: int) -> int:
        return (node ^ target).bit_count()

    next_hop = staticmethod(sdf_hop)

    def name(self, node: int) -> str:
        return f"{node:0{self.dimension}b}"

    def _address(self, digits: str) -> int:
        return int(digits, 2) if _is_binary(digits) and len(digits) == max(self.dimension, 1) else -1


class TorusCube(Network):
    """Kini's torus-embedded hypercube: a ring of rows, times a ring of columns, times a cube.

    A node is `(row * columns + column) << dimension | corner`, and is written as these three in binary.
    """

    def __init__(self, rows: int, columns: int, cube_size: int) -> None:
        self.spec = f"torus-cube:{rows}x{columns}x{cube_size}"
        self.size = rows * columns * cube_size
        self.rows, self.columns = rows, columns
        self.dimension = (cube_size - 1).bit_length()
        self._free = cube_size - 1
        self._bits = bits(self._free)[::-1]
        self._column_width = (columns - 1).bit_length()
        self._width = max((rows - 1).bit_length() + self._column_width + self.dimension, 1)

    def __contains__(self, node: int) -> bool:
        return 0 <= node < self.size

    def cube_of(self, node: int) -> Subcube:
        return Subcube(node & ~self._free, self._free)

    def cell(self, node: int) -> tuple[int, int]:
        """Return a node's row and column."""
        return divmod(node >> self.dimension, self.columns)

    def _at(self, row: int, column: int, node: int) -> int:
        return (row % self.rows * self.columns + column % self.columns) << self.dimension | node & self._free

    def axes(self, node: int) -> list[list[int]]:
        row, column = self.cell(node)
        # A ring of two has one link, and a ring of one has none.
        return [
            *([node ^ bit] for bit in self._bits),
            [self._at(row + step, column, node) for step in (1, -1)[: self.rows - 1]],
            [self._at(row, column + step, node) for step in (1, -1)[: self.columns - 1]],
        ]

    def _ahead(self, node: int, target: int) -> tuple[int, int]:
        """Return how many rows and columns lie between two nodes, going forward."""
        (row, column), (target_row, target_column) = self.cell(node), self.cell(target)
        return (target_row - row) % self.rows, (target_column - column) % self.columns

    def distance(self, node: int, target: int) -> int:
        rows, columns = self._ahead(node, target)
        in_cube = ((node ^ target) & self._free).bit_count()
        return in_cube + min(rows, self.rows - rows) + min(columns, self.columns - columns)

    def next_hop(self, node: int, target: int) -> int:
        if differing := (node ^ target) & self._free:
            return sdf_hop(node, node ^ differing)
        row, column = self.cell(node)
        rows, columns = self._ahead(node, target)
        if rows:
            return self._at(row + (1 if 2 * rows <= self.rows else -1), column, node)
        return self._at(row, column + (1 if 2 * columns <= self.columns else -1), node)

    def name(self, node: int) -> str:
        row, column = self.cell(node)
        return f"{(row << self._column_width | column) << self.dimension | node & self._free:0{self._width}b}"

    def _address(self, digits: str) -> int:
        if not _is_binary(digits) or len(digits) != self._width:
            return -1
        written = int(digits, 2)
        row, column = divmod(written >> self.dimension, 1 << self._column_width)
        return self._at(row, column, written) if row < self.rows and column < self.columns else -1


class TreeCube(Network):
    """The tree-hypercube: a binary tree, each level of which is a cube.

    Node `x` of a level is `1 << level | x`, and is written as `x` in `level` bits; the root as `root`.
    """

    _first = 1

    def __init__(self, depth: int) -> None:
        self.spec = f"tree-cube:{depth}"
        self.size = (2 << depth) - 1
        self.depth = depth

    def __contains__(self, node: int) -> bool:
        return 1 <= node <= self.size

    def cube_of(self, node: int) -> Subcube:
        first = 1 << (node.bit_length() - 1)
        return Subcube(first, first - 1)

    def axes(self, node: int) -> list[list[int]]:
        level = node.bit_length() - 1
        return [
            *([node ^ 1 << at] if at < level else [] for at in reversed(range(self.depth))),
            [other for other in (node >> 1, 2 * node, 2 * node + 1) if other in self],
        ]

    def distance(self, node: int, target: int) -> int:
        upper, lower = sorted((node, target))
        levels = lower.bit_length() - upper.bit_length()
        return levels + (upper ^ lower >> levels).bit_count()

    def next_hop(self, node: int, target: int) -> int:
        # Cross on the upper of the two levels: below it there are more bits to flip.
        levels = target.bit_length() - node.bit_length()
        if levels < 0:
            return node >> 1
        if node != target >> levels:
            return sdf_hop(node, target >> levels)
        return target >> (levels - 1)

    def name(self, node: int) -> str:
        return f"{node:b}"[1:] or "root"

    def _address(self, digits: str) -> int:
        if digits == "root":
            return 1
        return int("1" + digits, 2) if _is_binary(digits) else -1


def numbers(text: str, separator: str) -> list[int]:
    """Read the whole numbers of a specification. Anything else gives none."""
    words = text.split(separator)
    return [int(word) for word in words] if all(w.isdecimal() and len(w) < 100 for w in words) else []


def parse_network(spec: str, size: int | None) -> Network:
    """Build the network that `--topology` names. A plain `hypercube` takes any size; others fix their own."""
    kind, colon, shape = spec.partition(":")
    network: Network
    match kind, numbers(shape, "x"):
        case "hypercube", [] if not colon:
            if size is None or size < 1:
                raise Refused("a hypercube needs a size of 1 or more; give --size N, or write hypercube:D")
            _check_size(spec, size)
            return Hypercube(size)
        case "hypercube", [dimension]:
            network = Hypercube(1 << check_dimension(spec, dimension))
        case "tree-cube", [depth]:
            network = TreeCube(check_dimension(spec, depth))
        case "torus-cube", [rows, columns, cube_size]:
            if not rows or not columns or cube_size.bit_count() != 1:
                raise Refused(
                    f"{spec!r} needs rings of 1 or more and a cube whose size is a power of two, "
                    "as in torus-cube:3x5x8"
                )
            _check_size(spec, rows * columns * cube_size)
            network = TorusCube(rows, columns, cube_size)
        case _:
            raise Refused(f"unknown topology {spec!r}; write one of {KINDS}")
    if size is not None and size != network.size:
        raise Refused(f"{spec} has {network.size} nodes, not {size}; leave the size out, or make them agree")
    return network


def check_dimension(spec: str, dimension: int) -> int:
    if dimension > MAX_DIMENSION:
        raise Refused(f"{spec} is too large; choose a D of at most {MAX_DIMENSION}")
    return dimension


def _check_size(spec: str, size: int) -> None:
    if size > MAX_NODES:
        raise Refused(f"{spec} with {size:,} nodes is too large; choose at most {MAX_NODES:,}")
