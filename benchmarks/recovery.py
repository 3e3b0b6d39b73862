"""How soon new jobs start after a loss or a resize. Run `python benchmarks/recovery.py`, as root.

Each figure is from the event to the result of a new job, while a long job runs on each machine. For a machine
that is switched off it is from when the loss is known, which is after the silence that hcrt waits for.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import hcrt
from hcrt.schedule.records import Launched

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.faults import host_of, host_on, journal
from tests.helpers.machines import Machines
from tests.helpers.program import until

REPEATS, SILENCE = 3, 4
ARGUMENTS = ["-hosts", "alpha:5,beta:4,gamma:4"]


def until_a_new_job_ends(cube, event):
    launches, began = len(journal(Launched, cube.dir)), time.time()
    began = event() or began
    until(lambda: len(journal(Launched, cube.dir)) > launches)
    cube.options(priority=1).run("true").result()
    return time.time() - began


def last_sign_of(cube, machine):
    return next(cube.dir.glob(f"agents/alive.*-{machine}")).stat().st_mtime


def on_one_machine(folder):
    with hcrt.Cube(8, dir=folder / "run") as cube:
        long = cube.run("sleep 1000")
        until(long.running)
        yield "The host dies, 8 nodes on one machine", until_a_new_job_ends(cube, host_of(cube).kill)
        yield "From 8 nodes to 16 on one machine", until_a_new_job_ends(cube, lambda: cube.resize(16))
        assert cube.jobs()[0]["attempts"] == 1
        long.kill()


def on_three_machines(folder):
    with Machines(folder, ("alpha", "beta", "gamma")) as machines:
        os.environ.update(machines.environment, HCRT_SILENCE=str(SILENCE))
        with hcrt.Cube(12, dir=folder / "run", mpiexec_args=ARGUMENTS) as cube:
            long = [cube.options(ranks=3).run("sleep 1000") for _ in machines]
            until(lambda: all(job.running() for job in long))

            def switch_off():
                machines["gamma"].switch_off()
                return last_sign_of(cube, "gamma") + SILENCE

            def kill_its_host():
                host_on(machines["alpha"]).kill()

            yield "The host dies, 12 nodes on three machines", until_a_new_job_ends(cube, kill_its_host)
            yield "All processes of one machine die", until_a_new_job_ends(cube, machines["beta"].crash)
            until(lambda: len(cube.nodes()) == 12 and all(job["state"] != "queued" for job in cube.jobs()))
            yield "A machine is switched off", until_a_new_job_ends(cube, switch_off)
            assert cube.jobs()[0]["attempts"] == 1
            cube.close()
        del os.environ["HCRT_MPIEXEC"]


def main():
    times = {}
    for _ in range(REPEATS):
        for measure in (on_one_machine, on_three_machines):
            with tempfile.TemporaryDirectory() as folder:
                for event, seconds in measure(Path(folder)):
                    times.setdefault(event, []).append(seconds)
    for event, seconds in times.items():
        print(f"{event:45} median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
