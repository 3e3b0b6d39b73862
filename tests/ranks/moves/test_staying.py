"""A move that cannot finish loses nothing: the job goes on where it was, and the reason is recorded."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import hcrt
from hcrt.wire.requests import Fault, Heal
from tests.helpers.cubes import by_value, until, world
from tests.helpers.moves import TIMEOUT, Stage, ask, await_file

by_value(__name__)

HOME = ["000", "001"]


def stays(stage, job, why, to="11*"):
    with pytest.raises(hcrt.Refused, match=f"job {job.id} stays where it is: .*{why}") as refusal:
        stage.cube.migrate(job, to)
    assert str(refusal.value).endswith(stage.why_stayed(job)[-1])


def meanwhile(stage, job, why, **how):
    """Begin a move that will fail, and return its future."""
    pool = ThreadPoolExecutor(1)
    moving = pool.submit(stays, stage, job, why, **how)
    pool.shutdown(wait=False)
    until(lambda: moving.done() or stage.record(job)["state"] == "moving")
    return moving


def stuck_on_arrival(folder):
    """Return code for before a loop, which hangs at the destination. By then the state has crossed."""

    def before():
        if hcrt.here().resumed and hcrt.here().rank == 0:
            (folder / "pid").write_text(str(os.getpid()))
            (folder / "arrived").touch()
            await_file(folder / "never")

    return before


def successor_has_gone(stage):
    return until(lambda: not psutil.pid_exists(int((stage.folder / "pid").read_text())))


def test_a_state_that_cannot_be_pickled(stage):
    job = stage.loop("00*", extra=lambda: hcrt.here().rank == 1 and threading.Lock())
    stays(stage, job, "rank 1 has a state that cannot be pickled: TypeError")
    assert stage.record(job)["reason"].startswith("could not move: rank 1 has a state")
    assert stage.end(job) == HOME


class Brittle:
    def __reduce__(self):
        return int, ("no number",)


def test_a_state_that_cannot_be_unpickled(stage):
    job = stage.loop("00*", extra=Brittle)
    stays(stage, job, "entered again, rank . cannot restore the state: ValueError")
    assert stage.end(job) == HOME


@pytest.mark.parametrize(
    ("mishap", "why"),
    [
        (lambda: 1 / 0, "rank 1 raised ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
    ],
)
def test_a_job_that_fails_when_it_is_entered_again(stage, mishap, why):
    job = stage.loop("00*", before=lambda: hcrt.here().node == "111" and mishap())
    stays(stage, job, why)
    assert stage.cube.migrate(job, "01*") == stage.end(job) == ["010", "011"]


def test_a_message_that_crosses_from_one_step_to_the_next(stage):
    def relay(i):
        if world().rank == 0:
            world().send(i, 1)
        elif i:
            assert world().recv() == i - 1

    job = stage.loop("00*", each=relay)
    stays(stage, job, "rank 1 has MPI messages in flight")
    assert stage.end(job) == HOME


def test_a_script_that_has_been_edited(stage):
    script = stage.folder / "edited.py"
    source = (
        "import os, time, hcrt\n"
        "hcrt.iterate(lambda _, i: time.sleep(0.005) or os.path.exists('end'), False, until=bool)\n"
        "print('first')\n"
    )
    script.write_text(source)
    job = stage.run(["python", "edited.py"], on="000")
    stage.await_movable(job)
    script.write_text(source.replace("first", "second"))
    stays(stage, job, "edited.py, which has been edited")
    assert stage.end(job)[0].stdout == "first\n"


def test_a_step_that_never_ends(stage):
    folder = stage.folder

    def hang(i):
        if i == 3 and hcrt.here().rank == 1:
            (folder / "hanging").touch()
            await_file(folder / "end")

    job = stage.loop("00*", each=hang)
    await_file(folder / "hanging")
    stays(stage, job, "a step did not end in . s, on rank (0, )?1")
    assert stage.end(job) == HOME


def test_a_job_that_ends_first(stage):
    job = stage.submit("00*", hcrt.iterate, lambda _, i, end=stage.folder / "end": await_file(end) or 7, 0, 1)
    stage.await_movable(job)
    moving = meanwhile(stage, job, "the job ended first")
    assert stage.end(job) == [7, 7]
    moving.result()


def test_ranks_that_are_far_apart_do_not_keep_another_job_waiting(stage):
    def drift():
        nap = 0.1 if hcrt.here().rank else 0.0001
        return hcrt.iterate(lambda _, i: time.sleep(nap), None, until=lambda _: False)

    job = stage.submit("00*", drift)
    stage.await_movable(job)
    stage.occupy("11*")
    assert len(stage.submit(4, hcrt.here).result(TIMEOUT).nodes) == 4
    assert stage.why_stayed(job) == []  # A handover needs no common step.


def test_a_job_is_killed_in_the_middle_of_a_move(stage):
    job = stage.loop("00*", before=stuck_on_arrival(stage.folder))
    with ThreadPoolExecutor(1) as pool:
        moving = pool.submit(stage.cube.migrate, job, "11*")
        await_file(stage.folder / "arrived")
        assert job.kill()
        assert "the job was cancelled" in str(moving.exception())
    assert stage.record(job)["state"] == "cancelled"
    assert successor_has_gone(stage)


def test_a_job_reaches_its_time_limit_in_the_middle_of_a_move(stage):
    job = stage.loop("000", before=stuck_on_arrival(stage.folder), timeout=3)
    stays(stage, job, "", to="001")
    assert isinstance(job.exception(TIMEOUT), hcrt.JobTimeout)
    assert successor_has_gone(stage)


def test_a_cut_link_is_gone_round_and_a_destination_that_is_cut_off_is_given_up(stage):
    job = stage.loop("000")
    try:
        ask(stage.cube, Fault(["000", "001"]))
        assert stage.cube.migrate(job, "001") == ["001"]
        [path] = stage.paths(job)
        assert (path[0], len(path), path[-1]) == ("000", 4, "001")
        for neighbour in ("010", "100"):
            ask(stage.cube, Fault(["000", neighbour]))
        stays(stage, job, "rank 0 could not send its state", to="000")
    finally:
        ask(stage.cube, Heal())
    assert stage.end(job) == ["001"]


def test_nodes_die_at_either_end_of_a_move_and_on_its_way(tmp_path):
    cube = hcrt.Cube(8, dir=tmp_path / "run")
    stage, pids = Stage(cube, tmp_path), {node["address"]: node["pid"] for node in cube.nodes()}
    stuck = stuck_on_arrival(tmp_path)
    try:
        job = stage.loop("000", before=lambda: hcrt.here().node in ("001", "100") and stuck())
        moving = meanwhile(stage, job, "node 001 went down", to="001")
        await_file(tmp_path / "arrived")
        os.kill(pids["001"], signal.SIGKILL)
        moving.result()
        with pytest.raises(hcrt.Refused, match="cannot move to 001"):
            cube.migrate(job, "001")

        cube.migrate(job, "011")
        assert stage.paths(job) == [["000", "010", "011"]]  # The default route leads through 001.
        assert stage.record(job)["attempts"] == 1

        (tmp_path / "arrived").unlink()
        moving = meanwhile(stage, job, "node 011 went down", to="100")
        await_file(tmp_path / "arrived")
        os.kill(pids["011"], signal.SIGKILL)
        moving.result()
        assert successor_has_gone(stage)
        stage.touch("end")
        assert (job.result(TIMEOUT), stage.record(job)["attempts"]) == ("000", 2)
    finally:
        cube.close()
