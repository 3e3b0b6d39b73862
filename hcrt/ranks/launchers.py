"""What launchers and batch systems say in a process's environment."""

import os
import re
from collections.abc import Mapping

from hcrt.wire.environment import own_environment

# Where Hydra looks for a list of machines.
_MACHINE_LISTS = ("HYDRA_HOST_FILE", "PBS_NODEFILE", "PE_HOSTFILE", "LSB_MCPU_HOSTS", "LSB_HOSTS")


def needs_launcher(env: Mapping[str, str]) -> bool:
    """Whether a launch may span machines, or the user has named a launcher. Otherwise it needs none."""
    in_allocation = "SLURM_TASKS_PER_NODE" in env or any(name in env for name in _MACHINE_LISTS)
    return "HCRT_MPIEXEC" in env or (in_allocation and "HCRT_JOB" not in os.environ)


def is_alone() -> bool:
    """Whether any launcher's variables are only inherited: from a job, or from the shell of `srun --pty`."""
    if "HCRT_JOB" in os.environ:
        return True
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with open(
        "/proc/self/stat", "rb"
    ) as stat:  # The ranks of a launch that was typed there have no terminal.
        return stat.read().rpartition(b")")[2].split()[4] != b"0"


def foreign_rank() -> int | None:
    """Return this process's rank if it is one of several that a launcher has started without PMI-1."""
    env = os.environ
    if int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return int(env["OMPI_COMM_WORLD_RANK"])
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return int(env["SLURM_PROCID"])
    return None


def allocation_size() -> int | None:
    """Return the cores of the Slurm allocation or, inside a step, those that it has on this machine."""
    env = os.environ
    if "SLURM_TASKS_PER_NODE" not in env or "HCRT_JOB" in env:
        return None
    if "SLURM_STEP_NUM_TASKS" in env:
        return int(env["SLURM_CPUS_ON_NODE"])
    return sum(_expand(env["SLURM_TASKS_PER_NODE"])) * int(env.get("SLURM_CPUS_PER_TASK", 1))


def launcher_environment() -> dict[str, str]:
    """Inside a step or a job, mpiexec must not see the allocation: its other cores are not this process's."""
    env = own_environment()
    if "SLURM_STEP_NUM_TASKS" in os.environ or "HCRT_JOB" in os.environ:
        return {name: value for name, value in env.items() if not name.startswith("SLURM_")}
    return env


def _expand(counts: str) -> list[int]:
    """Read one of Slurm's lists of a number for each machine.

    >>> _expand("4(x2),1")
    [4, 4, 1]
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]
