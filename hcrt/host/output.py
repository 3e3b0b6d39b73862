"""Takes jobs' output to their logs, or to the client that echoes it, no faster than those can take it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial

from hcrt.fabric.control import ToNode
from hcrt.host.lifecycle.core import AppendLog, Blamed, RewindLog
from hcrt.host.recorder import Recorder
from hcrt.host.sessions import Session
from hcrt.schedule.records import Call
from hcrt.schedule.state import JobEntry
from hcrt.store import logs
from hcrt.wire.control import HoldOutput
from hcrt.wire.requests import Printed

LONGEST_LOG = 8 << 30
_ALWAYS_ALLOWED = 1 << 20  # A disk that has no room for this is full, which is not the job's fault.
_MOST_UNWRITTEN, _MOST_UNECHOED = 8 << 20, 1 << 20
_MOST_KEPT, _SHARE_KEPT = 64 << 20, 8  # Of echoed logs: so many bytes, and this part of the free space.
_BLOCK = 4096  # The least that a file takes.


class _Sink:
    """Counts the bytes on their way to one place. A worker that adds to too many has to wait."""

    def __init__(self, send: ToNode, most: int) -> None:
        self._send = send
        self._most = most
        self._size = 0
        self._held: set[tuple[int, int]] = set()

    def add(self, output: AppendLog) -> None:
        self._size += len(output.lines)
        if self._size > self._most and (worker := (output.node, output.crew)) not in self._held:
            self._held.add(worker)
            self._send(output.node, HoldOutput(output.crew, True))

    def remove(self, size: int) -> None:
        self._size -= size
        while self._held and self._size <= self._most // 2:
            node, crew = self._held.pop()
            self._send(node, HoldOutput(crew, False))


class OutputRouter:
    def __init__(
        self,
        recorder: Recorder,
        jobs: dict[int, JobEntry],
        send: ToNode,
        blame: Callable[[Blamed], object],
        echoes: bool,
    ) -> None:
        self._recorder = recorder
        self._jobs = jobs
        self._send = send
        self._blame = blame
        self._echoes = echoes
        self._disk = _Sink(send, _MOST_UNWRITTEN)
        self._clients: dict[int, _Sink] = {}
        self._logged: dict[int, int] = {}  # By job, the bytes of its attempt's log.
        self._lines: defaultdict[int, Counter[int]] = defaultdict(Counter)  # Its lines, by job and rank.
        self._repeated: dict[int, Counter[int]] = {}  # Likewise, those about to come that it has already.
        self._faults: dict[int, str] = {}
        self._unseen: dict[int, int] = {}  # The sizes of echoed logs that the client may still read.
        self._kept: deque[tuple[int, int]] = deque()  # Those that it has, oldest first.
        self._kept_size = 0

    def append(self, output: AppendLog, follower: Session | None) -> None:
        job, lines = output.job, output.lines
        if job in self._faults:
            return
        size = self._logged.get(job, 0)
        if self._echoes and follower:
            follower.news.printed.append(Printed(job, lines, (output.crew, output.rank), output.serial))
            if follower.id not in self._clients:
                self._clients[follower.id] = _Sink(self._send, _MOST_UNECHOED)
            self._clients[follower.id].add(output)
            if isinstance(self._jobs[job].task, Call):  # Its output is no part of its result.
                self._logged[job] = 0
                return
        self._lines[job][output.rank] += (count := lines.count(b"\n"))
        if job in self._repeated and (known := min(count, self._repeated[job][output.rank])):
            self._repeated[job][output.rank] -= known
            lines = output.lines = lines.split(b"\n", known)[-1]
        size = self._logged[job] = size + len(lines)
        if size > _ALWAYS_ALLOWED and size > min(LONGEST_LOG, self._recorder.free):
            self._refuse(job, size)
            return
        self._recorder.log(job, lines)
        self._disk.add(output)
        self._recorder.when_written(partial(self._disk.remove, len(lines)))

    def lines(self, job: int, rank: int) -> int:
        """Return how many lines a rank has printed in this attempt."""
        return self._lines[job][rank] if job in self._lines else 0

    def rewind(self, command: RewindLog, counts: Callable[[int], Counter[int]]) -> None:
        """`counts` gives the lines of each rank in a job's log, as the last host has left it."""
        logged = counts(command.job)[command.rank] if command.again else command.before
        known = min(max(logged - command.before, 0), command.again)
        self._lines[command.job][command.rank] = logged - known
        self._repeated.setdefault(command.job, Counter())[command.rank] = known

    def begin_again(self, job: int, remark: str, follower: Session | None) -> None:
        """Mark the start of a later attempt."""
        self._faults.pop(job, None)
        self._lines.pop(job, None)
        self._repeated.pop(job, None)
        self._recorder.remark(job, remark)
        if self._logged.pop(job, None) is not None and self._echoes and follower:
            follower.news.printed.append(Printed(job, logs.remark(remark)))

    def fault(self, job: int) -> str:
        """Return why a job has failed even if it ended well, or ""."""
        return self._faults.get(job, "")

    def close(self, job: int, is_followed: bool) -> None:
        if job in self._logged:
            self._faults.pop(job, None)
            self._lines.pop(job, None)
            self._repeated.pop(job, None)
            if (size := self._logged.pop(job)) and self._echoes and is_followed:
                self._unseen[job] = size + _BLOCK

    def echoed(self, session: Session, size: int) -> None:
        if sink := self._clients.get(session.id):
            sink.remove(size)

    def seen(self, jobs: list[int]) -> None:
        """A client has these jobs' results, so their logs are kept only for `Cube.job`, and not for long."""
        for job in jobs if self._unseen else ():
            if size := self._unseen.pop(job, 0):
                self._kept.append((job, size))
                self._kept_size += size
        while self._kept and self._kept_size > min(_MOST_KEPT, self._recorder.free // _SHARE_KEPT):
            job, size = self._kept.popleft()
            self._kept_size -= size
            self._recorder.delete_log(job)

    def leave(self, session: Session) -> None:
        self.echoed(session, 1 << 62)
        self._clients.pop(session.id, None)

    def _refuse(self, job: int, size: int) -> None:
        limit = f"the limit of {LONGEST_LOG >> 30} GiB"
        if size <= LONGEST_LOG:
            limit = f"{size >> 20} MiB, half of the room on the disk of {self._recorder.rundir.path}"
        reason = self._faults[job] = f"its output passed {limit}: print less, or write to a file of its own"
        self._recorder.remark(job, "the rest of the output is dropped")
        self._blame(Blamed(job, reason))
