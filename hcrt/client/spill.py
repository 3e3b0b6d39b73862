"""Anonymous temporary files for what a client cannot keep in memory. Each goes with the last thing in it."""

import os
import shutil
import tempfile
import threading
import weakref

from hcrt.wire import memory
from hcrt.wire.blob import Blob, Extent

_SMALLEST_FILE = 64 << 20
_FILES_TO_DOUBLE = 4  # Files grow with the total, so that few descriptors are needed.
_SPARE_MEMORY = 256 << 20  # The temporary folder may itself be in memory.


class Spill:
    def __init__(self) -> None:
        self._files: weakref.WeakSet[Blob] = weakref.WeakSet()
        self._last: weakref.ref[Blob] | None = None
        self._lock = threading.Lock()

    def write(self, data: bytes | Blob) -> Extent | None:
        """Return where the data is now, or None if it would take the files past half of the free space."""
        with self._lock:
            total = sum(map(len, self._files)) + len(data)
            try:
                if total > shutil.disk_usage(tempfile.gettempdir()).free - len(data):
                    return None
                if memory.available() < len(data) + _SPARE_MEMORY:
                    return None
                return self._append(self._file(max(_SMALLEST_FILE, total // _FILES_TO_DOUBLE)), data)
            except OSError:  # A quota, say.
                return None

    def _file(self, most: int) -> Blob:
        if not (file := self._last and self._last()) or file.size >= most:
            with tempfile.TemporaryFile() as opened:
                self._files.add(file := Blob(os.dup(opened.fileno()), 0))
            self._last = weakref.ref(file)
        return file

    @staticmethod
    def _append(file: Blob, data: bytes | Blob) -> Extent:
        extent, left = Extent(file, file.size, len(data), isinstance(data, Blob)), len(data)
        view = data.view if isinstance(data, Blob) else memoryview(data)
        file.size += left
        while left:
            left -= os.pwrite(file.fd, view[-left:], file.size - left)
        return extent
