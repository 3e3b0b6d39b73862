"""Making blobs beside the loop. Fresh gigabytes take seconds, and a node that stops beating seems dead."""

import os
import threading
from collections import deque
from collections.abc import Callable

from hcrt.wire.blob import Blob
from hcrt.wire.loop import Loop

Then = Callable[[Blob | None], None]


class BlobMaker:
    def __init__(self, loop: Loop) -> None:
        self._made: deque[tuple[Then, Blob | None]] = deque()
        self._signal = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        loop.watch(self._signal, self._hand_over)

    def allocate(self, size: int, then: Then) -> None:
        try:
            threading.Thread(target=self._make, args=(size, then), daemon=True).start()
        except RuntimeError:  # The user is at `ulimit -u`.
            self._make(size, then)

    def _make(self, size: int, then: Then) -> None:
        try:
            self._made.append((then, Blob.allocate(size)))
        except OSError:
            self._made.append((then, None))
        os.eventfd_write(self._signal, 1)

    def _hand_over(self) -> None:
        os.eventfd_read(self._signal)
        then, blob = self._made.popleft()
        then(blob)
