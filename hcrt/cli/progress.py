"""The progress of a run, read from its journal, as plain lines. `bar.py` adds to it on a terminal."""

import time
from collections import deque

from hcrt.schedule.records import (
    Ended,
    Faulted,
    Launched,
    Moved,
    Moving,
    NodeChanged,
    Record,
    Requeued,
    Started,
    Stayed,
    Submitted,
)
from hcrt.schedule.state import JobEntry, RunState
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import news, printable, span, tally

_SMALL_RUN = 50  # Up to this many jobs, each start and end gets a line.
_TROUBLES = 20  # In a larger run only failures and moves do, this many between two reports.
_RATE_WINDOW = 600  # The rate is taken over this many of the latest updates in which a job ended.


def _nodes(job: JobEntry) -> int:
    return job.options.ranks * job.options.threads


class Progress:
    def __init__(self, rundir: RunDirectory) -> None:
        self.run_state = RunState()
        self._journal = JournalReader(rundir)
        for record in self._journal.read():
            self.run_state.apply(record)
        self._began = self._reported = time.monotonic()
        self._samples: deque[tuple[float, int, int]] = deque(maxlen=_RATE_WINDOW)
        self._endings = 0
        # The time left goes by nodes and not by jobs, because the queue lets small jobs pass large ones.
        self._nodes_ended = 0
        self._nodes_left = sum(_nodes(job) for job in self.run_state.jobs.values() if job.ended is None)
        self._troubles = 0

    def update(self) -> None:
        for record in self._journal.read():
            reopens = isinstance(record, Requeued) and self.run_state.jobs[record.id].ended is not None
            self.run_state.apply(record)
            if isinstance(record, Ended):
                self._endings += 1
                self._nodes_ended += _nodes(self.run_state.jobs[record.id])
                self._nodes_left -= _nodes(self.run_state.jobs[record.id])
            elif isinstance(record, Submitted) or (isinstance(record, Requeued) and reopens):
                self._nodes_left += _nodes(self.run_state.jobs[record.id])
            if self._worth_telling(record):
                self.say(news(self.run_state, record))
        now = time.monotonic()
        if self.run_state.running if not self._samples else self._endings > self._samples[-1][1]:
            self._samples.append((now, self._endings, self._nodes_ended))
        # Every 5 seconds at first and ever more rarely, so that a batch job's log stays short.
        if now - self._reported > min(5 + (now - self._began) / 10, 300):
            self._reported, self._troubles = now, 0
            self.report()

    def say(self, text: str) -> None:
        print(self.stamped(text), flush=True)

    def report(self) -> None:
        self.say(f"{self.status()} ({tally(self.run_state.counts)})")

    def close(self) -> None:
        pass

    def stamped(self, text: str) -> str:
        return f"{span(time.monotonic() - self._began):>7}  {printable(text)}"

    def status(self) -> str:
        total, left = len(self.run_state.jobs) - self.run_state.removed, self.run_state.unfinished
        text = f"{total - left:,}/{total:,} ended"
        if self._samples and self._endings > self._samples[0][1]:
            since, endings_then, nodes_then = self._samples[0]
            seconds = time.monotonic() - since
            rate = (self._endings - endings_then) / seconds
            to_go = seconds * self._nodes_left / (self._nodes_ended - nodes_then)
            per, unit = (1, "s") if rate >= 1 else (60, "min") if rate >= 1 / 60 else (3600, "h")
            text += f", {rate * per:,.1f} jobs/{unit}, {span(to_go)} left"
        return text

    def _worth_telling(self, record: Record) -> bool:
        if isinstance(record, Launched | NodeChanged | Faulted):
            return True
        if not isinstance(record, Started | Ended | Requeued | Moving | Moved | Stayed):
            return False
        if len(self.run_state.jobs) <= _SMALL_RUN:
            return True
        if isinstance(record, Started) or self.run_state.jobs[record.id].state in ("done", "skipped"):
            return False
        self._troubles += 1
        return self._troubles <= _TROUBLES
