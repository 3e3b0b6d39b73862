"""Watches the source files that are imported: whether one is edited, and whether one calls `iterate`."""

import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType, FrameType
from typing import Any, TypeVar

from hcrt.wire.installed import HCRT, STANDARD
from hcrt.wire.installed import is_installed as is_installed
from hcrt.wire.stamps import Stamp, stamp_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FEW = 32  # Files that are cheap to look at one by one before each batch.
_SHARE_OF_TIME = 0.01  # That looking at more of them may take while the kernel reports no change.
_IN_CHANGES = 0xFC6  # Inotify's MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE and the two _SELF.
# Python has these before it looks at a script's folder, so no file there takes their place.
_FROM_THE_START = frozenset({"abc", "codecs", "encodings", "io", "os", "site", "stat", "hcrt"})
_libc = ctypes.CDLL(None)

_stamps: dict[str, Stamp] = {}
own_imports = 0  # How many modules of the user's own this process has imported.
may_loop = False  # Whether any module that it has imported seems to call `hcrt.iterate`.
on_loop: Callable[[], object] | None = None  # It is called before such a module runs.


def watch() -> None:
    """Remember the source files that are imported from now on."""
    get_code = SourceFileLoader.get_code

    @part_of_imports
    def get_watched_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        global own_imports, may_loop
        path = loader.path
        if is_own := not is_installed(path):
            own_imports += 1
            remember(path)
        elif "." not in fullname and not path.startswith((STANDARD + fullname, HCRT)):
            remember(path)  # An installer replaces every file of a package, so its first stands for all.
        in_doubt = is_own and _bytecode_is_in_doubt(path)
        code = loader.source_to_code(loader.get_data(path), path) if in_doubt else get_code(loader, fullname)
        if code and (is_own or "hcrt" in code.co_names) and {"hcrt", "iterate"}.issubset(names_in(code)):
            may_loop = True
            if on_loop:
                on_loop()
        return code

    SourceFileLoader.get_code = get_watched_code  # type: ignore[method-assign,assignment]


def part_of_imports(function: _Function) -> _Function:
    """Have tracebacks and warnings leave a function out, as they do those of Python's import system."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


@functools.lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals, attributes and modules that code names, with those of the code inside it."""
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in names_in(part))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def remembered() -> list[str]:
    """Return the files that `changed` looks at."""
    return list(_stamps)


def remember(path: str) -> None:
    """Note how a file is now, for `changed`."""
    _stamps.setdefault(os.path.abspath(path), stamp_of(path))


def changed() -> str | None:
    """Return a file that has been edited since it was read, if there is one."""
    return _first_changed() if len(_stamps) <= _FEW else _folder_watch(os.getpid()).changed()


def forget_shadowed(folders: Sequence[str]) -> None:
    """Let a job's own queue.py win over the module of that name that this process has imported."""
    for folder in map(os.path.abspath, folders):
        if not os.path.isdir(folder) or not os.access(folder, os.R_OK) or is_installed(f"{folder}/"):
            continue
        names = {name.removesuffix(".py") for name in os.listdir(folder)} & sys.modules.keys()
        for name in names - _FROM_THE_START - {"__main__", *sys.builtin_module_names}:
            own = PathFinder.find_spec(name)
            if own and own.origin and own.origin != getattr(sys.modules[name], "__file__", None):
                for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                    del sys.modules[loaded]


def importing(frame: FrameType | None) -> str:
    """Return the file whose top-level code has led to this frame, or "" outside an import.

    That is Python's own import system while it looks for a module, and while it loads a compiled one.
    """
    module = ""
    while frame:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):
            return module or file
        if frame.f_code.co_name == "<module>":
            module = file  # An outer one replaces that of `exec`.
        frame = frame.f_back
    return ""


class _FolderWatch:
    """Spares short jobs a look at each of many files, by having the kernel report changes to their folders.

    It cannot report what another machine does to a shared file system, so they are still looked at often.
    """

    def __init__(self) -> None:
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._complete = self._fd >= 0
        self._watched = 0
        self._next_look = 0.0

    def changed(self) -> str | None:
        if self._watched < len(_stamps):
            for folder in {
                os.path.dirname(os.path.realpath(path)) for path in list(_stamps)[self._watched :]
            }:
                self._complete &= _libc.inotify_add_watch(self._fd, os.fsencode(folder), _IN_CHANGES) >= 0
            self._watched, self._next_look = len(_stamps), 0.0
        began = time.monotonic()
        if self._complete and not self._has_news() and began < self._next_look:
            return None
        path = _first_changed()
        self._next_look = 0.0 if path else began + (time.monotonic() - began) / _SHARE_OF_TIME
        return path

    def _has_news(self) -> bool:
        try:
            events = os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return False
        return b".py" in events or len(events) > 1 << 15  # Jobs may write their results beside the code.


@functools.cache
def _folder_watch(pid: int) -> _FolderWatch:
    """Return this process's watch. A forked one would take its parent's reports."""
    return _FolderWatch()


def _first_changed() -> str | None:
    return next((path for path, stamp in list(_stamps.items()) if stamp_of(path) != stamp), None)


def _bytecode_is_in_doubt(path: str) -> bool:
    """Python compares whole seconds and sizes, and so misses a quick edit that keeps the length."""
    try:
        compiled, edited = os.stat(cache_from_source(path)).st_mtime_ns, os.stat(path).st_mtime_ns
    except OSError:
        return False
    return edited - edited % 10**9 < compiled <= edited
