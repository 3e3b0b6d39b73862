"""The environment variables of launches and jobs."""

import contextlib
import functools
import os
import re
import shutil
import sys
import zlib
from collections.abc import Mapping

from hcrt.wire.mpi import MpiLibrary

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL")

# For a world on one machine. Open MPI then spends no time on looking for networks: up to a second a start.
OPEN_MPI_TRANSPORTS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_osc": "^ucx"}
# The same for UCX and hwloc, which it loads anyway. Other programs read these too.
OPEN_MPI_SHORTCUTS = {"UCX_MEM_EVENTS": "no", "HWLOC_COMPONENTS": "-gl,-opencl,-pci,-linuxio"}
# Every mpirun would otherwise bind its ranks to the machine's first cores.
OPEN_MPIRUN_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

# On one machine MPICH talks through shared memory, but still starts its network module. This one starts
# in half the time of the default, and listens on loopback only.
LOOPBACK_NETWORK = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "sockets",
    "FI_SOCKETS_IFACE": "lo",
    "FI_PROVIDER_PATH": os.devnull,  # That provider is built in, so no others need be looked for and loaded.
}

_OF_LAUNCHERS = re.compile(
    r"PMI_|PMIX_(?!INSTALL_PREFIX|PREFIX|MCA_)|HYDI_|MPI_LOCAL|MPIR_CVAR_(CH3_INTERFACE_HOST|PMI_VERSION=1)"
    r"|OMPI_(COMM_WORLD_|WORLD_|UNIVERSE_|APP_CTX_|NUM_APP_|FIRST_|FILE_LOCATION|COMMAND|ARGV|TOOL_NAME)"
    r"|PRTE_LAUNCHED|OPAL_(USER|SYS)_PARAMS_GIVEN"
    r"|SLURM_(STEP_|STEPID|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|CPU_BIND|SRUN_COMM_|PTY_|PMI)"
    r"|HCRT_(CUBE|JOB|RANK|SIZE|ATTEMPT|NODES|RESUMED)="
)
# Inside a launch of Open MPI's, or a job, these are the launch's. Elsewhere they are the user's own settings.
_OF_OPEN_MPI = re.compile(
    r"PMIX_MCA_|OMPI_MCA_(ess|orte_|pmix=|schizo|num_procs|initial_wdir|mpi_oversubscribe"
    r"|\w+_backing_directory=/dev/shm/hcrt)"
)
_MPI_COMMAND = re.compile(r"mpi(run|exec|cc|CC|cxx|c\+\+|fort|f77|f90)")


def ties_to_launch(name: str, value: str) -> bool:
    """Whether a variable comes from whatever launched this process, and would mislead a new MPI world."""
    entry, in_job = f"{name}={value}", "HCRT_JOB" in os.environ
    if in_job and value == (OPEN_MPI_TRANSPORTS | OPEN_MPI_SHORTCUTS).get(name):
        return True
    is_launched = in_job or "PMIX_RANK" in os.environ
    return bool(_OF_LAUNCHERS.match(entry) or (is_launched and _OF_OPEN_MPI.match(entry)))


def own_environment() -> dict[str, str]:
    """Return what this process hands on to jobs: its variables, less those that tie it to a launch."""
    env = {name: value for name, value in os.environ.items() if not ties_to_launch(name, value)}
    # `python` should mean hcrt's own, unless the user has activated another environment.
    scripts, path = os.path.dirname(sys.executable), env.get("PATH", os.defpath)
    if scripts not in path.split(":"):
        env["PATH"] = f"{path}:{scripts}" if "VIRTUAL_ENV" in env else _put_first(scripts, path)
    return env


@functools.cache
def _put_first(scripts: str, path: str) -> str:
    """The folder may have MPICH's `mpirun` and `mpicc`, so links to the user's own go before it."""
    hidden = (
        shutil.which(name, path=path) for name in sorted(os.listdir(scripts)) if _MPI_COMMAND.match(name)
    )
    if not (commands := [os.path.abspath(command) for command in hidden if command]):
        return f"{scripts}:{path}"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    links = os.path.join(cache, "hcrt", f"commands-{zlib.crc32(os.fsencode(':'.join(commands))):08x}")
    try:
        os.makedirs(links, exist_ok=True)
        for command in commands:
            with contextlib.suppress(FileExistsError):
                os.symlink(command, os.path.join(links, os.path.basename(command)))
    except OSError:
        return f"{path}:{scripts}"
    return f"{links}:{scripts}:{path}"


def with_job_defaults(env: Mapping[str, str]) -> dict[str, str]:
    return {
        **dict.fromkeys(THREAD_VARIABLES, env.get("OMP_NUM_THREADS", "1").partition(",")[0]),
        # Unbuffered output can be read while a job runs, and survives its crash.
        "PYTHONUNBUFFERED": "1",
        "GFORTRAN_UNBUFFERED_PRECONNECTED": "y",
        # A job that is entered again on another node must find its sets in the same order.
        "PYTHONHASHSEED": "0",
        **env,
    }


def network_settings(env: Mapping[str, str], one_machine: bool, library: MpiLibrary) -> dict[str, str]:
    """Return the variables for the network that suits an MPI world, unless the user has chosen one.

    Other libraries read them too, so a job has them only while hcrt's own worker initialises MPI.
    """
    if library.is_open_mpi:
        is_tuned = OPEN_MPI_TRANSPORTS.items() <= env.items()
        return {name: value for name, value in OPEN_MPI_SHORTCUTS.items() if is_tuned and name not in env}
    if any(name in env for name in (*LOOPBACK_NETWORK, "UCX_TLS", "MPIR_CVAR_NOLOCAL")):
        return {}
    if not one_machine:
        # UCX would give up an idle connection some 10 s into an outage, and MPICH then segfaults.
        # Its `posix` transport, for which MPICH has its own, leaves a file if it is killed as it starts.
        return {"UCX_TLS": "^posix"} | ({} if "UCX_TCP_KEEPIDLE" in env else {"UCX_TCP_KEEPIDLE": "inf"})
    return dict(LOOPBACK_NETWORK) if library.has_loopback_network else {"UCX_TLS": "self,sm"}
