"""The commands that the host sends to nodes and their workers, and the events that they report.

Most concern one module, which the crew's id names: a node holds at most one module of a crew.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hcrt.schedule.records import Context, Function
from hcrt.wire.channel import encode
from hcrt.wire.mail import MailCommand, MailEvent
from hcrt.wire.requests import Message, Payload

# A safe point is `loop number << STEP_BITS | step`, with a job's `iterate` loops numbered from 1.
STEP_BITS = 40
NEVER = 2**62


class ModuleMessage(Message):
    crew: int


class Plan(Struct, array_like=True):
    """What all the workers of a crew have in common."""

    world: str  # A name for the crew's MPI world. Empty if the command brings its own launcher.
    nodes: tuple[int, ...]  # By rank, as below.
    machines: list[int]  # Numbered from 0.
    argv: tuple[str, ...]  # Empty for a crew that runs batches of functions.
    job: int  # The command's.
    cwd: str
    stdin: str | None
    context: Context
    env: dict[str, str]  # On top of the context's.
    reusable: bool
    memory: int  # The limit for each worker, or 0.
    gpus: float  # As the job has asked.
    after: Sequence[int]  # The crews that must have left the machine first, as they hold its GPUs.


class Spawn(ModuleMessage):
    """Have the agent start a worker."""

    rank: int
    cpus: list[int]  # Empty for the node's own.
    gpus: tuple[str, ...] | None  # The only ones that it may see, or None for the submitter's.
    plan: bytes  # It grows with the crew, so only the first rank on each machine brings it.
    own: tuple[int, ...]  # The nodes that are its rank's.
    run: int  # As in a `Batch`, if the crew runs a command.
    work: bytes


class Assignment(Struct, array_like=True, gc=False):
    job: int
    attempt: int
    call: Payload | Function  # Here a number is the id of a share.
    inputs: dict[int, Payload] | None = None  # The results that it needs, by job.
    resumes: bool = False
    kept: bool = False  # The run directory keeps the call's result, so its outcome needs a `summary`.


class Batch(ModuleMessage):
    """Run these jobs in turn. The worker gets the shares' blobs with it."""

    count: int
    assignments: bytes  # Encoded once for all ranks; the node does not look inside.
    cwd: str
    shares: list[int]
    run: int  # The serial of the host's `Run`,
    work: bytes  # and what a later host needs to know of that: a `Work`.


class Terminate(ModuleMessage):
    """End the worker: by a signal (0 just closes its channel), and by SIGKILL if that is not enough."""

    signal: int
    grace: float = 0.3  # The seconds from that signal to SIGKILL, for the worker and all its children.


class Recall(ModuleMessage):
    """Start no further job of the batch, and answer with a `Report` that is `recalled`."""


class HoldOutput(ModuleMessage):
    """Read no more of the worker's output, so that it waits when it prints; or read on."""

    held: bool


class BarrierOut(ModuleMessage):
    """Every rank has reached the PMI barrier."""

    values: dict[str, str]
    number: int = 0  # As in `BarrierIn`. A later host may say it again.


class HoldAt(ModuleMessage):
    """Wait at the first safe point from this one on. `NEVER` lets the module go on."""

    pause: int
    point: int


class Prepare(ModuleMessage):
    """Make memory ready for a state that is about to leave or to arrive."""

    size: int
    leaves: bool
    ranks: int = 1  # The most that the crew has on one machine, which may all need as much.


class Save(ModuleMessage):
    """Hand the state to the node, which sends it to another node's module or else to the host.

    The worker may get a blob with this, to put the state in.
    """

    pause: int
    node: int | None = None
    successor: int = 0
    file: str = ""  # Where the node is to write a checkpoint's state itself, if it can.


class Restore(ModuleMessage):
    """The blob with this is the state to go on from."""


class Preview(ModuleMessage):
    """The blob with this is the heading of a state that is on its way."""


class Enter(ModuleMessage):
    """Every rank has `Checked` its files, so the code before the loop may run, and change them."""


