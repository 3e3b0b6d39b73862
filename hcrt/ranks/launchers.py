"""The launchers that put hcrt's processes on machines: which one to start, and how."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hcrt.errors import Refused
from hcrt.ranks.batch import Allocation, allocation, in_slurm_step
from hcrt.wire.environment import GPU_VARIABLES, OPEN_MPIRUN_UNBOUND, own_environment
from hcrt.wire.mpi import mpi_library

AGENT = sys.executable, "-P", "-m", "hcrt.agent"

# The options of Hydra and of Open MPI that say where processes go. Each takes one value.
_PLACING = {
    "hosts",
    "host",
    "H",
    "f",
    "hostfile",
    "machinefile",
    "machine",
    "machines",
    "ppn",
    "perhost",
    "N",
}
_OPEN_MPIRUN_DEFAULTS = {
    **OPEN_MPIRUN_UNBOUND,
    # It would count the host's rank as one too many. By core, version 5 would fill only the first machine.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
}


class LaunchCommand(NamedTuple):
    words: list[str]  # What goes before the agent's command. Empty if the launch needs no launcher.
    ranks: tuple[int, ...] = ()  # For each process that it starts, if that is not one rank.


def launch_command(size: int, mpiexec_args: Sequence[str]) -> LaunchCommand:
    """Return how to start a cube of this many nodes."""
    if mpiexec_args or "HCRT_MPIEXEC" in os.environ or "HYDRA_HOST_FILE" in os.environ:
        return LaunchCommand([find_mpiexec(), *mpiexec_args, "-n", str(size + 1)])
    if not (granted := allocation()):
        return LaunchCommand([])
    nodes = deal(size, granted)
    if len(nodes) == 1 and _is_on_first_machine(granted):
        return LaunchCommand([])
    first, *others = nodes.values()
    ranks = first + 1, *others  # The host's is on the first machine.
    if granted.system != "Slurm":
        hosts = ",".join(f"{name}:1" for name in nodes)
        return LaunchCommand([find_mpiexec(), "-host", hosts, "-n", str(len(nodes))], ranks)
    return LaunchCommand(_srun(list(nodes)), ranks)


def command_for(machine: str, mpiexec_args: Sequence[str]) -> list[str]:
    """Return how to start one process on one of the machines of a cube that was started with these words."""
    granted = None if mpiexec_args or "HCRT_MPIEXEC" in os.environ else allocation()
    if granted and granted.system == "Slurm":
        return _srun([machine])
    placing = {at for at, word in enumerate(mpiexec_args) if word[:1] == "-" and word.lstrip("-") in _PLACING}
    others = [word for at, word in enumerate(mpiexec_args) if not {at, at - 1} & placing]
    return [find_mpiexec(), *others, "-host", machine, "-n", "1"]


def _srun(machines: Sequence[str]) -> list[str]:
    """srun itself, unlike an mpiexec above it, signals every agent and gives each its machine's own GPUs."""
    plugins = subprocess.run(["srun", "--mpi=list"], capture_output=True, text=True)
    mpi = "pmi2" if "pmi2" in plugins.stdout + plugins.stderr else "none"
    place = f"--nodes={len(machines)}", f"--ntasks={len(machines)}", f"--nodelist={','.join(machines)}"
    manner = "--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none", "--export=ALL"
    return ["srun", f"--mpi={mpi}", *place, *manner, "--no-kill", "--kill-on-bad-exit=0"]


def deal(size: int, granted: Allocation) -> dict[str, int]:
    """Fill the machines in turn, and return the nodes of each. Nodes beyond the cores are spread evenly.

    >>> deal(5, Allocation("PBS", {"a": 4, "b": 4, "c": 4})), deal(7, Allocation("PBS", {"a": 2, "b": 2}))
    ({'a': 4, 'b': 1}, {'a': 4, 'b': 3})
    """
    each, rest = divmod(max(size - granted.size, 0), len(granted.cores))
    nodes = {}
    for number, (name, cores) in enumerate(granted.cores.items()):
        if count := min(cores + each + (number < rest), size):
            nodes[name] = count
            size -= count
    return nodes


def find_mpiexec() -> str:
    """Return the launcher that the user has named, or else the one that came with the MPI library."""
    if named := os.environ.get("HCRT_MPIEXEC"):
        if not (found := shutil.which(named)):
            raise Refused(f"cannot find {named}, which HCRT_MPIEXEC names")
        return found
    library = mpi_library()
    beside = os.path.join(os.path.dirname(os.path.dirname(library.path)), "bin", "mpiexec")
    debians = "mpiexec.openmpi" if library.is_open_mpi else "mpiexec.mpich"
    for name in (beside, debians, os.path.join(os.path.dirname(sys.executable), "mpiexec"), "mpiexec"):
        if found := shutil.which(name):
            return found
    raise Refused("cannot find mpiexec, which starts hcrt on other machines: name a launcher in HCRT_MPIEXEC")


def launcher_environment(words: Sequence[str], own: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the environment for a launcher's command or, if there is none, for the agent itself."""
    env = own_environment() if own is None else dict(own)
    if not words:
        return env
    hidden: tuple[str, ...] = ()
    if "SLURM_JOB_ID" in env and (in_slurm_step() or "HCRT_JOB" in os.environ):
        # The allocation's other cores are not this process's, so mpiexec must not see it, or turn to srun.
        hidden = "SLURM_", "HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"
    elif "SLURM_GPUS_ON_NODE" in env and env.get("SLURM_JOB_NUM_NODES", "1") != "1":
        hidden = GPU_VARIABLES  # They are this machine's, and mpiexec would copy them over each other's own.
    return _OPEN_MPIRUN_DEFAULTS | {name: value for name, value in env.items() if not name.startswith(hidden)}


def _is_on_first_machine(granted: Allocation) -> bool:
    """Only Slurm, with `salloc`, may run a command outside the allocation."""
    here = socket.gethostname().partition(".")[0]
    first = next(iter(granted.cores)).partition(".")[0]
    return granted.system != "Slurm" or "SLURMD_NODENAME" in os.environ or here == first
