"""hcrt with Open MPI, beside loops over `mpirun`. Run `python benchmarks/open_mpi.py [NAME]...`.

It needs Debian's lammps and openmpi-bin. The function jobs use the Open MPI that MPI4PY_LIBMPI names, with
its own mpirun, and by default Debian's. Each trial is a new launch, and the contenders take turns.
"""

import statistics
import sys

from suite.harness import TrialFailed, figure, options, run_trial, spread

TIMEOUT = 300
# For each measurement: its unit, and each peer with the ratio that hcrt aims at.
MEASUREMENTS = {
    "sweep": ("cases/s", {"mpirun": 5, "tuned mpirun": 2}),
    "functions": ("jobs/s", {"tuned mpirun": 4, "executorlib": None}),
    "long": ("runs/min", {"mpirun": 0.97}),
}


@options(MEASUREMENTS, repeats=3)
def main(names, repeats, scale):
    """Time short LAMMPS cases, 4-rank functions and a long LAMMPS run. Exits with 1 if an answer is wrong."""
    command = [sys.executable, "-m", "suite.with_open_mpi"]
    for name in names:
        unit, goals = MEASUREMENTS[name]
        rates = {contender: [] for contender in ("hcrt", *goals)}
        for _ in range(repeats):
            for contender, values in rates.items():
                try:
                    values.append(run_trial(command, name, [contender], scale, {}, TIMEOUT * max(scale, 1)))
                except TrialFailed as error:
                    print(f"{name}, {contender}: FAILED: {error}")
                    return False
        print(f"\n{name}")
        for contender, values in rates.items():
            rate, line = statistics.median(values), ""
            if contender in goals:
                goal = f", goal {goals[contender]}x" if goals[contender] else ""
                line = f"hcrt is {statistics.median(rates['hcrt']) / rate:.3g}x{goal}"
            print(f"  {contender:14}{figure(rate):>8} {unit:9}{spread(values):22}{line}".rstrip(), flush=True)
    return True


if __name__ == "__main__":
    main()
