"""Jobs outlive their host, and the resizing of their cube."""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

import hcrt
from hcrt.schedule.records import Checkpointed, Launched, Moved, Started, Stopped
from tests.helpers import steady, work
from tests.helpers.cubes import record, running
from tests.helpers.faults import doomed_cube, host_of, journal, kill_host, spring, states
from tests.helpers.program import TIMEOUT, Shell, finish, until
from tests.helpers.steady import Load

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))]
STUBBORN = [
    "sh",
    "-c",
    "trap 'touch told-$HCRT_JOB' TERM; touch ready-$HCRT_JOB; until [ -e go ]; do sleep 0.01; done",
]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_notices_the_death_of_its_host(seed):
    rng = random.Random(seed)
    with doomed_cube(6) as cube:
        load = Load(cube, rng)
        load.function(2), load.command()
        for _ in range(6):
            host = host_of(cube)
            for _ in range(15):
                load.add()
            time.sleep(rng.choice([0, rng.uniform(0, 0.01), rng.uniform(0, 0.2)]))
            host.kill()
            host.wait(TIMEOUT)
        load.finish()
    assert len(journal(Stopped)) == 1


def test_a_cube_grows_and_shrinks_under_load():
    with doomed_cube(4) as cube:
        load = Load(cube, random.Random(0))
        load.function(2), load.command()
        for size in (12, 6):
            for _ in range(40):
                load.add()
            cube.resize(size)
            assert len(cube.nodes()) == cube.size == size
            if size == 12:
                last = cube.options(on=cube.nodes()[-1]["address"], priority=1).submit(steady.talk, 0, "go")
                load.checks[last] = last.result
                running(cube, last)
        assert record(cube, last)["state"] == "running" and record(cube, last)["migrations"]
        load.finish()


def test_a_job_that_cannot_move_finishes_before_its_node_goes():
    with doomed_cube(2) as cube, ThreadPoolExecutor(1) as thread:
        load = Load(cube, random.Random(0))
        running(cube, load.function(2))
        resizing = thread.submit(cube.resize, 1)
        until(lambda: "drained" in states(cube).values())
        kill_host(cube)
        assert not resizing.done()
        load.finish()
        resizing.result(TIMEOUT)
        assert len(cube.nodes()) == 1


def test_a_resize_that_cannot_be_is_refused(folder):
    shell = Shell(folder)
    with doomed_cube(2) as cube:
        running(cube, cube.submit(work.mix))
        cube.options(ranks=2).run("true").id  # noqa: B018
        assert "job 2 needs 2 nodes" in shell.hcrt("resize", "-n", "1", "--dir", "run", code=2).stderr
        assert "swamp" in shell.hcrt("resize", "-n", "100000", "--dir", "run", code=2).stderr
        assert shell.hcrt("resize", "-n", "3", "--dir", "run").stdout == "run has 3 nodes\n"
        shell.hcrt("wait", "2", "--dir", "run")


def test_echoed_output_comes_once(capfd):
    Path("locks").mkdir()
    with hcrt.Cube(2) as cube:
        job = cube.submit(steady.talk, 0, "go")
        command = cube.run(["sh", "-c", steady.SHELL, "0", "go"])
        running(cube, job), running(cube, command)
        for _ in range(3):
            kill_host(cube)
        Path("go").touch()
    lines = capfd.readouterr().out.splitlines()
    expected = [*(f"0 {step}" for step in range(job.result())), *command.result().stdout.splitlines()]
    assert sorted(lines) == sorted(expected)


def test_a_time_limit_a_cancel_and_a_drained_node_hold_under_the_next_host():
    with doomed_cube(3) as cube:
        cube.drain(last := cube.nodes()[-1]["address"])
        late = cube.options(timeout=1, grace=TIMEOUT).run(STUBBORN)
        cancelled = cube.options(grace=TIMEOUT).run(STUBBORN)
        until(lambda: os.path.exists("told-1") and os.path.exists("ready-2"))
        cancelled.kill()
        until(lambda: os.path.exists("told-2"))
        waiting = cube.submit(os.path.exists, "go")
        kill_host(cube)
        assert states(cube)[last] == "drained"
        Path("go").touch()
        assert isinstance(late.exception(TIMEOUT), hcrt.JobTimeout)
        assert waiting.result(TIMEOUT)
        assert [job["state"] for job in cube.jobs()] == ["timeout", "cancelled", "done"]


