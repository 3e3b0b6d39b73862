"""A run's past, folded from its records: who held which nodes when, who waited, and what went wrong.

Times are on the run's own clock, which goes only while a launch is up. So a run that was resumed the next day
has no night in the middle, and the night counts neither as waiting nor as idle nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from hcrt.schedule.records import (
    Adopted,
    Ended,
    Faulted,
    Launched,
    Moved,
    NodeChanged,
    Record,
    Requeued,
    Started,
    Stayed,
    Stopped,
    Submitted,
    Traffic,
)
from hcrt.schedule.state import JobEntry, RunState
from hcrt.topology.network import Network
from hcrt.views.words import REOPENED, headline, news, page_text

MarkKind = Literal["launch", "move", "fault", "node", "requeue"]

_DIED = "the launch died"


class Place(Struct):
    """The nodes that a job held. A node's row is its position in its launch, so all launches line up."""

    name: str
    rows: list[tuple[int, int]]  # Runs of consecutive rows: the first, and how many.


class Stint(Struct, array_like=True, gc=False):
    """One stay of a job in one place."""

    job: int
    place: int
    start: float
    end: float = 0.0
    outcome: str = "running"  # Or a job's end state, "moved" or "requeued".
    reason: str = ""
    borrowed: bool = False  # The job is a child that runs on nodes of a parent.


class LaunchSpan(Struct):
    nodes: int
    start: float
    end: float = 0.0
    died: bool = False  # It then lasted until some time after `end`, its last record.


class Outage(Struct):
    row: int
    state: str
    start: float
    end: float = 0.0


class Mark(Struct):
    time: float
    kind: MarkKind
    text: str
    rows: list[int] = []  # The ends of the links that have just failed.


