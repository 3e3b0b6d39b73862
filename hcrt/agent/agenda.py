"""What the first agent tells the others about an MPI world that they are to form."""

import msgspec

from hcrt.ranks.meeting import Seat
from hcrt.wire.agent import Generation
from hcrt.wire.requests import Settings


class Agenda(msgspec.Struct):
    settings: Settings
    seats: list[Seat]  # By rank.
    generation: Generation
    env: dict[bytes, bytes]  # What the launcher has not passed on.
    agents: list[str] = []  # The names of those that form it, if they meet in the run directory.


def by_machine(seats: list[Seat]) -> dict[str, list[Seat]]:
    machines: dict[str, list[Seat]] = {}
    for seat in seats:
        machines.setdefault(seat.machine, []).append(seat)
    return machines
