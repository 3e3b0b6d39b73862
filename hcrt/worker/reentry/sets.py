"""Rebuilds a set with every member in the slot that it had, so that it goes on yielding them in that order.

That order depends on the set's history, which a pickle forgets, and a sum or a random draw may depend on the
order. CPython's table is read directly, but is built again through the set's own methods.
"""

import contextlib
import ctypes
from typing import Any

import numpy as np

# The table's size, where `pop` looks next, the slot and hash of each member, and the slots of removed ones.
Table = tuple[int, int, bytes, bytes, bytes]

_SMALLEST = 8
_PLACEHOLDER = 1 << 60  # Adding it changes no bit of a hash that picks a slot.


class _Header(ctypes.Structure):
    _fields_ = [
        ("object", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")),
    ]


def table_of(members: set[Any]) -> Table:
    header = _Header.from_address(id(members))
    assert header.used == len(members)
    size = header.mask + 1
    keys, hashes = np.frombuffer(ctypes.string_at(header.table, 16 * size), np.int64).reshape(size, 2).T
    used, removed = (keys != 0) & (hashes != -1), (keys != 0) & (hashes == -1)
    return (
        size,
        header.finger,
        used.nonzero()[0].tobytes(),
        hashes[used].tobytes(),
        removed.nonzero()[0].tobytes(),
    )


def refill(target: set[Any], members: list[Any], table: Table) -> bool:
    """Give a set these members, and return whether their order is as it was or never could be."""
    size, finger, *columns = table
    slots, hashes, removed = (np.frombuffer(column, np.int64).tolist() for column in columns)
    target.clear()
    target.update(members)
    if list(map(hash, members)) != hashes:  # They go by address, so their order differs in every run.
        return True
    _Header.from_address(id(target)).finger = finger
    if table_of(target) == table or not (slots or removed):
        return True
    target.clear()
    placeholders: dict[int, object] = {slot: _PLACEHOLDER + slot for slot in slots + removed}
    if size > _SMALLEST:
        first = next(iter(placeholders))
        placeholders[first] = _grow(target, size, first)
    for placeholder in placeholders.values():
        target.add(placeholder)
    for slot, member in zip(slots, members, strict=True):  # Each takes the one slot that has been freed.
        target.remove(placeholders[slot])
        target.add(member)
    for slot in removed:
        target.remove(placeholders[slot])
    return table_of(target) == table


class _Clash(int):
    """An integer that cannot be compared with another, once it is `armed`."""

    armed = False
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        if self.armed:
            raise LookupError
        return False


def _grow(target: set[Any], size: int, slot: int) -> object:
    """Give an empty set a table of this size, and return the placeholder that is left in the slot.

    A set makes room for all of a dict's keys before it adds them, and here the second of them fails.
    """
    first, second = _Clash(_PLACEHOLDER + slot), _Clash(_PLACEHOLDER + slot)
    keys = dict.fromkeys([first, second, *range(size // 2 - 3)])
    first.armed = second.armed = True
    with contextlib.suppress(LookupError):
        target.update(keys)
    return first
