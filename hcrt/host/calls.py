"""The pickles of clients' calls and results. The host keeps them in memory, and never opens them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from hcrt.host.crews import Crew
from hcrt.host.spawns import attempt_of, folder_of
from hcrt.schedule.records import Command, Function
from hcrt.schedule.state import JobEntry
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.calls import as_result
from hcrt.wire.channel import encode
from hcrt.wire.control import Assignment, Batch
from hcrt.wire.requests import Payload

if TYPE_CHECKING:
    from hcrt.host.host import Host

Pickle = bytes | Blob


class PendingCall(Struct, gc=False):
    call: Pickle
    shares: tuple[int, ...]
    inputs: dict[int, Pickle] = {}


class Calls:
    def __init__(self, host: "Host") -> None:
        self.pending: dict[int, PendingCall] = {}
        self.values: dict[int, list[Pickle]] = {}  # Of jobs that have ended in this round.
        self._host = host
        self._needed_by: defaultdict[int, list[PendingCall]] = defaultdict(list)

    def await_input(self, call: PendingCall, job: int, known: Pickle | None) -> None:
        needed = self._host.run_state.jobs[job]
        if known is None and job in self.values:
            known = self.values[job][0]
        if known is None and needed.state == "done" and isinstance(needed.task, Command):
            known = self._log_of(job)
        if known is not None:
            call.inputs[job] = known
        elif needed.ended is None:
            self._needed_by[job].append(call)

    def succeeded(self, job: int, values: list[Pickle]) -> None:
        self.values[job] = values
        for call in self._needed_by.pop(job, ()):
            call.inputs[job] = values[0]

    def command_succeeded(self, job: int) -> None:
        if calls := self._needed_by.pop(job, None):
            log = self._log_of(job)
            for call in calls:
                call.inputs[job] = log

    def close(self, job: int) -> list[Pickle]:
        """Forget a job that has ended, and return its results or its exception."""
        self.pending.pop(job, None)
        self._needed_by.pop(job, None)
        return self.values.pop(job, [])

    def assign(self, crew: Crew, jobs: Sequence[JobEntry], resumes: bool) -> int:
        """Send a crew as many of these jobs as make a batch of fair size, and return their number."""
        assignments: list[Assignment] = []
        shares: dict[int, None] = {}
        size = 0

        def enclose(pickle: Pickle) -> Payload:
            nonlocal size
            size += len(pickle)
            if isinstance(pickle, bytes):
                return pickle
            crew.shares.append(self._host.shares.spread(pickle, crew.nodes))
            return crew.shares[-1]

        for job in jobs:
            if assignments and (size >= LARGE or resumes or job.checkpoint is not None or not crew.key):
                break
            if isinstance(job.task, Function):
                assignments.append(Assignment(job.id, attempt_of(job), job.task, None, resumes))
                continue
            call = self.pending[job.id]
            inputs = {need: enclose(value) for need, value in call.inputs.items()} if call.inputs else None
            assignments.append(Assignment(job.id, attempt_of(job), enclose(call.call), inputs, resumes))
            if call.shares:
                shares |= dict.fromkeys(call.shares)
        cwd = folder_of(jobs[0], self._host.context_of(jobs[0]))
        crew.order(Batch(crew.id, len(assignments), encode(assignments), cwd, [*shares, *crew.shares]))
        return len(assignments)

    def _log_of(self, job: int) -> bytes:
        log = self._host.recorder.rundir.log(job)
        return as_result(log.read_bytes() if log.exists() else b"")
