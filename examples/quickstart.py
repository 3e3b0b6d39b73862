"""Parallel jobs share a cube of 8 nodes, and one of them is moved to make room for another."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np

import hcrt

DARTS = 20_000


def total(x):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(x), hcrt.here().nodes  # COMM_WORLD is this job's own ranks.


def estimate_pi(stop):
    """Throw darts until the file `stop` appears. This is plain MPI, and knows nothing of hcrt."""
    from mpi4py import MPI

    comm, hits, darts = MPI.COMM_WORLD, 0, 0
    while not (darts and comm.bcast(stop.exists())):
        hits += comm.allreduce(np.count_nonzero(np.hypot(*np.random.random((2, DARTS))) < 1))
        darts += comm.size * DARTS
        time.sleep(0.01)  # Leaves the cores of a small machine to the other jobs.
    return 4 * hits / darts


def show(cube, jobs):
    """Print where these jobs are running, and return the nodes of each."""
    while not all(job.running() or job.done() for job in jobs):
        time.sleep(0.01)
    records = [record for record in cube.jobs() if record["id"] in [job.id for job in jobs]]
    for record in records:
        print(f"   {record['name']:<5} on", *record["nodes"], "(moved)" if record["migrations"] else "")
    return [record["nodes"] for record in records]


with hcrt.Cube(size=8) as cube, tempfile.TemporaryDirectory() as folder:
    print("1. Jobs of 4, 2, 1 and 1 ranks, each on a subcube, add up a 1 from every rank.")
    for job in [cube.options(ranks=ranks).submit(total, 1) for ranks in (4, 2, 1, 1)]:
        value, nodes = job.result()
        assert value == len(nodes)
        print(f"   sum {value} on", *nodes)

    print("2. Four long jobs of 2 ranks fill the cube.")
    stops = [Path(folder, name) for name in "abcd"]
    long_jobs = [cube.options(ranks=2, name=f"pi-{stop.name}").submit(estimate_pi, stop) for stop in stops]
    try:
        grants = show(cube, long_jobs)

        print("3. Two of them end. Four nodes are free, but they are no subcube.")
        far_corner = f"{int(grants[0][0], 2) ^ 0b111:03b}"
        for stop, job, nodes in zip(stops, long_jobs, grants, strict=True):
            if nodes is grants[0] or far_corner in nodes:
                stop.touch()
                job.result()
        remaining = [job for job in long_jobs if not job.done()]
        show(cube, remaining)

        print("4. A job of 4 ranks asks for a whole subcube, so a running job moves out of its way.")
        value, nodes = cube.options(ranks=4, split=False).submit(total, 1).result()
        assert value == 4
        print(f"   sum {value} on", *nodes)
        show(cube, remaining)
        assert any(record["migrations"] for record in cube.jobs())
    finally:
        for stop in stops:
            stop.touch()

    estimates = [job.result() for job in long_jobs]
    assert all(abs(estimate - math.pi) < 0.05 for estimate in estimates)
    print("5. It ran on as it moved: pi is about", ", ".join(f"{estimate:.3f}" for estimate in estimates))
