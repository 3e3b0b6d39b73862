"""A cube's connection to the host: it sends jobs in bundles, and a thread resolves their futures."""

import contextlib
import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from hcrt.client.connection import LOST, open_channel, surroundings
from hcrt.client.endings import Echo, conclude
from hcrt.client.job import Job
from hcrt.errors import CubeLost, Refused
from hcrt.store.rundir import RunDirectory
from hcrt.wire.blob import LARGE, POOL_SECONDS, Blob, trim_pool
from hcrt.wire.requests import (
    Cancel,
    Farewell,
    NewJob,
    News,
    Refusal,
    Reply,
    Request,
    Seen,
    Submit,
)

_BUNDLE = 256  # Jobs that are sent together at most, so that work starts while a loop is still submitting.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Compares 50 times as fast.


class Client:
    def __init__(self, rundir: RunDirectory) -> None:
        self.rundir = rundir
        self._channel = open_channel(rundir)
        self._echo = Echo(rundir)
        self._lock = threading.Lock()  # Guards sending, and all that is named below.
        self._changed = threading.Condition(self._lock)  # Jobs have got their ids, or the cube is lost.
        self._tickets = 0
        self._asked: dict[int, Future[Any]] = {}
        self._sent: dict[int, list[Job[Any]]] = {}
        self._accepted: dict[int, Job[Any]] = {}
        self._outbox, self._unsent, self._unsent_bytes = Submit([], None, True), list[Job[Any]](), 0
        self._blobs: list[Blob] = []
        self._around: tuple[object, ...] = ()
        self._endings = self._acknowledged = 0
        self._lost = ""
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="hcrt reader", daemon=True)
        self._errands = threading.Thread(target=self._do_chores, name="hcrt callbacks", daemon=True)
        self._reader.start()
        self._errands.start()

    def submit(self, job: Job[Any], new: NewJob, call: bytes | Blob, needs: Sequence[Job[Any]]) -> bool:
        """Queue a job, unless one that it needs has just succeeded: the host may have dropped that."""
        with self._lock:
            if self._lost:
                raise CubeLost(self._lost)
            if needs and any(need.done() and not need.cancelled() and not need.exception() for need in needs):
                return False
            if self._around != (os.getcwd(), sys.path, _environment):
                self._flush()
                self._around = os.getcwd(), sys.path[:], dict(_environment)
                self._outbox.surroundings = surroundings()
            if isinstance(call, Blob):
                new.call = len(self._blobs)
                self._blobs.append(call)
            else:
                new.call = call
            self._outbox.jobs.append(new)
            self._unsent.append(job)
            self._unsent_bytes += len(call)
            # While the host has a bundle to answer, the next one grows.
            if not self._sent or len(self._unsent) >= _BUNDLE or self._unsent_bytes >= LARGE:
                self._flush()
        return True

    def ask(self, request: Request, blobs: Sequence[Blob] = ()) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            if self._lost:
                raise CubeLost(self._lost)
            self._flush()
            self._asked[self._tickets + 1] = answer
            self._send(request, blobs)
        return answer.result()

    def await_id(self, job: Job[Any]) -> int:
        with self._changed:
            self._flush()
            self._changed.wait_for(lambda: job.number or self._lost)
        if not job.number:
            raise CubeLost(self._lost)
        return job.number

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
            return [*list(self._accepted.values()), *sent, *self._unsent]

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
        with self._lock:
            self._lost = self._lost or reason
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        if threading.current_thread() is not self._errands:
            self._errands.join()

    def _flush(self) -> None:
        if self._unsent:
            request, blobs = self._outbox, self._blobs
            self._sent[self._tickets + 1] = self._unsent
            self._outbox, self._unsent, self._unsent_bytes, self._blobs = Submit([], None, True), [], 0, []
            self._send(request, blobs)

    def _send(self, request: Request, blobs: Sequence[Blob] = ()) -> None:
        self._tickets += 1
        try:
            self._channel.send(request, blobs)
        except OSError:  # The reader will find out why.
            pass
        except KeyboardInterrupt:  # Half a message may have gone.
            self._lost = "the connection was interrupted while a job was being sent"
            self._channel.socket.shutdown(socket.SHUT_RDWR)
            raise

    def _read(self) -> None:
        reason = LOST
        try:
            while not isinstance(answer := self._hear(), Farewell):
                pass
            reason = answer.reason
        except (EOFError, OSError) as error:
            reason = str(error) or f"{LOST} unexpectedly: see {self.rundir.launch_log}"
        finally:
            with self._changed:
                self._lost = self._lost or reason
                self._channel.socket.close()
                self._changed.notify_all()
            for future in (*self.unfinished(), *self._asked.values()):
                if not future.done():
                    future.set_exception(CubeLost(self._lost))
            self._chores.put(None)

    def _hear(self) -> object:
        answer, blobs = self._channel.receive()
        if isinstance(answer, News):
            self._on_news(answer, blobs)
        elif isinstance(answer, Reply) and answer.ticket in self._sent:
            with self._changed:
                for number, job in enumerate(self._sent.pop(answer.ticket), answer.value):
                    job.number = number
                    self._accepted[number] = job
                self._changed.notify_all()
                self._flush()
        elif isinstance(answer, Reply):
            self._asked.pop(answer.ticket).set_result(answer.value)
        elif isinstance(answer, Refusal):
            self._asked.pop(answer.ticket).set_exception(Refused(answer.message))
        return answer

    def _on_news(self, news: News, blobs: Sequence[Blob]) -> None:
        for number in news.started:
            self._accepted[number].has_started = True
        for number in news.printed:
            self._echo.catch_up(number)
        for ending in news.endings:
            job = self._accepted[ending.job]
            conclude(job, ending, blobs, self.rundir)
            job.keeps = None
            del self._accepted[ending.job]
            self._echo.forget(ending.job)
        self._endings += len(news.endings)
        if blobs or self._endings - self._acknowledged >= _BUNDLE // 8:
            with self._lock:
                self._flush()
                self._send(Seen(self._endings))
            self._acknowledged = self._endings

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
