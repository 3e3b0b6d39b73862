"""The jobs that are ready to run, grouped into kinds.

Jobs of one kind can take each other's place, so planning looks at kinds, however long the queue is.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf

from msgspec import Struct

from hcrt.schedule.checks import shape_of
from hcrt.schedule.commands import Grant, Shape
from hcrt.schedule.records import Command
from hcrt.schedule.state import JobEntry, StreamId

MAX_BATCH = 256
BATCH_SECONDS = 0.05  # A batch should take about this long, so that it keeps no urgent job waiting.
SHORT_JOB_SECONDS = 0.01  # The nodes give back the rest of a batch behind a longer job.


class Kind(Struct, eq=False, gc=False):
    key: tuple[object, ...]
    priority: int
    shape: Shape
    batch: int  # The most jobs for one grant.
    reuses_crews: bool
    obstacle: str  # Why it is out of line until some nodes come back.
    stream: StreamId
    is_in_line: bool = False
    singly: int = 0  # So many of its next grants get one job each.
    ids: list[int] = []  # A heap. Jobs that were cancelled stay in it until they reach its top.


class Queue:
    def __init__(self, jobs: dict[int, JobEntry], batching: bool, obstacle: Callable[[Shape], str]) -> None:
        self._jobs = jobs
        self._max_batch = MAX_BATCH if batching else 1
        self._obstacle = obstacle
        self._limits: dict[StreamId, int] = {}  # The last job of a stream that may start.
        self.kinds: dict[tuple[object, ...], Kind] = {}
        self.gpu_kinds = 0  # How many of them need GPUs.
        # (priority, -id) of each kind's first job. The head of the queue is last, where removal is cheap.
        self.line: list[tuple[int, int, Kind]] = []

    def push(self, job: JobEntry) -> Kind:
        key = _key(job)
        kind = self.kinds.get(key)
        if kind is None:
            shape, batches = shape_of(job.options), bool(key[0])
            batch = self._max_batch if batches else 1
            kind = self.kinds[key] = Kind(
                key, job.options.priority, shape, batch, batches, self._obstacle(shape), job.stream
            )
            self.gpu_kinds += bool(shape.gpus)
        elif job.id > kind.ids[0]:
            heappush(kind.ids, job.id)
            return kind
        else:
            self._leave(kind)
        heappush(kind.ids, job.id)
        self._enter(kind)
        return kind

    def take(self, kind: Kind, count: int, before: float = inf) -> list[int]:
        """Remove a kind's first jobs, as far as their ids are below `before`."""
        self._leave(kind)
        ids, jobs, taken = kind.ids, self._jobs, []
        while ids and count and ids[0] < before:
            if jobs[job := heappop(ids)].state == "queued":
                taken.append(job)
                count -= 1
        while ids and jobs[ids[0]].state != "queued":
            heappop(ids)
        if ids:
            self._enter(kind)
        else:
            del self.kinds[kind.key]
            self.gpu_kinds -= bool(kind.shape.gpus)
        return taken

    def clear(self) -> None:
        self.kinds.clear()
        self.line.clear()
        self.gpu_kinds = 0

    def forget(self, job: JobEntry) -> None:
        """A job has been cancelled, perhaps in this queue."""
        if (kind := self.kinds.get(_key(job))) and kind.ids[0] == job.id:
            self.take(kind, 0)

    def reassess(self) -> list[Kind]:
        """Ask again what stands in each kind's way, and return the kinds with a new answer."""
        changed = []
        for kind in self.kinds.values():
            if (obstacle := self._obstacle(kind.shape)) != kind.obstacle:
                self._leave(kind)
                kind.obstacle = obstacle
                self._enter(kind)
                changed.append(kind)
        return changed

    def hold_back(self, stream: StreamId, after: int | None) -> None:
        """Keep the jobs of a stream that come after this one out of line; or, given None, no longer."""
        if after is None:
            del self._limits[stream]
        else:
            self._limits[stream] = after
        for kind in self.kinds.values():
            if kind.stream == stream:
                self._leave(kind)
                self._enter(kind)

    def shrink_batches(self, grant: Grant, places: int) -> None:
        """The rest of a batch has come back from behind a long job. Long jobs often come in a row."""
        if kind := self.kinds.get(grant.kind):
            kind.batch, kind.singly = max(kind.batch // 4, 1), places

    def size_batches(self, grant: Grant) -> None:
        """Size a kind's batches by how long the jobs of its last one took."""
        if grant.finished and (kind := self.kinds.get(grant.kind)) and kind.reuses_crews:
            each = max(grant.worked / grant.finished, BATCH_SECONDS / MAX_BATCH)
            kind.batch = 1 if each > SHORT_JOB_SECONDS else min(round(BATCH_SECONDS / each), self._max_batch)

    def _enter(self, kind: Kind) -> None:
        kind.is_in_line = not kind.obstacle and kind.ids[0] <= self._limits.get(kind.stream, inf)
        if kind.is_in_line:
            insort(self.line, (kind.priority, -kind.ids[0], kind))

    def _leave(self, kind: Kind) -> None:
        if kind.is_in_line:
            del self.line[bisect_left(self.line, (kind.priority, -kind.ids[0]))]


def _key(job: JobEntry) -> tuple[object, ...]:
    """Return what jobs of one kind share. The first item says whether they can share a crew."""
    o = job.options
    placing = o.priority, o.ranks, o.threads, o.gpus, o.memory, o.split, o.on
    # A job that has lost a node runs alone, so that further losses are counted against the right one.
    if o.fresh or o.stdin or o.stdout or o.stderr or o.launcher or type(job.task) is Command or job.losses:
        # Kinds differ in their time limits, so that backfilling finds the short jobs.
        return (False, *placing, o.timeout, job.parent, job.stream)
    return (True, *placing, job.context, o.env, o.cwd, o.checkpoint_every, job.parent, job.stream)
