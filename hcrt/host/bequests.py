"""Keeps the last letters of ended jobs in the run directory, since nobody is left to send them again.

The sender's node goes on delivering them. The copy is posted only if that node goes down, the launch is a
later one, or the receiver starts again. It also tells how many letters came before, so a receiver that has
lost those with an earlier attempt finds that out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hcrt.host.directory import Directory
from hcrt.store import checkpoints
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.loop import Timer
from hcrt.wire.mail import Bequest

if TYPE_CHECKING:
    from hcrt.host.host import Host

_PERIOD = 0.25
_OVER_FOR_GOOD = ("done", "cancelled")  # Any other job may be run again by `hcrt resume --failed`.


@dataclass
class _Copy:
    rank: int
    keeper: int | None  # The node that is delivering it.
    attempt: int = 1  # Of the receiver, which it is being delivered to.


class Bequests:
    def __init__(self, host: "Host", directory: Directory) -> None:
        self._host = host
        self._directory = directory
        self._folder = host.recorder.rundir.letters
        self._copies: dict[int, dict[Path, _Copy]] = {}  # By the receiving job.
        self._timer: Timer | None = None
        for path in self._folder.glob("*/*"):
            job, rank = path.parent.name, path.name.partition("-")[0]
            if job.isdecimal() and rank.isdecimal() and int(job) in host.run_state.jobs:
                self._add(int(job), path, _Copy(int(rank), None))

    def keep(self, node: int, bequest: Bequest, blobs: Sequence[Blob]) -> None:
        job, rank = bequest.to
        if self._host.run_state.jobs[job].state in _OVER_FOR_GOOD:
            return
        last = bequest.posts[-1].letters[0]
        name = "-".join(map(str, (rank, *last.sender, last.number or last.taken)))
        # Not in the background: the journal is about to say that the sender need never run again.
        checkpoints.write(path := self._folder / str(job) / name, [Blob.of(encode(bequest)), *blobs])
        self._add(job, path, _Copy(rank, node))

    def discard_ended(self) -> None:
        for job in map(self._host.run_state.jobs.__getitem__, list(self._copies)):
            if job.ended is not None:
                del self._copies[job.id]
            if job.state in _OVER_FOR_GOOD:
                checkpoints.discard(self._folder / str(job.id))

    def _add(self, job: int, path: Path, copy: _Copy) -> None:
        self._copies.setdefault(job, {})[path] = copy
        self._timer = self._timer or self._host.loop.after(_PERIOD, self._review)

    def _review(self) -> None:
        host = self._host
        self.discard_ended()
        for job in self._copies.keys() & host.run_state.running.keys():
            attempt = host.run_state.jobs[job].attempts
            for path, copy in self._copies[job].items():
                if copy.keeper is not None and host.watch.is_up(copy.keeper) and copy.attempt == attempt:
                    continue
                if address := self._directory.locate((job, copy.rank)).address:
                    copy.keeper, copy.attempt = address[0], attempt
                    self._post(path, copy.keeper, job)
        self._timer = host.loop.after(_PERIOD, self._review) if self._copies else None

    def _post(self, path: Path, node: int, job: int) -> None:
        if parts := checkpoints.read_newest(path):
            self._host.order(node, msgspec.msgpack.decode(parts[0].view, type=Bequest), parts[1:])
        elif any(path.glob("*.checkpoint")):  # If there is none, its sender never ended, and sends it again.
            for run in self._host.runs.values():
                if job in run.grant.jobs:
                    run.blame(job, f"its messages in {path} are damaged: run their sender again")
