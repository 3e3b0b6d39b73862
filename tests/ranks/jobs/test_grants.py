"""Jobs of mixed sizes side by side, and what each finds around it."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

import hcrt
from tests.helpers.cubes import by_value, record, running
from tests.helpers.jobs import await_file, occupied, total, world

by_value(__name__)


def is_subcube(nodes):
    free_bits = sum(len(set(column)) == 2 for column in zip(*nodes, strict=True))
    return len(set(nodes)) == 2**free_bits


def test_jobs_of_mixed_sizes_overlap_on_disjoint_subcubes(cube, tmp_path):
    def meet():
        (tmp_path / hcrt.here().node).touch()
        for node in range(8):
            await_file(tmp_path / f"{node:03b}")
        return hcrt.here().nodes, total()

    jobs = {cube.options(ranks=ranks).submit(meet): ranks for ranks in (4, 2, 1, 1)}

    for job, ranks in jobs.items():
        nodes, size = job.result()
        assert size == len(nodes) == ranks
        assert is_subcube(nodes)
    assert len({node for job in jobs for node in job.result()[0]}) == 8


@pytest.mark.parametrize("ranks", [3, 6])
def test_a_job_gets_exactly_its_ranks(cube, tmp_path, ranks):
    job = cube.options(ranks=ranks).submit(lambda: await_file(tmp_path / "go", (world().rank, total())))
    running(cube, job)
    assert [node["state"] for node in cube.nodes()].count("busy") == ranks
    (tmp_path / "go").touch()
    assert job.rank_results() == [(rank, ranks) for rank in range(ranks)]


def test_six_nodes_run_a_job_of_six_ranks():
    with hcrt.Cube(6) as six:
        assert six.options(ranks=6).submit(total).rank_results() == [6] * 6


@pytest.mark.parametrize(("ranks", "message"), [(0, "at least 1"), (9, "9 nodes")])
def test_impossible_sizes_are_refused_at_once(cube, ranks, message):
    with pytest.raises(hcrt.Refused, match=message):
        cube.options(ranks=ranks)


def test_here_agrees_with_mpi_the_environment_and_the_journal(cube):
    def look():
        return hcrt.here(), world().rank, [os.environ[f"HCRT_{key}"] for key in ("JOB", "RANK", "SIZE")]

    for _ in range(2):
        job = cube.options(ranks=2, on="1*1", name="looker").submit(look)
        for rank, (here, mpi_rank, env) in enumerate(job.rank_results()):
            assert here == (job.id, rank, 2, here.nodes[rank], here.nodes, 1, False)
            assert (mpi_rank, env) == (rank, [str(job.id), str(rank), "2"])
        found = record(cube, job)
        assert (found["name"], found["nodes"]) == ("looker", list(here.nodes))
        assert sorted(here.nodes) == ["101", "111"]
    assert hcrt.here()[:3] == (None, 0, 1)


def test_crews_are_reused_unless_a_job_asks_for_a_fresh_one(cube):
    warm, fresh = cube.options(on="000"), cube.options(on="000", fresh=True)
    first, *fresh_pids, last = [each.submit(os.getpid).result() for each in (warm, fresh, fresh, warm)]
    assert first == last
    assert len({first, *fresh_pids}) == 3


def test_a_warm_worker_starts_each_job_in_the_submitters_surroundings(cube):
    def look_and_meddle():
        found = os.getpid(), os.getcwd(), dict(os.environ, HCRT_JOB="")
        os.chdir("/")
        os.environ.update(LEFT="behind", PATH="")
        del os.environ["HCRT_SIZE"]
        return found

    first, second = [cube.options(on="000").submit(look_and_meddle).result() for _ in range(2)]
    assert first == second
    assert first[1] == os.getcwd()


def test_a_job_has_the_folder_and_environment_of_the_moment_it_was_submitted(cube, tmp_path):
    def look():
        return Path.cwd(), os.getenv("MOMENT"), os.getenv("OPTION")

    with occupied(cube, tmp_path / "go"):
        before = cube.submit(look)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setenv("MOMENT", "later")
            during = cube.submit(look)
            chosen = cube.options(cwd="a b/c", env={"OPTION": 1}).submit(look)
    assert before.result() == (Path.cwd(), None, None)
    assert during.result() == (tmp_path, "later", None)
    assert chosen.result() == (tmp_path / "a b/c", "later", "1")


def test_only_rank_0_reads_stdin(cube, tmp_path):
    (tmp_path / "deck").write_text("cards")
    two = cube.options(ranks=2, cwd=tmp_path, stdin="deck")
    assert [done.stdout for done in two.run("cat").rank_results()] == ["cards", ""]
    assert two.submit(lambda: __import__("sys").stdin.read()).rank_results() == ["cards", ""]
    with pytest.raises(hcrt.JobFailed, match="missing: No such file"):
        two.options(stdin="missing").submit(int).result()


def test_every_rank_and_job_draws_its_own_random_numbers(cube):
    draw = "import random, numpy; print(random.random(), numpy.random.random())"
    two = cube.options(ranks=2)
    numbers = []
    for _ in range(2):
        numbers += map(float, two.run(["python", "-c", draw]).result().stdout.split())
        for pair in two.submit(lambda: (random.random(), np.random.random())).rank_results():
            numbers += pair
    assert len(set(numbers)) == 16


def test_a_seed_that_one_job_sets_does_not_reach_the_next(cube):
    def draw_and_seed():
        drawn = random.random(), np.random.random()
        random.seed(1)
        np.random.seed(1)
        return drawn

    one = cube.options(on="000")
    assert len({number for _ in range(4) for number in one.submit(draw_and_seed).result()}) == 8


@pytest.mark.parametrize(
    ("options", "threads"),
    [({}, "1"), ({"env": {"OMP_NUM_THREADS": 2}}, "2"), ({"threads": 2}, "2")],
)
def test_blas_has_one_thread_unless_the_user_says_otherwise(cube, options, threads):
    def look():
        np.ones((200, 200)) @ np.ones((200, 200))
        names = [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL")]
        return (
            {os.environ[name] for name in names},
            len(os.listdir("/proc/self/task")),
            os.sched_getaffinity(0),
        )

    settings, started, cores = cube.options(**options).submit(look).result()
    assert settings == {threads}
    assert started == min(int(threads), len(cores))
    assert cube.options(**options).run("printenv OMP_NUM_THREADS").result().stdout == f"{threads}\n"


def test_the_submitters_own_thread_setting_wins(cube):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "3")
        assert cube.submit(os.getenv, "OPENBLAS_NUM_THREADS").result() == "3"


@pytest.mark.parametrize("command", ["mpiexec -n 2 true", "/usr/bin/srun true", "mpirun.mpich true"])
def test_a_command_that_is_a_launcher_is_refused_with_the_cure(cube, command):
    with pytest.raises(hcrt.Refused, match="name only the program, and set `ranks`"):
        cube.run(command)


def test_higher_priorities_start_first(cube, tmp_path):
    with occupied(cube, tmp_path / "go"):
        jobs = {priority: cube.options(on="000", priority=priority).submit(int) for priority in (0, 5, -1, 2)}
    assert [job.result() for job in jobs.values()] == [0] * 4
    assert sorted(jobs, key=lambda priority: record(cube, jobs[priority])["started"]) == [5, 2, 0, -1]
