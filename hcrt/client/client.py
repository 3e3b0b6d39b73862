"""A cube's connection to the host: one thread sends jobs in bundles, and another resolves their futures.

Ctrl-C can strike the user's thread between any two steps, and a notebook carries on afterwards. So that
thread never touches the socket, and changes the state in one step: it appends to the outbox.

When a host is lost, the client connects to the next, and sends again all that only the last one knew.
"""

import contextlib
import errno
import itertools
import logging
import os
import queue
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from hcrt.client.backlog import Backlog, Pickled
from hcrt.client.connection import LOST, open_channel, own_job, submitter
from hcrt.client.endings import conclude
from hcrt.client.job import Job
from hcrt.client.ledger import BUNDLE, Inquiry, Ledger, Submission
from hcrt.client.output import JobLogs
from hcrt.client.spill import Spill
from hcrt.errors import CubeLost, Refused
from hcrt.store.rundir import RunDirectory
from hcrt.wire import inheritance
from hcrt.wire.blob import LARGE, POOL_SECONDS, Blob, trim_pool
from hcrt.wire.budget import COUNTED, Budget
from hcrt.wire.requests import (
    Cancel,
    Consumed,
    Ending,
    Farewell,
    Hello,
    NewJob,
    News,
    Payload,
    Printed,
    Refusal,
    Reply,
    Request,
    Seen,
    Share,
    Submitter,
    Unshare,
    Wait,
)

_ECHO_REPORT = LARGE // 8  # Well within what the host lets wait.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Compares 50 times as fast.


