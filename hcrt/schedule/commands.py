"""What the scheduler tells its driver to do."""

from typing import NamedTuple

from msgspec import Struct

from hcrt.schedule.nodeset import NodeSet
from hcrt.schedule.records import Options
from hcrt.topology.subcube import Subcube

# The GPUs that each rank sees. With no entries at all, the job sees what its submitter does.
Gpus = tuple[tuple[str, ...], ...]


class Shape(NamedTuple):
    """The options that decide where a job can be placed."""

    ranks: int
    threads: int = 1
    gpus: float = 0
    split: bool = True
    on: str | None = None
    memory: int = 0

    @property
    def size(self) -> int:
        return self.ranks * self.threads

    @property
    def needs_supplies(self) -> bool:
        return bool(self.gpus or self.memory)

    @property
    def without_supplies(self) -> "Shape":
        return self._replace(gpus=0, memory=0)


class Placement(Struct, frozen=True, gc=False):
    nodes: tuple[int, ...]  # In rank order, as in `Started.nodes`.
    pieces: tuple[Subcube, ...]
    held: NodeSet  # The nodes of the pieces: more than `nodes` where the allocator rounds up.


class Grant(Struct, eq=False, gc=False):
    """Nodes given to a batch of jobs, which run on them one after another."""

    id: int
    # Those that are still its own, in order. A job leaves the list as it ends or is given back, so copy the
    # list before looping over it with calls to the scheduler.
    jobs: list[int]
    shape: Shape
    placement: Placement
    ends: float  # When its time limit will have freed it; infinite without one.
    kind: tuple[object, ...]  # Its jobs' place in the queue.
    gpus: Gpus = ()
    finished: int = 0
    worked: float = 0.0  # Seconds that the finished jobs took.
    # Jobs to be run again. They wait for the release, so that two attempts never run at once.
    returning: tuple[int, ...] = ()
    moving: bool = False
    rests_until: float = 0.0  # It is not moved again, unasked, before this.
    failed_moves: int = 0
    was_sent: bool = False  # The user has moved it, and so may want it to span machines.
    borrowed: bool = False  # It shares the nodes of parents that wait, and never moves.

    @property
    def nodes(self) -> tuple[int, ...]:
        return self.placement.nodes


def worker_nodes(options: Options, granted: tuple[int, ...]) -> tuple[int, ...]:
    """Return the nodes of a grant that hold a worker, by rank."""
    return granted[:1] if options.launcher else granted[:: options.threads]


class Start(Struct, frozen=True, gc=False):
    """Run the grant's jobs, and call `release` when nothing runs on its nodes any more."""

    grant: Grant


class Halt(Struct, frozen=True, gc=False):
    """The job was cancelled: stop it, or see that it never starts."""

    grant: Grant
    job: int


class Transfer(Struct, frozen=True, gc=False):
    grant: Grant
    job: int
    source: tuple[int, ...]  # Both in the order of `Started.nodes`. A module may have the same node in both.
    target: tuple[int, ...]


class Move(Struct, frozen=True, gc=False):
    """Move all these jobs or none. Each target node is free, or is a source node of this same move."""

    id: int
    transfers: tuple[Transfer, ...]
    reason: str
    awaited: bool = False  # A queued job needs the nodes that this holds, so it should not drag on.
    # The jobs are entered again from their state. Otherwise their workers run on, and only change nodes.
    by_state: bool = False


Command = Start | Halt | Move
