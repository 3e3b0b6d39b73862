"""What a client has yet to send, and what it has sent and a new host would need again. Its lock guards it."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from hcrt.client.backlog import Backlog, Pickled
from hcrt.client.job import Job
from hcrt.wire.blob import Blob, Extent
from hcrt.wire.budget import COUNTED
from hcrt.wire.requests import Follow, Hello, NewJob, OnDisk, Payload, Request, Share, Submit, Submitter

BUNDLE = 256  # Jobs that are sent together at most, so that work starts while a loop is still submitting.


class Submission(NamedTuple):
    job: Job[Any]
    new: NewJob
    call: Pickled
    around: Submitter
    inputs: Sequence[tuple[int, list[Pickled]]]  # The jobs that it needs, each with its result once known.

    def pack(self, blobs: list[Blob]) -> NewJob:
        new = self.new
        new.call = self.call if isinstance(self.call, bytes) else _enclose(self.call, blobs)
        if self.inputs:
            new.inputs = {need: _enclose(result[0], blobs) for need, result in self.inputs if result}
        return new


class Inquiry(NamedTuple):
    request: Request
    blobs: Sequence[Blob]
    answer: Future[Any] | None


class Ledger:
    def __init__(self, parent: int, backlog: Backlog) -> None:
        """`parent` is the job that the client is part of, and `backlog` is for jobs that have none."""
        self.outbox: deque[Submission | Inquiry] = deque()
        self.asked: dict[int, Inquiry] = {}  # By ticket, as is the next.
        self.sent: dict[int, list[Job[Any]]] = {}
        self.accepted: dict[int, Job[Any]] = {}  # By id.
        self.shares: dict[int, Sequence[Blob]] = {}
        self.last_job = 0
        self._parent = parent
        self._backlog = backlog
        self._tickets = 0
        self._told_around: Submitter | None = None

    def take(self) -> tuple[Request, Sequence[Blob]]:
        """Return the next request of the outbox."""
        self._tickets += 1
        if isinstance(first := self.outbox[0], Submission):
            return self._take_bundle(first.around)
        self.outbox.popleft()
        if first.answer:
            self.asked[self._tickets] = first
        return first.request, first.blobs

    def accept(self, jobs: list[Job[Any]], first: int) -> None:
        for number, job in enumerate(jobs, first):
            job.number = self.last_job = number
            self.accepted[number] = job

    def unfinished(self) -> list[Job[Any]]:
        sent = [job for bundle in self.sent.values() for job in bundle]
        unsent = [item.job for item in self.outbox if isinstance(item, Submission)]
        return [*self.accepted.values(), *sent, *unsent]

    def begin_again(self, ids: deque[int]) -> None:
        """Queue all that a new host must hear. The last one gave these ids to jobs, without saying so."""
        unanswered: list[Submission | Inquiry] = []
        for ticket in sorted(self.sent.keys() | self.asked.keys()):
            if (question := self.asked.pop(ticket, None)) and not isinstance(question.request, Hello):
                unanswered.append(question)
            for job in self.sent.pop(ticket, ()):
                if ids:
                    self.accept([job], ids.popleft())
                else:
                    unanswered.append(job.submission)
                    (job.backlog or self._backlog).remove_call(job)
        shares = [Inquiry(Share(share), blobs, Future()) for share, blobs in self.shares.items()]
        waiting = [item for item in self.outbox if isinstance(item, Submission) or item.answer]
        self.outbox = deque([*shares, *self._follow_all(), *unanswered, *waiting])
        self._tickets, self._told_around = 1, None  # The new host has had a `Hello`.

    def open_futures(self) -> list[Future[Any]]:
        questions = *self.asked.values(), *(item for item in self.outbox if isinstance(item, Inquiry))
        return [*self.unfinished(), *(question.answer for question in questions if question.answer)]

    def clear(self) -> None:
        for job in self.unfinished():
            job.submission = None
        for held in (self.outbox, self.asked, self.sent, self.accepted, self.shares):
            held.clear()

    def _take_bundle(self, around: Submitter) -> tuple[Submit, list[Blob]]:
        request = Submit([], None if around is self._told_around else around, True, self._parent)
        self._told_around = around
        outbox, blobs = self.outbox, list[Blob]()
        jobs = self.sent[self._tickets] = []
        while outbox and len(jobs) < BUNDLE:
            if not isinstance(item := outbox[0], Submission) or item.around is not around:
                break
            outbox.popleft()
            if len(item.call) >= COUNTED:
                (item.job.backlog or self._backlog).add_call(item.job, item.call)
            request.jobs.append(item.pack(blobs))
            jobs.append(item.job)
            item.job.submission = item
        return request, blobs

    def _follow_all(self) -> Iterator[Inquiry]:
        jobs = list(self.accepted.values())
        for start in range(0, len(jobs), BUNDLE):
            blobs: list[Blob] = []
            bundle = {job.number: job.submission.pack(blobs) for job in jobs[start : start + BUNDLE]}
            yield Inquiry(Follow(bundle, start + BUNDLE >= len(jobs)), blobs, None)


def _enclose(pickle: Pickled, blobs: list[Blob]) -> Payload | OnDisk:
    if isinstance(pickle, bytes):
        return pickle
    blob = pickle.file if isinstance(pickle, Extent) else pickle
    if blob not in blobs:
        blobs.append(blob)
    place = blobs.index(blob)
    return OnDisk(place, pickle.offset, pickle.size, pickle.was_blob) if isinstance(pickle, Extent) else place
