"""Ends the waits in `hcrt.net` that nobody is left to end.

A rank that waits without a timeout says so every second, for as long as nothing at all comes for it.
"""

import time
from typing import NamedTuple

from hcrt.fabric.control import ToNode
from hcrt.host.lifecycle.run import Run
from hcrt.schedule.state import RunState
from hcrt.wire.loop import Loop, Timer
from hcrt.wire.mail import Answer, Party, Stalled

_PERIOD, _STALE = 0.5, 3.0
# Time for messages in flight to arrive, and for a client to submit its next job. The sender of a rank's very
# first message may still have to be typed in.
_TIMEOUT, _FIRST_TIMEOUT = 10.0, 60.0


class _Wait(NamedTuple):
    node: int
    heard: float
    report: Stalled


class Stalls:
    def __init__(self, loop: Loop, run_state: RunState, runs: dict[int, Run], send: ToNode) -> None:
        self._loop = loop
        self._run_state = run_state
        self._runs = runs
        self._send = send
        self._waits: dict[Party, _Wait] = {}
        self._timer: Timer | None = None
        self._scene: object = None
        self._changed = 0.0  # When a job or a rank last came or went.

    def handle(self, node: int, report: Stalled) -> None:
        self._waits[report.asker] = _Wait(node, time.monotonic(), report)
        self._timer = self._timer or self._loop.after(0, self._review)

    def _review(self) -> None:
        now = time.monotonic()
        self._waits = {party: wait for party, wait in self._waits.items() if now - wait.heard < _STALE}
        returned: set[Party] = set()
        present: set[Party] = set()
        for run in self._runs.values():
            job = run.job.id if run.job else 0
            if run.stragglers:
                returned.update((job, rank) for rank in run.stragglers.returned)
            present.update((job, rank) for rank in range(len(run.crew.nodes)))
        scene = len(self._run_state.jobs), self._run_state.unfinished, present, returned
        if scene != self._scene:
            self._scene, self._changed = scene, now
        starved = {party: wait for party, wait in self._waits.items() if _is_starved(wait.report)}
        deadlock = now - self._changed >= _TIMEOUT and present - returned <= starved.keys()
        for party, (node, _, report) in starved.items():
            if why := self._deserted(report, returned) or (deadlock and self._deadlocked(report)):
                self._send(node, Answer(report.crew, report.serial, error=why))
                del self._waits[party]
        self._timer = self._loop.after(_PERIOD, self._review) if self._waits else None

    def _deserted(self, report: Stalled, returned: set[Party]) -> str:
        """Say why the rank waits in vain, whatever other jobs may still do."""
        if report.peer:
            return f"rank {report.peer[1]} has returned" if report.peer in returned else ""
        writers = [self._run_state.jobs[job] for job in report.writers]
        if all(job.ended is not None for job in writers):
            for job in writers:
                if job.state != "done":
                    return f"job {job.id} ({job.name}), which was sending, ended as {job.state}"
        return ""

    def _deadlocked(self, report: Stalled) -> str:
        if self._run_state.unfinished > len(self._run_state.running):
            return "every running rank waits, and no queued job can start before one ends: use a larger cube"
        if report.peer:
            return "every running rank waits"
        return "nobody is left who could send; to wait for jobs that are yet to be submitted, give a timeout"


def _is_starved(report: Stalled) -> bool:
    return report.seconds >= (_TIMEOUT if report.peer or report.writers else _FIRST_TIMEOUT)
