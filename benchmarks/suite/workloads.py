"""What is measured, written once for all contenders. Each function checks the answers that it gets."""

import random
import sys
import time
from pathlib import Path

from suite import jobs
from suite.trial import check, idle_cores, rate, scaled, since_start, timed

NUMPY_SCRIPT = [sys.executable, str(Path(__file__).with_name("numpy_script.py"))]


def long_script():
    return [sys.executable, str(Path(__file__).with_name("long_script.py")), str(scaled(60_000))]


def results(futures):
    return [future.result() for future in futures]


def no_ops(pool, count, echo=jobs.echo):
    check(results([pool.submit(echo, number) for number in range(count)]), list(range(count)))


def round_trip_ms(pool):
    def one_by_one(count):
        for number in range(count):
            check(pool.submit(jobs.echo, number).result(), number)

    return 1e3 / rate(one_by_one, 0.3)


def allreduces(run, sizes, nodes=None, seconds=0):
    """Return the rate of `run(order, seconds)`, whose job i is `total(i, seconds)` on order[i] ranks.

    For jobs that last some seconds, return instead the ideal makespan as a percentage of the real one.
    """

    def shuffled(count, seconds=0):
        order = sizes * (count // len(sizes)) + sizes[: count % len(sizes)]
        random.Random(0).shuffle(order)
        check(run(order, seconds), [number * size for number, size in enumerate(order)])

    if not seconds:
        return rate(shuffled)
    affordable = rate(shuffled, 0.2)  # This warms up too.
    rounds = nodes * max(round(min(1 / seconds, affordable) / 2), 1)
    return 100 * rounds * sum(sizes) * seconds / nodes / timed(shuffled, rounds * len(sizes), seconds)


def median_pause(reports):
    """Return the median over the moves of the longest pause of any `Traveller`, in milliseconds."""
    from statistics import median

    check([(intact, len(pauses)) for intact, pauses in reports], [(True, jobs.MOVES)] * len(reports))
    return 1e3 * median(map(max, zip(*(pauses for _, pauses in reports), strict=True)))


def on_pools(open_pool):
    """Return the trials that need only `submit`. `open_pool(nodes)` is a context manager."""

    def noop(nodes, job="echo"):
        with open_pool(nodes) as pool:
            warm(pool, nodes)
            return rate(lambda count: no_ops(pool, count, getattr(jobs, job)))

    def round_trip(nodes):
        with open_pool(nodes) as pool:
            warm(pool, nodes)
            return round_trip_ms(pool)

    def array(nodes, average="median"):
        """The median is that of a warm pool. The mean shows the first transfers, which touch new memory."""
        import statistics

        def there_and_back():
            back = []
            seconds = timed(lambda: back.append(pool.submit(jobs.echo, data).result()))
            check(bool((back[0] == data).all()), True)
            return seconds

        data = jobs.array()
        with open_pool(nodes) as pool:
            # So that no worker imports numpy while it is timed.
            results([pool.submit(jobs.echo, data[:1]) for _ in range(4 * nodes)])
            return 1e3 * getattr(statistics, average)(there_and_back() for _ in range(11))

    def start(nodes):
        with open_pool(nodes) as pool:
            no_ops(pool, 1)
            return since_start()

    def idle(nodes):
        with open_pool(nodes) as pool:
            warm(pool, nodes)
            cores = idle_cores()
            no_ops(pool, nodes)
            return cores

    return {trial.__name__: trial for trial in (noop, round_trip, array, start, idle)}


def warm(pool, nodes):
    """Keep workers busy until every one has started."""
    seen, deadline = set(), time.monotonic() + 30
    while len(seen) < nodes:
        check(time.monotonic() < deadline, True)
        seen.update(results([pool.submit(jobs.linger, 0.02) for _ in range(nodes)]))
