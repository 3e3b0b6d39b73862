"""One `mpiexec` for each job, with as many at a time as fit the nodes."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

from suite import workloads
from suite.trial import BIN, scaled, serve, timed


def mpiexec(ranks, command):
    return subprocess.check_output([BIN / "mpiexec", "-n", str(ranks), *command])


def scripts(nodes):
    count = 2 * scaled(4)
    commands = [[*workloads.NUMPY_SCRIPT, str(case)] for case in range(count)]
    with ThreadPoolExecutor(nodes // 4) as threads:
        return count / timed(lambda: list(threads.map(mpiexec, [4] * count, commands)))


def long(nodes):
    return float(mpiexec(nodes, workloads.long_script()))


if __name__ == "__main__":
    serve(globals())
