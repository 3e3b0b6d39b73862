"""Whatever steps do to files, going back to a checkpoint leaves the folder as it was then."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

from hcrt.wire import system
from hcrt.worker.reentry import Declined, audit, changes, descriptors, steps
from hcrt.worker.reentry.activity import FileActivity
from hcrt.worker.reentry.repeats import StandIns
from hcrt.worker.reentry.undo import UndoLog

NAMES = ["a", "b", "c", "d", "d/a", "d/b", "e", "e/a", "e/d", "e/d/a"]


def write(mode):
    def act(name, _):
        with open(name, mode) as file:
            file.write(os.urandom(3).hex())

    return act


ACTS = [
    *map(write, ["w", "w", "a", "a", "x", "r+", "w+", "a+"]),
    lambda name, _: Path(name).read_text(),
    lambda name, _: os.remove(name),
    lambda name, _: os.mkdir(name),
    lambda name, _: os.makedirs(name, exist_ok=True),
    lambda name, _: os.rmdir(name),
    lambda name, _: shutil.rmtree(name),
    lambda name, _: os.truncate(name, 2),
    lambda name, _: Path(name).touch(),
    lambda name, other: os.symlink(os.path.abspath(other), name),
    shutil.copyfile,
    os.replace,
    os.replace,
]


def tree():
    return {
        str(path): os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path().rglob("*")
    }


class Job:
    """One rank in its loop. The audit hook reports to the one that was made or chosen last."""

    def __init__(self, run, name="1"):
        self.log_path, self.copies = run / f"{name}.undo", run / name
        self.activity = FileActivity(UndoLog(self.log_path), self.copies, pytest.fail)
        self.activity.enter_loop([])
        self.activity.in_loop = True

    @contextlib.contextmanager
    def step(self):
        audit.listen(self.activity.notice)
        yield
        self.activity.end_step()
        audit.listen(None)

    def checkpoint(self, point):
        audit.listen(None)
        self.activity.steps.pass_point(point)
        self.activity.steps.add_checkpoint(point)

    def go_back(self, point, attempt=2):
        audit.listen(None)
        UndoLog(self.log_path).go_back(point, f"attempt {attempt}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "run"
    audit.listen(None)
    for fd in system.open_descriptors():  # These jobs never end, so nothing else closes their logs.
        if (descriptors.path_of(fd) or "").startswith(str(tmp_path.resolve())):
            os.close(fd)


def act_at_random(job, draws):
    for _ in range(draws.randrange(40)):
        with job.step(), contextlib.suppress(OSError):
            draws.choice(ACTS)(*draws.sample(NAMES, 2))
    assert job.activity.obstacle == ""


@pytest.mark.parametrize("seed", range(200))
def test_going_back_restores_the_folder_even_if_it_is_interrupted(run, monkeypatch, seed):
    draws, job, trees = random.Random(seed), Job(run), {}
    for point in (10, 20, 30):
        act_at_random(job, draws)
        job.checkpoint(point)
        trees[point] = tree()
    act_at_random(job, draws)
    point, revert = draws.choice([20, 30]), changes.revert

    def revert_and_die(*arguments):
        revert(*arguments)
        if draws.random() < 0.1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(changes, "revert", revert_and_die)
        job.go_back(point)
    job.go_back(point, attempt=3)
    assert tree() == trees[point]


@pytest.mark.parametrize("seed", range(200))
def test_all_that_repeated_code_does_is_undone(run, seed):
    draws, first = random.Random(seed), Job(run)
    act_at_random(first, draws)
    before, second = tree(), Job(run)
    log = second.activity._log
    second.activity.begin_repeats(StandIns(log, {}, set(), set(), os.getcwd()))
    try:
        act_at_random(second, draws)
    finally:
        second.activity.end_repeats()
    log.undo_repeats("the test")
    assert tree() == before


@pytest.mark.parametrize("before", [{"a": b"new"}, {"a": b"new", "b": b"old"}])
def test_a_renaming_that_two_ranks_set_out_to_do_is_taken_back_once(run, before):
    for name, content in before.items():
        Path(name).write_bytes(content)
    ranks = Job(run), Job(run)
    for rank in ranks:
        rank.checkpoint(10)
    for rank in ranks:
        rank.activity.renaming(os.path.abspath("a"), os.path.abspath("b"))
    os.rename("a", "b")
    ranks[0].go_back(10)
    assert tree() == before


def test_of_a_failing_step_only_the_signs_from_new_lines_stay(run):
    for name in ("armed", "task"):
        Path(name).write_text("1")
    job = Job(run)
    job.checkpoint(10)
    audit.listen(job.activity.notice)
    for step in range(2):
        if step:
            job.activity.end_step()
        Path(f"frame {step}").touch()
    Path("task").read_text()
    os.remove("task")
    os.remove("armed")
    Path("dump").write_text("why")
    job.go_back(10)
    assert tree() == {"task": b"1", "dump": b"why"}


def test_copies_are_kept_only_for_the_last_checkpoints(run):
    job = Job(run)
    for point in range(10, 100, 10):
        with job.step():
            Path("restart").write_text(str(point))
        job.checkpoint(point)
    assert sorted(copy.read_text() for copy in job.copies.iterdir()) == ["70", "80"]


@pytest.mark.parametrize("reads", [False, True])
def test_content_past_the_bound_matters_only_if_a_step_has_read_it(run, monkeypatch, reads):
    monkeypatch.setattr(steps, "_MOST_COPIED", 0)
    Path("large").write_text("old")
    job = Job(run)
    job.checkpoint(10)
    with job.step():
        Path("large").write_text(Path("large").read_text() + "er" if reads else "new")
    with pytest.raises(Declined, match="large, whose earlier content") if reads else contextlib.nullcontext():
        job.go_back(10)
    assert tree() == {"large": b"older" if reads else b"new"}


def test_what_another_job_has_written_stays(run):
    Path("best").write_text("0")
    first, second = Job(run), Job(run, "2")
    first.checkpoint(10)
    for job, name in ((first, "1"), (second, "2")):
        with job.step():
            os.makedirs("results", exist_ok=True)
            Path("results", name).touch()
            Path("latest").write_text(name)
    first.go_back(10)
    assert tree() == {"best": b"0", "latest": b"2", "results": False, "results/2": b""}

    first.checkpoint(20)
    for job in (first, second):
        with job.step():
            Path("best").write_text(str(int(Path("best").read_text()) + 1))
    with pytest.raises(Declined, match="best, which another job changes too"):
        first.go_back(20, attempt=3)
    assert Path("best").read_text() == "2"


def test_the_log_stays_locked_while_other_jobs_logs_are_read(run, monkeypatch):
    job, locks = Job(run), []
    job.checkpoint(10)
    with job.step():
        Path("new").touch()
    monkeypatch.setattr(changes, "revert", lambda *_: locks.append(Path("/proc/locks").read_text()))
    job.go_back(10)
    assert f":{job.log_path.stat().st_ino} " in locks[0]
