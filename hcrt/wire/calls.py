"""What the pickle of a call refers to: things that the worker puts in as it opens it."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

# The worker fills these for each job, with functions that produce the value.
results: dict[int, Callable[[], Any]] = {}
shares: dict[int, Callable[[], Any]] = {}
# The worker replaces this, to keep for later jobs what an initializer changes in the process.
lasting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
# For each initializer that has run, its modules' globals, and the folder if it has changed that.
_initialized: dict[str, tuple[list[dict[str, Any]], str]] = {}


def result_of(job: int) -> Any:
    return results[job]()


def as_result(log: bytes) -> bytes:
    """Return what `result_of` opens for a command, whose result is its log."""
    return pickle.dumps(log)


def shared(share: int) -> Any:
    return shares[share]()


def initialize(token: str, share: int) -> None:
    """Run a cube's initializer, unless this process has."""
    if token not in _initialized:
        cwd = os.getcwd()
        with lasting():
            function, args, functions = shared(share)
            function(*args)
        _initialized[token] = (
            [each.__globals__ for each in functions],
            "" if os.getcwd() == cwd else os.getcwd(),
        )
    elif folder := _initialized[token][1]:
        os.chdir(folder)


def set_initialized_state(function: Any, parts: tuple[Any, ...]) -> None:
    """Finish unpickling a job's function, and give it these globals as the initializer has left them."""
    set_state, state, token, index, names = parts
    set_state(function, state)
    scope = _initialized[token][0][index]
    function.__globals__.update({name: scope[name] for name in names if name in scope})


def identity(value: Any) -> Any:
    return value


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*args) for args in chunk]


@functools.lru_cache(maxsize=256)
def constant_function(pickled: bytes) -> Any:
    """Open a function that refers to nothing that can change, so that one copy serves all its calls."""
    return pickle.loads(pickled)
