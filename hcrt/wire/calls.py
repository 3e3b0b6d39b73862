"""What the pickle of a call refers to: things that the worker puts in as it opens it."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

# The worker fills these for each job, with functions that produce the value.
results: dict[int, Callable[[], Any]] = {}
shares: dict[int, Callable[[], Any]] = {}


def result_of(job: int) -> Any:
    return results[job]()


def as_result(log: bytes) -> bytes:
    """Return what `result_of` opens for a command, whose result is its log."""
    return pickle.dumps(log)


def shared(share: int) -> Any:
    return shares[share]()


def identity(value: Any) -> Any:
    return value


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*args) for args in chunk]


@functools.lru_cache(maxsize=256)
def constant_function(pickled: bytes) -> Any:
    """Open a function that refers to nothing that can change, so that one copy serves all its calls."""
    return pickle.loads(pickled)
