"""Where a job finds itself."""

import os
import sys
from typing import NamedTuple


class Here(NamedTuple):
    job: int | None  # None outside hcrt.
    rank: int
    size: int
    node: str  # This rank's address.
    nodes: tuple[str, ...]  # Every rank's.
    attempt: int  # From 1.
    resumed: bool  # Whether the job was entered again, after a move or from a checkpoint.


def here() -> Here:
    """Describe this rank of the running job. Outside hcrt, only `rank` and `size` mean anything."""
    env = os.environ
    if "HCRT_JOB" not in env:
        launcher = "OMPI_COMM_WORLD" if "OMPI_COMM_WORLD_SIZE" in env else "PMI"
        rank, size = int(env.get(f"{launcher}_RANK", 0)), int(env.get(f"{launcher}_SIZE", 1))
        return Here(None, rank, size, "", (), 1, False)
    rank, nodes = int(env["HCRT_RANK"]), tuple((_after_a_move() or env["HCRT_NODES"]).split(","))
    return Here(
        int(env["HCRT_JOB"]),
        rank,
        len(nodes),
        nodes[rank],
        nodes,
        int(env["HCRT_ATTEMPT"]),
        env["HCRT_RESUMED"] == "1",
    )


def _after_a_move() -> str:
    """Return the job's nodes if this process has changed nodes, and is one that hcrt can tell."""
    link = sys.modules.get("hcrt.worker.link")  # Any other process is spared the import.
    return link.current.moved_to() if link and link.current else ""
