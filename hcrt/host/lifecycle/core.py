"""What goes into the state machine, what comes out of it, and what all of its parts share."""

import itertools
from collections.abc import Callable, Collection, Sequence
from math import inf
from pathlib import Path

from msgspec import Struct

from hcrt.schedule.commands import Gpus, Grant, Halt, Move
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import JobEntry
from hcrt.store.checkpoints import StatePart
from hcrt.wire.blob import Blob
from hcrt.wire.control import Crowded, ModuleMessage
from hcrt.wire.mail import Undelivered
from hcrt.wire.roster import Place
from hcrt.wire.transcript import Transcripts, Work

Pickle = bytes | Blob


class Granted(Struct, gc=False):
    grant: Grant
    checkpoint: Sequence[Blob] = ()  # Each rank's state, if the first job is to go on from one.


class FromNode(Struct, gc=False):
    node: int
    message: ModuleMessage
    blobs: Sequence[Blob] = ()


class NodeLost(Struct):
    node: int
    reason: str
    for_good: bool


class Blamed(Struct):
    """The job cannot go on, for a reason that the host has found."""

    job: int
    reason: str


class PartsFolderMade(Struct):
    request: "MakePartsFolder"
    path: Path | None  # None if that has failed.


class CheckpointWritten(Struct):
    grant: int
    job: int
    step: int
    error: str = ""


class Shutdown(Struct):
    """The launch is stopping. With `checkpoint`, a job that can be resumed saves its state first."""

    reason: str
    checkpoint: bool


class Inheritance(Struct):
    """What an earlier host has left. It comes before any other event."""

    transcripts: Transcripts
    nodes: dict[Place, int]
    lost: dict[int, str]  # The running jobs that have lost a node, and how.


class Tick(Struct):
    """Time has passed. One is due at `wake_at`, and at least every `TICK_PERIOD`."""


TICK_PERIOD = 1.0

Input = (
    FromNode
    | Granted
    | Halt
    | Move
    | NodeLost
    | Crowded
    | Blamed
    | PartsFolderMade
    | CheckpointWritten
    | Shutdown
    | Inheritance
    | Tick
)


class Send(Struct, gc=False):
    nodes: Collection[int]
    message: ModuleMessage
    blobs: Sequence[Blob] = ()


class StartCrew(Struct):
    crew: int
    job: JobEntry
    granted: tuple[int, ...]
    gpus: Gpus
    resumes: bool
    reusable: bool
    after: Sequence[int]  # Crews that are ending, and must have left its GPUs first.
    run: int
    work: Work | None  # For a command.


class SendBatch(Struct, gc=False):
    crew: int
    nodes: Sequence[int]
    jobs: Sequence[JobEntry]
    run: int
    work: Work


class DropArguments(Struct, gc=False):
    """The crew no longer needs the large arguments of its batch."""

    crew: int


class AnnounceStart(Struct):
    job: int


class AppendLog(Struct):
    job: int
    lines: bytes
    node: int
    crew: int
    rank: int
    serial: int


class RewindLog(Struct):
    """So many lines of a rank are about to come `again`. The log has those `before` them, and maybe more."""

    job: int
    rank: int
    before: int
    again: int


class Retell(Struct):
    """An earlier host has ended this call, whose client may not have heard these values."""

    job: int
    values: list[Pickle]


class KeepMessages(Struct):
    """An earlier host may not have kept these last messages of a job."""

    copy: Undelivered
    blobs: Sequence[Blob]


class AppendRemark(Struct):
    job: int
    text: str


class KeepResult(Struct, gc=False):
    """The job has ended with these results by rank, or with this one exception."""

    job: int
    values: list[Pickle]


class StoreResult(Struct, gc=False):
    """A result that the journal cannot hold belongs in the run directory."""

    job: int
    value: Pickle
    rank: int = 0


class ExpectCheckpoint(Struct):
    """Whatever the job's workers put in its folder of checkpoints is to go with those."""

    job: int


class MakePartsFolder(Struct):
    """Make a folder in which nodes can write their ranks' states. Answered by `PartsFolderMade`."""

    grant: int
    job: int


class WriteCheckpoint(Struct):
    """Answered by `CheckpointWritten`."""

    grant: int
    job: int
    step: int
    states: Sequence[Blob | StatePart]


class MoveEnded(Struct):
    move: int
    why: str  # Why the jobs stayed, or nothing if they moved.


Effect = (
    Send
    | StartCrew
    | SendBatch
    | DropArguments
    | AnnounceStart
    | AppendLog
    | RewindLog
    | Retell
    | KeepMessages
    | AppendRemark
    | KeepResult
    | StoreResult
    | ExpectCheckpoint
    | MakePartsFolder
    | WriteCheckpoint
    | MoveEnded
)


class Core:
    """The scheduler, the time of the event that is being handled, and the commands that it has caused."""

    def __init__(
        self,
        scheduler: Scheduler,
        call_size: Callable[[int], int],
        check_files: Callable[[JobEntry], str] = lambda job: "",
        is_nearby: Callable[[int], bool] = lambda node: True,
        first_id: int = 1,
    ) -> None:
        self.scheduler = scheduler
        self.jobs = scheduler.run_state.jobs
        self.call_size = call_size  # The bytes of a job's pickled call and inputs.
        self.check_files = check_files  # Says what is wrong with the files that a job was to leave.
        self.is_nearby = is_nearby  # Whether a node is on the host's machine.
        self.now = 0.0  # For the journal.
        self.steady = 0.0  # For deadlines: this clock is never set.
        self.wake_at = inf
        self.commands: list[Effect] = []
        self.stopping = ""  # Why the launch is stopping, once it is.
        self.writing = 0  # Checkpoints that are on their way to the disk.
        self.released = 0  # How many runs have been.
        self.first_id = first_id
        self.serials = itertools.count(first_id)

    def wake(self, at: float) -> float:
        """Ask for a `Tick` no later than this steady time, and return it."""
        if at < self.wake_at:
            self.wake_at = at
        return at
