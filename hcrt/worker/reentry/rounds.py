"""Tells which round of its outer `for` loops a job is in.

Their iterators lie on Python's own stack, out of reach. So a job that is entered again must come to each of
its `iterate` loops with the values that it had, which it does not if it skips a stage whose output exists.
"""

import dis
import functools
import itertools
import os
from types import CodeType, FrameType
from typing import Any

import numpy as np

from hcrt.worker.reentry import arrays, kinds
from hcrt.worker.reentry.variables import Variable

_MOST_MEMBERS = 100

Rounds = list[tuple[str, object]]  # Each loop variable's name, and a fingerprint of its value.


def rounds_of(frames: list[FrameType]) -> Rounds:
    return [
        (name, _fingerprint(Variable(frame, name).get()))
        for frame in frames
        for name in _loop_variables(frame.f_code, frame.f_lasti)
    ]


@functools.lru_cache(256)
def _loop_variables(code: CodeType, offset: int) -> list[str]:
    """Return the variables of the `for` loops around an instruction."""
    instructions, names = list(dis.get_instructions(code)), list[str]()
    for number, item in enumerate(instructions):
        if item.opname == "FOR_ITER" and item.offset < offset < item.argval:
            for store in itertools.takewhile(_is_of_target, instructions[number + 1 :]):
                stored = store.argval if type(store.argval) is tuple else (store.argval,)
                names += stored[: store.opname.count("STORE")]
                if "LOAD" in store.opname:
                    break
    return names


def _is_of_target(item: dis.Instruction) -> bool:
    return item.opname.startswith(("UNPACK", "STORE", "EXTENDED_ARG"))


def _fingerprint(value: Any, depth: int = 2) -> object:
    """Return None for an object that cannot be compared between processes."""
    if type(value) in kinds.ATOMS or isinstance(value, os.PathLike):
        return repr(value)
    if type(value) is np.ndarray and arrays.is_plain(value):
        return arrays.fingerprint(value)
    if depth and type(value) in (tuple, list, dict):
        members = itertools.islice(value.items() if type(value) is dict else value, _MOST_MEMBERS)
        return [_fingerprint(member, depth - (type(value) is not dict)) for member in members]
    return None
