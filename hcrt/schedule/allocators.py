"""The allocators: which of the free nodes a job of some size gets."""

from functools import cache
from itertools import islice

from hcrt.errors import Refused
from hcrt.schedule.codes import BinaryCode, GrayCode, any_subcube, extended_orders
from hcrt.schedule.nodeset import NodeSet, subcube_set
from hcrt.topology.network import Network, numbers
from hcrt.topology.subcube import Subcube, bits


class Allocator:
    """A strict allocator of the paper: a job gets one window of its codes, its size rounded up."""

    seeks_subcubes = True

    def __init__(self, network: Network, code: type[BinaryCode] = GrayCode, codes: int = 1) -> None:
        self.network = network
        self._codes = {
            dimension: [code(order) for order in islice(extended_orders(dimension), codes)]
            for dimension in {cube.dimension for cube in network.cubes}
        }
        self.windows = cache(self._list_windows)

    def splits(self, size: int) -> bool:
        """Would it rather split a job of this size than keep it waiting?"""
        return False

    def dimensions(self, size: int) -> list[int]:
        """Return the dimensions of the subcubes that a job gets unless it is split, largest first."""
        return [(size - 1).bit_length()]

    def find(self, free: NodeSet, dimension: int) -> Subcube | None:
        """Return the first free subcube that this allocator recognises."""
        for cube in self.network.cubes:
            inside = free >> cube.base & (1 << cube.size) - 1
            if inside.bit_count() >> dimension and (found := self._search(inside, cube.dimension, dimension)):
                return Subcube(cube.base | found.base, found.free)
        return None

    def whole(self, free: NodeSet, size: int) -> list[Subcube] | None:
        pieces = []
        for dimension in self.dimensions(size):
            if not (piece := self.find(free, dimension)):
                return None
            pieces.append(piece)
            free ^= subcube_set(piece)
        return pieces

    def split(self, free: NodeSet, size: int) -> list[Subcube] | None:
        """Return exactly `size` nodes, taking the largest free subcube again and again."""
        if free.bit_count() < size:
            return None
        pieces = []
        for dimension in reversed(range(size.bit_length())):
            while size >> dimension and (piece := self.find(free, dimension)):
                pieces.append(piece)
                free ^= subcube_set(piece)
                size -= piece.size
        return pieces

    def _list_windows(self, dimension: int) -> dict[Subcube, tuple[int, ...]]:
        """List the plain code's windows, which are where jobs are moved to, with their nodes."""
        windows = (
            Subcube(cube.base | base, free)
            for cube in self.network.cubes
            if cube.dimension >= dimension
            for base, free in self._codes[cube.dimension][0].windows(dimension)
        )
        return {window: window.nodes for window in windows}

    def _search(self, free: NodeSet, cube_dimension: int, dimension: int) -> Subcube | None:
        for code in self._codes[cube_dimension]:
            if window := code.first(free, dimension):
                return window
        return None


class Complete(Allocator):
    """Gray windows first, then any subcube. Other sizes are exact: 6 nodes are 4 + 2, or smaller pieces."""

    def splits(self, size: int) -> bool:
        return size.bit_count() > 1

    def dimensions(self, size: int) -> list[int]:
        return [bit.bit_length() - 1 for bit in reversed(bits(size))]

    def _search(self, free: NodeSet, cube_dimension: int, dimension: int) -> Subcube | None:
        window = super()._search(free, cube_dimension, dimension)
        return window or any_subcube(free, cube_dimension, dimension)


class Auto(Complete):
    def splits(self, size: int) -> bool:
        return True


class Flat(Auto):
    """The first free nodes, wherever they are: the bound on utilisation."""

    seeks_subcubes = False

    def split(self, free: NodeSet, size: int) -> list[Subcube] | None:
        if free.bit_count() < size:
            return None
        return self.network.pieces(islice((node for node in self.network.nodes if free >> node & 1), size))


def parse_allocator(name: str, network: Network) -> Allocator:
    kind, colon, count = name.partition(":")
    match kind, numbers(count, ":") if colon else [1]:
        case "gray" | "buddy", [codes] if 1 <= codes <= 10_000:
            return Allocator(network, GrayCode if kind == "gray" else BinaryCode, codes)
        case "auto" | "complete" | "flat", _ if not colon:
            return {"auto": Auto, "complete": Complete, "flat": Flat}[kind](network)
    raise Refused(
        f"unknown allocator {name!r}; write auto, gray, gray:H, buddy, buddy:H, complete or flat, "
        "where H is a number of codes from 1 to 10000"
    )
