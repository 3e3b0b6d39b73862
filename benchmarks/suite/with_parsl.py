"""Parsl's MPIExecutor. It hands out a batch system's whole machines, so each core is listed as one."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import parsl
from parsl.executors import MPIExecutor
from parsl.launchers import SimpleLauncher
from parsl.providers import LocalProvider

from suite.programs import launched, on_runners
from suite.trial import serve


@parsl.bash_app
def command(line, stdout=None, parsl_resource_specification=None):
    return "unset PBS_NODEFILE; " + line


@contextmanager
def open_runner(nodes):
    def run(jobs, capture):
        def run_one(number):
            ranks, words = jobs[number]
            command(
                shlex.join(launched(ranks, words)),
                stdout=(f"{number}.out", "w") if capture else None,
                parsl_resource_specification={"num_nodes": ranks, "ranks_per_node": 1},
            ).result()

        # Its scheduler dies of a RecursionError if a job finds too few nodes free, so none may.
        for size in {ranks for ranks, _ in jobs}:
            with ThreadPoolExecutor(nodes // size) as threads:
                list(threads.map(run_one, [n for n, job in enumerate(jobs) if job[0] == size]))
        return capture and [Path(f"{number}.out").read_text() for number in range(len(jobs))]

    Path("machines").write_text("localhost\n" * nodes)
    os.environ["PBS_NODEFILE"] = os.path.abspath("machines")
    workers = min(nodes, 2 * len(os.sched_getaffinity(0)))  # Each takes half a second to start.
    provider = LocalProvider(launcher=SimpleLauncher())
    executor = MPIExecutor(address="127.0.0.1", max_workers_per_block=workers, provider=provider)
    with parsl.load(parsl.Config([executor], initialize_logging=False)):
        yield run


if __name__ == "__main__":
    serve(on_runners(open_runner))