class Detach(ModuleMessage):
    """Give the running worker back to the agent, and send the module's record to this node."""

    move: int
    node: int


class Attach(ModuleMessage):
    """Take over a worker that was detached in this move. The node has its record."""

    move: int
    rank: int
    own: tuple[int, ...]  # The nodes whose CPUs it is to use.
    nodes: tuple[int, ...]  # Those of the job's ranks, for `here()`.


class Forget(ModuleMessage):
    """Drop a copy of a module's record. With `kill`, also end the worker if it is still detached."""

    move: int
    rank: int
    kill: bool = False


class Hold(Message):
    """Have the agent keep this blob until `Drop`, and broadcast it to the members, one on each machine."""

    share: int
    members: tuple[int, ...]


class Drop(Message):
    share: int


class NodeNews(Message):
    """The fabric is to avoid these nodes, or to use them again."""

    nodes: list[int]
    up: bool
    for_good: bool


class Probe(Message):
    """Send a ping, or broadcast one if there is no target."""

    serial: int
    target: int | None
    mode: str
    route: str
    size: int
    tree: str | None


class Inject(Message):
    """Break this node (one end) or a link of it (two ends), or heal everything (none)."""

    serial: int
    ends: list[int]
    corrupt: bool


class OutputReceipt(Struct, array_like=True, gc=False):
    """A module's output is safe up to this serial, where its rank has so many lines in the job's log."""

    crew: int
    serial: int
    job: int
    lines: int


class Settled(Message):
    """What a node need not keep for a later host: some output, and the runs before one that are not open."""

    receipts: list[OutputReceipt]
    before: int = 0
    open: tuple[int, ...] = ()


class Tally(Message):
    """Send a last `Beat` now."""


class Quit(Message):
    pass


NodeCommand = (
    Spawn
    | Batch
    | Terminate
    | Recall
    | HoldOutput
    | BarrierOut
    | HoldAt
    | Prepare
    | Save
    | Restore
    | Preview
    | Enter
    | Detach
    | Attach
    | Forget
    | Hold
    | Drop
    | NodeNews
    | Probe
    | Inject
    | Settled
    | Tally
    | Quit
    | MailCommand
)


class Outcome(Struct, array_like=True, gc=False):
    """How one rank's call of a function ended."""

    job: int
    began: float
    ended: float
    value: Payload  # The result, or the exception if there is an `error`.
    summary: bytes = b""  # A result that the run directory keeps, as JSON.
    error: str = ""
    exit_code: int | None = None
    cpu_seconds: float = 0.0
    peak_memory: int = 0  # 0 if the call was too short to measure.


class Report(ModuleMessage):
    outcomes: bytes = b""  # Spooled.
    idle: bool = False  # The batch is over.
    retire: bool = False
    running: int = 0  # A job that has lasted long enough to be seen,
    elapsed: float = 0.0  # and for how long.
    unstarted: int = 0  # How many jobs, from the end of the batch, have been taken back.
    recalled: bool = False  # It answers a `Recall`. Every outcome so far is in it, or has come before it.
    at_exit: bool = False  # The worker is about to exit, and this counts only if it does so with code 0.


class Output(ModuleMessage):
    job: int
    lines: bytes
    serial: int = 0  # It counts up in each module.


class Failed(ModuleMessage):
    job: int  # The last that the worker began, or 0.
    cause: str  # What follows "rank 3 " in a sentence.
    exit_code: int | None


class Usage(ModuleMessage):
    """What a job has used so far in this worker and its descendants."""

    job: int
    cpu_seconds: float
    peak_memory: int


class Joined(ModuleMessage):
    """The worker has called MPI_Init."""


class Returned(ModuleMessage):
    """The script has reached its end."""


class Gone(ModuleMessage):
    """The worker and its children have ended, and all their output has been sent."""

    finalised: bool


class BarrierIn(ModuleMessage):
    values: dict[str, str]
    number: int = 0  # How many barriers the worker has passed.


