"""Cost and memory as the queue, the cube and the run grow. Each measurement yields (label, figure, unit)."""

import time
from functools import partial
from pathlib import Path
from statistics import mean

import psutil

import hcrt
from suite import jobs
from suite.trial import check, rate, scaled, serve, timed
from suite.with_hcrt import allreduce_rate
from suite.workloads import no_ops, results, warm

MIB = 1 << 20


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.001)


def queue():
    """No-op jobs that are all queued, behind one that fills the cube, before the first may start."""

    def run(count):
        gate = cube.options(ranks=8, priority=1).submit(wait_for, "open")
        futures = [cube.submit(jobs.echo, number) for number in range(count)]
        cube.options(after=gate)  # Checking an `after` asks the host, which by then has every job.
        Path("open").touch()
        check(results(futures), list(range(count)))
        Path("open").unlink()

    with hcrt.Cube(8) as cube:
        warm(cube, 8)
        run(1000)
        for count in map(scaled, (1000, 10_000, 50_000, 200_000)):
            yield f"{count:,} queued", timed(run, count) / count * 1e6, "µs a job"


def nodes():
    """The same jobs on more and more real nodes."""
    for size in (4, 8, 16, 32, 64):
        started = time.perf_counter()
        with hcrt.Cube(size) as cube:
            no_ops(cube, 1)
            yield f"{size} nodes: start to first result", time.perf_counter() - started, "s"
            warm(cube, size)
            yield f"{size} nodes: no-op jobs", 1e6 / rate(partial(no_ops, cube), 2), "µs a job"
            host, count = _parts(cube)["host"][0], scaled(20_000)
            before = sum(host.cpu_times()[:2])
            no_ops(cube, count)
            spent = sum(host.cpu_times()[:2]) - before
            yield f"{size} nodes: the host's processor time in them", spent / count * 1e6, "µs a job"
            results([cube.options(ranks=4).submit(jobs.linger, 0.5) for _ in range(size // 4)])
            yield f"{size} nodes: 4-rank jobs", 1e6 / allreduce_rate(cube, [4]), "µs a job"


def memory():
    """Resident memory over a million no-op jobs, 10,000 at a time, whose futures are dropped."""
    count = scaled(10_000)
    with hcrt.Cube(8) as cube:
        warm(cube, 8)
        parts = _parts(cube)

        def after(rounds):
            for _ in range(rounds):
                no_ops(cube, count)
            return {name: mean(each.memory_info().rss for each in part) for name, part in parts.items()}

        early, late = after(10), after(90)
        for name in parts:
            yield f"{name}, after {100 * count:,} jobs", late[name] / MIB, "MiB"
            yield f"{name}, growth", (late[name] - early[name]) / (90 * count), "B a job"


def crews():
    """A node's share of its launch, with warm crews. Shared pages count in part (PSS)."""

    def a_node():
        time.sleep(0.5)  # For the workers of retired crews to end.
        return sum(each.memory_full_info().pss for each in psutil.Process().children(True)) / cube.size / MIB

    with hcrt.Cube(8) as cube:
        no_ops(cube, 1)
        yield "at the start", a_node(), "MiB"
        warm(cube, 8)
        yield "with a crew of one rank", a_node(), "MiB"
        for kinds in (2, 8):
            for kind in range(kinds):
                for size in (1, 2, 4, 8):
                    pool = cube.options(ranks=size, env={"KIND": f"{kinds}-{kind}"})
                    check(
                        results([pool.submit(jobs.total, 1) for _ in range(8 // size)]), [size] * (8 // size)
                    )
            yield f"after jobs of 4 sizes in {kinds} more environments", a_node(), "MiB"


def _parts(cube):
    """Return the processes of a launch by their part in it."""
    nodes = [psutil.Process(node["pid"]) for node in cube.nodes()]
    agent = nodes[0].parent()
    host, template = sorted({*agent.children()} - {*nodes}, key=lambda each: len(each.children()))
    return {
        "client": [psutil.Process()],
        "agent": [agent],
        "host": [host],
        "node": nodes,
        "worker": template.children(),
    }


MEASUREMENTS = [queue, nodes, memory, crews]

if __name__ == "__main__":
    serve(globals())
