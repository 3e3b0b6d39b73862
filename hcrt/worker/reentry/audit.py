"""Shows what Python code is about to do to files, through an audit hook."""

import functools
import os
import stat
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from hcrt.wire.installed import HCRT, is_installed
from hcrt.worker.reentry import descriptors

_PROGRAMS = frozenset({"os.system", "os.posix_spawn", "subprocess.Popen"})
_LOCKS = frozenset({"fcntl.flock", "fcntl.lockf"})
_CREATIONS = {"os.mkdir": (0, 2), "os.symlink": (1, 2), "os.link": (1, 3)}  # Where the name and `dir_fd` are.
_REMOVALS = frozenset({"os.remove", "os.rmdir", "shutil.rmtree"})
_OTHERS = frozenset({"open", "os.rename", "os.truncate", "sqlite3.connect", "tempfile.mkdtemp"})
_EVENTS = _PROGRAMS | _LOCKS | _CREATIONS.keys() | _REMOVALS | _OTHERS
_NOT_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/dev/null", *descriptors.OF_MPI)
_HDF5_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "a": os.O_RDWR | os.O_CREAT,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    **dict.fromkeys(("x", "w-"), os.O_RDWR | os.O_CREAT | os.O_EXCL),
}

Listener = Callable[[str, tuple[Any, ...]], None]


class Observer(Protocol):
    """It is told before each act, which may yet fail. Paths are absolute, with no links in their folders."""

    def opening(self, path: str, flags: int) -> None: ...

    def creating(self, path: str) -> None:
        """A folder or a link, which fails if the path exists."""

    def removing(self, path: str, whole_tree: bool) -> None: ...

    def renaming(self, source: str, target: str) -> None: ...

    def making_temporary_folder(self, path: str) -> None: ...

    def locking(self) -> None: ...

    def connecting(self, database: str) -> None: ...

    def running(self, program: str) -> None: ...


def listen(listener: Listener | None) -> None:
    """Pass the events that `report` understands to this listener alone."""
    global _listener
    _listener = listener
    _add_hook()
    if listener:
        _audit_hdf5()


def report(event: str, arguments: tuple[Any, ...], observer: Observer) -> None:
    first = arguments[0]
    if event in _LOCKS:
        if descriptors.path_of(first):  # hcrt's own blobs are locked too.
            observer.locking()
    elif isinstance(first, int):
        return
    elif event in ("open", "os.truncate"):
        if path := _data_file(first):
            observer.opening(path, arguments[2] if event == "open" else os.O_WRONLY)
    elif event in _CREATIONS:
        if _is_data(path := _entry(*(arguments[place] for place in _CREATIONS[event]))) and _has_folder(path):
            observer.creating(path)
    elif event in _REMOVALS:
        if _is_data(path := _entry(*arguments)) and _can_remove(event, path):
            observer.removing(path, event == "shutil.rmtree")
    elif event == "os.rename":
        source, target = map(_entry, arguments[:2], arguments[2:])
        if _is_data(target) and _can_rename(source, target):
            observer.renaming(source, target)
    elif event == "tempfile.mkdtemp":
        observer.making_temporary_folder(_entry(first, None))
    elif event == "sqlite3.connect":
        if (name := os.fsdecode(first)) not in ("", ":memory:") and "mode=ro" not in name:
            observer.connecting(name)
    elif not _is_called_by_library():  # Libraries ask programs about the machine.
        observer.running(os.fsdecode(first))


def opens_to_write(path: str, flags: int) -> bool:
    return bool(flags & os.O_CREAT or (flags & os.O_ACCMODE and os.path.exists(path)))


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_called_by_library() -> bool:
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename.startswith(HCRT) or _is_starter(frame)):
        frame = frame.f_back
    return is_installed(frame.f_code.co_filename)


def _is_starter(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("os", "subprocess")


def _can_remove(event: str, path: str) -> bool:
    if not is_folder(path):
        return event == "os.remove" and os.path.lexists(path)
    return event == "shutil.rmtree" or (event == "os.rmdir" and not os.listdir(path))


def _can_rename(source: str, target: str) -> bool:
    """A renaming that is going to fail must leave its target there."""
    if not (os.path.lexists(source) and _has_folder(target)) or f"{target}/".startswith(f"{source}/"):
        return False
    if os.path.lexists(target) and is_folder(source) != is_folder(target):
        return False
    # Folders are compared, because a file on an overlay file system may show the device of its layer.
    devices = {os.stat(os.path.dirname(path)).st_dev for path in (source, target)}
    return len(devices) == 1


def _has_folder(path: str) -> bool:
    return os.path.isdir(os.path.dirname(path))


def _is_data(path: str) -> bool:
    return not (path.startswith(_NOT_FILES) or "__pycache__" in path or is_installed(path))


def _data_file(name: Any) -> str | None:
    """Return the real path of a regular file, or of one to come, that is not code or part of the system."""
    path = os.fsdecode(name)
    if "\0" in path or not _is_data(path):
        return None
    path = os.path.realpath(path)
    try:  # One look, for another rank may be replacing the file.
        return path if stat.S_ISREG(os.lstat(path).st_mode) else None
    except OSError:
        return path if _has_folder(path) else None


def _entry(name: Any, folder_fd: int | None) -> str:
    """Return the path of a folder's entry, which may itself be a link."""
    base = "" if folder_fd in (None, -1) else f"/proc/self/fd/{folder_fd}"
    folder, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))


_listener: Listener | None = None


def _audit_hdf5() -> None:
    """Have h5py report the files that it opens, as Python does, once it has been imported."""
    kind = getattr(sys.modules.get("h5py._hl.files"), "File", None)
    if kind is None or hasattr(kind.__init__, "is_audited"):
        return
    initialise = kind.__init__

    @functools.wraps(initialise)
    def audited(file: object, name: object, mode: str = "r", *arguments: object, **options: Any) -> None:
        is_on_disk = options.get("backing_store", True) and isinstance(name, str | bytes | os.PathLike)
        if _listener and is_on_disk and mode in _HDF5_FLAGS:
            _listener("open", (name, mode, _HDF5_FLAGS[mode]))
        initialise(file, name, mode, *arguments, **options)

    audited.is_audited = True  # type: ignore[attr-defined]
    kind.__init__ = audited


@functools.cache
def _add_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _listener:
            _listener(event, arguments)
            _audit_hdf5()  # As h5py is imported, it goes on to open other modules.

    sys.addaudithook(hook)  # It can never be removed.
