"""The scheduler on job logs, and its own speed. Run `python benchmarks/scheduling.py [TRACE...]`.

The logs are those of the Parallel Workloads Archive (Dror Feitelson): NASA-iPSC-1993-3.1-cln, provided by
Bill Nitzberg, and KTH-SP2-1996, provided by Lars Malinowsky. Every job is submitted at once, on 128 nodes.
Unless a row says otherwise they are one machine, and no job uses `iterate`. Times are processor time.
"""

import random
import statistics
import sys
import time
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from hcrt.schedule.checks import QUEUES
from hcrt.schedule.planner import full_compaction
from hcrt.schedule.records import Call, Command, Launched, Options, Site
from hcrt.schedule.scheduler import Scheduler
from hcrt.schedule.simulator import Scenario, simulate
from hcrt.schedule.state import RunState
from hcrt.store.trace import read_trace
from hcrt.topology.network import parse_network

CASES = {  # Flat comes first: it is the bound.
    "flat": Scenario("flat"),
    "buddy, no moves": Scenario("buddy", moves=False),
    "gray, no moves": Scenario("gray", moves=False),
    "gray": Scenario("gray"),
    "auto, no moves": Scenario(moves=False),
    "auto": Scenario(),
    "auto, compacting": Scenario(planner=full_compaction),
    "auto, 4 machines": Scenario(machine_size=32),
    "auto, 4 machines, all iterate": Scenario(machine_size=32, movable=1),
}
WHOLE_SHARE = 0.99  # The target for "auto".


def replay(path):
    log, network = read_trace(path).jobs, parse_network("hypercube", 128)
    for queue in QUEUES:
        print(f"\n{path.name}, {queue}")
        print(f"{'':30}  utilisation  of flat  whole share  modules moved  seconds")
        bound = None
        for label, scenario in CASES.items():
            started = time.process_time()
            outcome = simulate(log, network, replace(scenario, queue=queue, arrival_scale=0))
            bound = bound or outcome.utilisation
            verdict = f"  {'meets' if outcome.whole_share >= WHOLE_SHARE else 'MISSES'} {WHOLE_SHARE}"
            print(
                f"{label:30}{outcome.utilisation:13.3f}{outcome.utilisation / bound:9.1%}"
                f"{outcome.whole_share:13.4f}{outcome.modules_moved:15,}{time.process_time() - started:9.1f}"
                + verdict
                * (label == "auto"),
                flush=True,
            )


def launch(size):
    sites = [Site(node, "machine") for node in parse_network("hypercube", size).nodes]
    return Scheduler(RunState(), Launched(0.0, "hypercube", "auto", "backfill", sites))


def finish(scheduler, grant):
    for job in list(grant.jobs):
        scheduler.began(0.0, grant.id, job)
        scheduler.finished(0.0, grant.id, job, "done")
    scheduler.release(0.0, grant.id)
    scheduler.take_records()


def placement(label, draw_size):
    """Keep a 12-cube full with jobs that end in random order, and time each placement."""
    scheduler, draws, grants, times = launch(4096), random.Random(0), [], []
    while len(times) < 3000:
        size = draw_size(draws)
        while sum(len(grant.nodes) for grant in grants) + size > 4096:
            finish(scheduler, grants.pop(draws.randrange(len(grants))))
        scheduler.submit(0.0, Command(("true",)), Options(ranks=size))
        started = time.process_time()
        (run,) = scheduler.plan(0.0)
        times.append((time.process_time() - started) * 1e3)
        grants.append(run.grant)
    median, high = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"{label:32}{median:8.3f}{statistics.mean(times):8.3f}{high:17.3f}")


def throughput(size, jobs, sizes):
    """Return the jobs a second of a queue of calls that take no time, from submission to release."""
    scheduler, draws = launch(size), random.Random(0)
    options = [Options(ranks=draws.choice(sizes)) for _ in range(jobs)]
    task, started = Call("nothing"), time.process_time()
    for each in options:
        scheduler.submit(0.0, task, each)
    runs = deque(scheduler.plan(0.0))
    while runs:
        finish(scheduler, runs.popleft().grant)
        runs += scheduler.plan(0.0)
    assert scheduler.run_state.counts == {"done": jobs}
    return jobs / (time.process_time() - started)


def round_trip(jobs=50_000):
    scheduler, task, options, started = launch(8), Call("nothing"), Options(), time.process_time()
    for _ in range(jobs):
        scheduler.submit(0.0, task, options)
        finish(scheduler, scheduler.plan(0.0)[0].grant)
        scheduler.plan(0.0)
    return (time.process_time() - started) / jobs


def main():
    for path in sys.argv[1:]:
        replay(Path(path))
    print("\nplacement in a 12-cube, ms        median    mean  99th percentile")
    placement("powers of two to 64", lambda draws: 1 << draws.randrange(7))
    placement("powers of two to 2,048", lambda draws: 1 << draws.randrange(12))
    placement("any size to 256", lambda draws: draws.randint(1, 256))
    print("\njobs a second    queued     1 rank  1, 2, 4 and 8")
    for size, jobs in ((8, 1000), (8, 200_000), (1024, 200_000), (16384, 200_000)):
        single, mixed = (throughput(size, jobs, sizes) for sizes in ([1], [1, 2, 4, 8]))
        print(f"{size:6,} nodes{jobs:11,}{single:11,.0f}{mixed:15,.0f}")
    print(f"\none job at a time on 8 nodes: {round_trip() * 1e6:.1f} microseconds")


if __name__ == "__main__":
    main()
