"""What a client asks of the host, and what the host answers.

A request's ticket is its number on its connection, from 1. All but `Follow`, `Seen`, `Consumed` and `Stop`
get a `Reply` or a `Refusal`.
"""

from typing import Any

from msgspec import Struct

from hcrt.schedule.records import Context, EndState, Options, Record, Requeued, Task

BEATS = 20  # A machine that has missed so many is given up.
TOO_MANY_FAILURES = "it has reached --max-failures"  # Why such a launch has stopped.


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Settings(Message):
    """What a launch is started with."""

    dir: str
    size: int | None = None  # None: all that the launcher, the allocation or the machine has.
    topology: str = "hypercube"
    allocator: str = "auto"
    queue: str = "backfill"
    preload: tuple[str, ...] = ()
    mpiexec_args: tuple[str, ...] = ()
    path: tuple[str, ...] = ()  # Where to find the `preload` modules.
    ranks: tuple[int, ...] = ()  # For each of the launcher's processes, if that is not one.
    reopen_failed: bool = False
    restart: bool = False  # Those jobs start from their beginning, and not from their checkpoints.
    temporary: bool = False  # The run directory is deleted when the launch ends.
    umask: int = 0o022  # The owner's, like the limits: for jobs whose context names none.
    limits: dict[str, int] = {}
    log_level: str = "INFO"
    max_failures: int = 0  # After so many failed jobs the launch starts no more, and stops. 0 is no limit.
    silence: float = 20.0  # The seconds after which a machine that does not answer is given up.

    @property
    def beat(self) -> float:
        """The seconds between two signs of life, and between two checks for them."""
        return self.silence / BEATS


# A pickle itself if it is small, or else the place of its blob among those sent with the message.
Payload = bytes | int


class Submitter(Struct, array_like=True):
    """What a job inherits from the process that submits it. `Context` explains the fields."""

    cwd: str
    path: tuple[str, ...]
    env: dict[str, str]
    raw_env: tuple[bytes, ...] = ()
    umask: int | None = None
    limits: dict[str, int] | None = None

    def context(self, time: float, id: int) -> Context:
        return Context(time, id, self.cwd, self.path, self.env, self.raw_env, self.umask, self.limits)


class OnDisk(Struct, array_like=True, gc=False):
    """An `Extent` of the file that has this place among the message's blobs."""

    file: int
    offset: int
    size: int
    was_blob: bool


class NewJob(Struct, array_like=True, gc=False):
    task: Task
    options: Options
    call: Payload | OnDisk = b""
    needs: tuple[int, ...] = ()  # Jobs whose results are among the arguments.
    shares: tuple[int, ...] = ()
    stream: int = 0  # The number of the client's `map` that it is part of.
    inputs: dict[int, Payload | OnDisk] | None = None  # The results of those `needs` that the client has had.


class Submit(Message):
    """Answered with the id of the first job, once all are in the journal. The others follow it."""

    jobs: list[NewJob]
    submitter: Submitter | None = None  # None: as in this client's last Submit.
    follow: bool = False  # Send this client the jobs' `News`, and cancel its calls if it goes away.
    parent: int = 0  # The job of this run that the client is part of.


class Hello(Message):
    """A client that follows jobs says who it is, by a number of its own choice.

    If it has lost its host, it says which of its jobs it last heard the id of, and is told the later ids.
    """

    client: int
    last_job: int | None = None


class Follow(Message):
    """Gives a new host what only the last one knew of a client's unfinished jobs."""

    jobs: dict[int, NewJob]  # By id.
    is_last: bool


class Withdraw(Message):
    """The first half of a revision. Answered once these jobs have no process left.

    They do not start until this client sends `Revise`, or goes away.
    """

    records: list[Requeued]


class Revise(Message):
    """Answered with whether the records were taken. They are not if the run has gained jobs meanwhile."""

    records: list[Record]


class Check(Message):
    """Refused if no job with these options could ever run."""

    options: Options


class Cancel(Message):
    """Answered with the ids of the jobs that this ends."""

    jobs: list[int]
    running: bool = True  # End them even if they have started.


class Wait(Message):
    """Answered once these jobs have ended; for None, once no job is left unfinished."""

    jobs: list[int] | None = None


class Migrate(Message):
    """Answered once the job has moved, with its new nodes' names; refused if it stays."""

    job: int
    to: str | None = None


class Compact(Message):
    """Answered, when all moves are over, with the ids of the jobs that moved."""


class Drain(Message):
    """Answered, when the moves that it causes are over, with the id of a job that stays, or None."""

    node: str
    undo: bool = False


class Resize(Message):
    """Answered once the cube has this many nodes: on the machines that `mpiexec_args` name, or on its own."""

    size: int
    mpiexec_args: tuple[str, ...] = ()


class Stop(Message):
    """Checkpoint what can be, queue running jobs again and end the launch. The socket's end is the answer."""

    reason: str


class IsStopping(Message):
    """Answered with whether the launch is on its way out."""


class Share(Message):
    """Broadcast the blob sent with this to every machine. Answered with the share's id."""

    share: int = 0  # Its id, if an earlier host has given it one.


class Unshare(Message):
    share: int


class Seen(Message):
    """The client has this many of its jobs' endings, so the host need not keep their results."""

    endings: int
    echoed: int = 0  # The bytes of `News.printed` that it has dealt with since it last said so.


class Consumed(Message):
    """The client has taken results of this weight from a stream, whose held jobs may now start."""

    stream: int
    weight: int


LARGEST_PING = 1 << 30


class Ping(Message):
    """Send a real message, or a broadcast if `target` is None. Answered with what `ping --json` prints."""

    source: str
    target: str | None
    mode: str = "single"
    route: str = "sdf"
    size: int = 0
    tree: str | None = None


class Fault(Message):
    """Make a node (one address) or a link (two) drop, or corrupt, what the fabric sends through it."""

    ends: list[str]
    corrupt: bool = False


class Heal(Message):
    """Undo every `Fault`."""


Request = (
    Hello
    | Follow
    | Submit
    | Resize
    | Withdraw
    | Revise
    | Check
    | Cancel
    | Wait
    | Migrate
    | Compact
    | Drain
    | Stop
    | IsStopping
    | Share
    | Unshare
    | Seen
    | Consumed
    | Ping
    | Fault
    | Heal
)


class Reply(Message):
    ticket: int
    value: Any = None


class Refusal(Message):
    ticket: int
    message: str


class Ending(Struct, array_like=True, gc=False):
    job: int
    state: EndState
    values: list[Payload]  # Each rank's result, or the one exception that failed the job.
    reason: str = ""
    exit_code: int | None = None
    weight: int = 0  # What the values count for, until they are `Consumed`.


class Printed(Struct, array_like=True, gc=False):
    job: int
    lines: bytes
    worker: tuple[int, int] = (0, 0)  # Its crew and its rank,
    serial: int = 0  # and the number by which a client knows these lines if a later host sends them again.


class News(Message):
    """What became of the jobs that a client follows."""

    started: list[int]
    printed: list[Printed]  # Only if the run directory is temporary.
    endings: list[Ending]


class Farewell(Message):
    """Why the launch is ending."""

    reason: str


Answer = Reply | Refusal | News | Farewell
