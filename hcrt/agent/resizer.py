"""The first agent's part in `hcrt resize`: it finds the seats for a new size, and agents for new machines."""

import time
from collections.abc import Callable
from typing import NamedTuple

from hcrt.agent.agenda import by_machine
from hcrt.agent.leader import Leader, fill
from hcrt.agent.recruiter import Recruiter
from hcrt.agent.rendezvous import Rendezvous
from hcrt.errors import Refused
from hcrt.ranks.batch import MOST_NODES_PER_CORE
from hcrt.ranks.launchers import launch_command
from hcrt.ranks.meeting import Seat
from hcrt.wire.agent import Resized
from hcrt.wire.requests import Resize
from hcrt.wire.roster import Roster

_LAUNCH_TIME = 3  # Times the silence after which a machine is given up.


class _Search(NamedTuple):
    request: Resize
    launcher: int

    deadline: float


class Resizer:
    def __init__(
        self,
        leader: Leader,
        recruiter: Recruiter,
        rendezvous: Rendezvous,
        open_rendezvous: Callable[[], object],
        answer: Callable[[Resized], object],
    ) -> None:
        self.search: _Search | None = None  # While a launcher is bringing agents.
        self.planned: dict[str, list[Seat]] = {}  # While the host empties the nodes that go.
        self._leader = leader
        self._recruiter = recruiter
        self._folder = rendezvous
        self._open_rendezvous = open_rendezvous
        self._answer = answer
        self._request: Resize | None = None  # That of `planned`, or else the last that was carried out.

    def ask(self, request: Resize, roster: Roster) -> None:
        leader, is_done = self._leader, request == self._request and not self.planned
        self.forget()
        try:
            if not leader.agenda.generation.can_end:
                raise Refused(
                    "a cube on several machines can be resized only if they all see its run directory"
                )
            if is_done and leader.missing:
                self._request = None
                raise Refused(f"{', '.join(sorted(leader.missing))} did not join the cube: see launch.log")
            if is_done or (
                request.size == roster.network.size and not request.mpiexec_args and not leader.missing
            ):
                self._answer(Resized(is_current=True))
            elif request.mpiexec_args:
                self._launch(request)
            else:
                self._plan(request, self._deal(request.size), roster)
        except Refused as error:
            self._answer(Resized(error=str(error)))

    def look(self, roster: Roster) -> None:
        """See what has come of the launcher."""
        if not (search := self.search):
            return
        has_failed = search.launcher not in self._recruiter.pids or time.monotonic() > search.deadline
        self._folder.poll()
        if self._folder.has("layout", 0, ""):
            seats = self._folder.get("layout", 0, "", list[Seat])
            self.search, here = None, self._leader.agenda.seats[0].machine
            if seats[0].machine == here:
                self._plan(search.request, by_machine(seats), roster)
            else:
                self._answer(Resized(error=f"the host stays on {here}: name that machine first"))
        elif has_failed:
            self.forget()
            why = "the launcher has not brought up every machine, or one does not see the run directory"
            self._answer(Resized(error=f"{why}: see launch.log"))

    def carry_out(self) -> None:
        if self.planned and self._request:
            self._leader.wanted, self.planned = self.planned, {}
            self._recruiter.mpiexec_args = self._request.mpiexec_args or self._recruiter.mpiexec_args

    def forget(self) -> None:
        if self.search:
            self._recruiter.end(self.search.launcher)
        if self.planned:
            self._request = None
        self.search, self.planned = None, {}

    def _launch(self, request: Resize) -> None:
        self._open_rendezvous()
        self._leader.publish()
        self._folder.remove("layout", 0, "")
        words = launch_command(request.size, request.mpiexec_args).words
        deadline = time.monotonic() + _LAUNCH_TIME * self._leader.agenda.settings.silence
        self.search = _Search(request, self._recruiter.launch(words), deadline)

    def _deal(self, size: int) -> dict[str, list[Seat]]:
        """Shrink from the last machine on. Grow where there are the fewest ranks for each CPU."""
        seats = by_machine(self._leader.agenda.seats)
        cpus = {name: len({cpu for seat in own for cpu in seat.cpus}) for name, own in seats.items()}
        if size > (most := MOST_NODES_PER_CORE * sum(cpus.values())):
            raise Refused(
                f"{size} nodes would swamp the machines: ask for {most} at most, or name more machines"
            )
        counts = {name: len(own) for name, own in seats.items()}
        while (total := sum(counts.values())) != size + 1:
            if total > size + 1:
                counts[next(name for name in reversed(counts) if counts[name])] -= 1
            else:
                counts[min(counts, key=lambda name: counts[name] / cpus[name])] += 1
        return {name: fill(seats[name], count) for name, count in counts.items() if count}

    def _plan(self, request: Resize, seats: dict[str, list[Seat]], roster: Roster) -> None:
        self._request, self.planned = request, seats
        nodes = {name: len(own) - (at == 0) for at, (name, own) in enumerate(seats.items())}
        leaving = (node for node, (name, at) in roster.places.items() if at >= nodes.get(name, 0))
        self._answer(Resized(tuple(leaving)))
