"""A worker's wait for the state that it is to go on from: a checkpoint's, or that of a moving job."""

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from hcrt.wire.control import Enter, Prepare, Prepared, Preview, Restore, Waiting
from hcrt.worker.link import Link

if TYPE_CHECKING:
    from hcrt.worker.reentry.snapshot import Snapshot


def await_snapshot(node: Link) -> "Snapshot":
    """Tell the host that this module is ready for the state to go on from, and return it."""
    from hcrt.worker.reentry import loops  # noqa: F401  # Now, and not while the job is paused.
    from hcrt.worker.reentry.snapshot import Snapshot

    node.send(Waiting(node.setup.crew))
    heading, may_enter, reserve = None, False, []
    while not (heading and may_enter):
        command, blobs = node.receive()
        heading = blobs[0] if isinstance(command, Preview) else heading
        may_enter |= isinstance(command, Enter)
        if isinstance(command, Prepare):
            # Pages that have just been freed need not be reclaimed, compacted or fetched from a hypervisor.
            with contextlib.suppress(MemoryError):
                reserve.append(np.ones(command.size, np.uint8))
            node.send(Prepared(command.crew))
        if isinstance(command, Restore) and not heading:  # It is a checkpoint.
            return Snapshot.of(node.await_state())
    return Snapshot.ahead_of(heading, node.await_state)
