"""A worker's wait for the state that it is to go on from: a checkpoint's, or that of a moving job."""

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from hcrt.wire.control import Prepare, Prepared, Preview, Restore, Waiting
from hcrt.worker.link import Link

if TYPE_CHECKING:
    from hcrt.worker.reentry.snapshot import Snapshot


def await_snapshot(node: Link) -> "Snapshot":
    """Tell the host that this module is ready for the state to go on from, and return it."""
    from hcrt.worker.reentry import loops  # noqa: F401  # Now, and not while the job is paused.
    from hcrt.worker.reentry.snapshot import Snapshot

    node.send(Waiting(node.setup.crew))
    reserve = []
    while True:
        command, blobs = node.receive()
        if isinstance(command, Prepare):
            # Pages that have just been freed need not be reclaimed, compacted or fetched from a hypervisor.
            with contextlib.suppress(MemoryError):
                reserve.append(np.ones(command.size, np.uint8))
            node.send(Prepared(command.crew))
        elif isinstance(command, Preview):
            return Snapshot.ahead_of(blobs[0], node.await_state)
        elif isinstance(command, Restore):
            return Snapshot.of(node.await_state())
