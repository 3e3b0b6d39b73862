"""Files through which a job means to outlast its own failure, and those that its modules write."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import hcrt
from hcrt.schedule.records import Checkpointed
from tests.helpers.cubes import by_value, until, world
from tests.helpers.moves import TIMEOUT, await_file, counting
from tests.helpers.program import Shell, finish

by_value(__name__)

SIGNS = {
    "made": lambda: not os.path.exists("tried") and Path("tried").write_text("once"),
    "touched": lambda: not os.path.exists("tried") and not open("tried", "a").close(),
    "removed": lambda: os.path.exists("armed") and not os.remove("armed"),
}


@pytest.mark.parametrize("fails_now", SIGNS.values(), ids=SIGNS)
def test_the_sign_that_a_failing_step_leaves_is_not_taken_back(stage, fails_now):
    def job():
        def step(last, i):
            if last is None and os.path.exists("saved"):
                last = i + 3
            if last == i + 1 and fails_now():
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.005)
            return True if last == i else last

        hcrt.iterate(step, None, until=lambda last: last is True)
        return hcrt.here().resumed

    stage.touch("armed")
    failing = stage.submit(1, job, cwd=stage.folder, retries=1, checkpoint_every=0.05)
    until(lambda: stage.events(failing, Checkpointed))
    stage.touch("saved")
    assert failing.result(TIMEOUT) is True


def test_a_job_that_goes_on_from_its_own_restart_file_keeps_its_lines(stage):
    def job():
        first = int(Path("restart").read_text()) if os.path.exists("restart") else 0
        with open("log", "a", buffering=1) as log:
            print("from", first, file=log)

            def step(_, i):
                if first + i == 3 and hcrt.here().attempt == 1:
                    os._exit(1)
                print(first + i, file=log)
                Path("restart").write_text(str(first + i + 1))

            hcrt.iterate(step, None, 5 - first)

    stage.submit(1, job, cwd=stage.folder, retries=1).result(TIMEOUT)
    assert (stage.folder / "log").read_text() == "from 0\n0\n1\n2\nfrom 3\n3\n4\n"


def test_a_heading_that_was_never_flushed_is_written_by_the_next_attempt(stage):
    def job():
        is_new = not os.path.exists("table")
        with open("table", "a") as table:
            print("heading\n" * is_new, end="", file=table)
            hcrt.iterate(
                lambda _, i: os._exit(1) if hcrt.here().attempt == 1 else print(i, file=table), None, 2
            )

    stage.submit(1, job, cwd=stage.folder, retries=1).result(TIMEOUT)
    assert (stage.folder / "table").read_text() == "heading\n0\n1\n"


MODULE = """
import logging, os, time
import hcrt

print("imported")
os.mkdir("out")
logging.basicConfig(filename="out/log", filemode="w", format="%(message)s", level=logging.INFO)

def step(_, i):
    logging.info(i)
    open("waiting", "w").close()
    time.sleep(0.005)
    return i + 1

def solve():
    return hcrt.iterate(step, 0, until=lambda _: os.path.exists("end"))

def main():
    return solve()
"""


def test_what_a_functions_module_writes_as_it_is_imported_survives_a_move(tmp_path):
    shell = Shell(tmp_path)
    shell.write("solver.py", MODULE)
    shell.write("jobs.toml", '[[job]]\nname = "it"\nfunction = "solver:main"\nstdout = "printed"\n')
    with shell.begin("run", "jobs.toml", "-n", "2", "--dir", "d") as process:
        await_file(tmp_path / "waiting")
        shell.hcrt("migrate", "it", "--dir", "d")
        (tmp_path / "end").touch()
        finish(process, 0)
    assert shell.read("out/log").split() == [str(i) for i in range(hcrt.results(tmp_path / "d")["it"])]
    assert shell.read("printed") == "imported\n"


def test_no_successor_touches_a_file_that_a_slower_rank_has_yet_to_save(stage):
    class Slow:
        def __getstate__(self):
            time.sleep(0.3 * hcrt.here().rank)
            return {}

    def job():
        if hcrt.here().rank == 0:
            Path("all").write_text("heading\n")
        world().Barrier()
        with open("all", "a") as out:
            hcrt.iterate(
                lambda state, _: time.sleep(0.005) or state,
                Slow(),
                until=lambda _: world().bcast(os.path.exists("end")),
            )
            print("end", file=out)

    moved = stage.submit(2, job, cwd=stage.folder)
    stage.await_movable(moved)
    stage.cube.migrate(moved)
    stage.end(moved)
    assert (stage.folder / "all").read_text() == "heading\nend\nend\n"


def test_no_rank_changes_a_file_before_all_have_checked_theirs(stage):
    def job():
        if hcrt.here().rank == 0:
            Path("settings").write_text("fixed")
        world().Barrier()

        def step(_, i):
            Path("settings").read_text()
            if world().bcast(os.path.exists("die")) and hcrt.here().attempt == 1:
                os._exit(1)
            time.sleep(0.005)

        with open(f"sparse-{hcrt.here().rank}", "w+b") as sparse:
            sparse.truncate(hcrt.here().rank * (300 << 20))  # It takes rank 1 a while to check.
            hcrt.iterate(step, None, until=lambda _: hcrt.here().attempt > 1)
        return hcrt.here().resumed

    resumed = stage.submit(2, job, cwd=stage.folder, retries=1, checkpoint_every=0.05)
    until(lambda: any(saved.step for saved in stage.events(resumed, Checkpointed)))
    stage.touch("die")
    assert resumed.rank_results(TIMEOUT) == [True, True]


def test_ranks_that_race_to_rename_a_file_before_the_loop_do_not_lose_it(stage):
    def step(_, i):
        time.sleep(0.005) if i else Path("table").write_text("new")

    def job():
        # Both ranks meet here, so rank 1 opens no file while rank 0 has the undo log locked and waits.
        backup = world().allgather(f"table.{time.time_ns()}")[0]
        is_due = [True]

        def overtaken(event, arguments):  # This hook runs between hcrt's and the renaming.
            if is_due and event == "os.rename" and arguments[0] == "table":
                is_due.clear()
                world().Barrier()
                time.sleep(0.1)

        sys.addaudithook(overtaken) if world().rank == 0 else world().Barrier()
        with suppress(FileNotFoundError):
            os.rename("table", backup)
        world().Barrier()
        Path("table").write_text("heading")
        hcrt.iterate(step, None, until=lambda _: world().bcast(os.path.exists("end")))

    (stage.folder / "table").write_text("old")
    moved = stage.submit(2, job, cwd=stage.folder)
    stage.await_movable(moved)
    stage.cube.migrate(moved)
    stage.end(moved)
    assert [path.read_text() for path in sorted(stage.folder.glob("table*"))] == ["new", "old"]


def test_ranks_that_update_one_file_before_the_loop_all_find_it(stage):
    names = [f"table-{number}" for number in range(200)]

    def job():
        for name in names:
            world().Barrier()
            with open(name, "r+") as file:
                assert file.read() == name
        counting(".")

    for name in names:
        (stage.folder / name).write_text(name)
    moved = stage.submit(2, job, cwd=stage.folder)
    stage.await_movable(moved)
    for _ in range(3):
        stage.cube.migrate(moved)
    stage.end(moved)
    assert [(stage.folder / name).read_text() for name in names] == names
