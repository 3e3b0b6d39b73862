"""Large buffers in shared memory, handed from process to process as file descriptors.

A blob is an anonymous file, so nothing is left behind however its holders end. Touching new pages costs
ten times as much as copying into old ones, so each process keeps the last few files that it made and
uses them again. It needs no message to learn that a file is free: every holder's descriptor carries a
shared lock, which the kernel drops with the last descriptor or mapping that refers to it.
"""

import fcntl
import mmap
import os
import threading
import time
from functools import cached_property
from typing import Self

from hcrt.wire import system

# Below this size it is cheaper to copy bytes through sockets.
LARGE = 1 << 20

POOL_SECONDS = 10.0
_POOL_BYTES = 192 << 20
_POOL_FILES = 8
_LONGEST_READ = 1 << 30  # Linux reads less than 2 GiB at a time.


class Blob:
    """`size` bytes at the start of an anonymous file. It is freed with its last holder."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size

    @classmethod
    def open(cls, pid: int, fd: int, size: int) -> Self:
        """Become a holder of a blob that a process on this machine holds now."""
        blob = cls(os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR), size)
        fcntl.flock(blob.fd, fcntl.LOCK_SH)
        return blob

    @classmethod
    def allocate(cls, size: int) -> Self:
        """Return a blob of undefined content, to be filled through `view`."""
        with _pool_lock:
            if file := next((file for file in _pool if file.is_free_for(size)), None):
                return cls._lend(file, size)
        blob = cls._lend(file := _File(size), size)  # Slow, so other threads must not wait for it.
        if LARGE <= size <= _POOL_BYTES:
            with _pool_lock:
                _pool.append(file)
                while len(_pool) > _POOL_FILES or sum(len(kept.memory) for kept in _pool) > _POOL_BYTES:
                    del _pool[0]
        return blob

    @classmethod
    def _lend(cls, file: "_File", size: int) -> Self:
        blob = cls.open(os.getpid(), file.fd, size)
        blob.view = memoryview(file.memory)[:size]
        file.used = time.monotonic()
        return blob

    @classmethod
    def of(cls, data: "bytes | memoryview | Self") -> Self:
        """Return these bytes as a blob, which they may be already."""
        if isinstance(data, Blob):
            return data
        blob = cls.allocate(len(data))
        blob.view[:] = data
        return blob

    def take_over(self, size: int) -> Self:
        """Shorten a blob that another process has allocated for this one, and make its `view` writable."""
        self.size = size
        self.view = memoryview(mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        return self

    @cached_property
    def view(self) -> memoryview:
        """The bytes, read-only unless this process allocated them. Keep the blob while you use them."""
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return memoryview(mmap.mmap(self.fd, max(self.size, 1), flags, mmap.PROT_READ))[: self.size]

    def read_into(self, target: memoryview, start: int) -> None:
        """Copy bytes out. That takes half the time of mapping them for one use."""
        for done in range(0, len(target), _LONGEST_READ):
            os.preadv(self.fd, [target[done : done + _LONGEST_READ]], start + done)

    def release(self) -> int:
        """Return the descriptor, which is from now on the caller's to close."""
        fd, self.fd = self.fd, -1
        return fd

    def __len__(self) -> int:
        return self.size

    def __del__(self, close: object = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)  # type: ignore[operator]  # Bound early: `os` may be gone at interpreter exit.


class Extent:
    """Bytes that wait in a file on disk, where they need neither memory nor a descriptor of their own."""

    def __init__(self, file: Blob, offset: int, size: int, was_blob: bool = False) -> None:
        self.file = file
        self.offset = offset
        self.size = size
        self.was_blob = was_blob

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.file.fd, min(size, self.size - start), self.offset + start)

    def load(self) -> bytes | Blob:
        """Return what was put here."""
        if not self.was_blob:
            return self.read(0, self.size)
        blob = Blob.allocate(self.size)
        self.file.read_into(blob.view, self.offset)
        return blob

    def __len__(self) -> int:
        return self.size


class _File:
    def __init__(self, size: int) -> None:
        self.used = 0.0
        self.fd = system.memory_file("hcrt")
        self._owner = Blob(self.fd, size)  # Closes the descriptor with this object.
        os.posix_fallocate(self.fd, 0, max(size, 1))  # Fails cleanly where a page fault would be SIGBUS.
        self.memory = mmap.mmap(self.fd, max(size, 1), mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def is_free_for(self, size: int) -> bool:
        if not size <= len(self.memory) <= 2 * size:
            return False
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        return True


_pool: list[_File] = []
_pool_lock = threading.Lock()


def trim_pool() -> bool:
    """Give back the memory that has not been used for a while, and return whether any is still kept."""
    with _pool_lock:
        _pool[:] = [file for file in _pool if time.monotonic() - file.used < POOL_SECONDS]
        return bool(_pool)


def _start_afresh() -> None:
    """A forked child must not fill the files that its parent fills."""
    global _pool_lock
    _pool_lock = threading.Lock()
    _pool.clear()


os.register_at_fork(after_in_child=_start_afresh)
