"""Arrays as views of a block of memory, so that those which share memory go on sharing it."""

import mmap
import os
from typing import Any, NamedTuple

import numpy as np
import xxhash

Array = np.ndarray[Any, Any]

_MOST_HASHED = 1 << 30


class Layout(NamedTuple):
    kind: type[Array]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> "Layout":
        return cls(type(array), array.shape, array.dtype, array.strides)

    def build(self, memory: Array | None = None, offset: int = 0) -> Array:
        return np.ndarray.__new__(self.kind, self.shape, self.dtype, memory, offset, self.strides)


def is_plain(item: object) -> bool:
    """Return whether this is an array whose bytes, layout and attributes are all that there is to it."""
    return (
        isinstance(item, np.ndarray)
        and type(item).__reduce__ is np.ndarray.__reduce__
        and not item.dtype.hasobject
        and item.nbytes > 0
    )


def root_of(array: Array) -> Array:
    """Return the array whose memory this one is a view of, which may be itself."""
    root, base = array, array.base
    while base is not None:
        if is_plain(base) and is_dense(base):
            root = base
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return root


def offset_in(root: Array, view: Array) -> int:
    return int(view.__array_interface__["data"][0] - root.__array_interface__["data"][0])


def is_dense(array: Array) -> bool:
    return array.flags.forc or _in_memory_order(array).flags.c_contiguous


def raw(array: Array) -> Array:
    """Return an array's bytes: its own memory if it is dense, and otherwise a copy in C's order."""
    plain = np.asarray(array)
    return (plain.ravel("K") if is_dense(plain) else plain.flatten()).view(np.uint8)


def mapped_file(root: Array) -> str | None:
    if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename:
        return os.path.realpath(root.filename)
    return None


def is_borrowed(root: Array) -> bool:
    """Return whether this is read-only memory that is not the job's own, such as a share or a mapped file."""
    return not root.flags.writeable and not isinstance(root.base, bytes | None)


def fingerprint(root: Array) -> int:
    if root.nbytes > _MOST_HASHED and (path := mapped_file(root)):
        return os.stat(path).st_mtime_ns
    return xxhash.xxh3_128_intdigest(raw(root).data)


def _in_memory_order(array: Array) -> Array:
    return np.asarray(array).transpose(np.argsort(array.strides)[::-1])
