"""The host's loop. Events go to the scheduler, its records to the journal, and its commands to the nodes."""

import os
import time
from collections.abc import Sequence

from hcrt.fabric.control import CONTROL_CHANNEL, ControlChannel
from hcrt.fabric.links import Links
from hcrt.host.calls import Calls
from hcrt.host.crews import Crews
from hcrt.host.desk import Desk
from hcrt.host.moves import Migration
from hcrt.host.network import NetworkLog
from hcrt.host.post import PostOffice
from hcrt.host.recorder import Recorder
from hcrt.host.run import Run
from hcrt.host.shares import Shares
from hcrt.host.watch import Watch
from hcrt.schedule import commands
from hcrt.schedule.records import Call, Context, Ended, Launched, Site
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.state import JobEntry
from hcrt.wire.blob import Blob
from hcrt.wire.channel import encode
from hcrt.wire.control import Beat, FaultView, ModuleMessage, NodeEvent, NodeNews, Probed, Quit, Want
from hcrt.wire.loop import Callback, Loop, Timer
from hcrt.wire.mail import ForHost
from hcrt.wire.requests import Message, Settings
from hcrt.wire.roster import Roster

# Batch systems commonly allow 30 s between SIGTERM and SIGKILL.
_CHECKPOINT_TIMEOUT, _CREW_TIMEOUT = 20.0, 5.0
_NO_RESUMING = ("done", "cancelled")


