"""The trials of peers that run commands, written once for all of them."""

import subprocess
from pathlib import Path

from suite import workloads
from suite.trial import BIN, check, rate, scaled, timed


def launched(ranks, command):
    return [str(BIN / "mpiexec"), "-n", str(ranks), *command] if ranks > 1 else command


def on_runners(open_runner):
    """`open_runner(nodes)` is a context manager for `run(jobs, capture)`.

    A job is its ranks and its command. `run` raises unless all succeed. With `capture` it returns output.
    """

    def plain(nodes):
        with open_runner(nodes) as run:
            return rate(lambda count: run([(1, ["/bin/true"])] * count, False), 1)

    def scripts(nodes):
        jobs = [(4, [*workloads.NUMPY_SCRIPT, str(case)]) for case in range(2 * scaled(4))]
        with open_runner(nodes) as run:
            run([(1, ["/bin/true"])], False)
            return len(jobs) / timed(run, jobs, False)

    def allreduce(nodes, sizes, seconds):
        def run_sizes(order, seconds):
            jobs = [(size, ["./busy", str(seconds), str(number)]) for number, size in enumerate(order)]
            return list(map(int, run(jobs, True)))

        check(subprocess.call([BIN / "mpicc", Path(__file__).with_name("busy.c"), "-o", "busy"]), 0)
        with open_runner(nodes) as run:
            return workloads.allreduces(run_sizes, sizes, nodes, seconds)

    return {trial.__name__: trial for trial in (plain, scripts, allreduce)}
