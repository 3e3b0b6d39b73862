"""hcrt, on its default settings: the journal is written, and output is captured."""

import json
import subprocess
import time
from pathlib import Path

import hcrt
from suite import jobs, workloads
from suite.trial import BIN, check, processes, rate, scaled, serve, timed


def allreduce_rate(cube, sizes, seconds=0):
    pools = {size: cube.options(ranks=size) for size in sizes}

    def run(order, seconds):
        return workloads.results([pools[size].submit(jobs.total, i, seconds) for i, size in enumerate(order)])

    return workloads.allreduces(run, sizes, cube.size, seconds)


def allreduce(nodes, sizes, seconds=0):
    with hcrt.Cube(nodes) as cube:
        return allreduce_rate(cube, sizes, seconds)


def plain(nodes):
    with hcrt.Cube(nodes) as cube:
        return rate(lambda count: workloads.results([cube.run(["/bin/true"]) for _ in range(count)]), 1)


def node_memory(nodes):
    """Return a node's share of the launch's memory. Shared pages count in part (PSS)."""
    with hcrt.Cube(nodes) as cube:
        workloads.no_ops(cube, 1)
        return sum(process.memory_full_info().pss for process in processes()[1:]) / nodes / 2**20


def cli(*words, code=0):
    done = subprocess.run([BIN / "hcrt", *words], stdout=subprocess.PIPE, text=True)
    check(done.returncode, code)
    return done.stdout


def job_file_rate(nodes, count, keys):
    """Return the jobs a second of `hcrt run`, from its start to its end, on a sweep over `case`."""
    Path("jobs.toml").write_text(f"[[job]]\nsweep = {{ case = {list(range(count))} }}\n{keys}\n")
    seconds = timed(cli, "run", "jobs.toml", "-n", str(nodes))
    check([job["state"] for job in json.loads(cli("jobs", "--json"))], ["done"] * count)
    return count / seconds


def scripts(nodes):
    command = json.dumps([*workloads.NUMPY_SCRIPT, "{case}"])
    return job_file_rate(nodes, scaled(100), f"ranks = 4\ncommand = {command}")


def long(nodes):
    with hcrt.Cube(nodes, dir="run") as cube:
        return float(cube.options(ranks=2).run(workloads.long_script()).result().stdout)


def travel():
    node = hcrt.here().node

    def step(traveller, _):
        time.sleep(0.001)
        traveller.step(node)
        if len(traveller.pauses) < jobs.MOVES:
            Path(f"at-{len(traveller.pauses)}-{hcrt.here().rank}").touch()
        return traveller

    last = hcrt.iterate(step, lambda: jobs.Traveller(node), until=lambda it: len(it.pauses) == jobs.MOVES)
    return last.report()


def move(nodes, *shape):
    with hcrt.Cube(nodes) as cube:
        return move_pause(cube, *shape)


def move_pause(cube, modules=1, hops=1):
    job = cube.options(ranks=modules).submit(travel)
    for count in range(jobs.MOVES):
        while len(list(Path().glob(f"at-{count}-*"))) < modules and not job.done():
            time.sleep(0.05)
        time.sleep(0.1)  # The host hears a moment later that the job loops.
        cube.migrate(job, _opposite(cube.jobs()[-1]["nodes"], hops))
    return workloads.median_pause(job.rank_results())


def _opposite(addresses, hops):
    """Return the subcube that differs from these nodes' own in its first `hops` fixed bits."""
    bits = [column[0] if len(set(column)) == 1 else "*" for column in zip(*addresses, strict=True)]
    for index in [index for index, bit in enumerate(bits) if bit != "*"][:hops]:
        bits[index] = "10"[int(bits[index])]
    return "".join(bits)


if __name__ == "__main__":
    serve(globals() | workloads.on_pools(hcrt.Cube))
