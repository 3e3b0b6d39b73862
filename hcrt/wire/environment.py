"""The environment variables of launches and jobs."""

import os
import re
import sys
from collections.abc import Mapping

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Open MPI ignores PMI-1, so K ranks of such a program would each run alone and report success. Asking it for
# a component that does not exist makes MPI_Init fail instead, with these words. Every version picks its timer
# first of all, and no user's script chooses one.
NO_OPEN_MPI = {"OMPI_MCA_timer": "hcrt_needs_the_launcher_option_for_Open_MPI"}
OPEN_MPI_GUARD = f"Component: {NO_OPEN_MPI['OMPI_MCA_timer']}"

# On one machine MPICH talks through shared memory, but still starts its network module. This one starts
# in half the time of the default, and listens on loopback only.
LOOPBACK_NETWORK = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "sockets",
    "FI_SOCKETS_IFACE": "lo",
    "FI_PROVIDER_PATH": os.devnull,  # That provider is built in, so no others need be looked for and loaded.
}

_OF_LAUNCHERS = re.compile(
    r"PMIX?_|HYDI_|MPI_LOCAL|OMPI_COMM_WORLD_|MPIR_CVAR_CH3_INTERFACE_HOSTNAME"
    r"|SLURM_(STEP_|STEPID|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|CPU_BIND|SRUN_COMM_|PTY_)"
    r"|HCRT_(JOB|RANK|SIZE|ATTEMPT|NODES|RESUMED)$"
)
WRONG_LAUNCHER = (
    "the launcher has started separate processes rather than one MPI launch, so it is not MPICH's: "
    f"use {os.path.join(os.path.dirname(sys.executable), 'mpiexec')} or `srun --mpi=pmi2`, "
    "or leave the launcher out and HCRT_MPIEXEC unset"
)


def own_environment() -> dict[str, str]:
    """Return what this process hands on to jobs: its variables, less those that tie it to a launch."""
    env = {name: value for name, value in os.environ.items() if not _OF_LAUNCHERS.match(name)}
    # `python` and `mpicc` should mean hcrt's own, unless the user has activated another environment.
    scripts, path = os.path.dirname(sys.executable), env.get("PATH", os.defpath)
    if scripts not in path.split(":"):
        env["PATH"] = f"{path}:{scripts}" if "VIRTUAL_ENV" in env else f"{scripts}:{path}"
    return env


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


def network_settings(env: Mapping[str, str], one_machine: bool, has_loopback_network: bool) -> dict[str, str]:
    """Return the variables for the network that suits an MPI world, unless the user has chosen one.

    Other libraries read them too, so a job has them only while hcrt's own worker initialises MPI.
    """
    if any(name in env for name in (*LOOPBACK_NETWORK, "UCX_TLS", "MPIR_CVAR_NOLOCAL")):
        return {}
    if not one_machine:
        # UCX would give up an idle connection some 10 s into an outage, and MPICH then segfaults.
        # Its `posix` transport, for which MPICH has its own, leaves a file if it is killed as it starts.
        return {"UCX_TLS": "^posix"} | ({} if "UCX_TCP_KEEPIDLE" in env else {"UCX_TCP_KEEPIDLE": "inf"})
    return dict(LOOPBACK_NETWORK) if has_loopback_network else {"UCX_TLS": "self,sm"}
