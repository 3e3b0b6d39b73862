"""One rank's part of a crew, as its node holds it: all that joins the node to a worker process."""

import socket
from collections.abc import Sequence

from msgspec.structs import replace

from hcrt.node.batches import Batches
from hcrt.node.inbox import Inbox
from hcrt.node.outbox import Outbox
from hcrt.node.output import Streams
from hcrt.node.records import ModuleRecord
from hcrt.node.safepoints import SafePoints
from hcrt.node.shares import ShareFetcher
from hcrt.node.uplink import Uplink, WorkerEnd
from hcrt.wire import page as slots
from hcrt.wire import system
from hcrt.wire.agent import Attached, Exited, Measure, Remark
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel, LoopChannel
from hcrt.wire.control import (
    Batch,
    Failed,
    Gone,
    HoldAt,
    HoldOutput,
    NodeEvent,
    Pace,
    Prepare,
    Recall,
    Report,
    Restored,
    Save,
    Saved,
    Terminate,
)
from hcrt.wire.mail import Lookup, Post, Taken
from hcrt.wire.requests import Message


class Module:
    """A plain program's module has only its output. `OwnModule` adds the rest."""

    def __init__(self, uplink: Uplink, rank: int, attached: Attached, ends: Sequence[Blob]) -> None:
        self.attached = attached
        self.crew, self.rank = attached.crew, rank
        self.page = slots.map_page(ends[3].fd) if ends[2:] else slots.private_page(attached.job)
        self._uplink = uplink
        self._streams = Streams(uplink, self.crew, rank, self.page, ends[:2])
        self._failure: Failed | None = None  # A script's own account, which its abort or exit will bear out.

    @property
    def has_ended(self) -> bool:
        """Whether the worker has, though the agent is yet to say so."""
        return self._streams.have_ended and system.has_exited(self.attached.pid)

    def handle(self, command: Message, blobs: Sequence[Blob]) -> None:
        if isinstance(command, Recall):
            self._uplink.tell(Report(self.crew, recalled=True))
        elif isinstance(command, HoldOutput):
            self._streams.hold(command.held)

    def handle_agent(self, event: Message) -> None:
        match event:
            case Remark():
                self._streams.remark(event.text)
            case Failed():
                self._fail(self._failure or event)
            case Exited():
                self._streams.close()
                self._conclude(event.code)
                self._uplink.tell(Gone(self.crew, event.finalised))
            case _:
                self._uplink.tell(event)

    def detach(self) -> ModuleRecord:
        """Stop serving the worker, and return what another node needs in order to `resume`."""
        return ModuleRecord(
            self._streams.detach(), self._failure, self._uplink.transcriber.current[self.crew]
        )

    def resume(self, record: ModuleRecord) -> None:
        self._streams.resume(record.streams)
        self._failure = record.failure

    def _conclude(self, code: int) -> None:
        if code:
            self._fail(failure_of(code))

    def _fail(self, failure: Failed) -> None:
        self._uplink.tell(replace(failure, crew=self.crew, job=self.page[slots.JOB]))


