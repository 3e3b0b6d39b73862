"""Reads and sets the values that wait on CPython's own stack while a call runs.

In `return seed, iterate(...)` the seed has been loaded before the loop begins, so restoring its variable is
not enough. No interface shows a running frame's stack. Its depth follows from the bytecode, and it lies right
behind the frame's variables.
"""

import ctypes
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FrameType

_IS_KNOWN = sys.version_info < (3, 15) and "t" not in sys.abiflags  # That marks a free-threaded build.
_WORD = ctypes.sizeof(ctypes.c_void_p)
_UNCOUNTED, _NUMBER = 1, 2  # From Python 3.14 on, these bits mark a reference that is borrowed, or is none.
_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def operands(frame: FrameType) -> dict[int, object]:
    """Return the data that waits for a frame's present call to return, by its place on the stack."""
    found = {}
    for place in range(_waiting(frame.f_code, frame.f_lasti) if _IS_KNOWN else 0):
        word = _slot(frame, place).value
        if word > _UNCOUNTED and not word & _NUMBER:
            found[place] = ctypes.cast(word & ~_UNCOUNTED, ctypes.py_object).value
    return {place: value for place, value in found.items() if _is_data(value, found.get(place - 1))}


def replace(frame: FrameType, place: int, value: object) -> None:
    if place not in (old := operands(frame)):
        return
    slot = _slot(frame, place)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    if not slot.value & _UNCOUNTED:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old[place]))
    slot.value = id(value)
    if sys.version_info >= (3, 14) and sys._is_immortal(value):
        slot.value |= _UNCOUNTED


def depths(code: CodeType) -> dict[int, int]:
    """Return how many values are on the stack before each instruction, by its offset."""
    bytecode = dis.Bytecode(code)
    instructions = {item.offset: item for item in bytecode}
    following = dict(itertools.pairwise(instructions))
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    due, found = [(0, 0), *((it.target, it.depth + it.lasti + 1) for it in handlers)], dict[int, int]()
    while due:
        offset, depth = due.pop()
        if offset in found:
            continue
        # Before Python 3.13 a generator begins by dropping a value that no instruction has pushed.
        item, found[offset] = instructions[offset], (depth := max(depth, 0))
        if item.opcode in dis.hasjrel:
            due.append((item.argval, depth + dis.stack_effect(item.opcode, item.arg, jump=True)))
        if not item.opname.startswith(_ENDS):
            due.append((following[offset], depth + dis.stack_effect(item.opcode, item.arg, jump=False)))
    return found


@functools.lru_cache(256)
def _waiting(code: CodeType, offset: int) -> int:
    pairs = itertools.pairwise(dis.get_instructions(code))
    after = next(
        (it for call, it in pairs if call.offset <= offset < it.offset and call.opname in _CALLS), None
    )
    return depths(code)[after.offset] - 1 if after else 0  # All but the call's result.


def _is_data(value: object, below: object) -> bool:
    """The rest is about to be called, or belongs to a `for`, `with` or `except` block or a comprehension."""
    is_of_with = below is not None and below is getattr(type(value), "__exit__", None)
    return not (callable(value) or is_of_with or isinstance(value, Iterator | BaseException | CellType))


def _slot(frame: FrameType, place: int) -> ctypes.c_size_t:
    code = frame.f_code
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    return _word(frame, _first_variable() + variables + place)


def _word(frame: FrameType, number: int) -> ctypes.c_size_t:
    """Return a word of the interpreter's own frame, whose address follows `f_back` in the frame object."""
    start = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value
    return ctypes.c_size_t.from_address(start + number * _WORD)


@functools.cache
def _first_variable(first: object = ...) -> int:
    """Return in which word a frame's variables begin, which differs between releases."""
    number = 0
    while _word(sys._getframe(), number).value & ~_UNCOUNTED != id(first):
        number += 1
    return number
