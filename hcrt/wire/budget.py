"""How much of queued arguments, or of unread results, one stream of jobs may keep in memory."""

import resource

from hcrt.wire import memory
from hcrt.wire.blob import LARGE

COUNTED = 4096  # A smaller pickle takes no more than its job's own records do.
_MOST, _LEAST, _SHARE_OF_MEMORY, _SHARE_OF_DESCRIPTORS = 128 * LARGE, 8 * LARGE, 16, 8


class Budget:
    def __init__(self) -> None:
        self.size = max(min(_MOST, memory.available() // _SHARE_OF_MEMORY), _LEAST)
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._per_blob = self.size // max(self._descriptors // _SHARE_OF_DESCRIPTORS, 1)

    def weight(self, size: int, blobs: int) -> int:
        """Return what pickles count for: their bytes, or more if descriptors would run out first."""
        return max(size, blobs * self._per_blob)

    def is_scarce(self, fd: int, share: float = 0.5) -> bool:
        """Return whether this share of all descriptors was in use when this one was opened."""
        return fd > self._descriptors * share
