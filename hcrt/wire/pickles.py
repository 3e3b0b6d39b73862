"""Users' objects as payloads: bytes if they are small, and otherwise a blob with their buffers out of band.

Only clients and workers use this. The host and the nodes pass payloads on unopened.
"""

import io
import marshal
import mmap
import operator
import pickle
import pkgutil
import struct
import sys
from collections import ChainMap
from collections.abc import Sequence
from types import CodeType
from typing import Any, ClassVar

import cloudpickle

from hcrt.wire.blob import LARGE, Blob

Part = bytes | memoryview

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_ALIGNMENT = 64
# The global random generators, by the names of their classes. Each process means its own by them: a copy
# would make every job draw the same numbers.
_GLOBAL_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "MT19937": ("numpy.random.mtrand", "_rand._bit_generator"),
    "Generator": ("torch", "default_generator"),
}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one object."""

    # Cloudpickle would drop the file's name from code, and so from a job's traceback.
    dispatch_table: ClassVar[Any] = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}, cloudpickle.Pickler.dispatch_table
    )

    def __init__(self, out_of_band_from: int = LARGE // 16) -> None:
        buffers: list[Part] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < out_of_band_from:
                return True
            buffers.append(buffer.raw())
            return False

        self._file, self._buffers = io.BytesIO(), buffers
        super().__init__(self._file, 5, keep_in_band)

    def reducer_override(self, item: Any) -> Any:
        if place := _GLOBAL_GENERATORS.get(type(item).__name__):
            module, name = place
            if module in sys.modules and operator.attrgetter(name)(sys.modules[module]) is item:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return super().reducer_override(item)

    def parts(self, value: object) -> list[Part]:
        """Return the pickle, and then its buffers."""
        self.dump(value)
        return [self._file.getvalue(), *self._buffers]

    def payload(self, value: object) -> bytes | Blob:
        parts = self.parts(value)
        if sum(map(len, parts)) >= LARGE:
            return pack(parts)
        if len(parts) == 1:
            return bytes(parts[0])
        return pickle.dumps(_Bundle(parts))


class _Bundle:
    """Parts that are too small to be worth a blob, as one pickle."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, ([bytes(part) for part in self._parts],)


def dumps(value: object) -> bytes | Blob:
    if type(value) in PLAIN and len(data := pickle.dumps(value, 5)) < LARGE:
        return data
    return Pickler().payload(value)


def loads(payload: bytes | Blob) -> Any:
    """Return the object, in memory of its own."""
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    view = _map(payload)
    (start, size), *buffers = _layout(view)
    return pickle.loads(view[start : start + size], buffers=(_read(payload, *each) for each in buffers))


def loads_shared(blob: Blob) -> Any:
    """Return the object, with its arrays mapped read-only rather than copied."""
    data, *buffers = unpack(_map(blob))
    return pickle.loads(data, buffers=buffers)


def assemble(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=map(_copy, parts[1:]))


def _copy(buffer: Part) -> Any:
    import numpy  # Its allocator asks for huge pages, which makes a large copy three times as fast.

    return numpy.frombuffer(buffer, numpy.uint8).copy()


def _read(blob: Blob, start: int, size: int) -> Any:
    import numpy

    blob.read_into((buffer := numpy.empty(size, numpy.uint8)).data, start)
    return buffer


def _map(blob: Blob) -> memoryview:
    """Unlike `Blob.view`, this maps only the pages that are read."""
    return memoryview(mmap.mmap(blob.fd, blob.size, prot=mmap.PROT_READ))


def pack(parts: Sequence[Part], room: Blob | None = None) -> Blob:
    """Put parts into one blob: the one that is given, if they fit."""
    sizes = [len(part) for part in parts]
    header = struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes)
    starts = _starts(sizes)
    size = starts[-1] + sizes[-1]
    blob = room.take_over(size) if room and size <= room.size else Blob.allocate(size)
    blob.view[: len(header)] = header
    for start, part in zip(starts, parts, strict=True):
        blob.view[start : start + len(part)] = part
    return blob


def unpack(view: memoryview) -> list[memoryview]:
    return [view[start : start + size] for start, size in _layout(view)]


def _layout(view: memoryview) -> list[tuple[int, int]]:
    """Return the start and the size of each part."""
    (count,) = struct.unpack_from("<Q", view)
    sizes = struct.unpack_from(f"<{count}Q", view, 8)
    return list(zip(_starts(sizes), sizes, strict=True))


def _starts(sizes: Sequence[int]) -> list[int]:
    starts, end = [], 8 + 8 * len(sizes)
    for size in sizes:
        starts.append(end + -end % _ALIGNMENT)
        end = starts[-1] + size
    return starts
