"""Which of a machine's CPUs are close to each other, and so which nodes should form subcubes.

A *domain* is the CPUs that have their socket, their NUMA node and their last cache in common.
"""

import socket
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Location(NamedTuple):
    """Where a CPU is, from the outside in. A cache and a core go by their first CPU."""

    socket: int
    numa_node: int
    cache: int
    core: int

    @property
    def domain(self) -> tuple[int, ...]:
        return self[:3]


def locate(cpus: Iterable[int], root: Path = Path("/sys/devices/system/cpu")) -> dict[int, Location]:
    """Read where CPUs are. What a virtual machine does not say is taken to be shared, apart from the core."""
    locations = {}
    for cpu in cpus:
        folder = root / f"cpu{cpu}"
        locations[cpu] = Location(
            _first_number(folder / "topology/physical_package_id", 0),
            next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0),
            _first_number(folder / "cache/index3/shared_cpu_list", 0),
            _first_number(folder / "topology/thread_siblings_list", cpu),
        )
    return locations


def deal_domains(locations: Mapping[int, Location], nodes: int) -> list[list[int]]:
    """Give each node the CPUs of one domain, in proportion to the domains' cores.

    Return nothing if there is only one domain, or if the nodes leave more than one core for the host: the
    kernel is then the better judge of which cores other programs have left idle.
    """
    cores = sorted(set(locations.values()))
    domains = defaultdict(list)
    for cpu, location in sorted(locations.items()):
        domains[location.domain].append(cpu)
    if len(domains) == 1 or nodes < max(len(cores) - 1, len(domains)):
        return []
    return [domains[cores[node * len(cores) // nodes].domain] for node in range(nodes)]


def in_subcube_order(locations: Sequence[Location]) -> list[int]:
    """Order the indices of these locations so that aligned runs of 2, 4, 8... are as close as can be.

    Such runs of Gray positions are subcubes. Two sockets of 24 cores give 16 + 16 + 8 + 8, since 24 + 24
    would put one subcube of 16 on both.
    """
    indices = sorted(range(len(locations)), key=locations.__getitem__)
    return [index for run in _runs(locations, indices, 0) for index in run]


def reserve(cpus: Iterable[int]) -> socket.socket | None:
    """Become the one cube that binds its jobs to these CPUs, for as long as the returned socket is open.

    Two that did would both fill the first domain first. The socket only holds a name, and never listens.
    """
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0hcrt-cpus-{zlib.crc32(str(sorted(cpus)).encode())}")
    except OSError:
        holder.close()
        return None
    return holder


def _runs(locations: Sequence[Location], indices: list[int], level: int) -> list[list[int]]:
    """Join the runs of one level's parts in pairs, until no two are equally long. The longest is first."""
    parts = defaultdict(list)
    for index in indices:
        parts[locations[index][level] if level < len(Location._fields) else index].append(index)
    by_length = defaultdict(list)
    for part in parts.values():
        for run in _runs(locations, part, level + 1) if part[1:] else [part]:
            by_length[len(run)].append(run)
    runs: list[list[int]] = []
    for length in (1 << power for power in range(len(indices).bit_length())):
        alike = by_length[length]
        if len(alike) % 2:
            runs.insert(0, alike.pop())
        by_length[2 * length] += map(list.__add__, alike[::2], alike[1::2])
    return runs


def _first_number(path: Path, default: int) -> int:
    try:
        return int(path.read_text().replace("-", ",").partition(",")[0])
    except (OSError, ValueError):
        return default
