"""Tells every process of a moved job its new nodes, also one behind a wrapper that has no link to its node.

`hcrt.here()` reads a file that the agent holds open. Each line has a job's nodes, in the form of HCRT_NODES,
and then the tags of its workers on this machine.
"""

import os

from hcrt.wire import system
from hcrt.wire.blob import Blob


class Places:
    def __init__(self) -> None:
        self._file = Blob(system.memory_file("hcrt-places"), 0)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fd}"
        self._nodes: dict[int, str] = {}  # By tag.

    def publish(self, tag: int, nodes: str) -> None:
        self._nodes[tag] = nodes
        tags: dict[str, list[str]] = {}
        for each, place in self._nodes.items():
            tags.setdefault(place, []).append(str(each))
        # A new file takes the old one's descriptor, so no reader sees half of a change.
        draft = Blob(system.memory_file("hcrt-places"), 0)
        os.write(draft.fd, "".join(f"{place} {' '.join(own)}\n" for place, own in tags.items()).encode())
        os.dup2(draft.fd, self._file.fd, inheritable=False)

    def forget(self, tag: int) -> None:
        self._nodes.pop(tag, None)
