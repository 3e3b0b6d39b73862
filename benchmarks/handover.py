"""How long a move within a machine holds up a C program. Run `python benchmarks/handover.py`.

Its ranks take steps of an allreduce, a printed line and a short sleep. A move's figure is the longest step
while `migrate` is under way. Beside it stands the longest step in an equal time with no move.
"""

import bisect
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import hcrt

MOVES = 200
RANKS = 2 if len(os.sched_getaffinity(0)) > 3 else 1  # Ranks that spin on every CPU would only show that.
PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, ended = 0;
    struct timespec now;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    while (!ended) {
        ended = access("end", F_OK) == 0;
        MPI_Allreduce(MPI_IN_PLACE, &ended, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        clock_gettime(CLOCK_MONOTONIC, &now);
        if (rank == 0)
            printf("%ld.%09ld\n", now.tv_sec, now.tv_nsec);
        usleep(100);
    }
    return MPI_Finalize();
}
"""


def longest_step(times, start, end):
    steps = times[bisect.bisect(times, start) - 1 : bisect.bisect(times, end) + 1]
    return max(later - earlier for earlier, later in pairwise(steps))


def main():
    draws, moving, still = random.Random(0), [], []
    with tempfile.TemporaryDirectory() as folder, hcrt.Cube(4, dir=Path(folder, "run")) as cube:
        Path(folder, "steps.c").write_text(PROGRAM)
        subprocess.run([Path(sys.executable).with_name("mpicc"), "steps.c"], cwd=folder, check=True)
        job = cube.options(ranks=RANKS, cwd=folder).run(["./a.out"])
        time.sleep(2)
        for _ in range(MOVES):
            start = time.monotonic()
            cube.migrate(job)
            moving.append((start, end := time.monotonic()))
            quiet = end + draws.uniform(0.005, 0.02)
            still.append((quiet, quiet + end - start))
            time.sleep(still[-1][1] + 0.002 - end)
        Path(folder, "end").touch()
        times = list(map(float, job.result().stdout.split()))
    print(f"{'ms':28}{'median':>8}{'90%':>8}{'longest':>9}")
    for label, seconds in {
        "a step": [later - earlier for earlier, later in pairwise(times)],
        "longest step, no move": [longest_step(times, *span) for span in still],
        "longest step, in a move": [longest_step(times, *span) for span in moving],
        "the call of migrate": [end - start for start, end in moving],
    }.items():
        median, high = statistics.median(seconds), statistics.quantiles(seconds, n=10)[-1]
        print(f"{label:28}{median * 1e3:8.2f}{high * 1e3:8.2f}{max(seconds) * 1e3:9.2f}")


if __name__ == "__main__":
    main()