class Client:
    def __init__(self, rundir: RunDirectory, last_words: Callable[[], str]) -> None:
        self._last_words = last_words
        self.rundir = rundir
        self._id = int.from_bytes(os.urandom(6)) + 1
        self._channel = open_channel(rundir)
        self._budget, self._spill, self._streams = Budget(), Spill(), itertools.count()
        self._backlog = self.new_backlog(is_map=False)
        self.logs = JobLogs(rundir, self._spill)
        # For each `map` that may yet hold jobs back, the function that ends that, and its executor.
        self.maps: dict[Callable[[bool], object], object] = {}
        self._around: tuple[object, Submitter] | None = None
        self._endings = self._acknowledged = self._bytes = self._echoed = 0
        self._lock = threading.Lock()  # Guards the three below.
        self._ledger = Ledger(own_job(rundir), self._backlog)
        self._is_connecting = False
        self._lost = ""
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Wakes the writer; False ends it.
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="hcrt writer", daemon=True)
        self._reader = threading.Thread(target=self._read, name="hcrt reader", daemon=True)
        self._errands = threading.Thread(target=self._do_chores, name="hcrt callbacks", daemon=True)
        self._post(Inquiry(Hello(self._id), (), Future()))
        for thread in (self._writer, self._reader, self._errands):
            thread.start()

    def submit(self, job: Job[Any], new: NewJob, call: bytes | Blob, needs: Sequence[Job[Any]]) -> bool:
        """Queue a job, unless one that it needs has just succeeded: the host may have dropped that."""
        queued: Pickled = call
        if len(call) >= COUNTED:
            queued = (job.backlog or self._backlog).admit(call, self._check_alive)
        around, inherited = self._around, inheritance.fingerprint()
        if not around or around[0] != (os.getcwd(), sys.path, _environment, inherited):
            around = self._around = (os.getcwd(), sys.path[:], dict(_environment), inherited), submitter()
        with self._lock:
            if self._lost:
                raise CubeLost(self._lost)
            if needs and any(need.succeeded() for need in needs):
                return False
            # While the host has a bundle to answer, the next one grows.
            if not (self._ledger.sent or self._ledger.outbox) or len(self._ledger.outbox) == BUNDLE - 1:
                self._bell.put(True)
            inputs = [(need.number, _room_for_result(need)) for need in needs] if needs else ()
            self._ledger.outbox.append(Submission(job, new, queued, around[1], inputs))
        self._bytes += len(call)
        if self._bytes >= LARGE:  # Calls count towards their backlog only once they are sent.
            self._bytes = 0
            self.catch_up()
        return True

    def new_backlog(self, is_map: bool = True) -> Backlog:
        return Backlog(next(self._streams), self._budget, self._spill, self._report_consumed, is_map)

    def finish_maps(self, executor: object = None, submit_rest: bool = True) -> None:
        """Let the maps of an executor, or all maps, run to their ends without waiting for their readers."""
        for finish, owner in list(self.maps.items()):
            if executor in (None, owner):
                finish(submit_rest)

    def ask(self, request: Request, blobs: Sequence[Blob] = ()) -> Any:
        return self.ask_later(request, blobs).result()

    def ask_later(self, request: Request, blobs: Sequence[Blob] = ()) -> Future[Any]:
        answer: Future[Any] = Future()
        self._post(Inquiry(request, blobs, answer))
        return answer

    def catch_up(self) -> None:
        """Return once every job submitted so far has its id, and is in the journal."""
        self.ask(Wait([]))

    def cancel(self, jobs: Sequence[Job[Any]], running: bool) -> None:
        """Return once the futures of the jobs that this ends are cancelled."""
        with contextlib.suppress(CubeLost):
            by_id = {job.id: job for job in jobs}
            for ended in self.ask(Cancel(list(by_id), running)):
                with contextlib.suppress(CancelledError):
                    by_id[ended].exception()

    def unfinished(self) -> list[Job[Any]]:
        with self._lock:
            return self._ledger.unfinished()

    def call_back(self, callback: Callable[[Job[Any]], object], job: Any) -> None:
        """Users' callbacks may submit jobs and wait for the host, which the reader's thread must never do."""
        if threading.current_thread() is self._reader:
            self._chores.put(lambda: callback(job))
        else:
            callback(job)

    def soon(self, chore: Callable[[], object]) -> None:
        """Safe in a finaliser, which can run while its thread holds the lock."""
        self._chores.put(chore)

    def close(self, reason: str) -> None:
        """Hang up, and return once every future is resolved and every callback has run."""
        self._hang_up(reason)
        self._reader.join()
        if threading.current_thread() is not self._errands:
            self._errands.join()

    def _hang_up(self, reason: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._lost = self._lost or reason
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def _check_alive(self) -> None:
        if self._lost:
            raise CubeLost(self._lost)

    def _report_consumed(self, stream: int, weight: int) -> None:
        self._tell(Consumed(stream, weight))

    def _tell(self, request: Request) -> None:
        with contextlib.suppress(CubeLost):
            self._post(Inquiry(request, (), None))

    def _post(self, question: Inquiry) -> None:
        with self._lock:
            if self._lost:
                raise CubeLost(self._lost)
            self._bell.put(True)
            self._ledger.outbox.append(question)

    def _write(self) -> None:
        try:
            while self._bell.get():
                self._send_next()
        except Exception as error:
            self._hang_up(f"a request could not be sent to the host: {error}")

    def _send_next(self) -> None:
        with self._lock:
            if not self._ledger.outbox or self._is_connecting:
                return
            channel, (request, blobs) = self._channel, self._ledger.take()
            if self._ledger.outbox:
                self._bell.put(True)
        try:
            channel.send(request, blobs)
        except OSError as error:  # The reader finds out why a host has gone, and may close its socket.
            if not (isinstance(error, ConnectionError) or error.errno == errno.EBADF):
                raise

    def _read(self) -> None:
        reason = LOST
        try:
            reason = self._hear_all()
        except (EOFError, OSError) as error:
            reason = self._lost or str(error) or f"{LOST} unexpectedly{self._last_words()}"
        finally:
            self._hang_up(reason)
            self._bell.put(False)
            self._writer.join()
            self._channel.socket.close()
            for future in self._ledger.open_futures():
                if not future.done():
                    future.set_exception(CubeLost(self._lost))
            with self._lock:
                self._ledger.clear()
            self._chores.put(None)

    def _hear_all(self) -> str:
        """Return the last host's farewell."""
        while True:
            try:
                if self._is_connecting:
                    self._send_again(self._channel.receive()[0])
                while not isinstance(answer := self._hear(), Farewell):
                    pass
                return answer.reason
            except EOFError as error:
                if error.args or self._lost or not self._reconnect():
                    raise

    def _reconnect(self) -> bool:
        try:
            channel = open_channel(self.rundir)
        except (CubeLost, Refused):
            return False
        with self._lock:
            self._channel.close()
            self._channel, self._is_connecting = channel, True
        with contextlib.suppress(ConnectionError):
            channel.send(Hello(self._id, self._ledger.last_job))
        return not self._lost

    def _send_again(self, greeting: Reply | Farewell) -> None:
        """The reply has the ids of the jobs that the last host took in without saying so."""
        if isinstance(greeting, Farewell):
            raise EOFError(greeting.reason)
        with self._lock:
            self._ledger.begin_again(deque(greeting.value))
            self._endings = self._acknowledged = self._echoed = 0
            self._is_connecting = False
            self._bell.put(True)

    def _hear(self) -> object:
        answer, blobs = self._channel.receive()
        if isinstance(answer, News):
            self._on_news(answer, blobs)
        elif isinstance(answer, Reply) and answer.ticket in self._ledger.sent:
            with self._lock:
                self._ledger.accept(self._ledger.sent.pop(answer.ticket), answer.value)
                if self._ledger.outbox:
                    self._bell.put(True)
        elif isinstance(answer, Reply | Refusal):
            self._on_answer(self._ledger.asked.pop(answer.ticket), answer)
        return answer

    def _on_answer(self, question: Inquiry, answer: Reply | Refusal) -> None:
        assert question.answer
        if isinstance(answer, Refusal):
            question.answer.set_exception(Refused(answer.message))
            return
        if isinstance(question.request, Share):
            self._ledger.shares[answer.value] = question.blobs
        elif isinstance(question.request, Unshare):
            del self._ledger.shares[question.request.share]
        question.answer.set_result(answer.value)

    def _on_news(self, news: News, blobs: Sequence[Blob]) -> None:
        """A new host may repeat what the last one has said."""
        accepted = self._ledger.accepted
        for started in filter(None, map(accepted.get, news.started)):
            started.has_started = True
            (started.backlog or self._backlog).remove_call(started)
        for printed in news.printed:
            self._echo(printed)
        frees_room = bool(blobs) or self._echoed >= _ECHO_REPORT
        for ending in news.endings:
            if not ((job := accepted.get(ending.job)) and job.submission):
                continue
            frees_room |= bool(job.argv)  # Its log, in a temporary run directory.
            (backlog := job.backlog or self._backlog).remove_call(job)
            if not (ending.weight and self._count_result(backlog, job, ending, blobs)):
                conclude(job, ending, blobs, self.logs)
            job.keeps = job.submission = None
            self.logs.forget(ending.job)
        with self._lock:
            for ending in news.endings:
                if (job := accepted.pop(ending.job, None)) and job.for_dependents is not None:
                    job.for_dependents += [self._keep(value, blobs) for value in ending.values[:1]]
                    job.for_dependents = None
        self._endings += len(news.endings)
        if frees_room or self._endings - self._acknowledged >= BUNDLE // 8:
            self._tell(Seen(self._endings, self._echoed))
            self._acknowledged, self._echoed = self._endings, 0

    def _keep(self, value: Payload, blobs: Sequence[Blob]) -> Pickled:
        """The inputs of a large graph could use up the descriptors, most of which are needed for results."""
        if isinstance(value, bytes):
            return value
        blob = blobs[value]
        return (self._budget.is_scarce(blob.fd, 0.25) and self._spill.write(blob)) or blob

    def _echo(self, printed: Printed) -> None:
        self._echoed += len(printed.lines)
        if job := self._ledger.accepted.get(printed.job):
            job.echoed = job.echoed or {}
            if not 0 < printed.serial <= job.echoed.get(printed.worker, 0):
                job.echoed[printed.worker] = printed.serial
                self.logs.echo(printed.job, printed.lines, has_log=bool(job.argv))

    @staticmethod
    def _count_result(backlog: Backlog, job: Job[Any], ending: Ending, blobs: Sequence[Blob]) -> bool:
        """Return whether the result has been put on disk, for its `map` to open in its turn."""
        backlog.add_result(job, ending.weight)
        value = ending.values[0]
        if ending.state != "done" or job.is_cached:
            return False
        if extent := backlog.put_aside(blobs[value] if isinstance(value, int) else value):
            job.succeed([], extent)
        return bool(extent)

    def _do_chores(self) -> None:
        while True:
            try:
                chore = self._chores.get(timeout=POOL_SECONDS)
                if chore is None:
                    return
                chore()
            except queue.Empty:
                trim_pool()
            except CubeLost:
                pass
            except Exception:
                logging.getLogger("concurrent.futures").exception("exception calling a job's callback")
            chore = None  # It may be all that keeps a large result alive.


def _room_for_result(need: Job[Any]) -> list[Pickled]:
    if need.for_dependents is None:
        need.for_dependents = []
    return need.for_dependents
