"""hcrt across machines. Run `python benchmarks/machines.py [NAME]...`.

The machines are network namespaces of this computer, with TCP between them. It needs the right to make those,
and for `mixed` Debian's vde-switch and vde-wirefilter. Each trial is a new launch, and contenders take turns.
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
    "mixed": ("s", "none; each repeat is another batch", ("auto", "flat")),
}


@options(MEASUREMENTS, repeats=3)
def main(names, repeats, scale):
    """Time jobs that span machines, idle nodes and a mixed batch. Exits with 1 if an answer is wrong."""
    command = [sys.executable, "-m", "suite.on_machines"]
    for name in names:
        unit, goal, contenders = MEASUREMENTS[name]
        figures = {contender: [] for contender in contenders}
        for seed in range(repeats):
            for contender, values in figures.items():
                try:
                    values.append(
                        run_trial(command, name, [contender, seed], scale, {}, TIMEOUT * max(scale, 1))
                    )
                except TrialFailed as error:
                    print(f"{name}, {contender}: FAILED: {error}")
                    return False
        print(f"\n{name} (goal: {goal})")
        for contender, values in figures.items():
            if name == "mixed":
                line = ", ".join(f"{figure(seconds)} {unit} with {moves} moves" for seconds, moves in values)
            else:
                line = f"{figure(statistics.median(values)):>8} {unit:8}{spread(values)}"
            print(f"  {contender:20}{line}", flush=True)
    return True


if __name__ == "__main__":
    main()
