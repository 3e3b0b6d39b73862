"""A machine's one copy of each shared object and large argument."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from hcrt.wire.agent import Keep
from hcrt.wire.blob import Blob
from hcrt.wire.requests import Message


class ShareStore:
    def __init__(self, send: Callable[[int, Message, Sequence[Blob]], object]) -> None:
        self._send = send
        self._blobs: dict[int, Blob] = {}
        self._dropped: set[int] = set()  # A broadcast can be slower than the host's `Drop`.
        self._waiting: defaultdict[int, set[int]] = defaultdict(set)  # The nodes, by share.

    def keep(self, share: int, blob: Blob) -> None:
        if share not in self._dropped:
            self._blobs.setdefault(share, blob)
            self._answer(share)

    def fetch(self, node: int, share: int) -> None:
        if share in self._blobs:
            self._send(node, Keep(share), [self._blobs[share]])
        elif share in self._dropped:
            self._send(node, Keep(share), ())
        else:
            self._waiting[share].add(node)

    def drop(self, share: int) -> None:
        self._dropped.add(share)
        self._blobs.pop(share, None)
        self._answer(share)

    def _answer(self, share: int) -> None:
        for node in self._waiting.pop(share, ()):
            self.fetch(node, share)
