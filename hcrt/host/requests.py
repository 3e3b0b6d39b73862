"""Does what clients ask, and tells them what becomes of their jobs."""

import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import cast

from hcrt.errors import Refused
from hcrt.host.admin import AdminRequests
from hcrt.host.calls import Calls
from hcrt.host.lifecycle.core import Pickle
from hcrt.host.output import OutputRouter
from hcrt.host.resizing import Resizing
from hcrt.host.sessions import Listener, Session
from hcrt.host.shares import Shares
from hcrt.host.unread import UnreadResults
from hcrt.schedule.records import Call, Ended, EndState, Submitted
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.tasks import check_task
from hcrt.wire.blob import Blob
from hcrt.wire.budget import COUNTED, Budget
from hcrt.wire.channel import encode
from hcrt.wire.loop import Callback, Loop
from hcrt.wire.requests import (
    Cancel,
    Check,
    Consumed,
    Follow,
    Hello,
    IsStopping,
    Request,
    Resize,
    Revise,
    Seen,
    Share,
    Stop,
    Submit,
    Submitter,
    Unshare,
    Wait,
    Withdraw,
)

_ABSENCE = 60.0  # Seconds for which the calls of the last host's clients wait for them.

_log = logging.getLogger(__name__)


class RequestHandler:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        scheduler: Scheduler,
        calls: Calls,
        shares: Shares,
        admin: AdminRequests,
        resizing: Resizing,
        output: OutputRouter,
        budget: Budget,
        stop: Callable[[str], None],
    ) -> None:
        self.listener = Listener(loop, sock, self._serve, self._on_leave)
        self._scheduler = scheduler
        self._run_state = scheduler.run_state
        self._calls = calls
        self._shares = shares
        self._admin = admin
        self._resizing = resizing
        self._absent: dict[int, Session] = {}  # The last host's clients, until they are back.
        self._followed: defaultdict[Session, list[int]] = defaultdict(
            list
        )  # The calls that they have sent again.
        self._output = output
        self._budget = budget
        self._unread = UnreadResults(scheduler, budget)
        self._stop = stop
        self.is_stopping = False
        self._followers: dict[int, Session] = {}
        self._contexts: dict[bytes, int] = {}
        self._waits: defaultdict[int, list[Callable[[int], None]]] = defaultdict(list)
        self._waits_for_all: list[tuple[Session, int]] = []
        self._attempts: list[Callable[[], bool]] = []  # Each is made in every round until it succeeds.
        self._reviser: Session | None = None

    def await_clients(self) -> None:
        """Collect the news for the clients that followed unfinished jobs under the last host."""
        for job in self._run_state.jobs.values():
            if job.ended is None and job.stream[0]:
                self._followers[job.id] = self._absentee(job.stream[0])
        self.listener.loop.after(_ABSENCE, self._give_up_absentees)

    def retell(self, job: int, values: list[Pickle]) -> None:
        self._absentee(self._run_state.jobs[job].stream[0]).tell_ending(self._ending(job), values, 0)

    def announce_start(self, job: int) -> None:
        if session := self._followers.get(job):
            session.news.started.append(job)

    def follower(self, job: int) -> Session | None:
        return self._followers.get(job) or self._absent.get(self._run_state.jobs[job].stream[0])

    def announce_end(self, record: Ended) -> None:
        values = self._calls.close(record.id)
        if session := self._followers.pop(record.id, None):
            weight = 0
            if (size := sum(map(len, values))) >= COUNTED:
                weight = self._budget.weight(size, sum(isinstance(value, Blob) for value in values))
                self._unread.add(self._run_state.jobs[record.id].stream, record.id, weight)
            session.tell_ending(record, values, weight)
        self._output.close(record.id, session is not None)
        if self._waits:
            for wait in self._waits.pop(record.id, ()):
                wait(record.id)

    def before_planning(self) -> None:
        if self._attempts:
            self._attempts = [attempt for attempt in self._attempts if not attempt()]

    def flush(self, when_written: Callable[[Callback], object]) -> None:
        if self._waits_for_all and not (self._run_state.unfinished or self._reviser):
            while self._waits_for_all:
                session, ticket = self._waits_for_all.pop()
                session.reply(ticket)
        self.listener.flush(when_written)

    def _serve(self, session: Session, ticket: int, request: Request, blobs: Sequence[Blob]) -> None:
        try:
            match request:
                case Submit():
                    session.reply(ticket, self._submit(session, request, blobs))
                case Seen():
                    self._output.seen(session.has_seen(request.endings))
                    self._output.echoed(session, request.echoed)
                case Consumed():
                    self._unread.remove((session.id, request.stream), request.weight)
                case Hello():
                    session.reply(ticket, self._greet(session, request))
                case Follow():
                    self._follow(session, request, blobs)
                case Resize():
                    self._resizing.serve(session, ticket, request)
                case Withdraw():
                    self._withdraw(session, ticket, request)
                case Revise():
                    session.reply(ticket, self._revise(request))
                case Check():
                    self._scheduler.check(request.options)
                    session.reply(ticket)
                case Cancel():
                    self._cancel(session, ticket, request)
                case Wait(jobs=None):
                    self._waits_for_all.append((session, ticket))
                case Wait(jobs=list(jobs)):
                    self._wait(session, ticket, jobs)
                case Share():
                    session.shares.add(share := self._shares.publish(blobs[0], request.share))
                    session.reply(ticket, share)
                case Unshare():
                    if request.share in session.shares:  # The last host may have been asked already.
                        session.shares.remove(request.share)
                        self._shares.drop(request.share)
                    session.reply(ticket)
                case IsStopping():
                    session.reply(ticket, self.is_stopping)
                case Stop():
                    self._stop(request.reason)
                case _:
                    self._admin.serve(session, ticket, request)
        except Refused as error:
            session.refuse(ticket, str(error))

    def _submit(self, session: Session, request: Submit, blobs: Sequence[Blob]) -> int:
        now = time.time()
        if request.submitter:
            session.context = self._context(request.submitter)
        for new in request.jobs:
            # A follower has checked already. If a node has died since, only the job concerned should fail.
            if not request.follow:
                check_task(new.task, new.options)
                self._scheduler.check(new.options)
        first = len(self._run_state.jobs) + 1
        stream = 0, 0
        for new in request.jobs:
            if request.follow and stream != (session.id, new.stream):
                stream = session.id, new.stream
            job = self._scheduler.submit(
                now, new.task, new.options, session.context, None, request.parent, stream
            )
            if request.follow:
                self._followers[job] = session
            if isinstance(new.task, Call):
                self._calls.add(job, new, blobs, session.unseen)
        return first

    def _absentee(self, client: int) -> Session:
        if client not in self._absent:
            self._absent[client] = Session(self.listener, None, 0)
            self._absent[client].id = client
        return self._absent[client]

    def _give_up_absentees(self) -> None:
        while self._absent:
            self._on_leave(self._absent.popitem()[1])

    def _greet(self, session: Session, hello: Hello) -> list[int]:
        session.id, jobs = hello.client, self._run_state.jobs
        if absent := self._absent.pop(hello.client, None):
            session.take_place_of(absent)
            self._followers |= {job: session for job, each in self._followers.items() if each is absent}
        later = range(len(jobs) if hello.last_job is None else hello.last_job, len(jobs))
        return [job + 1 for job in later if jobs[job + 1].stream[0] == hello.client]

    def _follow(self, session: Session, request: Follow, blobs: Sequence[Blob]) -> None:
        for number, new in request.jobs.items():
            job, is_call = self._run_state.jobs[number], isinstance(new.task, Call)
            if job.ended is not None:
                if job.id in self._followers or job.id in session.unseen:  # The news is on its way.
                    continue
                if not (is_call and job.state == "done"):
                    session.tell_ending(self._ending(job.id), [], 0)  # A client ignores any but the first.
                    continue
                self._scheduler.repeat(time.time(), job.id)
            job.stream, self._followers[job.id] = (session.id, new.stream), session
            if is_call:
                self._calls.add(job.id, new, blobs, session.unseen)
                self._followed[session].append(job.id)
        if request.is_last:
            self._scheduler.unpark(time.time(), self._followed.pop(session, ()))

    def _ending(self, number: int) -> Ended:
        job = self._run_state.jobs[number]
        assert job.ended is not None
        return Ended(job.ended, number, cast(EndState, job.state), job.note, job.exit_code)

    def _withdraw(self, session: Session, ticket: int, request: Withdraw) -> None:
        if self._reviser not in (None, session):
            raise Refused("another `hcrt run` is bringing this run up to date: try again when it has")
        self._reviser = session
        self._scheduler.withdraw(time.time(), request.records)

        def attempt() -> bool:
            if gone := not self._scheduler.is_withdrawing:
                session.reply(ticket)
            return gone

        self._attempts.append(attempt)

    def _revise(self, request: Revise) -> bool:
        first = next((record for record in request.records if isinstance(record, Submitted)), None)
        if first and first.id != len(self._run_state.jobs) + 1:
            return False
        self._scheduler.revise(time.time(), request.records)
        self._reviser = None
        return True

    def _context(self, submitter: Submitter) -> int:
        key = encode(submitter)
        if key not in self._contexts:
            self._contexts[key] = number = max(self._run_state.contexts, default=0) + 1
            self._scheduler.record(submitter.context(time.time(), number))
        return self._contexts[key]

    def _cancel(self, session: Session, ticket: int, request: Cancel) -> None:
        scheduler, jobs = self._scheduler, self._run_state.jobs
        undecided = self._known(request.jobs)
        ended: list[int] = []

        def attempt() -> bool:
            """A job in a batch is soon either started or given back, and only then is it known which."""
            now = time.time()
            # Last first, so that a job which waits for another is cancelled itself rather than skipped.
            ended.extend(job for job in reversed(undecided) if scheduler.cancel(now, job, request.running))
            undecided[:] = [job for job in undecided if jobs[job].state == "queued"]
            if not undecided:
                session.reply(ticket, sorted(ended))
            return not undecided

        self._attempts.append(attempt)

    def _wait(self, session: Session, ticket: int, jobs: list[int]) -> None:
        left = {job for job in self._known(jobs) if self._run_state.jobs[job].ended is None}

        def on_end(job: int) -> None:
            left.discard(job)
            if not left:
                session.reply(ticket)

        for job in left:
            self._waits[job].append(on_end)
        if not left:
            session.reply(ticket)

    def _known(self, jobs: list[int]) -> list[int]:
        for job in jobs:
            if job not in self._run_state.jobs:
                raise Refused(f"there is no job {job}; `hcrt jobs` lists them")
        return sorted(set(jobs))

    def _on_leave(self, session: Session) -> None:
        """Nobody else can get the results of a client's calls. Its commands run on."""
        now = time.time()
        followed = [job for job, follower in self._followers.items() if follower is session]
        calls = [job for job in followed if isinstance(self._run_state.jobs[job].task, Call)]
        if calls:
            _log.info("client %d has gone, so its %d unfinished calls are cancelled", session.pid, len(calls))
        for job in followed:
            del self._followers[job]
        for job in calls:
            self._scheduler.cancel(now, job, running=True)
        self._followed.pop(session, None)
        if session.id:
            self._unread.leave(session.id)
            self._output.leave(session)
        if self._reviser is session:
            self._revise(Revise([]))
        for share in session.shares:
            self._shares.drop(share)
        self._waits_for_all = [wait for wait in self._waits_for_all if wait[0] is not session]
