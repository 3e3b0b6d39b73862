"""Which subcubes of one cube an allocation strategy recognises (Chen and Shin).

A code lists a cube's nodes, and a *window* is a run of that list which forms a subcube. An extended code
is the plain one with its address bits in another order.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

from hcrt.schedule.nodeset import NodeSet, lower_halves, lowest
from hcrt.topology.subcube import Subcube, gray


class BinaryCode:
    """The buddy strategy: a window of 2^k positions starts at a multiple of 2^k."""

    def __init__(self, order: Sequence[int]) -> None:
        """`order` gives the address bit, counted from 0, that stands for each bit of the plain code."""
        self.bits = [1 << index for index in order]
        self._halves = lower_halves(len(order))

    def node(self, position: int) -> int:
        return sum(bit for index, bit in enumerate(self.bits) if position >> index & 1)

    def windows(self, dimension: int) -> Iterator[Subcube]:
        """List the windows in the order in which they are searched."""
        free = sum(self.bits[:dimension])
        for start in range(0, 1 << len(self.bits), 1 << dimension):
            yield Subcube(self.node(start) & ~free, free)

    def first(self, free: NodeSet, dimension: int) -> Subcube | None:
        """Return the first window whose nodes are all free."""
        bases = self._fold(free, dimension)
        return Subcube(self._earliest(bases), sum(self.bits[:dimension])) if bases else None

    def _fold(self, free: NodeSet, dimension: int) -> NodeSet:
        """Return the bases of the free subcubes that the code's lowest bits span."""
        for bit in self.bits[:dimension]:
            free &= free >> bit & self._halves[bit]
        return free

    def _earliest(self, nodes: NodeSet) -> int:
        for bit in reversed(self.bits):
            nodes = nodes & self._halves[bit] or nodes
        return nodes.bit_length() - 1


class GrayCode(BinaryCode):
    """The Gray strategy: a window starts at any multiple of half its size, and the last one wraps round."""

    def __init__(self, order: Sequence[int]) -> None:
        super().__init__(order)
        self._steps = cache(self._find_steps)

    def node(self, position: int) -> int:
        return super().node(gray(position))

    def windows(self, dimension: int) -> Iterator[Subcube]:
        if dimension in (0, len(self.bits)):
            yield from super().windows(dimension)
            return
        halves = list(super().windows(dimension - 1))
        for half, following in zip(halves, halves[1:] + halves[:1], strict=True):
            yield Subcube(half.base & following.base, half.free | half.base ^ following.base)

    def first(self, free: NodeSet, dimension: int) -> Subcube | None:
        if dimension == 0:
            return super().first(free, 0)
        if not (halves := self._fold(free, dimension - 1)):
            return None
        steps = self._steps(dimension - 1)
        starts = 0
        for bit, leaving in steps:
            pairs = halves & halves >> bit & self._halves[bit]
            if pairs:
                starts |= (pairs | pairs << bit) & leaving
        if not starts:
            return None
        start = self._earliest(starts)
        step = next(bit for bit, leaving in steps if leaving >> start & 1)
        return Subcube(start & ~step, sum(self.bits[: dimension - 1]) | step)

    def _find_steps(self, skipped: int) -> list[tuple[int, NodeSet]]:
        """Pair each bit with the nodes that the code, without its lowest bits, leaves by flipping it.

        A word of even parity flips its lowest bit, and any other the bit above its lowest 1.
        """
        bits = self.bits[skipped:]
        odd = 0
        for bit in bits:
            odd ^= self._halves[bit] << bit
        steps = [(bits[0], ~odd)]
        for bit, above in zip(bits, bits[1:] + bits[-1:], strict=True):
            steps.append((above, odd & ~self._halves[bit]))
            odd &= self._halves[bit]
        return steps

    def _earliest(self, nodes: NodeSet) -> int:
        reflected = False  # The second half of a Gray code runs backwards.
        for bit in reversed(self.bits):
            first_half = nodes & (self._halves[bit] << bit if reflected else self._halves[bit])
            nodes, reflected = first_half or nodes, not first_half
        return nodes.bit_length() - 1


def any_subcube(free: NodeSet, cube_dimension: int, dimension: int) -> Subcube | None:
    """Complete recognition: return a free subcube if there is one."""
    halves = list(lower_halves(cube_dimension).items())

    def grow(bases: NodeSet, spanned: int, missing: int, bits: list[tuple[int, NodeSet]]) -> Subcube | None:
        if not missing:
            return Subcube(lowest(bases), spanned)
        # A bit along which too few of these subcubes pair up is of no use to any larger one.
        enough = 1 << (missing - 1)
        paired = [(bit, half, bases & bases >> bit & half) for bit, half in bits]
        paired = [entry for entry in paired if entry[2] and entry[2].bit_count() >= enough]
        useful = [entry[:2] for entry in paired]
        for index in range(len(paired) - missing + 1):
            bit, _, pairs = paired[index]
            if found := grow(pairs, spanned | bit, missing - 1, useful[index + 1 :]):
                return found
        return None

    return grow(free, 0, dimension, halves) if free else None


def extended_orders(dimension: int) -> Iterator[list[int]]:
    """List the fewest bit orders such that every set of bits begins one of them, the plain order first.

    They are the chains of de Bruijn's symmetric decomposition. Read a set as brackets, each member closing
    the nearest open non-member below it: a chain starts at a set whose members all close one, and adds the
    unpaired bits one by one.
    """
    for size in range(dimension // 2 + 1):
        for members in combinations(range(dimension), size):
            unpaired: list[int] = []
            closed = []
            for index in range(dimension):
                if index not in members:
                    unpaired.append(index)
                elif unpaired:
                    closed.append(unpaired.pop())
            if len(closed) == size:
                yield [*members, *unpaired, *closed]