class OwnModule(Module):
    """The module of a worker of hcrt's own, which runs functions or a script, and can message and pause."""

    def __init__(
        self,
        uplink: Uplink,
        rank: int,
        attached: Attached,
        ends: Sequence[Blob],
        inbox: Inbox,
        outbox: Outbox,
        shares: ShareFetcher,
        agent: Channel,
    ) -> None:
        super().__init__(uplink, rank, attached, ends)
        self._inbox, self._outbox, self._shares, self._agent = inbox, outbox, shares, agent
        sock = socket.socket(fileno=ends[2].release())
        self._channel = LoopChannel(uplink.loop, sock, NodeEvent, self._handle_worker, lambda: None)
        self._safe_points = SafePoints(uplink, self.crew, self.page, self._channel)
        self._batches = Batches(uplink.loop, self.crew, rank, self.page, ends[4:], self._on_look)
        self._terminated = False
        self._awaits_shares = False
        self._last_report: tuple[Report, Sequence[Blob]] | None = None  # It counts if the exit goes well.
        self._lookup: Lookup | None = None  # The worker's latest.
        uplink.workers[self.crew] = WorkerEnd(rank, self._channel, self.page)
        if attached.job:
            self._batches.watch()

    def handle(self, command: Message, blobs: Sequence[Blob]) -> None:
        match command:
            case Batch():
                self._batches.begin(command.count)  # At once, so that a `Recall` finds its jobs.
                if command.shares:
                    self._awaits_shares = True
                    self._shares.fetch(command.shares, lambda held: self._start(command, held))
                else:
                    self._start(command, ())
            case Recall():
                self._batches.look(recalled=True)
            case Terminate():
                self._terminated = True
                self.page[slots.ENDING] = bool(command.signal)
                self._batches.stop()
                if not command.signal:
                    self._hang_up()
            case HoldOutput():
                super().handle(command, blobs)
            case HoldAt():
                self._safe_points.hold_at(command)
            case Prepare():
                self._safe_points.prepare(command)
            case Save():
                self._safe_points.save(command)
            case _:
                self._channel.send(command, blobs)

    def handle_agent(self, event: Message) -> None:
        if isinstance(event, Failed | Exited):  # The worker's last words come by another way.
            while not self._channel.closed and self._channel.serve():
                pass
        super().handle_agent(event)

    def detach(self) -> ModuleRecord:
        record = super().detach()
        if self._awaits_shares:  # Only the end of the node's world detaches such a module.
            record.transcript.order, self._terminated = None, True
        record.inbox = self._inbox.detach(self.crew)
        record.outbox = self._outbox.detach(self._channel, self.page[slots.JOB])
        record.channel, record.lookup = self._channel.detach(), self._lookup
        if self._last_report:
            record.last_report = self._last_report[0], [bytes(blob.view) for blob in self._last_report[1]]
        self._safe_points.close()
        self._batches.close()
        del self._uplink.workers[self.crew]
        return record

    def resume(self, record: ModuleRecord) -> None:
        assert record.channel and record.outbox
        super().resume(record)
        self._channel.resume(record.channel)
        self._inbox.resume(self.crew, record.inbox)
        self._outbox.resume(self._channel, record.outbox)
        if record.last_report:
            self._last_report = record.last_report[0], list(map(Blob.of, record.last_report[1]))
        if record.lookup:  # The answer may have gone to the last node. A second one does no harm.
            self._handle_worker(record.lookup, ())
        if not self.attached.job:
            self._batches.watch()

    def _conclude(self, code: int) -> None:
        page, is_script = self.page, bool(self.attached.job)
        has_begun = page[slots.SINCE] if is_script else page[slots.JOB]
        self._terminated = True
        self._channel.close()
        self._safe_points.close()
        self._batches.stop()
        self._close_mail(0)
        if self._last_report and not (code or self._failure):
            page[slots.SINCE] = 0
            self._report(*self._last_report)
        else:
            self._report(Report(self.crew))
            if self._failure:
                self._fail(self._failure)
            elif code or not is_script:
                failure = failure_of(code)
                if not has_begun and (words := self._streams.last_error_line):
                    failure.cause += f" before the job began: {words}"
                self._fail(failure)
        self._batches.close()
        del self._uplink.workers[self.crew]

    def _start(self, batch: Batch, shares: Sequence[Blob]) -> None:
        self._awaits_shares = False
        if not self._terminated:
            self._channel.send(batch, shares)

    def _handle_worker(self, event: Message, blobs: Sequence[Blob]) -> None:
        match event:
            case Report(at_exit=True):
                self._last_report = event, blobs
            case Report():
                if event.idle:
                    self._batches.end()
                if event.idle and self._terminated:  # The job has caught the signal and returned.
                    self._hang_up()
                self._report(event, blobs)
            case Lookup():
                self._lookup = event
                self._uplink.tell(event)
            case Failed():
                self._failure = event
            case Post():
                self._outbox.post(self._channel, event, blobs)
            case Taken():
                self._inbox.taken(self.crew, event)
            case Pace():  # The job has entered its first loop, which the host should know at once.
                self._batches.look()
            case Saved():  # All that it has written must reach the log before its successor writes.
                self._streams.flush()
                self._safe_points.saved(event, blobs)
            case Restored():
                self._streams.end_repeats()
                self._uplink.tell(event)
            case _:
                self._uplink.tell(event)

    def _hang_up(self) -> None:
        """An idle worker exits when its channel ends."""
        if not self._channel.closed:
            self._channel.socket.shutdown(socket.SHUT_WR)

    def _on_look(self, report: Report) -> None:
        if report.running and not self.attached.job:
            self._agent.send(Measure(self.crew))
        self._report(report)
        self._safe_points.report_pace()

    def _report(self, report: Report, blobs: Sequence[Blob] = ()) -> None:
        report.outcomes = self._batches.take_outcomes() + report.outcomes
        if report.outcomes:
            self._streams.flush_if_returned()
        if report.outcomes or report.idle:
            self._close_mail(self.page[slots.JOB] if self.page[slots.SINCE] else 0)
        if report.outcomes or report.idle or report.running or report.unstarted or report.recalled:
            self._uplink.tell(report, blobs)

    def _close_mail(self, running: int) -> None:
        """The host must have an ended job's last messages before it hears of the end."""
        self._inbox.close(self.crew, running)
        self._outbox.close(self._channel, running)


def failure_of(code: int) -> Failed:
    """Describe an exit code, or minus the number of a signal."""
    return Failed(0, 0, system.describe_exit(code), code if code >= 0 else 128 - code)
