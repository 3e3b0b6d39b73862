"""Shows, for the length of a `with` block, which modules, variables and paths Python code asks for."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from hcrt.worker.sources import part_of_imports


@contextlib.contextmanager
def spy(owner: object, name: str, see: Callable[..., object]) -> Iterator[None]:
    """Show `see` the arguments of each call of a function."""
    function, active = getattr(owner, name), True

    def watched(*args: Any, **kwargs: Any) -> Any:
        if active:  # A module that is imported meanwhile may keep this.
            see(*args, **kwargs)
        return function(*args, **kwargs)

    # Some libraries look for os.stat in sets such as os.supports_dir_fd.
    for features in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if function in features:
            features.add(watched)
    setattr(owner, name, watched)
    try:
        yield
    finally:
        active = False
        setattr(owner, name, function)


def around_imports(context: Callable[[str], AbstractContextManager[object]]) -> contextlib.ExitStack:
    """Import each module in a context that is given its name, unless another module imports it."""
    machinery: Any = importlib._bootstrap
    load, outermost = machinery._find_and_load_unlocked, threading.Lock()

    @part_of_imports
    def load_watched(name: str, *args: object) -> object:
        if not outermost.acquire(blocking=False):
            return load(name, *args)
        try:
            with context(name):
                return load(name, *args)
        finally:
            outermost.release()

    machinery._find_and_load_unlocked = load_watched
    stack = contextlib.ExitStack()
    stack.callback(setattr, machinery, "_find_and_load_unlocked", load)
    return stack


def variables_read(see: Callable[[str], object]) -> AbstractContextManager[None]:
    """Show `see` the name of each variable that is asked for, but not those of a loop over them all."""

    def see_key(_: object, name: str | bytes) -> None:
        if sys._getframe(2).f_code.co_name not in ("__iter__", "copy"):
            see(os.fsdecode(name))

    return spy(type(os.environ), "__getitem__", see_key)


@contextlib.contextmanager
def paths_used(see: Callable[[str], object]) -> Iterator[None]:
    """Show `see` each path that is looked for."""

    def see_path(path: object = None, *_: object, **__: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            see(os.fsdecode(path))

    with spy(os, "stat", see_path):
        yield
