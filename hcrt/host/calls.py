"""The pickles of clients' calls and results. The host keeps them in memory, and never opens them."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from hcrt.host.lifecycle.core import Pickle, SendBatch
from hcrt.host.shares import Shares
from hcrt.host.spawns import folder_of
from hcrt.schedule.records import Call, Command, Context, Function
from hcrt.schedule.state import JobEntry, RunState, attempt_of
from hcrt.wire.blob import Blob, Extent
from hcrt.wire.budget import Budget
from hcrt.wire.calls import as_result
from hcrt.wire.channel import encode
from hcrt.wire.control import Assignment, Batch
from hcrt.wire.requests import NewJob, OnDisk, Payload


class _Copy(bytearray):
    """The content of a blob whose descriptor could not be spared."""

    def load(self) -> Blob:
        return Blob.of(memoryview(self))


Queued = Pickle | Extent | _Copy


class PendingCall(Struct, gc=False):
    call: Queued
    shares: tuple[int, ...]
    inputs: dict[int, Queued] = {}


class Calls:
    def __init__(
        self, run_state: RunState, read_log: Callable[[int], bytes], shares: Shares, budget: Budget
    ) -> None:
        self.pending: dict[int, PendingCall] = {}
        self._run_state = run_state
        self._read_log = read_log
        self._budget = budget
        self._files: weakref.WeakValueDictionary[int, Blob] = weakref.WeakValueDictionary()  # By inode.
        self._shares = shares
        self._own_context = Context(0.0, 0, os.getcwd())
        self._values: dict[int, list[Pickle]] = {}  # Of jobs that have ended in this round.
        self._needed_by: defaultdict[int, list[PendingCall]] = defaultdict(list)
        self._arguments: dict[int, list[int]] = {}  # By crew, the shares that hold its large arguments.

    def context_of(self, job: JobEntry) -> Context:
        return self._run_state.contexts.get(job.context, self._own_context)

    def size(self, job: int) -> int:
        if (call := self.pending.get(job)) is None:
            return 0
        return len(call.call) + sum(map(len, call.inputs.values())) if call.inputs else len(call.call)

    def add(self, job: int, new: NewJob, blobs: Sequence[Blob], unseen: Mapping[int, Pickle]) -> None:
        """Keep a call, and give it the result of each job that it needs: now, or when that job has ended."""
        call = self.pending[job] = PendingCall(self._take(new.call, blobs), new.shares)
        for need in new.needs:
            if new.inputs and need in new.inputs:
                call.inputs[need] = self._take(new.inputs[need], blobs)
            elif (known := unseen[need] if need in unseen else self._result(need)) is not None:
                call.inputs[need] = self._keep(known)
            elif self._run_state.jobs[need].ended is None:
                self._needed_by[need].append(call)

    def keep_result(self, job: int, values: list[Pickle]) -> None:
        self._values[job] = values
        if (calls := self._needed_by.pop(job, None)) and (result := self._result(job)) is not None:
            kept = self._keep(result)
            for call in calls:
                call.inputs[job] = kept

    def close(self, job: int) -> list[Pickle]:
        """Forget a job that has ended, and return its results or its exception."""
        self.pending.pop(job, None)
        self._needed_by.pop(job, None)
        return self._values.pop(job, [])

    def batch(self, command: SendBatch) -> Batch:
        """Return the message for a batch of jobs, and send their large arguments ahead as shares."""
        assignments: list[Assignment] = []
        shares: dict[int, None] = {}

        def enclose(pickle: Queued) -> Payload:
            if not isinstance(pickle, (bytes, Blob)):
                pickle = pickle.load()
            if isinstance(pickle, bytes):
                return pickle
            share = self._shares.spread(pickle, command.nodes)
            self._arguments.setdefault(command.crew, []).append(share)
            shares[share] = None
            return share

        first, resumes = command.jobs[0], command.work.resumes
        for job in command.jobs:
            if isinstance(job.task, Function):
                assignments.append(Assignment(job.id, attempt_of(job), job.task, None, resumes))
                continue
            call = self.pending[job.id]
            inputs = {need: enclose(value) for need, value in call.inputs.items()} if call.inputs else None
            kept = isinstance(job.task, Call) and job.task.kept
            assignments.append(Assignment(job.id, attempt_of(job), enclose(call.call), inputs, resumes, kept))
            if call.shares:
                shares |= dict.fromkeys(call.shares)
        cwd = folder_of(first, self.context_of(first))
        return Batch(
            command.crew,
            len(assignments),
            encode(assignments),
            cwd,
            list(shares),
            command.run,
            encode(command.work),
        )

    def drop_arguments(self, crew: int) -> None:
        for share in self._arguments.pop(crew, ()):
            self._shares.drop(share)

    def _take(self, payload: Payload | OnDisk, blobs: Sequence[Blob]) -> Queued:
        if isinstance(payload, bytes):
            return payload
        if isinstance(payload, int):
            return self._keep(blobs[payload])
        file = self._files.setdefault(os.fstat(blobs[payload.file].fd).st_ino, blobs[payload.file])
        return Extent(file, payload.offset, payload.size, payload.was_blob)

    def _keep(self, pickle: Pickle) -> Queued:
        """Many clients together, or the inputs of a large graph, could use up the host's descriptors."""
        if isinstance(pickle, Blob) and self._budget.is_scarce(pickle.fd):
            return _Copy(pickle.view)
        return pickle

    def _result(self, job: int) -> Pickle | None:
        entry = self._run_state.jobs[job]
        if entry.state == "done" and isinstance(entry.task, Command):
            return as_result(self._read_log(job))
        return self._values[job][0] if job in self._values else None
