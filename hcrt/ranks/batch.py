"""The cores that this process may fill: those of a batch system's allocation, or else of its machine."""

import itertools
import math
import os
import re
import socket
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hcrt.errors import Refused

_SLURM_INTERACTIVE_STEP = "4294967290"  # The shell of `salloc`, under `use_interactive_step`.

# Far more nodes than cores is a typing error that would swamp the machine.
MOST_NODES_PER_CORE = 64


class Allocation(NamedTuple):
    system: str
    cores: dict[str, int]  # By machine, in the system's order.

    @property
    def size(self) -> int:
        return sum(self.cores.values())


def default_size() -> int:
    """Return the cores of the allocation, or else this process's physical cores, within its CPU quota."""
    granted = allocation()
    if granted and len(granted.cores) > 1:
        return granted.size
    return min([granted.size if granted else _physical_cores(), *cpu_quotas()])


def allocation(env: Mapping[str, str] = os.environ) -> Allocation | None:
    """Return what a batch system has granted. A job of hcrt's has only its own nodes, and so gets None."""
    here = socket.gethostname()
    if "HCRT_JOB" in env:
        return None
    if in_slurm_step(env):
        return Allocation("Slurm", {here: int(env["SLURM_CPUS_ON_NODE"])})
    if "SLURM_TASKS_PER_NODE" in env:
        each = int(env.get("SLURM_CPUS_PER_TASK", 1))
        cores = (tasks * each for tasks in slurm_counts(env["SLURM_TASKS_PER_NODE"]))
        names = itertools.chain(slurm_names(env.get("SLURM_JOB_NODELIST", "")), itertools.repeat(here))
        return _summed("Slurm", zip(names, cores, strict=False))
    if "PBS_NODEFILE" in env:
        # The file has a line for each MPI process. A chunk without `mpiprocs` has one, with NCPUS cores.
        lines = Counter(name for name, *_ in _rows(env, "PBS_NODEFILE"))
        return Allocation(
            "PBS", {name: max(count, int(env.get("NCPUS", 1))) for name, count in lines.items()}
        )
    if words := env.get("LSB_MCPU_HOSTS", "").split():
        return _summed("LSF", zip(words[::2], map(int, words[1::2]), strict=True))
    if "PE_HOSTFILE" in env:
        return _summed("Grid Engine", ((name, int(slots)) for name, slots, *_ in _rows(env, "PE_HOSTFILE")))
    if "NSLOTS" in env and "SGE_TASK_ID" in env:  # A job without a parallel environment.
        return Allocation("Grid Engine", {here: int(env["NSLOTS"])})
    return None


def in_slurm_step(env: Mapping[str, str] = os.environ) -> bool:
    return "SLURM_STEP_NUM_TASKS" in env and env.get("SLURM_STEP_ID") != _SLURM_INTERACTIVE_STEP


def slurm_counts(text: str) -> list[int]:
    """Read one of Slurm's lists of a number for each machine.

    >>> slurm_counts("4(x2),1")
    [4, 4, 1]
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def slurm_names(text: str) -> Iterator[str]:
    """Read one of Slurm's lists of machines.

    >>> list(slurm_names("n[08-10,12],gpu"))
    ['n08', 'n09', 'n10', 'n12', 'gpu']
    """
    for pattern in re.findall(r"(?:[^,\[]|\[.*?\])+", text):
        if not (found := re.fullmatch(r"(.*?)\[(.*?)\](.*)", pattern)):
            yield pattern
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
            for number in range(int(first), int(last or first) + 1):
                yield from slurm_names(f"{found[1]}{number:0{len(first)}}{found[3]}")


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield the CPUs' worth of time, rounded up, that this process's cgroup and each above it allow."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)):
            if (folder / names[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():  # No limit is "max" or -1.
                    yield math.ceil(int(quota) / int(period))


def _physical_cores() -> int:
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    return len(cores)


def _summed(system: str, entries: Iterable[tuple[str, int]]) -> Allocation:
    cores: Counter[str] = Counter()
    for name, count in entries:
        cores[name] += count
    return Allocation(system, dict(cores))


def _rows(env: Mapping[str, str], variable: str) -> list[list[str]]:
    try:
        return [line.split() for line in Path(env[variable]).read_text().splitlines() if line.strip()]
    except OSError as error:
        raise Refused(
            f"cannot read {variable}, {env[variable]}: {error.strerror}: "
            "start hcrt on the first machine of the batch job, or unset that variable"
        ) from None
