"""Keeps the last messages of ended jobs in the run directory, since nobody is left to send them again.

The sender's node goes on delivering them. The copy is sent only if that node goes down, the launch is a
later one, or the receiver starts again. It also tells how many messages came before, so a receiver that has
lost those with an earlier attempt finds that out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hcrt.fabric.control import ToNode
from hcrt.host.directory import Directory
from hcrt.host.lifecycle.core import Blamed
from hcrt.schedule.state import RunState
from hcrt.store import checkpoints
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.loop import Loop, Timer
from hcrt.wire.mail import Undelivered

_PERIOD = 0.25
_OVER_FOR_GOOD = ("done", "cancelled")  # Any other job may be run again by `hcrt resume --failed`.


@dataclass
class _KeptMessage:
    rank: int
    node: int | None  # The node that is delivering it.
    attempt: int = 1  # Of the receiver, which it is being delivered to.


class UndeliveredMessages:
    def __init__(
        self,
        loop: Loop,
        folder: Path,
        run_state: RunState,
        directory: Directory,
        send: ToNode,
        blame: Callable[[Blamed], None],
    ) -> None:
        self._loop = loop
        self._folder = folder
        self._run_state = run_state
        self._directory = directory
        self._send = send
        self._blame = blame
        self._copies: dict[int, dict[Path, _KeptMessage]] = {}  # By the receiving job.
        self._timer: Timer | None = None
        for path in self._folder.glob("*/*"):
            job, rank = path.parent.name, path.name.partition("-")[0]
            if job.isdecimal() and rank.isdecimal() and int(job) in self._run_state.jobs:
                self._add(int(job), path, _KeptMessage(int(rank), None))

    def keep(self, node: int | None, undelivered: Undelivered, blobs: Sequence[Blob]) -> None:
        job, rank = undelivered.to
        if self._run_state.jobs[job].state in _OVER_FOR_GOOD:
            return
        last = undelivered.posts[-1].messages[0]
        name = "-".join(map(str, (rank, *last.sender, last.number or last.taken)))
        # Not in the background: the journal is about to say that the sender need never run again.
        checkpoints.write(path := self._folder / str(job) / name, [Blob.of(encode(undelivered)), *blobs])
        self._add(job, path, _KeptMessage(rank, node))

    def discard_ended(self) -> None:
        for job in map(self._run_state.jobs.__getitem__, list(self._copies)):
            if job.ended is not None:
                del self._copies[job.id]
            if job.state in _OVER_FOR_GOOD:
                checkpoints.discard(self._folder / str(job.id))

    def _add(self, job: int, path: Path, copy: _KeptMessage) -> None:
        self._copies.setdefault(job, {})[path] = copy
        self._timer = self._timer or self._loop.after(_PERIOD, self._review)

    def _review(self) -> None:
        self.discard_ended()
        for job in self._copies.keys() & self._run_state.running.keys():
            attempt = self._run_state.jobs[job].attempts
            for path, copy in self._copies[job].items():
                if copy.node is not None and self._run_state.is_up(copy.node) and copy.attempt == attempt:
                    continue
                if address := self._directory.locate((job, copy.rank)).address:
                    copy.node, copy.attempt = address[0], attempt
                    self._resend(path, copy.node, job)
        self._timer = self._loop.after(_PERIOD, self._review) if self._copies else None

    def _resend(self, path: Path, node: int, job: int) -> None:
        if parts := checkpoints.read_newest(path).states:
            self._send(node, msgspec.msgpack.decode(parts[0].view, type=Undelivered), parts[1:])
        elif any(path.glob("*.checkpoint")):  # If there is none, its sender never ended, and sends it again.
            self._blame(Blamed(job, f"its messages in {path} are damaged: run their sender again"))