class History:
    def __init__(self, records: Sequence[Record], live_at: float | None) -> None:
        """`live_at` is the present time, if the run is live."""
        self.run_state = RunState()
        self.network: Network | None = None  # The largest that the run had.
        self.began: float | None = None  # The first launch's time, in seconds since the epoch.
        self.launches: list[LaunchSpan] = []
        self.now = 0.0
        self.places: list[Place] = []
        self.stints: list[Stint] = []
        self.waits: list[tuple[float, float]] = []  # From and until, for each stay in the queue.
        # By job, from its submission to its first start, or until now if it still waits for that.
        self.first_waits: dict[int, float] = {}
        self.starts: dict[int, float] = {}  # By job, when its latest attempt began.
        self._requeues: dict[int, str] = {}  # By job, why it was last queued again.
        self.overlaps: list[tuple[float, float]] = []  # Likewise, for each node that a second job shared.
        self.outages: list[Outage] = []
        self.marks: list[Mark] = []
        self.traffic: Counter[tuple[int, int]] = Counter()  # Bytes both ways, by the rows of a link's ends.
        self.faulty: set[tuple[int, int]] = set()  # Links that ever were, by rows too.
        self._origin: float | None = None  # The time of the epoch at which the clock read 0, while it goes.
        self._live_at = live_at
        self._rows: dict[int, int] = {}
        self._place_ids: dict[tuple[int, ...], int] = {}
        self._staying: dict[int, Stint] = {}
        self._queued: dict[int, float] = {}
        self._arrivals: defaultdict[int, list[float]] = defaultdict(
            list
        )  # By row, of the jobs that are on it.
        self._out: dict[int, Outage] = {}
        for record in records:
            self._take(record)
        if self._origin is not None:
            if live_at is None:
                self._take(Stopped(records[-1].time, _DIED))
            else:
                self.now = max(self.now, live_at - self._origin)
        self.waits += [(since, self.now) for since in self._queued.values()]
        if self.launches:
            self.first_waits = {job: self.now - at for job, at in self._queued.items()} | self.first_waits
        self._halt("running")

    @property
    def capacity(self) -> float:
        """The node-seconds of all launches, busy or not."""
        return sum(launch.nodes * (launch.end - launch.start) for launch in self.launches)

    def elapsed(self, job: JobEntry) -> float | None:
        """Return the seconds of a job's latest attempt, as `hcrt jobs` counts them."""
        return None if job.started is None else max((job.ended or self._live_at or 0) - job.started, 0)

    def reason(self, job: JobEntry) -> str:
        """Say why a job waits or ended as it did, or else why it had to run again."""
        again = self._requeues.get(job.id)
        return self.run_state.reason(job) or (f"was queued again: {again}" if again else "")

    def _take(self, record: Record) -> None:
        if isinstance(record, Launched) and self._origin is not None:
            if record.continues:  # Jobs have run on meanwhile, and so does the clock.
                self.now = max(self.now, record.time - self._origin)
                self._halt("moved")
            else:
                self._take(Stopped(self._origin + self.now, _DIED))
        at = self.now
        if self._origin is not None:
            # A node stamps a job's start and end itself, so the journal's times are only nearly in order.
            at = round(max(record.time - self._origin, self.launches[-1].start), 6)
            self.now = max(self.now, at)
        known_faults = self.run_state.faults
        self.run_state.apply(record)
        match record:
            case Submitted():
                self._queued[record.id] = at
            case Started():
                self.first_waits.setdefault(record.id, self._leave_queue(record.id, at))
                self.starts[record.id] = at
                if record.nodes:
                    self._arrive(record.id, record.nodes, at)
            case Adopted():
                self._arrive(record.id, record.nodes, at)
            case Ended():
                self._depart(record.id, at, record.state, record.reason)
                self._leave_queue(record.id, at)
            case Requeued():
                self._depart(record.id, at, "requeued", record.reason)
                self._requeue(record.id, at, record.reason or REOPENED)
                self._mark(at, "requeue", record)
            case Moved():
                self._depart(record.id, at, "moved")
                self._arrive(record.id, record.nodes, at)
                self._mark(at, "move", record)
            case Stayed():
                self._mark(at, "move", record)
            case Traffic():
                self.traffic.update({self._link(record.node, n): sent for n, sent in record.sent.items()})
            case NodeChanged():
                self._change_node(self._rows[record.node], record.state, at)
                self._mark(at, "node", record)
            case Faulted():
                links = [self._link(*ends) for ends in record.links if ends not in known_faults]
                self.faulty.update(links)
                self._mark(at, "fault", record, sorted({row for ends in links for row in ends}))
            case Launched():
                self._launch(record)
                self._mark(self.now, "launch", record)
            case Stopped():
                for job in self._staying:
                    self._requeue(job, self.now, f"stopped: {record.reason}")
                self._halt("requeued", f"stopped: {record.reason}")
                self.launches[-1].died = record.reason == _DIED
                self._mark(self.now, "launch", record)

    def _mark(self, at: float, kind: MarkKind, record: Record, rows: Iterable[int] = ()) -> None:
        self.marks.append(Mark(at, kind, news(self.run_state, record), list(rows)))

    def _link(self, node: int, neighbour: int) -> tuple[int, int]:
        first, second = sorted((self._rows[node], self._rows[neighbour]))
        return first, second

    def _launch(self, record: Launched) -> None:
        network = self.run_state.network
        assert network
        if self.network is None or network.size >= self.network.size:
            self.network = network
        if self.began is None:
            self.began = record.time
        self.launches.append(LaunchSpan(network.size, self.now))
        self._origin = record.time - self.now
        self._rows = {node: row for row, node in enumerate(network.nodes)}
        self._place_ids = {}

    def _halt(self, outcome: str, reason: str = "") -> None:
        """Stop the clock, and end all that was going on."""
        if self._origin is None:
            return
        self._origin = None
        self.launches[-1].end = self.now
        for job in list(self._staying):
            self._depart(job, self.now, outcome, reason)
        for row in list(self._out):
            self._change_node(row, "up", self.now)

    def _requeue(self, job: int, at: float, reason: str) -> None:
        self._queued.setdefault(job, at)
        self._requeues[job] = reason
        self.starts.pop(job, None)

    def _leave_queue(self, job: int, at: float) -> float:
        since = self._queued.pop(job, at)
        if at > since:
            self.waits.append((since, at))
        return max(at - since, 0.0)

    def _arrive(self, job: int, nodes: tuple[int, ...], at: float) -> None:
        if nodes not in self._place_ids:
            assert self.run_state.network
            self._place_ids[nodes] = len(self.places)
            rows = _runs(sorted(self._rows[node] for node in nodes))
            self.places.append(Place(self.run_state.network.describe(nodes), rows))
        stint = self._staying[job] = Stint(job, self._place_ids[nodes], at)
        self.stints.append(stint)
        for node in nodes:
            arrivals = self._arrivals[self._rows[node]]
            stint.borrowed |= bool(arrivals and self.run_state.jobs[job].parent)
            arrivals.append(at)

    def _depart(self, job: int, at: float, outcome: str, reason: str = "") -> None:
        if stint := self._staying.pop(job, None):
            stint.end, stint.outcome = max(at, stint.start), outcome
            stint.reason = page_text(headline(reason)) if reason else ""
            for first, count in self.places[stint.place].rows:
                for row in range(first, first + count):
                    since = self._arrivals[row].pop()
                    if self._arrivals[row] and at > since:
                        self.overlaps.append((since, at))

    def _change_node(self, row: int, state: str, at: float) -> None:
        if outage := self._out.pop(row, None):
            outage.end = at
        if state != "up":
            self._out[row] = Outage(row, state, at)
            self.outages.append(self._out[row])


def _runs(rows: list[int]) -> list[tuple[int, int]]:
    members = set(rows)
    firsts, lasts = ([row for row in rows if row + step not in members] for step in (-1, 1))
    return [(first, last - first + 1) for first, last in zip(firsts, lasts, strict=True)]
