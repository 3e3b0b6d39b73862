"""Reads and fills the table of a `functools.cache` or `lru_cache`, which has no interface for either.

A function that draws random numbers or counts its calls gives another answer if it is called again.
"""

import functools
import gc
import itertools
from typing import Any

Entry = tuple[tuple[Any, ...], dict[str, Any], Any]  # A call's arguments, keyword arguments and result.

_PLACEHOLDER = "results"


def entries(cached: Any) -> list[Entry]:
    """Return a cache's entries, the least recently used first."""
    parts, parameters = gc.get_referents(cached)[1:], cached.cache_parameters()
    count = cached.cache_info().currsize
    if parameters["maxsize"] is None:
        pairs = list(_table(cached).items())
    else:  # Each link of its list shows its key, its result and perhaps its type.
        links = [part for part in parts if getattr(part, "__name__", None) != "_lru_list_elem"]
        pairs = list(zip(links[: 2 * count : 2], links[1 : 2 * count : 2], strict=True))
    return [(*_call_of(key, parameters["typed"]), result) for key, result in pairs]


def refill(cached: Any, wanted: list[Entry]) -> None:
    """Make the calls again, while the function has code that only hands out their results."""
    function, results = cached.__wrapped__, [result for _, _, result in reversed(wanted)]
    code, stand_in = function.__code__, _next_result.__code__
    constants = tuple(results if value == _PLACEHOLDER else value for value in stand_in.co_consts)
    cached.cache_clear()
    function.__code__ = stand_in.replace(co_consts=constants, co_freevars=code.co_freevars)
    try:
        for arguments, keywords, _ in wanted:
            cached(*arguments, **keywords)
    finally:
        function.__code__ = code


def _next_result(*_: object, **__: object) -> object:
    results: Any = "results"
    return results.pop()


def _call_of(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the arguments, then a mark and each keyword with its value, and then the types if `typed`."""
    if type(key) is not tuple:
        return (key,), {}
    arguments = tuple(itertools.takewhile(lambda part: part is not _keyword_mark(), key))
    if len(arguments) == len(key):
        return key[: len(key) // 2] if is_typed else key, {}
    rest = key[len(arguments) + 1 :]
    named = rest[: (len(rest) - len(arguments)) // 3 * 2] if is_typed else rest
    return arguments, dict(zip(named[::2], named[1::2], strict=True))


@functools.cache
def _keyword_mark() -> object:
    probe = functools.cache(lambda **_: None)
    probe(a=0)
    return next(iter(_table(probe)))[0]


def _table(cached: Any) -> dict[Any, Any]:
    return next(part for part in gc.get_referents(cached) if type(part) is dict and part is not vars(cached))
