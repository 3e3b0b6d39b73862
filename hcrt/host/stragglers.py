"""Notices when some ranks of a job have left and the others have not, which is how MPI jobs hang."""

import time
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from hcrt.schedule.records import Noted
from hcrt.wire.control import Gone, Joined, ModuleMessage, Returned
from hcrt.wire.loop import Timer

if TYPE_CHECKING:
    from hcrt.host.run import Run

_TIMEOUT = 0.5


class Stragglers:
    def __init__(self, run: "Run", job: int) -> None:
        self.note = ""
        self._run = run
        self._job = job
        self.returned: set[int] = set()
        self._joined: set[int] = set()
        self._deserters: list[int] = []  # They exited with code 0, but never finalised MPI.
        self._timer: Timer | None = None

    def handle(self, rank: int, event: ModuleMessage) -> None:
        if isinstance(event, Joined):
            self._joined.add(rank)
        elif isinstance(event, Gone | Returned):
            self.returned.add(rank)
        if isinstance(event, Gone) and not event.finalised:
            self._deserters.append(rank)
        self._review_soon()

    def have_returned(self, ranks: Iterable[int]) -> None:
        self.returned.update(ranks)
        self._review_soon()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _review_soon(self) -> None:
        if self._timer is None and (self.returned or self._run.crew.fenced or self.note):
            self._timer = self._run.host.loop.after(_TIMEOUT, self._review)

    def _review(self) -> None:
        self._timer = None
        run = self._run
        waiting = set(run.crew.present.values())
        if self._deserters and (self._joined & waiting) - self.returned:
            rank = self._deserters[0]
            missed = "MPI_Finalize" if rank in self._joined else "MPI_Init"
            run.blame(self._job, f"rank {rank} exited without calling {missed}, and its peers wait for it")
            return
        # On one machine the only PMI barrier is that of MPI_Finalize.
        returned = self.returned | run.crew.fenced.keys()
        others = waiting - returned
        note = f"{_ranks(returned, 'has', 'have')} returned, and {_ranks(others, 'has', 'have')} not"
        note = note if returned and others else ""
        if note != self.note and run.host.run_state.jobs[self._job].state == "running":
            self.note = note
            run.host.scheduler.record(Noted(time.time(), self._job, note))


def _ranks(ranks: Collection[int], one: str, several: str) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:8])) + (
        f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    )
    return f"rank {listed} {one}" if len(ranks) == 1 else f"ranks {listed} {several}"
