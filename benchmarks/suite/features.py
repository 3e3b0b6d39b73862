"""Features of the Python interface. Each measurement yields (label, figure, unit).

A trial runs this file as `__main__`, so its functions travel by value, as those of a user's script do.
"""

import os
import random
import signal
import time
from functools import partial
from pathlib import Path
from statistics import median

import hcrt
from suite import jobs
from suite.trial import check, rate, scaled, serve, timed
from suite.with_hcrt import allreduce_rate, cli, move_pause
from suite.workloads import no_ops, results, round_trip_ms, warm

LOOPBACK_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def echo_rate(pool, function, *args):
    """Return the rate of jobs that return their first argument."""

    def run(count):
        check(results([pool.submit(function, number, *args) for number in range(count)]), list(range(count)))

    return rate(run)


def sizes():
    """Jobs of one allreduce, at sizes that are no power of two."""
    with hcrt.Cube(8) as cube:
        for chosen in ([2], [3], [4], [5], [7], [8], [1, 2, 3, 4, 5, 6, 7, 8]):
            yield f"{', '.join(map(str, chosen))} ranks", allreduce_rate(cube, chosen), "jobs/s"
    with hcrt.Cube(6) as cube:
        yield "1, 2, 3 and 6 ranks on 6 nodes", allreduce_rate(cube, [1, 2, 3, 6]), "jobs/s"


def chatter(number, lines):
    for line in range(lines):
        print("job", number, "line", line)
    return number


def printing():
    """Jobs that print, with their output kept in the run directory."""
    with hcrt.Cube(8, dir="run") as cube:
        warm(cube, 8)
        for lines in (0, 1, 100):
            yield f"{lines} lines each", echo_rate(cube, chatter, lines), "jobs/s"
        lines, started = scaled(200_000), time.perf_counter()
        (job := cube.submit(chatter, 0, lines)).result()
        yield "one job that does nothing else", lines / (time.perf_counter() - started), "lines/s"
    check(cli("logs", str(job.id), "--dir", "run").count("\n"), lines)


