"""What a machine's agent exchanges with the launch's owner, with its ranks and with its template.

The agent also takes `Spawn`, `Terminate`, `BarrierOut`, `Detach`, `Forget` and `Drop` from a node as the host
sent them, and gives it `Joined`, `BarrierIn`, `Failed`, `Usage` and `Crowded` to pass on to the host.
"""

from typing import NamedTuple

from msgspec import Struct

from hcrt.wire.requests import Message

READY, STOPPED, HOST_LOST = "ready", "stopped", "lost"
NEVER_STARTED = "its node has left its world"  # The `error` of a worker that was still waiting to start.


class Verdict(Message):
    """From the host by way of its agent to the owner: one of the three words above, or else a refusal."""

    text: str


class Generation(Struct):
    """One of the MPI worlds that a launch's agents form, one after another."""

    world: str
    number: int  # It is 0 unless workers may be left from an earlier one.
    launched: float  # When the launch's first began.
    can_end: bool  # The agents can form another, if this one breaks.
    awaits_machines: bool  # Some are missing, and may return.

    @property
    def first_id(self) -> int:
        """Whatever is numbered in one generation counts up from here, clear of all that earlier ones left."""
        return (self.number << 32) + 1


class Formed(Message):
    """From a rank: it is through MPI_Init and all that is collective."""


class Broken(Message):
    """From a rank: MPI has failed it, or another machine has been silent for too long."""


class Silent(Message):
    """From the host: the machines that it has not heard from for a while."""

    machines: list[str]


class Leave(Message):
    """To a rank: its world is at an end. From the host: the nodes that a resize removes are empty."""


class Left(Message):
    """A node's last words, and its successor's first news: its transcripts and its modules' records."""

    state: bytes
    detached: tuple[tuple[int, int, int], ...] = ()  # From the agent: each worker's crew, move and rank.


class Resized(Message):
    """To the host, in answer to a `Resize` that it has passed on."""

    leaving: tuple[int, ...] = ()
    is_current: bool = False
    error: str = ""


class RankDown(Message):
    """To the host: the process of a node on its machine has died, or has been stopped for too long."""

    rank: int
    dead: bool


class Rejoin(Message):
    """From a node that was stopped: it is past the commands that it got before the host gave it up."""


class Suspend(Message):
    """From a node that has lost touch with the host, or regained it: stop the workers, or let them go on."""

    suspended: bool


class Measure(Message):
    """From a node: its worker's function has run for long enough to be measured."""

    crew: int


class Attached(Message):
    """To a node, with its ends of the worker's stdout and stderr.

    For a worker of hcrt's own there follow the channel, the page, and both ends of the batch socket.
    """

    crew: int
    job: int  # 0 if the worker runs functions.
    world: str
    pid: int
    tag: int


class Released(Message):
    """To a node: the answer to `Detach`. What else the agent has to say of the worker waits for a `Claim`."""

    crew: int


class Claim(Message):
    """From a node that takes over a detached worker. It is answered with `Attached`."""

    crew: int
    rank: int
    nodes: tuple[int, ...]  # Those whose CPUs the worker is to use.
    place: str  # All of its job's, in the form of HCRT_NODES.


class Remark(Message):
    """To a node: a line for the log of its worker's job."""

    crew: int
    text: str


class Exited(Message):
    """To a node: its worker has ended, and so has everything that the worker started."""

    crew: int
    code: int  # Minus the signal's number, if one ended it.
    finalised: bool  # It has said `finalize` to its PMI server.
    error: str = ""  # Why it could not be started.


class Keep(Message):
    """A share for the agent to keep as its machine's one copy, or the answer to a `Fetch`.

    An answer without a blob means that the share has been dropped.
    """

    share: int


class Fetch(Message):
    """Ask the agent for a share, now or as soon as it has come."""

    share: int


class WorkerFds(NamedTuple):
    """The numbers of a worker's descriptors. Beyond the first three, they avoid those that scripts use."""

    stdin: int = 0
    stdout: int = 1
    stderr: int = 2
    lifeline: int = 101  # See `descendants.tie`.
    pmi: int = 102  # Only in a job of several ranks.
    channel: int = 103  # This and the rest only in a worker of hcrt's own.
    page: int = 104
    # Rank 0 reads a byte here for each further job of a batch, and the node takes back those that are left.
    # In the other direction, outcomes wait until the node has a reason to look.
    batch: int = 105


WORKER_FDS = WorkerFds()
TEMPLATE_FD = 100


class Setup(Message):
    """The first message on the channel of a worker of hcrt's own."""

    crew: int
    rank: int
    size: int
    on_one_machine: bool
    world: str
    argv: tuple[str, ...]  # As typed. Empty if the worker runs functions.
    job: int
    path: tuple[str, ...]
    home: int | None  # Where nodes outnumber CPUs, the one on which to run short jobs.
    reusable: bool
    network: tuple[str, int]  # Its specification and size.
    dir: str  # The run directory.
    memory: int  # Its jobs' limit, or 0.
    gpus: float | None  # As its jobs have asked, or None if it sees no GPU.


class ProcessTraits(Struct, array_like=True):
    """What a new process takes over from its parent, beside variables and descriptors."""

    cwd: str
    umask: int
    limits: dict[str, int]
    cpus: list[int]
    tag: int


class Preload(Message):
    """The first message to a template."""

    modules: tuple[str, ...]
    path: tuple[str, ...]
    world: str  # The cube's own, whose memory the template removes if the agent is killed.


class Preloaded(Message):
    error: str


class Fork(Message):
    """Ask the template for a worker. Each of the descriptors with this goes to its number in `places`."""

    inheritance: ProcessTraits
    env: dict[bytes, bytes]
    places: list[int]
    python: list[str]  # The interpreter and its flags.
    script: list[str]  # What `python` was to run, or nothing for functions.


class Forked(Message):
    tag: int
    pid: int  # 0 if the fork failed.


class Reaped(Message):
    """A worker has exited. This comes before the wait, in case the template dies, and again with `usage`."""

    tag: int
    code: int
    usage: tuple[float, int] | None = None  # CPU time, and peak memory.
