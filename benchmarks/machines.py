"""hcrt across machines. Run `python benchmarks/machines.py [NAME]...`.

The machines are network namespaces of this computer, with TCP between them. It needs the right to make those.
Each trial is a new launch, and the contenders take turns.
"""

import statistics
import sys

from suite.harness import TrialFailed, figure, options, run_trial, spread

TIMEOUT = 300
# For each measurement: its unit, its goal, and its contenders.
MEASUREMENTS = {
    "spanning": (
        "jobs/s",
        "2x the best of futures; 25/s with new crews",
        ("hcrt", "futures", "futures, backoff=0", "hcrt, new crews"),
    ),
    "idle": ("cores", "under 0.02", ("hcrt",)),
}


@options(MEASUREMENTS, repeats=3)
def main(names, repeats, scale):
    """Time jobs that span machines, and idle nodes. Exits with 1 if an answer is wrong."""
    command = [sys.executable, "-m", "suite.on_machines"]
    for name in names:
        unit, goal, contenders = MEASUREMENTS[name]
        figures = {contender: [] for contender in contenders}
        for _ in range(repeats):
            for contender, values in figures.items():
                try:
                    values.append(run_trial(command, name, [contender], scale, {}, TIMEOUT * max(scale, 1)))
                except TrialFailed as error:
                    print(f"{name}, {contender}: FAILED: {error}")
                    return False
        print(f"\n{name} (goal: {goal})")
        for contender, values in figures.items():
            print(
                f"  {contender:20}{figure(statistics.median(values)):>8} {unit:8}{spread(values)}", flush=True
            )
    return True


if __name__ == "__main__":
    main()
