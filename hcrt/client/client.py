"""A cube's connection to the host: one thread sends jobs in bundles, and another resolves their futures.

Ctrl-C can strike the user's thread between any two steps, and a notebook carries on afterwards. So that
thread never touches the socket, and changes the state in one step: it appends to the outbox.
"""

import contextlib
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
from typing import Any, NamedTuple

from hcrt.client.backlog import Backlog, Pickled
from hcrt.client.connection import LOST, open_channel, own_job, submitter
from hcrt.client.endings import conclude
from hcrt.client.job import Job
from hcrt.client.output import JobLogs
from hcrt.client.spill import Spill
from hcrt.errors import CubeLost, Refused
from hcrt.store.rundir import RunDirectory
from hcrt.wire import inheritance
from hcrt.wire.blob import LARGE, POOL_SECONDS, Blob, Extent, trim_pool
from hcrt.wire.budget import COUNTED, Budget
from hcrt.wire.requests import (
    Cancel,
    Consumed,
    Ending,
    Farewell,
    NewJob,
    News,
    OnDisk,
    Refusal,
    Reply,
    Request,
    Seen,
    Submit,
    Submitter,
    Wait,
)

_BUNDLE = 256  # Jobs that are sent together at most, so that work starts while a loop is still submitting.
_ECHO_REPORT = LARGE // 8  # Well within what the host lets wait.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Compares 50 times as fast.


class _Submission(NamedTuple):
    job: Job[Any]
    new: NewJob
    call: Pickled
    around: Submitter


class _Question(NamedTuple):
    request: Request
    blobs: Sequence[Blob]
    answer: Future[Any] | None


