"""What a trial has to hand. It imports little, because start-up is measured too."""

import json
import os
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent
ORDER = json.loads(os.environ.get("BENCH_ORDER", "{}"))


def serve(trials):
    """Call the function that the harness has asked for, and leave its value in the working directory."""
    value = trials[ORDER["name"]](*ORDER["args"])
    Path("figure.json").write_text(json.dumps(value, default=list))  # It may be a generator of figures.


def check(found, expected):
    if found != expected:
        raise AssertionError(f"wrong answer: {found!r:.300}, not {expected!r:.300}")


def scaled(count):
    return max(round(count * ORDER["scale"]), 2)


def timed(action, *args):
    started = time.perf_counter()
    action(*args)
    return time.perf_counter() - started


def since_start():
    """Return the seconds since the harness started this trial's first process."""
    return time.monotonic() - ORDER["started"]


def rate(run, seconds=0.5):
    """Return the jobs a second of `run(count)`, at a count that takes about so long. Smaller ones warm up."""
    seconds *= ORDER["scale"]
    run(count := 16)
    while (took := timed(run, count)) < 0.7 * seconds:
        count = int(count * min(seconds / took, 8))
    # The run that was long enough may have been so only because it started a worker.
    return count / min(took, timed(run, count))


def processes():
    """Return every process of this trial, its launcher included."""
    import psutil

    me = psutil.Process()
    first = next(each for each in [me, *me.parents()] if each.ppid() == ORDER["harness"])
    return [first, *first.children(recursive=True)]


def idle_cores():
    """Sleep, and return the cores that the trial's processes use meanwhile."""
    time.sleep(0.5)
    # psutil counts in ticks of 10 ms for each process, which is more than there is to measure.
    threads = [path for each in processes() for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat")]

    def used():
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    before = used()
    slept = timed(time.sleep, 2 * ORDER["scale"])
    return (used() - before) / slept
