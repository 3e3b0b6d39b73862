"""Any permutation of 2^D items in 2D - 1 rounds of swaps between neighbours (Benes).

A permutation lists, for each place of a subcube, the place that its item must reach.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hcrt.errors import Refused


class Round(NamedTuple):
    """Each place in `swapping` exchanges items with `place ^ 1 << bit`, which is in it too."""

    bit: int
    swapping: frozenset[int]


def benes_rounds(permutation: Sequence[int]) -> list[Round]:
    """Return rounds along bits 0, 1, .., D-1, .., 1, 0 that carry out a permutation. Some may be empty."""
    size = len(permutation)
    if size.bit_count() != 1:
        raise Refused(f"cannot permute {size} items; their number must be a power of two")
    if missing := set(range(size)).difference(permutation):
        raise Refused(f"no item goes to {min(missing)}; send the {size} items to 0..{size - 1}, one to each")
    if size == 1:
        return []

    targets = list(permutation)
    opening, closing = [], []
    top = size.bit_length() - 2
    for bit in range(top):
        mask = 1 << bit
        sides = _sides(targets, mask)
        opening.append(Round(bit, frozenset(at for at, side in sides.items() if at & mask != side)))
        late = (targets[at] for at, side in sides.items() if targets[at] & mask != side)
        closing.append(Round(bit, frozenset(late)))
        inner = {at & ~mask | side: targets[at] & ~mask | side for at, side in sides.items()}
        targets = [inner[at] for at in range(size)]
    middle = Round(top, frozenset(at for at, target in enumerate(targets) if at != target))
    return [*opening, middle, *reversed(closing)]


def _sides(targets: list[int], mask: int) -> dict[int, int]:
    """Send each item through one half of the cube, 0 or `mask`.

    Two items whose places, or whose targets, differ only in `mask` must take different halves.
    These constraints form cycles of even length, so going round each with alternate halves meets them.
    """
    bound_for = {target: at for at, target in enumerate(targets)}
    sides: dict[int, int] = {}
    for at in range(len(targets)):
        while at not in sides:
            sides[at], sides[at ^ mask] = 0, mask
            at = bound_for[targets[at ^ mask] ^ mask]
    return sides


def rotate(place: int, steps: int, dimension: int) -> int:
    """Rotate an address left: by 1 for the perfect shuffle, by -1 for its inverse."""
    steps %= dimension
    return (place << steps | place >> (dimension - steps)) & ((1 << dimension) - 1)


def shuffle_exchange_shifts(permutation: Sequence[int]) -> list[list[int]]:
    """Return 4D - 3 shifts that carry out a permutation on the shuffle-exchange network.

    A shift lists where each place's item goes. Only bit 0 has exchange links, so between two Benes
    rounds all items are shuffled or unshuffled, to bring the next round's bit there.
    """
    rounds = benes_rounds(permutation)
    places = range(len(permutation))
    dimension = len(permutation).bit_length() - 1
    shifts = []
    lowest = 0
    for bit, swapping in rounds:
        if bit != lowest:
            shifts.append([rotate(place, lowest - bit, dimension) for place in places])
            lowest = bit
        shifts.append([place ^ (rotate(place, bit, dimension) in swapping) for place in places])
    return shifts