class Host:
    def __init__(
        self, loop: Loop, links: Links, roster: Roster, settings: Settings, recorder: Recorder
    ) -> None:
        self.loop = loop
        self.links = links
        self.roster = roster
        self.recorder = recorder
        self.stopping = ""  # Why, once it is.
        self.runs: dict[int, Run] = {}
        self.control = ControlChannel(links, roster.nearby, NodeEvent, self._handle)
        self.run_state = recorder.journal.replay()
        members = {node: roster.member(node) for node in roster.ranks}
        sites = [Site(node, member.machine, member.pid, member.gpus) for node, member in members.items()]
        now, network = time.time(), roster.network
        launched = Launched(now, network.spec, settings.allocator, settings.queue, sites, settings.preload)
        self.scheduler = Scheduler(self.run_state, launched)
        if settings.reopen_failed:
            self.scheduler.reopen_failed(now)
        self.calls = Calls(self)
        self.crews = Crews(self)
        self.shares = Shares(self)
        self.watch = Watch(self)
        self.desk = Desk(self)
        self._network_log = NetworkLog(self)
        self._post_office = PostOffice(self)
        self._temporary = settings.temporary
        self._own_context = Context(now, 0, os.getcwd())
        self._replan: Timer | None = None
        self._replan_at: float | None = None
        self._record()
        loop.settle = self._settle

    def run(self) -> None:
        """Serve until told to stop, and then stop in good order."""
        farewell = "the host has failed"
        try:
            self.loop.run(until=lambda: self.stopping)
            self._wind_down()
            farewell = f"the launch has stopped: {self.stopping}"
        except OSError as error:
            farewell = cannot_go_on(error)
            raise
        finally:
            self.desk.door.close(farewell)
            self.watch.kill_silent()

    def _wind_down(self) -> None:
        for run in list(self.runs.values()):
            if run.migration:
                run.migration.abort("the launch is stopping")
            # A call cannot be resumed, so its state is not worth the wait.
            if run.checkpointer and run.job and not isinstance(run.job.task, Call) and not self._temporary:
                run.checkpointer.save(go_on=False)
        for run in self.runs.values():
            if not run.is_saving:
                run.halt("the launch is stopping")
        self._run_until(lambda: not any(run.is_saving for run in self.runs.values()), _CHECKPOINT_TIMEOUT)
        for run in self.runs.values():
            run.halt("the launch is stopping")
        self.crews.retire_warm()
        self._network_log.tally()
        self._run_until(
            lambda: not (self.crews.all or self.runs or self._network_log.untallied), _CREW_TIMEOUT
        )
        self._network_log.flush()
        self.scheduler.stop(time.time(), self.stopping)
        self._settle()
        self._post_office.close()

    def stop(self, reason: str) -> None:
        self.stopping = self.stopping or reason

    def order(self, node: int, order: Message, blobs: Sequence[Blob] = ()) -> None:
        self.control.send(self.roster.ranks[node], order, blobs)

    def context_of(self, job: JobEntry) -> Context:
        return self.run_state.contexts.get(job.context, self._own_context)

    def node_down(self, node: int, reason: str, for_good: bool) -> None:
        for run in self.runs.values():
            if run.migration and run.migration.involves(node):
                run.migration.abort(f"node {self.roster.network.name(node)} went down")
        grant = self.scheduler.node_down(time.time(), node, reason, for_good)
        if grant and grant.id in self.runs:
            self.runs[grant.id].halt("it lost a node")
        self.crews.lose(node)
        self.desk.steering.lose(node)
        self._network_log.lose(node)
        self._spread(NodeNews(node, False, for_good))

    def node_up(self, node: int) -> None:
        self.scheduler.node_up(time.time(), node)
        self._spread(news := NodeNews(node, True, False))
        self.order(node, news)  # It marks the end of its stale orders.

    def _spread(self, news: NodeNews) -> None:
        for node in self.roster.ranks.keys() - {news.node}:
            self.order(node, news)

    def _handle(self, rank: int, event: Message, blobs: Sequence[Blob]) -> None:
        if rank in self.watch.silent:
            self.watch.heard_again(rank)
        match event:
            case ModuleMessage():
                self.crews.handle(rank, event, blobs)
            case Beat() | FaultView():
                self._network_log.handle(self.roster.nodes[rank], event)
            case Want():
                self.shares.resend(event.share, self.roster.nodes[rank])
            case ForHost():
                self._post_office.handle(rank, event, blobs)
            case Probed():
                self.desk.steering.probed(self.roster.nodes[rank], event)

    def _settle(self) -> None:
        self.desk.before_planning()
        while not self.stopping and (planned := self.scheduler.plan(time.time())):
            for command in planned:
                match command:
                    case commands.Run():
                        self.runs[command.grant.id] = Run(self, command.grant)
                    case commands.Halt() if command.grant.id in self.runs:
                        self.runs[command.grant.id].halt("the job was cancelled")
                    case commands.Move():
                        Migration(self, command)
        self.links.ring()  # The nodes can start while the journal is written.
        if self.scheduler.next_plan_at != self._replan_at:
            self._wake_for_plan(self.scheduler.next_plan_at)
        self._record()
        self.desk.flush()

    def _wake_for_plan(self, at: float | None) -> None:
        if self._replan:
            self._replan.cancel()
        self._replan_at = at
        self._replan = None if at is None else self.loop.after(at - time.time(), self._on_plan_due)

    def _on_plan_due(self) -> None:
        self._replan_at = None  # If the wall clock lags the timer's, `_settle` sets it again.

    def _record(self) -> None:
        """Write the round's records, and only then let anyone know of them."""
        recorder = self.recorder
        while recorder.printed:
            job = recorder.printed.pop()
            if self._temporary:
                self.desk.announce_output(job)
        if records := self.scheduler.take_records():
            recorder.write(records)
            for record in records:
                if type(record) is Ended:
                    self.desk.announce_end(record)
                    if record.state in _NO_RESUMING:
                        recorder.discard_checkpoints(record.id)

    def _run_until(self, condition: Callback, timeout: float) -> None:
        expired: list[bool] = []
        timer = self.loop.after(timeout, lambda: expired.append(True))
        self.loop.run(until=lambda: expired or condition())
        timer.cancel()


def dismiss_nodes(loop: Loop, links: Links, roster: Roster) -> None:
    """Send every node home, whether or not all has gone well. Nothing that they still say matters."""
    links.listen(CONTROL_CHANNEL, lambda *_: None)
    for rank in roster.nodes:
        links.send(rank, CONTROL_CHANNEL, encode(Quit()))
    deadline = time.monotonic() + _CREW_TIMEOUT
    while (loop.poller() == 0 or not links.flushed) and time.monotonic() < deadline:
        time.sleep(0.001)


def cannot_go_on(error: OSError) -> str:
    where = f" ({error.filename})" if error.filename else ""
    return f"the host cannot go on: {error.strerror}{where}; mend that, and then `hcrt resume`"
