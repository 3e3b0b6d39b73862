"""What the live view knows of a run: its state, its recent events, and each running job's letter."""

import heapq
import time
from collections import deque
from functools import cached_property
from string import ascii_lowercase, ascii_uppercase

from hcrt.schedule.records import Ended, Faulted, Moved, Moving, NodeChanged, Requeued, Stayed, Stopped
from hcrt.schedule.state import JobEntry, RunState
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import FAILED_STATES, news

UNLETTERED = "#"

_LETTERS = ascii_uppercase + ascii_lowercase
_REMEMBERED = 200
_QUEUE_DEPTH = 1000


class Scene:
    def __init__(self, rundir: RunDirectory) -> None:
        self.run_state = RunState()
        self.live = False
        self.now = 0.0
        self.events: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED)  # Moves, faults and failures.
        self.ended: deque[JobEntry] = deque(maxlen=_REMEMBERED)
        self.targets: dict[int, tuple[int, ...]] = {}  # Where each moving job is going.
        self.letters: dict[int, str] = {}  # A running job keeps its letter for as long as it runs.
        self._spare = deque(_LETTERS)
        self._rundir = rundir
        self._journal = JournalReader(rundir)

    def update(self) -> None:
        run_state = self.run_state
        self.live = self._rundir.is_live()
        records = self._journal.read()
        for record in records:
            run_state.apply(record)
            self.now = record.time
            if isinstance(record, Moving):
                self.targets[record.id] = record.to
            elif isinstance(record, Ended):
                self.ended.append(run_state.jobs[record.id])
            if isinstance(record, Moved | Stayed | Requeued | NodeChanged | Faulted) or (
                isinstance(record, Ended) and record.state in FAILED_STATES
            ):
                self.events.append((record.time, news(run_state, record)))
        if self.live:
            self.now = time.time()
        elif run_state.launch and not run_state.stopped:
            records.append(Stopped(self.now, "the launch died"))
            run_state.apply(records[-1])
        if records:
            self.targets = {
                job: to for job, to in self.targets.items() if run_state.jobs[job].state == "moving"
            }
            self._assign_letters()
            vars(self).pop("queue", None)

    @cached_property
    def queue(self) -> list[tuple[JobEntry, str]]:
        """The next jobs and why they wait. One job for each reason comes first, so that all reasons show."""
        waiting = (job for job in self.run_state.jobs.values() if job.state == "queued")
        jobs = heapq.nsmallest(_QUEUE_DEPTH, waiting, lambda job: -job.options.priority)
        reasons = [(job, self.run_state.reason(job)) for job in jobs]
        firsts = {reason: job for job, reason in reversed(reasons)}
        return sorted(reasons, key=lambda pair: firsts[pair[1]] is not pair[0])

    def _assign_letters(self) -> None:
        running = self.run_state.running
        for gone in [job for job in self.letters if job not in running]:
            self._spare.append(self.letters.pop(gone))
        newcomers = (job for job in running.values() if job.id not in self.letters)
        for job in heapq.nlargest(len(self._spare), newcomers, lambda job: len(job.nodes)):
            self.letters[job.id] = self._spare.popleft()
