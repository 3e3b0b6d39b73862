"""The state of a run, as a fold over its records.

The scheduler changes a job only by applying a record here, and a reader of the journal applies the same
records, so both always see the same run.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from posixpath import basename
from typing import Any

from msgspec import Struct

from hcrt.schedule.records import (
    Adopted,
    Alive,
    Call,
    Checkpointed,
    Context,
    Created,
    Ended,
    Faulted,
    Function,
    JobRanges,
    JobState,
    Launched,
    Measured,
    Moved,
    Moving,
    NodeChanged,
    Noted,
    Options,
    Record,
    Redefined,
    Removed,
    Requeued,
    Revised,
    Started,
    Stayed,
    Stopped,
    Submitted,
    Task,
    Traffic,
)
from hcrt.schedule.sizes import size_text
from hcrt.topology.network import Network, parse_network

StreamId = tuple[int, int]  # A client, and one of its maps or 0 for its other jobs.


class JobEntry(Struct, gc=False, eq=False):
    id: int
    task: Task
    options: Options
    context: int
    parameters: dict[str, Any] | None
    submitted: float
    files: dict[str, str] | None = None
    parent: int = 0
    state: JobState = "queued"
    note: str = ""  # What the latest record had to say about it.
    nodes: tuple[int, ...] = ()  # Where it runs or ended.
    network: Network | None = None  # The one that `nodes` belong to: a later launch may have another.
    attempts: int = 0  # Times that it has started.
    failures: int = 0  # Retries spent.
    losses: int = 0  # Attempts in this launch that ended with one of its nodes.
    migrations: int = 0
    checkpoint: int | None = None  # The step of the latest.
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    result: Any = None
    pickled: bool = False
    outdated: bool = False  # An edit has voided it, and its new definition is yet to come.
    removed: float | None = None  # When it left the job file.
    stream: StreamId = (0, 0)

    @property
    def name(self) -> str:
        task = self.task
        if self.options.name:
            return self.options.name
        if isinstance(task, Call):
            return task.label
        if isinstance(task, Function):
            return task.target
        program, *arguments = task.argv
        script = next((word for word in arguments if word.endswith(".py")), program)
        return basename(script if basename(program).startswith("python") else program)


def attempt_of(job: JobEntry) -> int:
    """Return the number of the attempt that is under way, or else of the next."""
    return job.attempts + (job.state == "queued")


def prerequisites(options: Options) -> Iterator[int]:
    """Yield the jobs that a job with these options waits for."""
    return job_ids(options.after + options.after_any)


def job_ids(ranges: JobRanges) -> Iterator[int]:
    return chain.from_iterable(range(first, last + 1) for first, last in ranges)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def gpus_text(gpus: float) -> str:
    return f"{gpus:.3g} of a GPU" if gpus < 1 else f"{gpus:g} GPU{'s' * (gpus > 1)}"


class RunState:
    def __init__(self) -> None:
        self.jobs: dict[int, JobEntry] = {}
        self.running: dict[int, JobEntry] = {}  # Those that are moving too.
        self.removed = 0  # How many jobs have left the job file. They are in none of the counts.
        self.contexts: dict[int, Context] = {}
        self.created: Created | None = None
        self.job_file: str | None = None  # The one that the run has last followed.
        self.launch: Launched | None = None
        self.network: Network | None = None
        self.stopped: Stopped | None = None
        self.node_states: dict[int, str] = {}
        self.faults: frozenset[tuple[int, int]] = frozenset()
        self._ended: dict[str, int] = dict.fromkeys(("done", "failed", "timeout", "cancelled", "skipped"), 0)
        # For each `after` that was asked about, the jobs that it may still wait for, last first.
        self._awaited: dict[tuple[JobRanges, JobRanges], list[int]] = {}
        self._appliers: dict[type, Callable[[Any], None]] = {
            Created: self._on_created,
            Launched: self._on_launched,
            Context: self._on_context,
            Submitted: self._on_submitted,
            Redefined: self._on_redefined,
            Removed: self._on_removed,
            Revised: self._on_revised,
            Started: self._on_started,
            Adopted: self._on_adopted,
            Noted: self._on_noted,
            Requeued: self._on_requeued,
            Moving: self._on_moving,
            Moved: self._on_moved,
            Stayed: self._on_stayed,
            Checkpointed: self._on_checkpointed,
            Measured: self._on_measured,
            Ended: self._on_ended,
            NodeChanged: self._on_node_changed,
            Faulted: self._on_faulted,
            Traffic: lambda record: None,
            Alive: lambda record: None,
            Stopped: self._on_stopped,
        }

    def apply(self, record: Record) -> None:
        self._appliers[type(record)](record)

    def requeue_running(self, reason: str) -> None:
        """The launch is gone, and with it whatever was running."""
        for job in list(self.running.values()):
            self._on_requeued(Requeued(0.0, job.id, reason, "interrupted"))

    @property
    def unfinished(self) -> int:
        return len(self.jobs) - self.removed - sum(self._ended.values())

    @property
    def counts(self) -> Counter[str]:
        """How many jobs are in each state."""
        counts: Counter[str] = Counter(job.state for job in self.running.values())
        counts.update(self._ended, queued=self.unfinished - len(self.running))
        return +counts

    @property
    def holders(self) -> dict[int, int]:
        """The id of the job that runs on each busy node."""
        return {node: job.id for job in self.running.values() for node in job.nodes}

    def is_up(self, node: int) -> bool:
        return self.node_states[node] != "down"

    def reason(self, job: JobEntry) -> str:
        """Why a job waits, moves or ended as it did."""
        if job.removed:
            return f"removed from the job file; {job.note}".removesuffix("; ")
        if job.state != "queued":
            return job.note
        return f"{job.note}; {self._wait(job)}" if job.note else self._wait(job)

    def job_record(self, job: JobEntry) -> dict[str, Any]:
        return {
            "id": job.id,
            "name": job.name,
            "state": job.state,
            "reason": self.reason(job),
            "ranks": job.options.ranks,
            "nodes": [job.network.name(node) for node in job.nodes] if job.network else [],
            "exit_code": job.exit_code,
            "attempts": job.attempts,
            "migrations": job.migrations,
            "submitted": job.submitted,
            "started": job.started,
            "ended": job.ended,
            "cpu_seconds": job.cpu_seconds,
            "peak_memory": job.peak_memory,
        }

    def node_records(self) -> list[dict[str, Any]]:
        if self.launch is None or self.network is None:
            return []
        holders = self.holders
        records = []
        for site in self.launch.sites:
            state = self.node_states[site.node]
            if state == "up":
                state = "busy" if site.node in holders else "free"
            records.append(
                {
                    "address": self.network.name(site.node),
                    "machine": site.machine,
                    "pid": site.pid,
                    "state": state,
                    "job": holders.get(site.node),
                }
            )
        return records

    def _wait(self, job: JobEntry) -> str:
        options = job.options
        if options.after or options.after_any:
            if (awaited := self._awaited.get(key := (options.after, options.after_any))) is None:
                awaited = self._awaited[key] = list(prerequisites(options))[::-1]
            while awaited and self.jobs[awaited[-1]].ended is not None:
                awaited.pop()
            if awaited:
                return f"waiting for job {awaited[-1]}"
        if self.launch is None or self.stopped:
            return "waiting for the run to be resumed" if self.launch else "waiting for the launch"
        needs = counted(options.ranks * options.threads, "node")
        if options.on:
            needs += f" in {options.on}"
        elif not options.split:
            needs = f"a subcube of {needs}"
        if options.gpus:
            needs += f"{',' if options.memory else ' and'} {gpus_text(options.ranks * options.gpus)}"
        if options.memory:
            needs += f" and {size_text(options.ranks * options.memory)} of memory"
        return f"waiting its turn for {needs}"

    def _on_created(self, record: Created) -> None:
        self.created, self.job_file = record, record.job_file

    def _on_launched(self, record: Launched) -> None:
        if not record.continues:
            self.requeue_running("its launch was lost")
            for job in self.jobs.values():
                job.losses = 0  # A launch that is killed takes its nodes along, which is no job's doing.
        self.launch, self.stopped = record, None
        self.network = parse_network(record.topology, len(record.sites))
        self.node_states = {site.node: "up" for site in record.sites}
        self.faults = frozenset()

    def _on_context(self, record: Context) -> None:
        self.contexts[record.id] = record

    def _on_submitted(self, record: Submitted) -> None:
        self.jobs[record.id] = JobEntry(
            record.id, record.task, record.options, record.context, record.parameters, record.time,
            record.files, record.parent, stream=(record.client, 0),
        )  # fmt: skip

    def _on_redefined(self, record: Redefined) -> None:
        job = self.jobs[record.id]
        job.task, job.options, job.parameters = record.task, record.options, record.parameters
        job.files, job.outdated = record.files, False
        self._bring_back(job)

    def _on_removed(self, record: Removed) -> None:
        job = self.jobs[record.id]
        job.removed = record.time
        self._ended[job.state] -= 1
        self.removed += 1

    def _bring_back(self, job: JobEntry) -> None:
        if job.removed:
            job.removed = None
            self._ended[job.state] += 1
            self.removed -= 1

    def _on_revised(self, record: Revised) -> None:
        self.job_file = record.job_file

    def _on_started(self, record: Started) -> None:
        job = self.running[record.id] = self.jobs[record.id]
        job.state = "running"
        job.note = ""
        job.nodes = record.nodes
        job.network = self.network
        job.started = record.time
        job.attempts += 1

    def _on_adopted(self, record: Adopted) -> None:
        job = self.jobs[record.id]
        job.state, job.nodes, job.network = "running", record.nodes, self.network
        job.cpu_seconds = None  # Its workers report their totals.

    def _on_noted(self, record: Noted) -> None:
        self.jobs[record.id].note = record.reason

    def _on_requeued(self, record: Requeued) -> None:
        job = self.jobs[record.id]
        self.running.pop(job.id, None)
        if record.cause == "failure":
            job.failures += 1
        elif record.cause == "node":
            job.losses += 1
        elif record.cause == "unstarted":
            job.attempts -= 1
        elif record.cause != "interrupted":
            self._bring_back(job)
            if job.ended is not None:
                self._ended[job.state] -= 1
            job.failures = job.losses = 0
            job.ended = job.exit_code = job.result = None
            self._awaited.clear()
            if record.cause == "changed":
                job.checkpoint, job.outdated = None, True
        if record.restart:
            job.checkpoint = None
        job.state, job.note, job.nodes, job.started = "queued", record.reason, (), None
        job.cpu_seconds = job.peak_memory = None

    def _on_moving(self, record: Moving) -> None:
        job = self.jobs[record.id]
        assert self.network
        job.state, job.note = "moving", f"to {self.network.describe(record.to)}, {record.reason}"

    def _on_moved(self, record: Moved) -> None:
        job = self.jobs[record.id]
        job.state, job.note, job.nodes = "running", "", record.nodes
        job.migrations += 1

    def _on_stayed(self, record: Stayed) -> None:
        job = self.jobs[record.id]
        job.state, job.note = "running", f"could not move: {record.reason}"

    def _on_checkpointed(self, record: Checkpointed) -> None:
        self.jobs[record.id].checkpoint = record.step

    def _on_measured(self, record: Measured) -> None:
        job = self.jobs[record.id]
        job.cpu_seconds, job.peak_memory = record.cpu_seconds, record.peak_memory

    def _on_ended(self, record: Ended) -> None:
        job = self.jobs[record.id]
        self.running.pop(record.id, None)
        self._ended[record.state] += 1
        job.state = record.state
        job.note = record.reason
        job.ended = record.time
        job.exit_code = record.exit_code
        job.result = record.result
        job.pickled = record.pickled

    def _on_node_changed(self, record: NodeChanged) -> None:
        self.node_states[record.node] = record.state

    def _on_faulted(self, record: Faulted) -> None:
        self.faults = frozenset(record.links)

    def _on_stopped(self, record: Stopped) -> None:
        self.requeue_running(f"stopped: {record.reason}")
        self.stopped = record
