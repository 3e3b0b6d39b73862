"""Where a job finds itself."""

import os
from typing import NamedTuple

from hcrt.wire import descendants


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
    """Return the job's nodes if they have changed, from the file that `agent.places` describes."""
    try:
        with open(os.environ["HCRT_PLACES"], "rb", buffering=0) as file:
            lines = file.readall()
    except (KeyError, OSError):  # A launcher or a container has taken this process out of the agent's reach.
        return ""
    tag = b"%d" % descendants.tag_of(0)
    return next((words[0].decode() for words in map(bytes.split, lines.splitlines()) if tag in words[1:]), "")
