"""What a machine offers its ranks: their CPUs and their order, its GPUs, and its memory for jobs."""

import os
import socket
from collections.abc import Mapping, Sequence
from functools import cache

import msgspec

from hcrt.agent import gpus, hardware
from hcrt.errors import Refused
from hcrt.ranks.meeting import Meeting, Seat
from hcrt.schedule.sizes import MIB, parse_size
from hcrt.wire import memory
from hcrt.wire.channel import encode
from hcrt.wire.roster import HOST, Member

# For what has yet to start: the template and the host, and each node with a warm worker.
_OWN_MEMORY, _OWN_MEMORY_PER_RANK = 64 * MIB, 12 * MIB

_reservations: list[socket.socket] = []  # They last as long as the world.
_available_at_first = cache(memory.available)  # Later it would lack what jobs are using.


def gather_members(meeting: Meeting, seats: Sequence[Seat], machine: str) -> list[Member]:
    """Describe this machine's ranks to the other agents, and return every rank of the launch."""
    own = {rank: seat for rank, seat in enumerate(seats) if seat.machine == machine}
    members: dict[int, Member] = {}
    for answer in meeting.allgather(encode(_describe(own))):
        members |= msgspec.msgpack.decode(answer, type=dict[int, Member])
    return [members[rank] for rank in range(len(seats))]


def memory_for_jobs(env: Mapping[str, str], available: int, ranks: int) -> int:
    """Return the bytes that jobs may claim on a machine which has so many available, and so many ranks."""
    if text := env.get("HCRT_MEMORY"):
        try:
            return parse_size(text)
        except Refused as error:
            raise Refused(f"HCRT_MEMORY: {error}") from None
    # Slurm may be set up to enforce these by polling, with no cgroup to read. 0 stands for all.
    texts = (env.get(f"SLURM_{name}", "") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"))
    per_node, per_cpu, cpus = (int(text) if text.isdecimal() else 0 for text in texts)
    granted = MIB * (per_node or per_cpu * cpus)
    left = min(available, granted or available) - _OWN_MEMORY - ranks * _OWN_MEMORY_PER_RANK
    return max(left, 0) // MIB * MIB


def _describe(seats: Mapping[int, Seat]) -> dict[int, Member]:
    while _reservations:
        _reservations.pop().close()
    cpus = {rank: seat.cpus for rank, seat in seats.items()}
    nodes = [rank for rank in seats if rank != HOST]
    locations = hardware.locate({cpu for rank in nodes for cpu in cpus[rank]})
    is_unbound = nodes and all(len(cpus[rank]) == len(locations) for rank in nodes)
    domains = hardware.deal_domains(locations, len(nodes)) if is_unbound else []
    if domains and (reservation := hardware.reserve(locations)):
        _reservations.append(reservation)
        cpus.update(zip(nodes, domains, strict=True))
    order = hardware.in_subcube_order([min(map(locations.__getitem__, cpus[rank])) for rank in nodes])
    positions = {nodes[index]: position for position, index in enumerate(order)}
    names, room = gpus.find(os.environ), memory_for_jobs(os.environ, _available_at_first(), len(seats))
    # With this variable MPICH takes each rank for a machine, and so must hcrt.
    apart = os.environ.get("MPIR_CVAR_NOLOCAL", "0") != "0"
    return {
        rank: Member(seat.machine + f"-{rank}" * apart, 0, cpus[rank], names, room, positions.get(rank, 0))
        for rank, seat in seats.items()
    }
