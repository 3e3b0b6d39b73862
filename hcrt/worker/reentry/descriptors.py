"""The files that this process has open, and the Python objects that write to them."""

import contextlib
import ctypes
import fcntl
import gc
import os
import stat
import sys
from collections import Counter
from typing import Any, NamedTuple

from hcrt.wire import system
from hcrt.worker.reentry import Declined, kinds

# These hold part of what they were given, or write an index at the end, so a flush leaves no valid file.
_PACKERS = frozenset({"BZ2File", "GzipFile", "LZMAFile", "TarFile", "Wave_write", "ZipFile", "ZstdFile"})
OF_MPI = ("/dev/shm/mpich_", "/dev/shm/ucx_", "/dev/shm/sm_segment", "/dev/shm/vader_")
LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 32, 1 << 57

_libc = ctypes.CDLL(None)


class Stream(NamedTuple):
    fd: int
    file: Any  # The outermost Python object, or None if C code or `os.open` has opened it.
    path: str
    position: int = 0

    @property
    def flags(self) -> int:
        return fcntl.fcntl(self.fd, fcntl.F_GETFL)

    def point_at(self, path: str) -> None:
        """Make the descriptor that of another file, unknown to the objects that use it."""
        fd = os.open(path, self.flags & (os.O_ACCMODE | os.O_APPEND | os.O_SYNC))
        os.dup2(fd, self.fd, os.get_inheritable(self.fd))
        os.close(fd)


def path_of(fd: int) -> str | None:
    """Return the path of the regular file that a number is the descriptor of, if it is one."""
    with contextlib.suppress(OSError, OverflowError):
        if stat.S_ISREG((status := os.fstat(fd)).st_mode) and status.st_nlink:
            return os.readlink(f"/proc/self/fd/{fd}")
    return None


def is_address(number: int) -> bool:
    if not LOWEST_ADDRESS <= number < _HIGHEST_ADDRESS:
        return False
    with open("/proc/self/maps", "rb") as maps:
        ranges = (line.split()[0].split(b"-") for line in maps)
        return any(int(start, 16) <= number < int(end, 16) for start, end in ranges)


def mapped_paths() -> set[str]:
    """Return the files that are mapped into memory for writing."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if " rw-s " in line}
    return {path for path in paths if os.path.isfile(path) and not path.startswith(OF_MPI)}


def writers(own: int | None) -> list[Stream]:
    """Return the regular files that are open for writing, other than MPI's and hcrt's `own`."""
    streams = [Stream(fd, None, path_of(fd) or "") for fd in system.open_descriptors() if fd != own]
    streams = [s for s in streams if s.path and s.flags & os.O_ACCMODE and not s.path.startswith(OF_MPI)]
    if not streams:
        return []
    files = sorted(_open_files(), key=lambda file: -kinds.FILES.index(type(file)))
    outermost = {file.fileno(): file for file in files if kinds.raw_file(file)}
    return [stream._replace(file=outermost.get(stream.fd)) for stream in streams]


def check(streams: list[Stream]) -> None:
    """Decline unless a flush puts all that the job has written into these files."""
    packed = {fd for packer in (_packers() if streams else ()) for fd in _descriptors_under(packer)}
    for stream in streams:
        if stream.fd in packed or not (stream.file or stream.flags & os.O_APPEND):
            raise Declined(f"has {stream.path} open in a library that keeps its own buffers")
    positioned = Counter(stream.path for stream in streams if not stream.flags & os.O_APPEND)
    for stream in streams:
        if positioned[stream.path] > 1 or (stream.file and not stream.file.seekable()):
            raise Declined(f"writes {stream.path} through a second descriptor, as after `os.dup2`")


def flush(streams: list[Stream]) -> None:
    """Empty the buffers of these files, of standard output and error, and of C's streams."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    for file in filter(None, (stream.file for stream in streams)):
        file.flush()
    _libc.fflush(None)


def close_all() -> None:
    """Finish the files that Python would at its exit, outer layers first."""
    files = _open_files()
    texts = [file for file in files if type(file) is kinds.FILES[0]]
    for finish in (
        *(file.flush for file in texts),
        *(p.close for p in _packers()),
        *(f.flush for f in files),
    ):
        with contextlib.suppress(Exception):
            finish()


def _open_files() -> list[Any]:
    found = []
    for item in gc.get_objects():
        if type(item) in kinds.FILES:
            with contextlib.suppress(ValueError, AttributeError):  # Its buffer has been detached.
                found += [] if item.closed else [item]
    return found


def _packers() -> list[Any]:
    return [item for item in gc.get_objects() if type(item).__name__ in _PACKERS]


def _descriptors_under(packer: object, depth: int = 3) -> list[int]:
    with contextlib.suppress(ValueError):
        if raw := kinds.raw_file(packer):
            return [raw.fileno()]
    parts = getattr(packer, "__dict__", {}).values() if depth else ()
    return [fd for part in parts for fd in _descriptors_under(part, depth - 1)]
