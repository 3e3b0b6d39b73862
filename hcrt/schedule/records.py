"""What a job is, and everything that can happen in a run.

The journal is these records, one JSON object a line, so a change here is a change of the released format.
Times are seconds since the epoch; nodes are their addresses in the run's network.
"""

from typing import Any, Literal

from msgspec import Struct

FORMAT = 2

EndState = Literal["done", "failed", "timeout", "cancelled", "skipped"]
JobState = Literal["queued", "running", "moving"] | EndState

# Inclusive ranges of job ids, so that waiting for a whole sweep takes two numbers.
JobRanges = tuple[tuple[int, int], ...]


class Options(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a job wants to be run."""

    ranks: int = 1
    name: str = ""
    timeout: float | None = None
    retries: int = 0
    priority: int = 0
    after: JobRanges = ()
    env: tuple[tuple[str, str], ...] = ()
    cwd: str | None = None
    stdin: str | None = None  # A file for rank 0 to read, relative to cwd.
    fresh: bool = False
    split: bool = True
    on: str | None = None
    threads: int = 1
    gpus: int | float = 0  # For each rank. A fraction is a share of one.
    memory: int = 0  # Bytes for each rank, or 0 for no claim and no limit.
    checkpoint_every: float | None = None  # None is the default period, and 0 is never.
    launcher: tuple[str, ...] = ()
    after_any: JobRanges = ()  # Like `after`, however those jobs end.
    stdout: str | None = None  # A file that also gets this stream. Like the two below, it is relative to cwd.
    stderr: str | None = None
    outputs: tuple[str, ...] = ()  # Files that the job must leave.
    cache: bool = False
    grace: float = 10.0  # Seconds from SIGTERM to SIGKILL at a time limit, a cancel or a stop.


class Command(Struct, frozen=True, tag="command", tag_field="kind", gc=False):
    """A program, started once for each rank."""

    argv: tuple[str, ...]


class Function(Struct, frozen=True, tag="function", tag_field="kind", omit_defaults=True):
    """An importable function, written ``module:name``. The run directory keeps its result."""

    target: str
    kwargs: dict[str, Any] = {}


class Call(Struct, frozen=True, tag="call", tag_field="kind", omit_defaults=True, gc=False):
    """A pickled call. Only the host's memory holds the pickle."""

    label: str
    kept: bool = False  # The run directory keeps its result. Otherwise only its client gets that.
    key: str = ""  # What a later call with `cache` finds it by.


Task = Command | Function | Call


class Event(Struct, tag=str.lower, tag_field="event", omit_defaults=True, gc=False):
    time: float


class Created(Event):
    """The first line of every journal."""

    format: int
    job_file: str | None = None


class Site(Struct, frozen=True, omit_defaults=True):
    """Where a node is."""

    node: int
    machine: str
    pid: int = 0
    gpus: tuple[str, ...] = ()  # All that its machine has.
    memory: int = 0  # The bytes that jobs may claim on its machine.


class Launched(Event):
    """A host took charge of the run. Whatever was running is queued again, unless it `continues`."""

    topology: str
    allocator: str
    queue: str
    sites: list[Site]
    preload: tuple[str, ...] = ()
    continues: bool = False  # Workers may have outlived the last host. Each job is `Adopted` or `Requeued`.


class Context(Event):
    """A submitter's surroundings, recorded once for all the jobs that share them."""

    id: int
    cwd: str
    path: tuple[str, ...] = ()  # Put in front of sys.path, for functions.
    env: dict[str, str] | None = None  # None stands for the environment of the launch, as below.
    raw_env: tuple[bytes, ...] = ()  # The variables that are not UTF-8, each as NAME=VALUE.
    umask: int | None = None
    limits: dict[str, int] | None = None  # Soft ones, by names such as "STACK". No limit is -1.


class Submitted(Event):
    id: int  # Ids count up from 1 without gaps.
    task: Task
    options: Options
    context: int = 0
    parameters: dict[str, Any] | None = None  # The job's case of a sweep.
    # For a job file's job, the digests of its scripts, inputs and filled templates. Format 1 has none.
    files: dict[str, str] | None = None
    parent: int = 0  # The job that submitted it.
    client: int = 0  # The number by which a client that follows it is known to any host.


class Redefined(Event):
    """The job file now describes the job like this. If it had been removed, it is back."""

    id: int
    task: Task
    options: Options
    parameters: dict[str, Any] | None = None
    files: dict[str, str] | None = None


class Removed(Event):
    """The job file no longer has this job, which has ended."""

    id: int


class Revised(Event):
    """The run has caught up with this job file."""

    job_file: str


class Started(Event):
    id: int
    nodes: tuple[int, ...]  # In rank order; each rank has `threads` of them, and runs on the first.


class Adopted(Event):
    """The job has run on through a change of hosts. Its nodes now have these addresses."""

    id: int
    nodes: tuple[int, ...]


class Noted(Event):
    """Why a job waits, or what is odd about a running one."""

    id: int
    reason: str


class Requeued(Event):
    id: int
    reason: str
    # What ended the attempt. Only a failure spends a retry, and "reopened" starts the count again.
    # So does "changed": after an edit of the job file, all that the job has done so far is void.
    # "unstarted" takes back a start that had not reached all the job's nodes when their host was lost.
    cause: Literal["failure", "node", "interrupted", "unstarted", "reopened", "changed"]
    restart: bool = False  # The job's checkpoints no longer count.


class Moving(Event):
    id: int
    to: tuple[int, ...]
    reason: str


class Moved(Event):
    id: int
    nodes: tuple[int, ...]
    paths: tuple[tuple[int, ...], ...] = ()  # By rank, as stamped by the nodes on the way.
    size: int = 0  # Bytes of state, over all ranks.
    pause: float = 0.0


class Stayed(Event):
    """A move could not finish, and the job goes on where it was."""

    id: int
    reason: str


class Checkpointed(Event):
    id: int
    step: int


class Measured(Event):
    """What the current attempt of a job has used so far. The last of these may follow the job's end."""

    id: int
    cpu_seconds: float  # Over all ranks and their children.
    peak_memory: int | None = None  # Bytes, of the largest rank with its children.


class Ended(Event):
    id: int
    state: EndState
    reason: str = ""
    exit_code: int | None = None
    result: Any = None  # The value on rank 0 if the run keeps it, or a short rendering of it if `pickled`.
    pickled: bool = False  # JSON cannot hold the value exactly, so a file in results/ does.


class NodeChanged(Event):
    node: int
    state: Literal["up", "drained", "down"]
    reason: str = ""


class Faulted(Event):
    """The links that the fabric now avoids, all of them, each with its lower end first."""

    links: tuple[tuple[int, int], ...]


class Traffic(Event):
    """Bytes that a node has sent to each neighbour since its last such record."""

    node: int
    sent: dict[int, int]


class Alive(Event):
    """The host is still there. If its launch is killed, the last of these tells how long that lasted."""


class Stopped(Event):
    """The launch ended in good order. Whatever was running is queued again."""

    reason: str


Record = (
    Created
    | Launched
    | Context
    | Submitted
    | Redefined
    | Removed
    | Revised
    | Started
    | Adopted
    | Noted
    | Requeued
    | Moving
    | Moved
    | Stayed
    | Checkpointed
    | Measured
    | Ended
    | NodeChanged
    | Faulted
    | Traffic
    | Alive
    | Stopped
)