@pytest.mark.parametrize("moment", ["checkpoint", "saving", "restoring", "moved"])
def test_a_loop_goes_on_if_its_host_dies_as_it_is_saved_or_moved(moment):
    with doomed_cube(4) as cube, ThreadPoolExecutor(1) as thread:
        job = cube.options(ranks=2, checkpoint_every=0.05 * (moment == "checkpoint")).submit(work.mix)
        until(lambda: work.entries(job.id))
        if moment == "moved":
            cube.migrate(job)
        elif moment == "checkpoint":
            spring(f"trap-saving-{job.id}")
        else:
            Path(f"trap-{moment}-{job.id}").touch()
            thread.submit(cube.migrate, job)
            until(lambda: os.path.exists("sprung"))
        kill_host(cube)
        Path("sprung").unlink(missing_ok=True)
        kind = Checkpointed if moment == "checkpoint" else Moved
        until(lambda: journal(kind))
        Path("go").touch()
        steps, checksum, _ = job.result(TIMEOUT)
        assert checksum == work.mixed(2, steps) and record(cube, job)["attempts"] == 1


def test_a_job_file_and_those_who_wait_for_it_outlive_the_host(folder):
    shell = Shell(folder)
    wait_for_go = f"{sys.executable} -c 'import os, time\nwhile not os.path.exists(\"go\"): time.sleep(0.01)'"
    shell.write("jobs.toml", f"[[job]]\nranks = 2\ncommand = '''{wait_for_go} '''\n")
    with shell.begin("run", "jobs.toml", "-n", "2", "--dir", "run") as process:
        until(lambda: os.path.exists("run/socket"))
        with hcrt.connect("run") as cube, shell.begin("wait", "--dir", "run") as waiter:
            running(cube, future := cube.job(1))
            kill_host(cube)
            shell.write("go", "")
            future.result(TIMEOUT)
            finish(waiter, 0)
        finish(process, 0)
    assert [launch.continues for launch in journal(Launched)] == [False, True]
    assert shell.json("jobs", "--dir", "run")[0]["attempts"] == 1
    shell.hcrt("report", "--dir", "run")


def test_a_stop_that_the_host_does_not_live_to_finish_is_finished_by_the_next():
    with doomed_cube(1) as cube:
        job = cube.options(grace=TIMEOUT).run(STUBBORN)
        until(lambda: os.path.exists("ready-1"))
        host = host_of(cube)
        host.terminate()
        until(lambda: os.path.exists("told-1"))
        host.kill()
        until(lambda: len(journal(Launched)) == 2)
        Path("go").touch()
        assert "stopped: SIGTERM" in str(job.exception(TIMEOUT))
    assert [stopped.reason for stopped in journal(Stopped)] == ["SIGTERM"]


def test_messages_between_jobs_arrive_once_and_in_order():
    def produce():
        to = hcrt.net.recv()
        for number in count():
            hcrt.net.send((number, last := os.path.exists("go"), bytes(number % 7 * 40_000)), 0, job=to)
            if last:
                return number
            time.sleep(0.002)

    def consume(producer):
        hcrt.net.send(hcrt.here().job, 0, job=producer)
        for expected in count():
            number, last, data = hcrt.net.recv()
            assert (number, len(data)) == (expected, expected % 7 * 40_000)
            Path("flowing").touch()
            if last:
                return number

    with doomed_cube(4) as cube:
        producer = cube.submit(produce)
        consumer = cube.options(on=cube.nodes()[-1]["address"]).submit(consume, producer.id)
        for change in (kill_host, lambda cube: cube.resize(7), kill_host, lambda cube: cube.resize(2)):
            until(lambda: os.path.exists("flowing") or consumer.done())
            change(cube)
            Path("flowing").unlink()
        Path("go").touch()
        assert consumer.result(TIMEOUT) == producer.result(TIMEOUT)


def test_a_job_that_waits_for_its_children_outlives_the_host():
    def parent():
        with hcrt.connect() as cube:
            return [job.result() for job in [cube.submit(steady.talk, 3, "go") for _ in range(3)]]

    Path("locks").mkdir()
    with doomed_cube(1) as cube:
        job = cube.submit(parent)
        until(lambda: os.path.exists("starts"))
        kill_host(cube)
        Path("go").touch()
        assert job.result(TIMEOUT)[1:] == [3, 3]
        assert [each["attempts"] for each in cube.jobs()] == [1] * 4


def test_a_job_that_waits_to_start_as_its_host_dies_starts_once():
    os.mkfifo("pipe")
    with doomed_cube(1) as cube:
        running(cube, job := cube.options(stdin="pipe").run("cat"))
        kill_host(cube)
        until(lambda: len(journal(Started)) == 2)
        Path("pipe").write_text("once\n")
        assert job.result(TIMEOUT).stdout == "once\n" and record(cube, job)["attempts"] == 1


def test_what_a_job_has_printed_before_a_move_is_logged_once():
    with doomed_cube(2) as cube:
        job = cube.run(["sh", "-c", "echo once; until [ -e go ]; do sleep 0.01; done"])
        until(Path("run/logs/1.log").exists)
        cube.migrate(job)
        cube.resize(3)
        Path("go").touch()
        assert job.result(TIMEOUT).stdout == "once\n"