class Client:
    def __init__(self, rundir: RunDirectory, last_words: Callable[[], str]) -> None:
        self._last_words = last_words
        self.rundir = rundir
        self._channel = open_channel(rundir)
        self._budget, self._spill, self._streams = Budget(), Spill(), itertools.count()
        self._backlog = self.new_backlog(is_map=False)
        self.logs = JobLogs(rundir, self._spill)
        # For each `map` that may yet hold jobs back, the function that ends that, and its executor.
        self.maps: dict[Callable[[bool], object], object] = {}
        self._parent = own_job(rundir)
        self._around: tuple[object, Submitter] | None = None
        self._told_around: Submitter | None = None
        self._tickets = self._endings = self._acknowledged = self._bytes = self._echoed = 0
        self._lock = threading.Lock()  # Guards the five below.
        self._outbox: deque[_Submission | _Question] = deque()
        self._asked: dict[int, Future[Any]] = {}
        self._sent: dict[int, list[Job[Any]]] = {}
        self._accepted: dict[int, Job[Any]] = {}
        self._lost = ""
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Wakes the writer; False ends it.
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="hcrt writer", daemon=True)
        self._reader = threading.Thread(target=self._read, name="hcrt reader", daemon=True)
        self._errands = threading.Thread(target=self._do_chores, name="hcrt callbacks", daemon=True)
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
            if not (self._sent or self._outbox) or len(self._outbox) == _BUNDLE - 1:
                self._bell.put(True)
            self._outbox.append(_Submission(job, new, queued, around[1]))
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
        self._post(_Question(request, blobs, answer))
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
            sent = [job for bundle in self._sent.values() for job in bundle]
            unsent = [item.job for item in self._outbox if isinstance(item, _Submission)]
            return [*self._accepted.values(), *sent, *unsent]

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
            self._post(_Question(request, (), None))

    def _post(self, question: _Question) -> None:
        with self._lock:
            if self._lost:
                raise CubeLost(self._lost)
            self._bell.put(True)
            self._outbox.append(question)

    def _write(self) -> None:
        try:
            while self._bell.get():
                self._send_next()
        except ConnectionError:  # The reader will find out why.
            pass
        except Exception as error:
            self._hang_up(f"a request could not be sent to the host: {error}")

    def _send_next(self) -> None:
        with self._lock:
            if not self._outbox:
                return
            self._tickets += 1
            if isinstance(first := self._outbox[0], _Question):
                request, blobs, answer = first
                self._outbox.popleft()
                if answer:
                    self._asked[self._tickets] = answer
            else:
                request, blobs = self._take_bundle(first.around)
            if self._outbox:
                self._bell.put(True)
        self._channel.send(request, blobs)

    def _take_bundle(self, around: Submitter) -> tuple[Submit, list[Blob]]:
        request = Submit([], None if around is self._told_around else around, True, self._parent)
        self._told_around = around
        outbox, blobs = self._outbox, list[Blob]()
        jobs = self._sent[self._tickets] = []
        while outbox and len(jobs) < _BUNDLE:
            if not isinstance(item := outbox[0], _Submission) or item.around is not around:
                break
            outbox.popleft()
            call = item.call
            item.new.call = call if isinstance(call, bytes) else _enclose(call, blobs)
            if len(call) >= COUNTED:
                (item.job.backlog or self._backlog).add_call(item.job, call)
            request.jobs.append(item.new)
            jobs.append(item.job)
        return request, blobs

    def _read(self) -> None:
        reason = LOST
        try:
            while not isinstance(answer := self._hear(), Farewell):
                pass
            reason = answer.reason
        except (EOFError, OSError) as error:
            reason = self._lost or str(error) or f"{LOST} unexpectedly{self._last_words()}"
        finally:
            self._hang_up(reason)
            self._bell.put(False)
            self._writer.join()
            self._channel.socket.close()
            unasked = [item.answer for item in self._outbox if isinstance(item, _Question) and item.answer]
            for future in (*self.unfinished(), *self._asked.values(), *unasked):
                if not future.done():
                    future.set_exception(CubeLost(self._lost))
            with self._lock:
                for held in (self._outbox, self._sent, self._accepted):
                    held.clear()
            self._chores.put(None)

    def _hear(self) -> object:
        answer, blobs = self._channel.receive()
        if isinstance(answer, News):
            self._on_news(answer, blobs)
        elif isinstance(answer, Reply) and answer.ticket in self._sent:
            with self._lock:
                for number, job in enumerate(self._sent.pop(answer.ticket), answer.value):
                    job.number = number
                    self._accepted[number] = job
                if self._outbox:
                    self._bell.put(True)
        elif isinstance(answer, Reply):
            self._asked.pop(answer.ticket).set_result(answer.value)
        elif isinstance(answer, Refusal):
            self._asked.pop(answer.ticket).set_exception(Refused(answer.message))
        return answer

    def _on_news(self, news: News, blobs: Sequence[Blob]) -> None:
        for number in news.started:
            (job := self._accepted[number]).has_started = True
            (job.backlog or self._backlog).remove_call(job)
        for number, lines in news.printed:
            self.logs.echo(number, lines, has_log=bool(self._accepted[number].argv))
            self._echoed += len(lines)
        frees_room = bool(blobs) or self._echoed >= _ECHO_REPORT
        for ending in news.endings:
            job = self._accepted[ending.job]
            frees_room |= bool(job.argv)  # Its log, in a temporary run directory.
            (backlog := job.backlog or self._backlog).remove_call(job)
            if not (ending.weight and self._count_result(backlog, job, ending, blobs)):
                conclude(job, ending, blobs, self.logs)
            job.keeps = None
            self.logs.forget(ending.job)
        with self._lock:
            for ending in news.endings:
                del self._accepted[ending.job]
        self._endings += len(news.endings)
        if frees_room or self._endings - self._acknowledged >= _BUNDLE // 8:
            self._tell(Seen(self._endings, self._echoed))
            self._acknowledged, self._echoed = self._endings, 0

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


def _enclose(call: Blob | Extent, blobs: list[Blob]) -> int | OnDisk:
    blob = call.file if isinstance(call, Extent) else call
    if blob not in blobs:
        blobs.append(blob)
    place = blobs.index(blob)
    return OnDisk(place, call.offset, call.size, call.was_blob) if isinstance(call, Extent) else place
