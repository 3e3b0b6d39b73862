"""Journals to look at."""

import random

from hcrt.schedule.records import (
    FORMAT,
    Command,
    Created,
    Ended,
    Faulted,
    Function,
    Launched,
    Moved,
    Moving,
    NodeChanged,
    Options,
    Requeued,
    Site,
    Started,
    Stopped,
    Submitted,
    Traffic,
)
from hcrt.schedule.simulator import LoggedJob, Scenario, simulate
from hcrt.store.logs import frame
from hcrt.store.rundir import RunDirectory
from hcrt.topology.network import parse_network

HOSTILE = "</script><script>ran=1</script><img src=x onerror=ran=1>[red]$(x)'\"<!--\x1b[2J\x9b\u202e\r"
T = 1_800_000_000.0


def launched(at, spec="hypercube", size=8):
    return Launched(
        at, spec, "auto", "backfill", [Site(node, "m") for node in parse_network(spec, size).nodes]
    )


def submitted(job, name, ranks=1, **more):
    return Submitted(
        T, job, Command(("solver", name)), Options(ranks, name, **more), parameters={"case": name}
    )


# 8 nodes for 10 seconds. Job 2 moves, a node's death requeues job 3, and job 4 fails.
EVENTFUL = [
    Created(T - 5, FORMAT),
    submitted(1, "wide", 4),
    submitted(2, "mover", 2),
    submitted(3, "unlucky"),
    submitted(4, HOSTILE),
    submitted(5, "heir", after=((1, 1),)),
    submitted(6, "whole", 8),
    launched(T),
    Started(T, 1, (0, 1, 2, 3)),
    Started(T + 1, 2, (4, 5)),
    Started(T + 1, 4, (6,)),
    Ended(T + 2, 4, "failed", HOSTILE, 3),
    Faulted(T + 2, ((0, 4),)),
    Moving(T + 3, 2, (6, 7), "on request"),
    Moved(T + 4, 2, (6, 7), ((4, 6), (5, 7)), 1000, 0.25),
    Traffic(T + 4, 4, {6: 2_000_000}),
    Traffic(T + 4, 6, {4: 500_000, 7: 100}),
    Started(T + 4, 3, (5,)),
    NodeChanged(T + 5, 5, "down", "it died"),
    Requeued(T + 5, 3, "node 101 died", "node"),
    Ended(T + 8, 1, "done", result={"sum": 42}),
    Ended(T + 9, 2, "done"),
    Stopped(T + 10, "hcrt stop"),
]


def up_to(kind):
    """The eventful run, up to its first record of a kind."""
    return EVENTFUL[: 1 + next(at for at, record in enumerate(EVENTFUL) if isinstance(record, kind))]


def eventful(path, records=EVENTFUL):
    rundir = RunDirectory.create(path, records)
    rundir.log(4).parent.mkdir()
    rundir.log(4).write_bytes(frame(0, "e", b"caf\xe9 <b>last words</b> \x1b[31m\n"))
    return rundir


def study(path, cases, failed=()):
    """Make a run of a job for each pair of parameters and a result. Bytes are what a command printed."""
    records = [EVENTFUL[0], launched(T)]
    for job, (parameters, result) in enumerate(cases, 1):
        task, value = (Command(("solver",)), None) if isinstance(result, bytes) else (Function("m:f"), result)
        records += [
            Submitted(T, job, task, Options(name=f"case-{job}"), parameters=parameters),
            Started(T + job, job, (0,)),
            Ended(T + job + 1, job, "failed" if job in failed else "done", result=value),
        ]
    rundir = RunDirectory.create(path, [*records, Stopped(records[-1].time, "it is over")])
    for job, (_, result) in enumerate(cases, 1):
        if isinstance(result, bytes):
            rundir.log(job).parent.mkdir(parents=True, exist_ok=True)
            rundir.log(job).write_bytes(frame(0, "o", result))
    return rundir


def simulated(spec, size, jobs, movable=0.0):
    """Return the records and the outcome of a seeded mix of sizes that keeps a network full."""
    network, draws, records = parse_network(spec, size), random.Random(1), [Created(0.0, FORMAT)]
    sizes = [1 << n for n in range(max(network.cubes[-1].dimension - 1, 1))]
    log = [LoggedJob(f"case-{n}", 0, draws.uniform(10, 100), draws.choice(sizes)) for n in range(jobs)]
    return records, simulate(log, network, Scenario(movable=movable), records.extend)
