"""One rank's part of a crew, as its node holds it: the worker process and all that joins the two."""

import os
import signal
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hcrt.node.output import OutputPipe
from hcrt.node.pmi import PmiService
from hcrt.node.safepoints import SafePoints
from hcrt.wire import page as slots
from hcrt.wire import system
from hcrt.wire.blob import Blob
from hcrt.wire.channel import LoopChannel
from hcrt.wire.control import (
    NEVER,
    BarrierOut,
    Batch,
    Failed,
    Gone,
    HoldAt,
    ModuleMessage,
    NodeEvent,
    Output,
    Pace,
    Prepare,
    Recall,
    Report,
    Save,
    Saved,
    Spawn,
    Terminate,
)
from hcrt.wire.environment import with_job_defaults
from hcrt.wire.loop import Timer
from hcrt.wire.mail import Post, Taken
from hcrt.wire.requests import Message
from hcrt.wire.spawning import Descriptors, Fork, Signal

if TYPE_CHECKING:
    from hcrt.node.node import Node

# A busy worker is looked at this long after it got its work, and less often the longer its job has run.
_FIRST_LOOK, _LONGEST_LOOK = 0.02, 0.5
# The part of a batch that has not started is taken back behind a long job, or when the batch is old.
_LONG_JOB, _OLD_BATCH = 0.01, 0.2
_SIGNAL_GRACE, _EXIT_GRACE = 0.3, 3.0


