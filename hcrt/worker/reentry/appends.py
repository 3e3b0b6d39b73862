"""Finds in the code on the way to a loop what adds to a file where no audit hook sees it.

Doing that twice would change the file. Replacing one, which these libraries do by default, would not.
"""

import dis
import functools
from collections import defaultdict
from types import CodeType, FunctionType

from hcrt.worker.reentry.variables import OwnCode, Variable

_ALWAYS = frozenset({"HDFStore", "MODE_APPEND", "to_hdf"})
_WITH_A_MODE = frozenset({"Dataset", "open_file", "to_netcdf"})
_ADDING, _NOT_ADDING = frozenset({"a", "r+"}), frozenset({"r", "w"})


def unseen_append(program: OwnCode, is_first_loop: bool) -> str:
    """Return the name by which the code does so, if it does. Before a later loop, all of it may have run."""
    for frame in program.frames:
        lines = _words_by_line(frame.f_code, frame.f_lasti if is_first_loop else None)
        scopes = frame, frame.f_globals
        called = (Variable(scope, word).get() for word in set().union(*lines) for scope in scopes)
        helpers = {it.__code__ for it in called if isinstance(it, FunctionType) and program.owns(it)}
        helpers -= {other.f_code for other in program.frames}
        for words in (*lines, *(words for code in helpers for words in _words_by_line(code, None))):
            if found := (words & _ADDING and words & _WITH_A_MODE) or (
                not words & _NOT_ADDING and words & _ALWAYS
            ):
                return min(found)
    return ""


@functools.lru_cache(256)
def _words_by_line(code: CodeType, end: int | None) -> list[set[str]]:
    lines: defaultdict[object, set[str]] = defaultdict(set)
    for item in dis.get_instructions(code):
        if type(item.argval) is str and item.opname.startswith("LOAD") and (end is None or item.offset < end):
            lines[item.positions and item.positions.lineno].add(item.argval)
    return list(lines.values())
