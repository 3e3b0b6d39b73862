"""The first agent, on the host's machine, decides which agents form each world."""

import itertools
import logging
import time
from collections.abc import Collection

from msgspec.structs import replace

from hcrt.agent.agenda import Agenda, by_machine
from hcrt.agent.follower import Wait
from hcrt.agent.recruiter import Recruiter
from hcrt.agent.rendezvous import Rendezvous, machine_of
from hcrt.ranks.meeting import Seat
from hcrt.wire.pmi import new_world_name

log = logging.getLogger(__name__)

_ANSWER_TIME = 0.05  # Of the silence after which a machine is given up. Then a new agent is sent to look.


class Leader:
    def __init__(self, rendezvous: Rendezvous, agenda: Agenda, recruiter: Recruiter) -> None:
        self.wanted = by_machine(agenda.seats)  # The host's machine first. Some may be away.
        self.unreachable: Collection[str] = ()  # Machines that MPI does not reach, whatever they answer here.
        self.newest: set[str] = set()  # The machines whose agents were in no earlier world.
        self.agenda = agenda
        self._folder = rendezvous
        self._recruiter = recruiter
        self._here = agenda.seats[0].machine
        self._number = rendezvous.latest("call")
        # The agents that an earlier launch has left come before the new ones, since they have workers.
        left = {agent for _, agent in rendezvous.find("alive")} - {
            agent for _, agent in rendezvous.find("new")
        }
        self._members = left - {rendezvous.own}

    @property
    def is_broken(self) -> bool:
        """Whether another agent has lost its part of the world."""
        return any(self._folder.has("broken", self._number, agent) for agent in self._members)

    @property
    def is_called(self) -> bool:
        return self.is_broken or bool(self.newcomers(self.missing))

    @property
    def missing(self) -> set[str]:
        return self.wanted.keys() - self.machines

    @property
    def machines(self) -> set[str]:
        return {self._here, *map(machine_of, self._members)}

    def newcomers(self, machines: Collection[str]) -> dict[str, str]:
        """Return an agent that has asked to join for each of these machines that has one, and no member."""
        found = {machine_of(agent): agent for _, agent in sorted(self._folder.find("new"))}
        present = self.machines
        return {name: found[name] for name in machines if name in found and name not in present}

    def turn_away_newcomers(self, expected: Collection[str]) -> None:
        """End the agents that have asked to join, except one for each machine that is wanted or expected."""
        welcome = self.newcomers({*self.wanted, *expected}).values()
        for number, agent in list(self._folder.find("new")):
            if agent not in welcome:
                self._folder.remove("new", number, agent)

    def next_world(self, wait: Wait) -> Agenda | None:
        folder, old = self._folder, self.agenda
        self._number += 1
        if folder.is_open:
            folder.put("call", self._number, signed=False)
            folder.tidy(self._number - 1)
            called = time.monotonic()
            if not wait(lambda: self._have_answered(time.monotonic() - called)):
                return None
        answered = set(self._members)
        self._choose_members()
        seats = [seat for machine, own in self.wanted.items() if machine in self.machines for seat in own]
        if self.missing:
            log.warning("the cube goes on without %s", ", ".join(sorted(self.missing)))
            # Only a hypercube comes in every size.
            least = 2 if old.settings.topology == "hypercube" else sum(map(len, self.wanted.values()))
            seats = fill(seats, max(len(seats), least))
        generation = replace(
            old.generation, world=new_world_name(), number=self._number, awaits_machines=bool(self.missing)
        )
        settings, agents = replace(old.settings, size=len(seats) - 1), [folder.own, *sorted(self._members)]
        self.agenda = Agenda(settings, seats, generation, old.env, agents)
        if folder.is_open:
            self.publish()
            # Those that are left out must have killed their workers before those jobs run again.
            left_out, deadline = answered - self._members, time.monotonic() + settings.silence / 2
            if not wait(lambda: self._have_ended(left_out) or time.monotonic() > deadline):
                return None
        return self.agenda

    def publish(self) -> None:
        self._folder.put("agenda", self._number, self.agenda, signed=False)

    def _have_answered(self, waited: float) -> bool:
        folder, silence = self._folder, self.agenda.settings.silence
        for agent in [agent for agent in self._members if not self._has_answered(agent)]:
            # One that is silent for so long has stopped its workers, so their jobs can run elsewhere.
            if waited > silence or folder.silence(agent) > silence:
                self._members.remove(agent)
            elif waited > silence * _ANSWER_TIME and machine_of(agent) in self.wanted:
                self._recruiter.seek(machine_of(agent))
        for agent in self.newcomers(self.wanted).values():
            if not self._has_answered(agent) and (waited > silence or folder.silence(agent) > silence):
                folder.remove("new", 0, agent)
        return all(map(self._has_answered, (*self._members, *self.newcomers(self.wanted).values())))

    def _have_ended(self, agents: set[str]) -> bool:
        return not any(self._folder.has("alive", 0, agent) for agent in agents)

    def _has_answered(self, agent: str) -> bool:
        return self._folder.has("here", self._number, agent)

    def _choose_members(self) -> None:
        welcome = self.wanted.keys() - {self._here, *self.unreachable}
        newcomers = list(filter(self._has_answered, self.newcomers(self.wanted).values()))
        self.newest = set(map(machine_of, newcomers))
        chosen = {machine_of(agent): agent for agent in (*self._members, *newcomers)}
        self._members = {agent for machine, agent in chosen.items() if machine in welcome}
        self.unreachable = ()
        for agent in newcomers:
            self._folder.remove("new", 0, agent)


def fill(seats: list[Seat], count: int) -> list[Seat]:
    return list(itertools.islice(itertools.cycle(seats), count))
