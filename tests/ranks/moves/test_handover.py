"""Within a machine any job moves, and its processes run on."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import hcrt
from hcrt.schedule.records import Moved
from tests.helpers.cubes import by_value, running, until, world
from tests.helpers.moves import TIMEOUT, Stage, await_file
from tests.helpers.paths import DATA
from tests.helpers.program import BIN

by_value(__name__)

PAIRS = ["00*", "01*", "10*", "11*", "0*0", "0*1", "*00", "*11", "1*0"]


def wander(stage, job, places, draws):
    """Move a job to one of these places, if the one that is drawn is free."""
    try:
        return bool(stage.cube.migrate(job, draws.choice(places)))
    except hcrt.Refused as refusal:
        assert "already on" in str(refusal) or "in use" in str(refusal)
        return False


def test_a_c_program_is_moved_200_times_and_cannot_tell(stage):
    mpicc = shutil.which("mpicc", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    subprocess.run([mpicc, DATA / "collectives.c", "-o", stage.folder / "program"], check=True)
    job, draws, moves = stage.run(["./program", "end"], ranks=2), random.Random(0), 0
    while moves < 200:
        time.sleep(draws.uniform(0, 0.004))
        moves += wander(stage, job, PAIRS, draws)
    stage.touch("end")

    lines = job.result(TIMEOUT).stdout.splitlines()
    for rank in range(2):
        own = [line for line in lines if line.startswith(f"rank {rank} ")]
        pid = own[0].split()[3]
        assert own == [f"rank {rank} pid {pid} step {i} sum {3 * i}" for i in range(len(lines) // 2)]
    assert (stage.record(job)["migrations"], stage.record(job)["attempts"]) == (200, 1)
    assert {move.pause for move in stage.events(job, Moved)} == {0}


def test_a_job_that_is_moved_unasked_is_not_entered_again(stage):
    def natural(folder):
        with open(folder / "entries", "a") as entries:
            print(os.getpid(), file=entries, flush=True)
        lock = threading.Lock()  # It could not be pickled.
        hcrt.iterate(lambda _, i: time.sleep(0.005) or lock, lock, until=lambda _: (folder / "end").exists())
        return hcrt.here()

    jobs = [stage.submit(on, natural, stage.folder) for on in ("000", "111")]
    for job in jobs:
        stage.await_movable(job)
    assert stage.submit(4, hcrt.here, split=False).result(TIMEOUT).size == 4
    stage.touch("end")
    places = [job.result(TIMEOUT) for job in jobs]
    assert [[place.node] for place in places] == [stage.record(job)["nodes"] for job in jobs]
    assert sum(stage.record(job)["migrations"] for job in jobs) == 1
    assert not any(place.resumed for place in places)
    assert len((stage.folder / "entries").read_text().split()) == 2


def test_messages_arrive_once_and_in_order_while_both_ends_move(stage):
    def size(number):
        return 2 << 20 if number % 50 == 7 else number % 9 * 3000

    def write(folder):
        number = 0
        while not world().bcast((folder / "end").exists()):
            hcrt.net.send((number, bytes([number % 256]) * size(number)), world().rank, job="reader")
            hcrt.net.send(number, 1 - world().rank)
            assert hcrt.net.recv() == number
            number += 1
        hcrt.net.send(None, world().rank, job="reader")
        return number

    def read():
        count = 0
        while message := hcrt.net.recv():
            assert message == (count, bytes([count % 256]) * size(count))
            count += 1
            time.sleep(0.1 * (count % 100 == 0))  # Messages pile up meanwhile.
        return count

    jobs = [stage.submit("00*", read, name="reader"), stage.submit("11*", write, stage.folder)]
    draws, moves = random.Random(1), 0
    while moves < 80:
        time.sleep(draws.uniform(0, 0.02))
        moves += wander(stage, draws.choice(jobs), PAIRS, draws)
    stage.touch("end")
    received, sent = (job.rank_results(TIMEOUT) for job in jobs)
    assert received == sent and min(sent) > 10


def test_short_jobs_end_at_any_point_of_their_moves(stage):
    draws = random.Random(2)
    for number in range(25):
        job = stage.run(["sh", "-c", f"printf a; sleep 0.0{draws.randrange(10, 40)}; echo {number}"], ranks=2)
        with pytest.raises(hcrt.Refused):
            while True:
                stage.cube.migrate(job)
        assert job.result(TIMEOUT).stdout == f"a{number}\n" * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
@pytest.mark.skipif(not (BIN / "hydra_pmi_proxy").exists(), reason="it binds with the mpiexec of MPICH")
def test_cpu_binding_follows_and_a_dead_target_costs_the_job_nothing(tmp_path):
    def bindings(pid):
        family = [psutil.Process(pid), *psutil.Process(pid).children()]
        return {
            cpu for each in family for thread in each.threads() for cpu in os.sched_getaffinity(thread.id)
        }

    first, second = sorted(os.sched_getaffinity(0))[:2]
    binding = ["-bind-to", f"user:{first},{first},{second},{second}"]
    cube = hcrt.Cube(3, dir=tmp_path / "run", mpiexec_args=binding)
    stage, nodes = Stage(cube, tmp_path), {node["address"]: node["pid"] for node in cube.nodes()}
    by_cpu = sorted(nodes, key=lambda node: min(os.sched_getaffinity(nodes[node])))
    try:
        job = stage.run(["sh", "-c", "sleep 1000 & echo $$ > draft; mv draft pid; wait"], on=by_cpu[0])
        await_file(tmp_path / "pid")
        pid = int((tmp_path / "pid").read_text())
        assert bindings(pid) == {first}
        cube.migrate(job, by_cpu[1])
        assert bindings(pid) == {second}

        os.kill(nodes[by_cpu[2]], signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(cube.migrate, job, by_cpu[2])
            until(lambda: stage.record(job)["state"] == "moving")
            os.kill(nodes[by_cpu[2]], signal.SIGKILL)
            assert f"node {by_cpu[2]} went down" in str(moving.exception())
        os.kill(nodes[by_cpu[0]], signal.SIGKILL)  # The job no longer depends on the node that it has left.
        until(lambda: sum(node["state"] == "down" for node in cube.nodes()) == 2)
        assert running(cube, job)["attempts"] == 1 and bindings(pid) == {second}
        assert job.kill()
        until(lambda: not psutil.pid_exists(pid))
    finally:
        cube.close()


def test_here_follows_a_move_behind_a_wrapper(stage):
    script = "import hcrt; print(hcrt.here().nodes, flush=True); input(); print(hcrt.here().nodes)"
    (stage.folder / "where.py").write_text(script)
    wrapper = (
        f"(while [ ! -e end ]; do sleep 0.01; done; echo) | {sys.executable} where.py | tee seen-$HCRT_RANK"
    )
    job = stage.run(["sh", "-c", wrapper], ranks=2, on="00*")
    until(lambda: sum(path.stat().st_size > 0 for path in stage.folder.glob("seen-*")) == 2)
    before, after = stage.record(job)["nodes"], stage.cube.migrate(job, "11*")
    assert [done.stdout for done in stage.end(job)] == [f"{tuple(before)}\n{tuple(after)}\n"] * 2
