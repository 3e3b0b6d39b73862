"""Takes over what an earlier host has left, from the transcripts that the nodes have kept.

The transcripts of one crew's ranks in one run make a unit. If it is whole, it is played to a new `Run`, which
finds out what has ended meanwhile just as it would have at the time. Any other unit's workers are killed.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from hcrt.host.lifecycle.core import (
    AppendLog,
    Core,
    Granted,
    Inheritance,
    KeepMessages,
    Pickle,
    Retell,
    RewindLog,
    Send,
)
from hcrt.host.lifecycle.crews import Crew, Crews
from hcrt.host.lifecycle.run import Inherited, Run
from hcrt.schedule.commands import Grant
from hcrt.schedule.records import Call
from hcrt.schedule.state import attempt_of
from hcrt.wire.blob import Blob
from hcrt.wire.control import (
    NEVER,
    Attach,
    BarrierIn,
    Batch,
    Forget,
    Gone,
    HoldAt,
    ModuleMessage,
    Outcome,
    Report,
    Spawn,
    unspool,
)
from hcrt.wire.mail import Undelivered
from hcrt.wire.transcript import Transcript, Work

_decode_work = msgspec.msgpack.Decoder(Work).decode

_Part = tuple[int, Transcript]  # With its node.


@dataclass(eq=False)
class _Unit:
    order: Spawn | Batch
    work: Work
    parts: dict[int, _Part] = field(default_factory=dict)  # By rank.

    @property
    def transcripts(self) -> list[Transcript]:
        return [transcript for _, transcript in self.parts.values()]

    @property
    def is_over(self) -> bool:
        return all(any(_ends_work(event) for event, _ in each.events) for each in self.transcripts)

    @property
    def has_begun(self) -> bool:
        """A crew that resumes a job holds at its safe point until it is let go, and has done nothing yet."""
        return not self.work.resumes or any(each.was_let_go for each in self.transcripts)

    def attempts(self) -> dict[int, int]:
        """Return the attempt of each job, but for those that the nodes have taken back."""
        reports = [event for each in self.transcripts for event, _ in each.events if type(event) is Report]
        count = len(self.work.jobs) - sum(report.unstarted for report in reports)
        return dict(zip(self.work.jobs[:count], self.work.attempts, strict=False))

    def outcomes(self) -> Iterator[tuple[int, Outcome, Pickle]]:
        for transcript in self.transcripts:
            for event, blobs in transcript.events:
                for outcome in unspool(event.outcomes if isinstance(event, Report) else b""):
                    value = outcome.value
                    yield transcript.rank, outcome, Blob.of(blobs[value]) if isinstance(value, int) else value


class Takeover:
    def __init__(self, core: Core, crews: Crews, runs: dict[int, Run], inheritance: Inheritance) -> None:
        self._core = core
        self._crews = crews
        self._runs = runs
        self._inheritance = inheritance
        self._live: defaultdict[int, dict[int, _Part]] = defaultdict(dict)  # By crew and rank.
        self._begun: set[int] = set()  # Jobs that have left a trace.
        self._logged: dict[tuple[int, int, int], int] = {}  # By run, job and rank.

    def play(self) -> None:
        core, units = self._core, self._gather()
        latest = {unit.order.crew: unit for unit in units}
        chosen = {unit.order.run: unit for unit in units if unit.has_begun}
        for unit in units:
            live = self._live.get(unit.order.crew, {}) if latest[unit.order.crew] is unit else {}
            self._retell(unit)
            if chosen.get(unit.order.run) is unit and self._complete(unit, live):
                self._adopt(unit, live)
            else:
                self._replay_output(unit)
                self._begun.update(outcome.job for _, outcome, _ in unit.outcomes())
        for number, live in self._live.items():
            crew = self._attach(number, live, ())
            if (last := latest.get(number)) and not (last.is_over and len(last.parts) == last.work.size):
                self._crews.kill(crew, "it has not come whole through the loss of the host")
            else:
                crew.terminate("its host has gone", 0)
        core.scheduler.end_takeover(core.now, self._inheritance.lost, self._begun)

    def _gather(self) -> list[_Unit]:
        units: dict[tuple[int, int], _Unit] = {}
        for node, transcripts in self._inheritance.transcripts.items():
            for transcript in transcripts or ():
                if transcript.move:
                    self._live[transcript.crew][transcript.rank] = node, transcript
                if not (order := transcript.order):
                    continue
                if (key := (order.run, order.crew)) not in units:
                    units[key] = _Unit(order, _decode_work(order.work))
                units[key].parts[transcript.rank] = node, transcript
                job, lines = transcript.logged
                mark = order.run, job, transcript.rank
                self._logged[mark] = max(lines, self._logged.get(mark, 0))
        return sorted(units.values(), key=lambda unit: (unit.order.run, unit.work.turn))

    def _complete(self, unit: _Unit, live: dict[int, _Part]) -> bool:
        """Return whether all ranks are there, or can be: the host may have died as it sent a batch."""
        order, nodes = unit.order, self._inheritance.nodes
        parts = live | unit.parts
        if len(parts) < unit.work.size or len({node for node, _ in live.values()}) < len(live):
            return False
        if len(unit.parts) < len(parts) and (isinstance(order, Spawn) or order.shares):
            return False
        if not all(place in nodes for _, transcript in parts.values() for place in transcript.own):
            return False
        for rank in parts.keys() - unit.parts.keys():
            node, idle = live[rank]
            unit.parts[rank] = node, Transcript(order.crew, rank, idle.own)
        return True

    def _adopt(self, unit: _Unit, live: dict[int, _Part]) -> None:
        core, attempts, is_over = self._core, unit.attempts(), unit.is_over
        unended = [core.jobs[job] for job in attempts if core.jobs[job].ended is None]
        jobs = [job.id for job in unended if attempt_of(job) == attempts[job.id]]
        if is_over and not jobs:
            return self._replay_output(unit)
        parts = [unit.parts[rank] for rank in range(unit.work.size)]
        nodes = tuple(node for node, _ in parts)
        own = tuple(self._inheritance.nodes[place] for _, transcript in parts for place in transcript.own)
        grant = core.scheduler.adopt(core.now, unit.work.jobs[0], jobs, own, unit.work.gpus, is_over)
        if not is_over:  # Their next attempts must wait for these workers to end.
            grant.returning = tuple(job.id for job in unended if job.state == "queued" and job.id not in jobs)
        if live:
            crew = self._attach(unit.order.crew, self._live.pop(unit.order.crew), nodes)
            crew.present = {node: rank for rank, node in enumerate(nodes)}
            self._send_what_is_owed(unit)
        else:  # Under a number of its own, since its workers may have gone on to other work.
            crew = self._crews.inherit(None, nodes)
        self._replay(unit, grant, crew, list(attempts))
        if not live and grant.id in self._runs:
            for node in list(crew.present):
                self._crews.give_up(crew, node)

    def _attach(self, number: int, live: dict[int, _Part], nodes: tuple[int, ...]) -> Crew:
        crew = self._crews.inherit(number, nodes or [node for node, _ in live.values()])
        crew.present = {}
        for rank, (node, transcript) in live.items():
            known, crew.printed[rank] = self._inheritance.nodes, transcript.serial
            own = node, *(known[place] for place in transcript.own[1:] if place in known)
            command: ModuleMessage = Attach(number, transcript.move, rank, own, nodes or own)
            if crew.present.setdefault(node, rank) != rank:  # It was caught halfway through a move.
                command = Forget(number, transcript.move, rank, kill=True)
            self._core.commands.append(Send([node], command))
        return crew

    def _send_what_is_owed(self, unit: _Unit) -> None:
        for node, transcript in unit.parts.values():
            hold = transcript.hold
            if not transcript.order:
                self._core.commands.append(Send([node], unit.order))
            elif hold.point != NEVER if hold else unit.work.resumes:
                let_go = HoldAt(unit.order.crew, hold.pause if hold else 0, NEVER)
                self._core.commands.append(Send([node], let_go))

    def _replay(self, unit: _Unit, grant: Grant, crew: Crew, batch: list[int]) -> None:
        self._rewind_logs(unit)
        run = Run(self._core, self._crews, self._runs, Granted(grant), Inherited(unit.order.run, crew, batch))
        self._replay_output(unit, rewind=False)
        # What a worker did after it was told to end must not be taken for the cause of that.
        stages: list[list[tuple[int, ModuleMessage, list[bytes]]]] = [[], []]
        for node, transcript in unit.parts.values():
            ends_at = len(transcript.events) if transcript.terminated_at is None else transcript.terminated_at
            if transcript.usage:
                stages[0].append((node, transcript.usage, []))
            for place, (event, blobs) in enumerate(transcript.events):
                if isinstance(event, ModuleMessage):
                    stages[place >= ends_at].append((node, event, blobs))
        self._play(crew, stages[0])
        run.catch_up(any(each.terminated_at is not None for each in unit.transcripts))
        self._play(crew, stages[1])

    def _play(self, crew: Crew, events: list[tuple[int, ModuleMessage, list[bytes]]]) -> None:
        """Barriers go first and in their order. Otherwise each rank's events keep theirs."""
        events.sort(key=lambda each: each[1].number if isinstance(each[1], BarrierIn) else NEVER)
        for node, event, blobs in events:
            if isinstance(event, Report):
                event = replace(event, running=0, unstarted=0, recalled=False)
            self._crews.handle(node, replace(event, crew=crew.id), list(map(Blob.of, blobs)))

    def _rewind_logs(self, unit: _Unit) -> None:
        for job in self._printing(unit):
            for transcript in unit.transcripts:
                again = sum(each.lines.count(b"\n") for each in transcript.outputs if each.job == job)
                before = self._logged.get((unit.order.run, job, transcript.rank), 0)
                if again or before:
                    self._core.commands.append(RewindLog(job, transcript.rank, before, again))
                self._logged[unit.order.run, job, transcript.rank] = before + again

    def _replay_output(self, unit: _Unit, rewind: bool = True) -> None:
        if rewind:
            self._rewind_logs(unit)
        jobs, commands = self._printing(unit), self._core.commands
        for node, transcript in unit.parts.values():
            for each in filter(lambda each: each.job in jobs, transcript.outputs):
                commands.append(
                    AppendLog(each.job, each.lines, node, each.crew, transcript.rank, each.serial)
                )
                self._begun.add(each.job)
            if transcript.logged[1]:
                self._begun.add(transcript.logged[0])
            for event, blobs in transcript.events:
                if isinstance(event, Undelivered):
                    commands.append(KeepMessages(event, list(map(Blob.of, blobs))))

    def _printing(self, unit: _Unit) -> set[int]:
        """Return the jobs that have printed here, unless their logs have gone on to a later attempt."""
        jobs = {each.job for transcript in unit.transcripts for each in transcript.outputs}
        jobs.update(transcript.logged[0] for transcript in unit.transcripts)
        attempts = zip(unit.work.jobs, unit.work.attempts, strict=True)
        return {job for job, attempt in attempts if job in jobs and self._core.jobs[job].attempts <= attempt}

    def _retell(self, unit: _Unit) -> None:
        """A call's end may be in the journal, and its result not have reached its client."""
        attempts, jobs = unit.attempts(), self._core.jobs
        values: defaultdict[int, dict[int, Pickle]] = defaultdict(dict)
        for rank, outcome, value in unit.outcomes():
            job = jobs[outcome.job]
            is_wanted = job.state == ("failed" if outcome.error else "done")
            if is_wanted and isinstance(job.task, Call) and job.attempts == attempts.get(job.id):
                values[job.id][rank] = value
        for number, by_rank in values.items():
            if jobs[number].state == "failed":
                self._core.commands.append(Retell(number, [by_rank[min(by_rank)]]))
            elif len(by_rank) == unit.work.size:
                self._core.commands.append(Retell(number, [by_rank[rank] for rank in sorted(by_rank)]))


def _ends_work(event: object) -> bool:
    return isinstance(event, Gone) or (isinstance(event, Report) and event.idle)
