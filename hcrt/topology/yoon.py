"""Yoon's node-disjoint paths in a hypercube.

A path is a *row*: the bits to flip, as a list of blocks. The bits within a block may be flipped in any
order, and whatever orders are chosen, no two rows share an inner node (Theorems 3.2 and 3.3). So each
row gets round the faults by a small search of its own.
"""

from collections.abc import Callable

from hcrt.topology.faults import Faults
from hcrt.topology.network import Hypercube
from hcrt.topology.subcube import bits

Row = list[list[int]]

_DEAD_ENDS_PER_ROW = 24  # A block of b bits spans 2^b nodes; max-flow is the cheaper way past this.


def short_rows(order: list[int]) -> list[Row]:
    """Return the shifted matrix of the differing bits: row i is `order` rotated left by i."""
    rows = []
    for shift in range(len(order)):
        first, *rest = order[shift:] + order[:shift]
        inner, last = rest[:-1], rest[-1:]
        turn = len(order) - shift - 1 if shift > 1 else len(inner)  # Where order[0] stands.
        blocks = [[first], inner[:turn], inner[turn : turn + 1], inner[turn + 1 :], last]
        rows.append([block for block in blocks if block])
    return rows


def long_rows(differing: list[int], equal: list[int]) -> list[Row]:
    """Return the rows that are two hops longer: out along an equal bit, across, and back."""
    return [[[bit], differing, [bit]] for bit in equal]


def relevant(faults: Faults, source: int, target: int) -> Faults:
    """Return the faults that a row can meet: no row strays along more than one equal bit."""
    equal = ~(source ^ target)

    def near(node: int) -> bool:
        return ((node ^ source) & equal).bit_count() < 2

    return Faults(
        frozenset(filter(near, faults.nodes)),
        frozenset(ends for ends in faults.links if all(map(near, ends))),
    )


def follow(row: Row, source: int, allow: Callable[[int, int], bool]) -> list[int] | None:
    """Return a path along a row that takes allowed hops only, in the row's own order where it can."""
    path = [source]
    dead_ends: set[int] = set()
    for block in row:
        start = path[-1]
        end = start ^ sum(block)
        while (node := path[-1]) != end:
            for bit in block:
                if (node ^ end) & bit and node ^ bit not in dead_ends and allow(node, node ^ bit):
                    path.append(node ^ bit)
                    break
            else:
                if node == start or len(dead_ends) == _DEAD_ENDS_PER_ROW:
                    return None
                dead_ends.add(path.pop())
    return path


def yoon_paths(cube: Hypercube, source: int, target: int, faults: Faults) -> list[list[int]]:
    """Return the disjoint paths, of k or k + 2 hops for k differing bits, that the method finds."""
    near = relevant(faults, source, target)

    def allow(node: int, neighbour: int) -> bool:
        return near.allow(node, neighbour) and neighbour in cube

    def paths(rows: list[Row]) -> list[list[int]]:
        return [path for row in rows if (path := follow(row, source, allow))]

    differing = bits(source ^ target)
    bad_starts = [bit for bit in differing if not allow(source, source ^ bit)]
    bad_ends = [bit for bit in differing if not allow(target, target ^ bit)]
    paired = _paired(differing, bad_starts, bad_ends)
    short: list[list[int]] = []
    for order in (paired, differing[::-1], differing[1::2] + differing[::2]):
        if len(short) < len(differing) - max(len(bad_starts), len(bad_ends)):
            rows = [row for row in short_rows(order) if row[-1][0] not in bad_ends]
            short = max(short, paths(rows), key=len)
    equal = [bit for bit in bits(cube.cube_of(source).free) if bit not in differing]
    return short + paths(long_rows(differing, [bit for bit in equal if allow(target, target ^ bit)]))


def _paired(differing: list[int], bad_starts: list[int], bad_ends: list[int]) -> list[int]:
    """Order the bits so that the rows that cannot start are those that cannot end, and few are lost.

    A row ends with the bit that stands before its first.
    """
    both = [bit for bit in bad_ends if bit in bad_starts]
    ends = [bit for bit in bad_ends if bit not in both]
    starts = [bit for bit in bad_starts if bit not in both]
    order = [bit for pair in zip(ends, starts, strict=False) for bit in pair]
    order[1:1] = both
    return order + [bit for bit in differing if bit not in order]