def closures():
    """Functions that bring data with them."""
    import numpy as np

    def closure(table):
        return lambda number: number + int(table[-1])

    with hcrt.Cube(8) as cube:
        warm(cube, 8)
        yield "an importable function", echo_rate(cube, jobs.echo), "jobs/s"
        yield "a lambda", echo_rate(cube, lambda number: number), "jobs/s"
        for label, size in (("1 kB", 10**3), ("100 kB", 10**5), ("10 MB", 10**7)):
            table = np.zeros(size // 8)
            yield f"a closure over {label}", echo_rate(cube, closure(table)), "jobs/s"
        yield "a closure over a list of 1,000", echo_rate(cube, closure([0] * 1000)), "jobs/s"
        shared = cube.share(table)
        yield "10 MB shared once", echo_rate(cube, lambda n, table: closure(table)(n), shared), "jobs/s"


def options():
    """No-op jobs under each option that the host or the nodes must act on."""
    Path("elsewhere").mkdir()
    cases = [{}, {"timeout": "1m"}, {"retries": 2}, {"env": {"A": "1"}}, {"cwd": "elsewhere"}, {"on": "1xx"}]
    with hcrt.Cube(8) as cube:
        warm(cube, 8)
        for given in [*cases, {"fresh": True}]:
            yield ", ".join(given) or "none", echo_rate(cube.options(**given), jobs.echo), "jobs/s"

        def each_its_own(option, value, count):
            futures = [cube.options(**{option: value(i)}).submit(jobs.echo, i) for i in range(count)]
            check(results(futures), list(range(count)))

        yield "a name for each job", rate(partial(each_its_own, "name", "case-{}".format)), "jobs/s"
        yield "a priority for each job", rate(partial(each_its_own, "priority", lambda i: i % 97)), "jobs/s"

        def commands(count):
            check({job.returncode for job in results([cube.run(["true"]) for _ in range(count)])}, {0})

        yield "the command `true`", rate(commands), "jobs/s"


def dependencies():
    """Jobs that take other jobs' futures as arguments."""

    def chain(count):
        last = 0
        for _ in range(count):
            last = cube.submit(sum, [last, 1])
        check(last.result(), count)

    def fan_out(count):
        head = cube.submit(jobs.echo, 1)
        check(results([cube.submit(sum, [head, i]) for i in range(count)]), list(range(1, count + 1)))

    def fan_in(count):
        check(cube.submit(sum, [cube.submit(jobs.echo, 1) for _ in range(count)]).result(), count)

    def tree(count):
        level = [cube.submit(jobs.echo, 1) for _ in range(count // 2)]
        while len(level) > 1:
            level = [cube.submit(sum, level[first : first + 2]) for first in range(0, len(level), 2)]
        check(level[0].result(), count // 2)

    with hcrt.Cube(8) as cube:
        warm(cube, 8)
        for shape in (chain, fan_out, fan_in, tree):
            yield shape.__name__.replace("_", " "), rate(shape), "jobs/s"


def makespan():
    """Long and short sleeps in one queue, against giving each in turn to the first free node at no cost."""

    def run(sleeps):
        check(len(list(cube.map(jobs.linger, sleeps))), len(sleeps))

    long, short = [0.5] * 8, [0.0] * scaled(2000)
    draws = random.Random(0)
    cases = {
        "8 of 0.5 s in a row, among no-ops": short + long + short,
        "the same, shuffled": draws.sample(long + short * 2, len(long + short * 2)),
        "1 of 1 s, then many of 5 ms": [1.0] + [0.005] * scaled(1400),
        "heavy tail from 1 ms to 0.5 s": [min(draws.paretovariate(0.8) / 1e3, 0.5) for _ in short[::2]],
    }
    with hcrt.Cube(8) as cube:
        for label, sleeps in cases.items():
            warm(cube, 8)
            free_at = [0.0] * 8
            for seconds in sleeps:
                free_at[free_at.index(min(free_at))] += seconds
            yield label, timed(run, sleeps) / max(free_at), "x ideal"


def fail_one_in(number, period):
    if number % period == period - 1:
        raise ValueError(number)
    return number


def faults():
    """The same work before and after a link and a node begin to drop messages; and jobs that fail."""

    def failing(count):
        futures = [cube.submit(fail_one_in, number, 100) for number in range(count)]
        check([bool(job.exception()) for job in futures], [number % 100 == 99 for number in range(count)])

    with hcrt.Cube(8, dir="run") as cube:
        for state, injected in (("healthy", []), ("faulty", [["link", "000", "001"], ["node", "010"]])):
            for fault in injected:
                cli("fault", *fault, "--dir", "run")
            share = partial(_share_and_use, cube, jobs.array())
            yield f"{state}: sharing 64 MiB, the first time", timed(share) * 1e3, "ms"
            yield f"{state}: sharing 64 MiB again", median(timed(share) for _ in range(3)) * 1e3, "ms"
            yield f"{state}: no-op jobs", echo_rate(cube, jobs.echo), "jobs/s"
            yield f"{state}: 4-rank jobs", allreduce_rate(cube, [4]), "jobs/s"
        cli("heal", "--dir", "run")
        yield "one job in 100 raises", rate(failing), "jobs/s"


def _share_and_use(cube, array):
    check(cube.options(on="001").submit(len, cube.share(array)).result(), len(array))


def tcp():
    """With all of MPI's traffic over TCP on loopback, as between machines."""
    os.environ.update(LOOPBACK_TCP)
    with hcrt.Cube(8) as cube:
        warm(cube, 8)
        yield "no-op jobs", rate(partial(no_ops, cube)), "jobs/s"
        yield "one job at a time", round_trip_ms(cube), "ms"
        yield "4-rank jobs", allreduce_rate(cube, [4]), "jobs/s"
        yield "pause to move 64 MiB one hop", move_pause(cube), "ms"


def step_overhead(steps):
    def step(total, i):
        return total + 1

    def plain():
        total = 0
        for i in range(steps):
            total = step(total, i)
        check(total, steps)

    return (timed(lambda: check(hcrt.iterate(step, 0, steps), steps)) - timed(plain)) / steps


def iterate():
    """What `hcrt.iterate` adds to each step of a plain loop. The target is under 2 microseconds."""
    with hcrt.Cube(2) as cube:
        for ranks in (1, 2):
            pool = cube.options(ranks=ranks)
            times = [pool.submit(step_overhead, scaled(1_000_000)).result() for _ in range(5)]
            yield f"ranks = {ranks}", median(times) * 1e6, "µs"


def survive(ready):
    """Wait to be killed in the first attempt. In the second, return the time once all ranks are there."""
    jobs.total(0)
    if hcrt.here().attempt == 1:
        Path(ready).write_text(hcrt.here().node)
        signal.pause()
    return time.monotonic()


def node_death():
    """From SIGKILL of a node until its job runs again elsewhere. The target is under 1 s."""
    with hcrt.Cube(8) as cube:
        for ranks in (1, 4):
            ready = Path(f"ready-{ranks}")
            job = cube.options(ranks=ranks).submit(survive, ready)
            while not job.done() and not (ready.exists() and (address := ready.read_text())):
                time.sleep(0.02)
            (pid,) = [node["pid"] for node in cube.nodes() if node["address"] == address]
            killed = time.monotonic()
            os.kill(pid, signal.SIGKILL)
            yield f"ranks = {ranks}", job.result() - killed, "s"


MEASUREMENTS = [sizes, printing, closures, options, dependencies, makespan, faults, tcp, iterate, node_death]

if __name__ == "__main__":
    serve(globals())
