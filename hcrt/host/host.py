"""The host's loop. Events go to the state machine, its commands to the nodes, and records to the journal."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf
from pathlib import Path

from hcrt.fabric.control import CONTROL_CHANNEL, ControlChannel
from hcrt.fabric.links import Links
from hcrt.host.admin import AdminRequests
from hcrt.host.calls import Calls
from hcrt.host.lifecycle import core
from hcrt.host.lifecycle.machine import LifeCycle
from hcrt.host.messages import MessageRouter
from hcrt.host.named_files import NamedFiles
from hcrt.host.network import NetworkLog
from hcrt.host.output import OutputRouter
from hcrt.host.receipts import Receipts
from hcrt.host.recorder import Recorder
from hcrt.host.requests import RequestHandler
from hcrt.host.resizing import Resizing
from hcrt.host.shares import Shares
from hcrt.host.spawns import folder_of, spawn_commands
from hcrt.host.succession import Succession
from hcrt.host.watch import Watch
from hcrt.schedule.commands import Grant, Start
from hcrt.schedule.records import Alive, Call, Ended, Launched, Requeued, Site
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import JobEntry
from hcrt.store import logs
from hcrt.store.checkpoints import WholeCheckpoint
from hcrt.store.results import has_result
from hcrt.wire.agent import READY, Generation, Leave, RankDown, Resized, Silent, Verdict
from hcrt.wire.blob import Blob
from hcrt.wire.budget import Budget
from hcrt.wire.channel import LoopChannel, encode
from hcrt.wire.control import (
    Beat,
    Crowded,
    FaultView,
    ModuleMessage,
    NodeEvent,
    OutputReceipt,
    Probed,
    Quit,
    Report,
    Want,
)
from hcrt.wire.loop import Callback, Loop, Timer
from hcrt.wire.mail import ForHost
from hcrt.wire.requests import TOO_MANY_FAILURES, Message, Settings, Stop
from hcrt.wire.roster import Roster
from hcrt.wire.transcript import Transcripts

# Batch systems commonly allow 30 s between SIGTERM and SIGKILL.
_CHECKPOINT_TIMEOUT, _CREW_TIMEOUT = 20.0, 5.0
# The journal gets a sign of life each second, and later after each 1% of the launch: under 800 in a day.
_ALIVE_PERIOD, _ALIVE_SHARE = 1.0, 0.01
_MOST_UNWRITTEN = 64 << 20  # With more than this waiting for the disk, no job starts.
_NO_RESUMING = ("done", "cancelled")
_NO_CHECKPOINT = WholeCheckpoint()

_log = logging.getLogger(__name__)


class Host:
    def __init__(
        self,
        loop: Loop,
        links: Links,
        roster: Roster,
        settings: Settings,
        recorder: Recorder,
        listener: socket.socket,
        agent: socket.socket,
        generation: Generation,
        transcripts: Transcripts,
    ) -> None:
        self._loop = loop
        self._links = links
        self._roster = roster
        self._stopping = ""  # Why, once it is.
        self._is_leaving = False  # Another host is to follow.
        self._generation = generation
        self._agent = LoopChannel(
            loop, agent, Stop | RankDown | Resized | Leave, self._handle_agent, lambda: None
        )
        self._control = ControlChannel(links, roster.nearby, NodeEvent, self._handle)
        self._recorder = recorder
        self._temporary = settings.temporary
        self._run_state = run_state = recorder.journal.replay()
        members = {node: roster.member(node) for node in roster.ranks}
        sites = [
            Site(node, member.machine, member.pid, member.gpus, member.memory)
            for node, member in members.items()
        ]
        now, network = time.time(), roster.network
        is_same_launch = bool(run_state.launch and run_state.launch.time >= generation.launched)
        has_survivors = any(each is not None for each in transcripts.values())
        succession = Succession(run_state, roster, transcripts) if is_same_launch or has_survivors else None
        how = settings.allocator, settings.queue, sites, settings.preload, succession is not None
        self._scheduler = scheduler = Scheduler(
            run_state,
            Launched(now, network.spec, *how),
            same_launch=is_same_launch,
            awaits_machines=generation.awaits_machines,
        )
        if settings.reopen_failed and not is_same_launch:
            scheduler.reopen_failed(now, settings.restart)
        if settings.max_failures:
            scheduler.limit_failures(settings.max_failures, since=generation.launched)
        self._shares = shares = Shares(roster, self._send, run_state.is_up, generation.first_id)
        self._network_log = NetworkLog(loop, scheduler, self._send)
        self._watch = Watch(
            loop,
            settings.beat,
            roster,
            links,
            self._control.forget,
            self._node_down,
            self._node_up,
            self._network_log.announce,
        )
        budget = Budget()
        self._calls = calls = Calls(run_state, recorder.read_log, shares, budget)
        self._output = OutputRouter(recorder, run_state.jobs, self._send, self._step, settings.temporary)
        self._files = NamedFiles(lambda job: folder_of(job, calls.context_of(job)))
        nearby = {node for node, rank in roster.ranks.items() if roster.nearby(rank)}
        self._life = life = LifeCycle(
            core.Core(scheduler, calls.size, self._check_files, nearby.__contains__, generation.first_id)
        )
        self._admin = AdminRequests(loop, scheduler, self._send, self._step)
        self._resizing = Resizing(scheduler, self._agent.send)
        self._requests = RequestHandler(
            loop,
            listener,
            scheduler,
            calls,
            shares,
            self._admin,
            self._resizing,
            self._output,
            budget,
            self.stop,
        )
        self._messages = MessageRouter(loop, recorder.rundir, run_state, life, self._send, self._step)
        self._receipts = Receipts(loop, life, recorder, self._requests.listener, self._send)
        self._log_lines = cache(lambda job: logs.count_lines(recorder.rundir.log(job)))
        self._silent: list[str] = []  # The machines that the agent has last been told of.
        self._unwritten_results: set[int] = set()  # The jobs whose kept result no reader can find yet.
        self._timer: Timer | None = None
        self._wake_at: tuple[float, float | None] = inf, None  # For the state machine, and for planning.
        if succession:
            self._take_over(succession, is_same_launch)
        self._record()
        recorder.wait()
        self._journalled = len(run_state.jobs)  # The jobs that any later host will know.
        self._agent.send(Verdict(READY))
        if generation.can_end and links.spans_machines:
            loop.every(settings.beat, self._report_silence)
        loop.every(core.TICK_PERIOD, partial(self._step, core.Tick()))
        loop.after(_ALIVE_PERIOD, partial(self._record_alive, time.monotonic()))
        loop.settle = self._settle

    def run(self) -> bool:
        """Serve until told to stop or to leave. Return whether the launch has stopped."""
        try:
            self._loop.run(until=lambda: self._stopping or self._is_leaving or self._resizing.is_ready)
            if self._stopping:
                self._wind_down()
            elif not self._is_leaving:
                self._make_way()
            if not self._run_state.stopped:
                self.leave()
                return False
        except OSError as error:
            self._requests.listener.close(cannot_go_on(error))
            raise
        self._requests.listener.close(f"the launch has stopped: {self._stopping}")
        return True

    def stop(self, reason: str) -> None:
        self._stopping = self._stopping or reason
        self._life.core.stopping = self._stopping
        self._requests.is_stopping = True
        self._agent.send(Stop(self._stopping))  # If this host is lost, the next is to stop too.

    def break_off(self) -> None:
        """This world is at an end."""
        self._is_leaving = True
        self._links.mute()

    def leave(self) -> None:
        """Write and send all that is known, so that the next host has little to find out."""
        self.break_off()
        self._network_log.flush()
        self._settle()
        self._recorder.wait()
        sent: list[bool] = []
        self._requests.listener.when_sent(lambda: sent.append(True))
        self._loop.run(until=lambda: sent)

    def _take_over(self, succession: Succession, is_same_launch: bool) -> None:
        jobs, now = self._run_state.jobs.values(), time.time()
        copying = [job for job in jobs if job.ended is None and (job.options.stdout or job.options.stderr)]
        if is_same_launch:
            self._requests.await_clients()
            for node in succession.drained:
                self._scheduler.drain(now, node)
        self._step(succession.inheritance)
        self._log_lines.cache_clear()
        self._receipts.holders.update(self._roster.ranks)
        for job in copying:  # Nothing tells how far the last host got with these files, but the log has all.
            if job.ended is not None or self._scheduler.grant_of(job.id):
                log = self._recorder.read_log(job.id)
                self._files.begin(job)
                for start, end in logs.output_spans([log]):
                    self._files.copy(job.id, log[start:end])

    def _make_way(self) -> None:
        """Let every command and receipt reach its node, before the cube is resized."""
        self._is_leaving = self._receipts.is_due = True
        self._run_until(lambda: self._receipts.is_idle, _CREW_TIMEOUT)
        self._network_log.tally()
        self._run_until(lambda: not self._network_log.untallied, _CREW_TIMEOUT)
        self._agent.send(Leave())

    def _handle_agent(self, message: Stop | RankDown | Resized | Leave, _: object) -> None:
        match message:
            case Stop():
                self.stop(message.reason)
            case RankDown():
                self._watch.rank_down(message.rank, message.dead)
            case Resized():
                self._resizing.laid_out(message)
            case Leave():
                self.break_off()

    def _report_silence(self) -> None:
        if (machines := self._watch.silent_machines()) != self._silent:
            self._silent = machines
            self._agent.send(Silent(machines))

    def _send(self, node: int, message: Message, blobs: Sequence[Blob] = ()) -> None:
        self._control.send(self._roster.ranks[node], message, blobs)

    def _node_down(self, node: int, reason: str, for_good: bool) -> None:
        if self._generation.can_end and not self._roster.nearby(self._roster.ranks[node]):
            _log.info("node %s is lost: %s", self._roster.network.name(node), reason)
            self._report_silence()
            return self.break_off()  # MPI is no longer to be trusted.
        for_good = for_good and not self._stopping  # No job is to fail for want of a node then.
        if self._run_state.is_up(node):
            _log.info("node %s is lost: %s", self._roster.network.name(node), reason)
        self._step(core.NodeLost(node, reason, for_good))
        self._admin.lose(node)
        self._network_log.lose(node)
        self._network_log.announce(node, False, for_good)

    def _node_up(self, node: int) -> None:
        _log.info("node %s is back", self._roster.network.name(node))
        self._scheduler.node_up(time.time(), node)
        self._network_log.announce(node, True)

    def _wind_down(self) -> None:
        _log.info("the launch is stopping: %s", self._stopping)
        life, network_log = self._life, self._network_log
        self._step(core.Shutdown(self._stopping, checkpoint=not self._temporary))
        self._run_until(lambda: not life.is_saving, _CHECKPOINT_TIMEOUT)
        self._step(core.Shutdown(self._stopping, checkpoint=False))
        network_log.tally()
        self._loop.run(
            until=lambda: not life.runs or self._is_leaving
        )  # Each is stopping, which has a deadline.
        if life.runs:
            return
        self._run_until(lambda: not (life.crews.all or network_log.untallied), _CREW_TIMEOUT)
        network_log.flush()
        self._scheduler.stop(time.time(), self._stopping)
        self._settle()
        self._recorder.wait()
        self._messages.close()

    def _handle(self, rank: int, event: Message, blobs: Sequence[Blob]) -> None:
        if rank in self._watch.silent:
            self._watch.heard_again(rank)
        node = self._roster.nodes[rank]
        match event:
            case ModuleMessage():
                self._receipts.holders.add(node)
                if blobs and isinstance(event, Report):
                    self._receipts.large.add(event.crew)
                elif blobs:
                    self._receipts.is_due = True
                self._step(core.FromNode(node, event, blobs))
            case Beat() | FaultView():
                self._network_log.handle(node, event)
            case Crowded():
                self._step(Crowded(event.idle, node))
            case Want():
                self._shares.resend(event.share, node)
            case ForHost():
                self._messages.handle(node, event, blobs)
            case Probed():
                self._admin.probed(node, event)

    def _step(self, event: core.Input) -> None:
        """Give the state machine an event, and carry out its commands."""
        calls, recorder = self._calls, self._recorder
        for command in self._life.step(time.time(), time.monotonic(), event):
            match command:
                case core.KeepResult():
                    calls.keep_result(command.job, command.values)
                case core.SendBatch():
                    batch = calls.batch(command)
                    for node in command.nodes:
                        self._send(node, batch)
                case core.DropArguments():
                    calls.drop_arguments(command.crew)
                    self._receipts.released(command.crew)
                case core.Send():
                    for node in command.nodes:
                        self._send(node, command.message, command.blobs)
                case core.AppendLog():
                    self._append_log(command)
                case core.StartCrew():
                    for node, spawn in spawn_commands(self._roster, command, calls.context_of(command.job)):
                        self._send(node, spawn)
                case core.AnnounceStart():
                    self._requests.announce_start(command.job)
                case core.StoreResult():
                    is_call = isinstance(self._run_state.jobs[command.job].task, Call)
                    recorder.store_result(command.job, command.value, command.rank, is_call)
                case core.AppendRemark():
                    self._output.begin_again(command.job, command.text, self._requests.follower(command.job))
                case core.ExpectCheckpoint():
                    recorder.expect_checkpoint(command.job)
                case core.MakePartsFolder():
                    recorder.make_parts_folder(command.job, partial(self._made_folder, command))
                case core.WriteCheckpoint():
                    copies, done = self._files.sizes(command.job), partial(self._written, command)
                    recorder.write_checkpoint(command.job, command.states, copies, done)
                case core.MoveEnded():
                    self._admin.move_ended(command.move, command.why)
                    self._rebase_logs()
                case core.RewindLog():
                    self._output.rewind(command, self._log_lines)
                case core.Retell():
                    self._requests.retell(command.job, command.values)
                case core.KeepMessages():
                    self._messages.keep(None, command.copy, command.blobs)

    def _append_log(self, output: core.AppendLog) -> None:
        job, size = output.job, len(output.lines)
        self._output.append(output, self._requests.follower(job))
        if job in self._files.copies:
            self._files.copy(job, output.lines)
        receipt = OutputReceipt(output.crew, output.serial, job, self._output.lines(job, output.rank))
        self._receipts.logged(output.node, receipt, size)

    def _rebase_logs(self) -> None:
        """The nodes that a job has moved to must learn how many of its lines are in the log."""
        for run in self._life.runs.values():
            if run.job and run.job.migrations:
                for node, rank in run.crew.present.items():
                    lines = self._output.lines(run.job.id, rank)
                    self._receipts.logged(
                        node, OutputReceipt(run.crew.id, run.crew.printed[rank], run.job.id, lines), 0
                    )

    def _made_folder(self, command: core.MakePartsFolder, path: Path | None) -> None:
        self._step(core.PartsFolderMade(command, path))

    def _written(self, command: core.WriteCheckpoint, error: OSError | None) -> None:
        cause = str(error.strerror) if error else ""
        self._step(core.CheckpointWritten(command.grant, command.job, command.step, cause))

    def _settle(self) -> None:
        if self._network_log.news:  # First: a node that is back starts no worker until it has heard so.
            self._network_log.spread_news()
        self._requests.before_planning()
        if len(self._run_state.jobs) > self._journalled:
            self._record()
            self._recorder.when_written(partial(setattr, self, "_journalled", len(self._run_state.jobs)))
            self._recorder.flush()
        is_ending = self._stopping or self._is_leaving
        may_start = (
            not (is_ending or self._life.crews.are_dying) and self._recorder.unwritten < _MOST_UNWRITTEN
        )
        while may_start and (planned := self._scheduler.plan(time.time())):
            for command in planned:
                if isinstance(command, Start):
                    self._prepare(command.grant)
                else:
                    self._step(command)
        if self._scheduler.has_given_up:
            self.stop(TOO_MANY_FAILURES)
        self._links.ring()  # The nodes can start while the journal is written.
        if (wake_at := (self._life.core.wake_at, self._scheduler.next_plan_at)) != self._wake_at:
            self._set_timer(wake_at)
        self._record()
        self._recorder.flush()
        self._requests.flush(self._recorder.when_written)
        if self._receipts.is_due:
            self._receipts.issue()

    def _prepare(self, grant: Grant) -> None:
        """Start a grant once the disk has, and has given, what its jobs need."""
        jobs, recorder = self._run_state.jobs, self._recorder
        job = jobs[grant.jobs[0]]
        start: Callable[..., None] = partial(self._start, grant, job)
        if recorder.has_checkpoint(job):
            start = partial(recorder.read_checkpoint, job.id, start)
        follows = any(jobs[each].options.after or jobs[each].options.after_any for each in grant.jobs)
        if follows:
            self._record()
        # A later host must know whose work this is, and a job may read the results of those that it follows.
        if grant.jobs[-1] > self._journalled or (follows and self._unwritten_results):
            recorder.when_written(start)
            recorder.flush()
        else:
            start()

    def _start(self, grant: Grant, job: JobEntry, checkpoint: WholeCheckpoint = _NO_CHECKPOINT) -> None:
        if (
            self._stopping or self._is_leaving or grant.jobs[:1] != [job.id]
        ):  # It has had to wait for the disk.
            self._scheduler.release(time.time(), grant.id)
            return
        if job.options.stdout or job.options.stderr:
            self._files.begin(job, checkpoint.printed if checkpoint.states else None)
        self._step(core.Granted(grant, checkpoint.states))
        if size := checkpoint.printed.get("log"):
            self._recorder.remark(job.id, logs.GOES_ON.format(size))

    def _check_files(self, job: JobEntry) -> str:
        return self._output.fault(job.id) or self._files.check(job)

    def _set_timer(self, wake_at: tuple[float, float | None]) -> None:
        if self._timer:
            self._timer.cancel()
        deadline, plan_at = self._wake_at = wake_at
        seconds = min(deadline - time.monotonic(), inf if self._stopping else (plan_at or inf) - time.time())
        self._timer = self._loop.after(seconds, self._on_timer) if seconds < inf else None

    def _on_timer(self) -> None:
        self._wake_at = inf, None  # If the wall clock lags the timer's, `_settle` sets it again.
        self._step(core.Tick())

    def _record_alive(self, launched: float) -> None:
        self._scheduler.record(Alive(time.time()))
        period = max(_ALIVE_PERIOD, (time.monotonic() - launched) * _ALIVE_SHARE)
        self._loop.after(period, partial(self._record_alive, launched))

    def _record(self) -> None:
        """Hand over the round's records. Clients are told of them once they are written."""
        recorder = self._recorder
        if records := self._scheduler.take_records():
            recorder.write(records)
            for record in records:
                if type(record) is Ended:
                    self._requests.announce_end(record)
                    if has_result(self._run_state.jobs[record.id]):
                        self._unwritten_results.add(record.id)
                        recorder.when_written(partial(self._unwritten_results.discard, record.id))
                    if record.state in _NO_RESUMING:
                        recorder.discard_checkpoints(record.id)
                    if self._files.copies:
                        self._files.forget(record.id)
                elif type(record) is Requeued and (record.restart or record.cause == "changed"):
                    recorder.discard_checkpoints(record.id)

    def _run_until(self, condition: Callback, timeout: float) -> None:
        expired: list[bool] = []
        timer = self._loop.after(timeout, lambda: expired.append(True))
        self._loop.run(until=lambda: expired or self._links.is_muted or condition())
        timer.cancel()


def stop_nodes(loop: Loop, links: Links, roster: Roster) -> None:
    """Tell every node to quit, whether or not all has gone well. Nothing that they still say matters."""
    links.listen(CONTROL_CHANNEL, lambda *_: None)
    for rank in roster.nodes:
        links.send(rank, CONTROL_CHANNEL, encode(Quit()))
    deadline = time.monotonic() + _CREW_TIMEOUT
    while (loop.poller() == 0 or not links.flushed) and time.monotonic() < deadline:
        time.sleep(0.001)


def cannot_go_on(error: OSError) -> str:
    where = f" ({error.filename})" if error.filename else ""
    return f"the host cannot go on: {error.strerror}{where}; mend that, and then `hcrt resume`"