class Module:
    def __init__(self, node: "Node", hire: Spawn) -> None:
        self.node = node
        self.hire = hire
        self.crew = hire.crew
        page_fd = system.memory_file("hcrt-page")
        os.ftruncate(page_fd, slots.SIZE)
        self.page = page = slots.map_page(page_fd)
        page[slots.HOLD_AT] = NEVER
        page[slots.JOB] = hire.job
        channel, their_channel = socket.socketpair()
        pmi, their_pmi = socket.socketpair()
        self.channel = LoopChannel(node.loop, channel, NodeEvent, self._handle, lambda: None)
        self._pmi = PmiService(node.loop, pmi, hire, node.hardware, self._handle)
        self._safe_points = SafePoints(self)
        self._stdout = OutputPipe(hire.rank, "o", page, self._send_output)
        self._stderr = OutputPipe(hire.rank, "e", page, self._send_output)
        self._open_pipes = [self._stdout, self._stderr]
        self._spool, their_spool = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._tickets, self._ticket_office = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._tickets_out = False
        self._batch_since = 0.0
        self._seen_running = 0
        self._failure: Failed | None = None
        self._last_report: tuple[Report, Sequence[Blob]] | None = None
        self._dismissed = False
        self._look_timer: Timer | None = None
        self._kill_timer: Timer | None = None
        descriptors = Descriptors(
            self._stdout.worker_end,
            self._stderr.worker_end,
            their_pmi.detach(),
            their_channel.detach(),
            page_fd,
            their_spool,
            *map(os.dup, (self._tickets, self._stdout.fd, self._stderr.fd)),
        )
        base_env = node.forks.environment if hire.base_env is None else hire.base_env
        bare = replace(hire, base_env=None, env={})
        node.forks.send(Fork(bare, with_job_defaults(base_env | hire.env)), descriptors)
        self.channel.send(bare)
        self._watch_output()
        if hire.argv:
            self._look_again(_FIRST_LOOK)

    def obey(self, order: ModuleMessage, blobs: Sequence[Blob]) -> None:
        match order:
            case Batch() if order.shares:
                self.node.shares.when_held(order.shares, lambda held: self._start(order, held))
            case Batch():
                self._start(order, ())
            case Recall():
                self._look_now(recalled=True)
            case Terminate():
                self._dismiss(order.signal)
            case BarrierOut():
                self._pmi.fenced(order.values)
            case HoldAt():
                self._safe_points.hold_at(order)
            case Prepare():
                self._safe_points.prepare(order)
            case Save():
                self._safe_points.save(order)
            case _:
                self.channel.send(order, blobs)

    def exited(self, code: int) -> None:
        """Pass on the worker's last words, say how it ended, and free everything."""
        while not self.channel.closed and self.channel.serve():
            pass
        self.channel.close()
        self._pmi.close()
        self._open_pipes.clear()
        for pipe in (self._stdout, self._stderr):
            self.node.loop.unwatch(pipe.fd)
            pipe.close()
        self._close_mail(0)
        self._report(Report(self.crew))
        if self._failure:
            self._fail(self._failure)
        elif self._last_report and code == 0:
            self.page[slots.SINCE] = 0
            self._handle(*self._last_report)
        elif code < 0:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            self._fail(Failed(self.crew, 0, f"was killed by {name} ({signal.strsignal(-code)})", 128 - code))
        elif code or not self.hire.argv:
            self._fail(Failed(self.crew, 0, f"exited with code {code}", code))
        self.node.tell(Gone(self.crew, self._pmi.finalised))
        self._dismissed = True
        self._safe_points.close()
        for timer in filter(None, (self._look_timer, self._kill_timer)):
            timer.cancel()
        for fd in (self._spool, self._tickets, self._ticket_office):
            os.close(fd)
        self.page.release()

    def _start(self, batch: Batch, shares: Sequence[Blob]) -> None:
        if self._dismissed:
            return
        if batch.count > 1 and self.hire.rank == 0:
            os.write(self._ticket_office, bytes(batch.count - 1))
            self._tickets_out, self._batch_since = True, time.monotonic()
        self.channel.send(batch, shares)
        self._look_again(_FIRST_LOOK)

    def _handle(self, event: Message, blobs: Sequence[Blob] = ()) -> None:
        match event:
            case Report(at_exit=True):
                self._last_report = replace(event, at_exit=False), blobs
            case Report():
                if event.idle and self._look_timer:
                    self._look_timer.cancel()
                    self._take_back_tickets()
                    self._seen_running = 0
                self._report(event, blobs)
            case Failed(crew=0):  # A script's own account, which its abort or exit will bear out.
                self._failure = event
            case Failed():
                self._fail(self._failure or event)
            case Post():
                self.node.outbox.post(self.channel, event, blobs)
            case Taken():
                self.node.inbox.taken(self.crew, event)
            case Pace():  # The job has entered its first loop, which the host should know at once.
                self._look_now()
            case Saved():  # All that it has written must reach the log before its successor writes.
                for pipe in self._open_pipes:
                    pipe.read()
                    pipe.flush()
                self._safe_points.saved(event, blobs)
            case _:
                self.node.tell(event)

    def _fail(self, failure: Failed) -> None:
        self.node.tell(replace(failure, crew=self.crew, job=self.page[slots.JOB]))

    def _report(self, report: Report, blobs: Sequence[Blob] = ()) -> None:
        report.outcomes = _drain(self._spool) + report.outcomes
        if report.outcomes:
            self._stdout.flush_if_returned()
            self._stderr.flush_if_returned()
        if report.outcomes or report.idle:
            self._close_mail(self.page[slots.JOB] if self.page[slots.SINCE] else 0)
        if report.outcomes or report.idle or report.running or report.unstarted or report.recalled:
            self.node.tell(report, blobs)

    def _close_mail(self, running: int) -> None:
        """The host must have an ended job's last letters before it hears of the end."""
        self.node.inbox.close(self.crew, running)
        self.node.outbox.close(self.channel, running)

    def _look_again(self, seconds: float) -> None:
        self._look_timer = self.node.loop.after(seconds, self._look)

    def _look(self) -> None:
        job, now = self.page[slots.JOB], time.monotonic()
        elapsed = self._elapsed()
        if elapsed > _LONG_JOB or (job and now - self._batch_since > _OLD_BATCH):
            self._look_now()
        self._look_again(min(max(elapsed, _FIRST_LOOK), _LONGEST_LOOK))

    def _elapsed(self) -> float:
        since = self.page[slots.SINCE]
        return since and (time.monotonic_ns() - since) / 1e9

    def _look_now(self, recalled: bool = False) -> None:
        report = Report(self.crew, unstarted=self._take_back_tickets(), recalled=recalled)
        job, elapsed = self.page[slots.JOB], self._elapsed()
        if elapsed and (recalled or job != self._seen_running):
            self._seen_running = report.running = job
            report.elapsed = elapsed
        self._report(report)
        self._safe_points.report_pace()

    def _take_back_tickets(self) -> int:
        were_out, self._tickets_out = self._tickets_out, False
        return len(_drain(self._tickets)) if were_out else 0

    def _dismiss(self, number: int) -> None:
        self._dismissed = True
        self._take_back_tickets()
        forks = self.node.forks
        if number:
            forks.send(Signal(self.crew, number))
        elif not self.channel.closed:
            self.channel.socket.shutdown(socket.SHUT_WR)
        if self._kill_timer:
            self._kill_timer.cancel()
        grace = _SIGNAL_GRACE if number else _EXIT_GRACE
        self._kill_timer = self.node.loop.after(grace, lambda: forks.send(Signal(self.crew, signal.SIGKILL)))

    def _watch_output(self) -> None:
        for pipe in self._open_pipes:
            self.node.loop.watch(pipe.fd, lambda pipe=pipe: self._read_output(pipe))  # type: ignore[misc]

    def _read_output(self, pipe: OutputPipe) -> None:
        loop = self.node.loop
        if not pipe.read():
            self._open_pipes.remove(pipe)
            loop.unwatch(pipe.fd)
        if self.node.host_is_behind():  # The worker waits, rather than the node's memory growing.
            for other in self._open_pipes:
                loop.unwatch(other.fd)
            self.node.when_host_catches_up(self._watch_output)

    def _send_output(self, job: int, lines: bytes) -> None:
        self.node.tell(Output(self.crew, job, lines))


def _drain(fd: int) -> bytes:
    try:
        return os.read(fd, 65536)  # All that a pipe holds.
    except BlockingIOError:
        return b""
