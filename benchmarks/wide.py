"""hcrt alone, on work that it was not tuned to, and as it grows. Run `python benchmarks/wide.py [NAME]...`.

A measurement is a function of suite/features.py, growth.py or commands.py, and each run is a new launch.
"""

import statistics
import sys

from suite import commands, features, growth
from suite.harness import TrialFailed, figure, options, run_trial, spread

TIMEOUT = 900
MEASUREMENTS = {
    function.__name__.replace("_", "-"): function
    for module in (features, growth, commands)
    for function in module.MEASUREMENTS
}


def measure(function, repeats, scale):
    command, timeout = [sys.executable, "-m", function.__module__], TIMEOUT * max(scale, 1)
    runs = [run_trial(command, function.__name__, [], scale, {}, timeout) for _ in range(repeats)]
    for lines in zip(*runs, strict=True):
        (label, *_), values, (unit, *_) = zip(*lines, strict=True)
        print(f"  {label:58}{figure(statistics.median(values)):>9} {unit:9}{spread(values)}".rstrip())


@options(MEASUREMENTS, repeats=1)
def main(names, repeats, scale):
    """Time hcrt's features, on 8 nodes unless said. Exits with 1 if one fails or gives a wrong answer."""
    right = True
    for name in names:
        print(f"\n{name}: {MEASUREMENTS[name].__doc__}", flush=True)
        try:
            measure(MEASUREMENTS[name], repeats, scale)
        except TrialFailed as error:
            print(f"  FAILED: {error}")
            right = False
    return right


if __name__ == "__main__":
    main()