class Pace(ModuleMessage):
    """How a job's `iterate` loop is going, or that it is in none."""

    job: int
    looping: bool
    state_bytes: int = 0
    step_seconds: float = 0.0
    seconds_left: float | None = None
    prelude_seconds: float = 0.0
    embedded: bool = False  # It relies on which of its nodes are neighbours.


class Position(ModuleMessage):
    """The safe point at which a module is holding, or else the first at which it can."""

    pause: int
    point: int
    holding: bool


class Saved(ModuleMessage):
    """The state has reached its destination. A checkpoint's is in the `Save`'s file, or comes with this."""

    pause: int
    error: str = ""
    size: int = 0
    path: tuple[int, ...] = ()
    xxh3: str = ""  # The checksum of a state that the node has written.
    heading: int = 0  # Where that begins in the state.


class Checked(ModuleMessage):
    """A module that is to resume a job has its state's heading, and has found the job's files in order."""


class Waiting(ModuleMessage):
    """A module that is to resume a job is ready for the state."""


class Prepared(ModuleMessage):
    error: str = ""  # Why there is no room for the state.


class Restored(ModuleMessage):
    """It has the state, is back at the safe point, and holds there; or it cannot go on from that state."""

    error: str = ""  # What follows "rank 3 " in a sentence. The module then waits to be ended.


class Obstacle(ModuleMessage):
    """The module can see already that a `Save` would be declined."""

    job: int
    reason: str  # What follows "rank 3 " in a sentence.


class Detached(ModuleMessage):
    """The module's record has reached its target, unless there is an error."""

    move: int
    size: int
    path: tuple[int, ...] = ()
    error: str = ""


class Reattached(ModuleMessage):
    move: int


class Want(Message):
    """A share has not come over the fabric."""

    share: int


class Crowded(Message):
    """The node's machine is short of processes, memory or descriptors, so its idle crews should be let go."""

    idle: float = 0.0  # Only those that have been idle for so many seconds.
    node: int = 0  # The host fills it in.


class Probed(Message):
    """The answer to a `Probe` or an `Inject`."""

    serial: int
    findings: dict[str, Any] | None = None
    error: str = ""


class Beat(Message):
    """Once a second."""

    sent: dict[int, int]  # Bytes to each neighbour since the last beat.
    last: bool = False


class FaultView(Message):
    """The neighbours that a node cannot reach over their links, whenever that changes."""

    neighbours: list[int]


NodeEvent = (
    Report
    | Output
    | Failed
    | Usage
    | Joined
    | Returned
    | Gone
    | BarrierIn
    | Pace
    | Position
    | Saved
    | Checked
    | Waiting
    | Prepared
    | Restored
    | Detached
    | Reattached
    | Obstacle
    | Want
    | Crowded
    | MailEvent
    | Probed
    | Beat
    | FaultView
)

_decode_plan = msgspec.msgpack.Decoder(tuple[Plan, list[list[int]], list[list[int]]]).decode
_LENGTH = struct.Struct("<I")
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


def pack_plan(plan: Plan) -> bytes:
    """Encode a plan in a size that follows its machines and subcubes, rather than its ranks."""
    return encode((replace(plan, nodes=(), machines=[]), _to_runs(plan.nodes), _to_runs(plan.machines)))


def unpack_plan(data: bytes) -> Plan:
    plan, *runs = _decode_plan(data)
    nodes, machines = ([first + at * step for first, step, n in each for at in range(n)] for each in runs)
    return replace(plan, nodes=tuple(nodes), machines=machines)


def _to_runs(numbers: Iterable[int]) -> list[list[int]]:
    """Cut numbers into evenly spaced runs, each as its first number, its step and its length."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][2] == 1:
            runs[-1][1] = number - runs[-1][0]
        if runs and number == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([number, 0, 1])
    return runs


def spool(outcome: Outcome) -> bytes:
    """Encode an outcome so that several can be joined end to end."""
    data = encode(outcome)
    return _LENGTH.pack(len(data)) + data


def unspool(data: bytes) -> Iterator[Outcome]:
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        yield _decode_outcome(data[start:end])
