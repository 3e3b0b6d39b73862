"""Notices when a user's file that this process has imported is edited."""

import contextlib
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType

_INSTALLED = tuple({os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)})
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_stamps: dict[str, tuple[int, int, int] | None] = {}


def watch() -> None:
    """Remember every source file that is imported from now on, unless it is an installed package's."""
    get_code = SourceFileLoader.get_code

    def get_watched_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if not loader.path.startswith((*_INSTALLED, _OWN)):
            remember(loader.path)
            _discard_outdated_bytecode(loader.path)
        return get_code(loader, fullname)

    SourceFileLoader.get_code = get_watched_code  # type: ignore[method-assign,assignment]


def remember(path: str) -> None:
    _stamps.setdefault(path, _stamp(path))


def changed() -> str | None:
    """Return a file that has been edited since it was read, if there is one."""
    return next((path for path, stamp in _stamps.items() if _stamp(path) != stamp), None)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def _discard_outdated_bytecode(path: str) -> None:
    # Python compares whole seconds and sizes, and so misses a quick edit that keeps the length.
    with contextlib.suppress(OSError):
        bytecode = cache_from_source(path)
        if os.stat(bytecode).st_mtime_ns <= os.stat(path).st_mtime_ns:
            os.unlink(bytecode)
