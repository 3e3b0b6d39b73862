"""hcrt and mpi4py.futures on test machines: network namespaces of this computer, with TCP between them."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import hcrt
from suite import jobs, workloads
from suite.trial import check, idle_cores, scaled, serve

sys.path.append(str(Path(__file__).parents[2]))
from tests.helpers.machines import Machines

# Under these MPI hides unmatched messages, so each job gets a new crew.
HIDING = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0"}


def open_cube(machines, nodes_on_each, **options):
    os.environ.update(machines.environment)
    hosts = ",".join(f"{machine.name}:{nodes_on_each + (not at)}" for at, machine in enumerate(machines))
    return hcrt.Cube(nodes_on_each * len(list(machines)), mpiexec_args=["-hosts", hosts], **options)


def spanning(contender, _):
    """Return the rate of 4-rank jobs of one allreduce, with two ranks on each of two machines."""
    with Machines(Path.cwd()) as machines:
        if not contender.startswith("futures"):
            with open_cube(machines, 2) as cube:
                pool = cube.options(ranks=4, env=HIDING if contender == "hcrt, new crews" else {})
                return workloads.allreduces(
                    lambda order, _: workloads.results(
                        [pool.submit(jobs.total, i) for i in range(len(order))]
                    ),
                    [4],
                )
        order = json.loads(os.environ["BENCH_ORDER"]) | {"name": "allreduce", "args": [4, [4]]}
        env = os.environ | {"BENCH_ORDER": json.dumps(order)}
        env |= {"MPI4PY_FUTURES_BACKOFF": "0"} if "backoff" in contender else {}
        python = [sys.executable, "-m", "mpi4py.futures", "-m", "suite.with_mpi4py"]
        subprocess.run(
            [machines.mpiexec, "-hosts", "alpha:3,beta:2", "-n", "5", *python], env=env, check=True
        )
        return json.loads(Path("figure.json").read_text())


def idle(*_):
    """Return the cores that 32 nodes on two machines use, once they have been idle for 5 s."""
    with Machines(Path.cwd()) as machines, open_cube(machines, 16) as cube:
        workloads.warm(cube, 32)
        time.sleep(4.5)
        cores = idle_cores()
        workloads.no_ops(cube, 32)
        return cores


def mixed(allocator, seed):
    """Return the seconds for 16 jobs of 1 to 4 ranks, on two machines of 4 nodes that are 2 ms apart."""
    draw = random.Random(seed)
    batch = [(ranks, scaled(draw.randint(100, 600))) for ranks in draw.sample([1, 2, 3, 4] * 4, 16)]
    with Machines(Path.cwd()) as machines:
        machines.delay("beta", 2)
        with open_cube(machines, 4, allocator=allocator) as cube:
            workloads.warm(cube, 8)
            started = time.perf_counter()
            futures = [cube.options(ranks=ranks).submit(jobs.solve, steps) for ranks, steps in batch]
            check(workloads.results(futures), [ranks * steps for ranks, steps in batch])
            return time.perf_counter() - started, sum(job["migrations"] for job in cube.jobs())


if __name__ == "__main__":
    serve(globals())
