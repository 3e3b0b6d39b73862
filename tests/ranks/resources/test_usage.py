"""What jobs are measured to use, and the limit on their memory."""

import csv
import io
import mmap
import os
import subprocess
import sys
import time

import pytest

import hcrt
from tests.helpers.cubes import by_value, ranks_of, record, until, world
from tests.helpers.program import BIN

by_value(__name__)

MIB = 1 << 20
PYTHON = 70 * MIB  # More than a worker with numpy holds by itself.
HOG = "import time; held = b'x' * ({} << 20); time.sleep({})"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def cube(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HCRT_MEMORY", "1G")
        cube = hcrt.Cube(4, dir=directory)
    yield cube
    cube.close()


def usage(cube, job):
    job.exception()
    found = record(cube, job)
    return found["cpu_seconds"], found["peak_memory"]


def work(mebibytes, cpu_seconds=0.05, path=None):
    until_cpu = time.process_time() + cpu_seconds
    held = b"x" * (mebibytes << 20)
    while time.process_time() < until_cpu:
        pass
    while path and not path.exists():
        time.sleep(0.01)
    del held
    return os.getpid()


def test_each_job_of_a_warm_crew_has_its_own_figures(cube):
    one = cube.options(on="00")
    large, small, idle = one.submit(work, 200, 0.5), one.submit(work, 20), one.submit(time.sleep, 0.1)
    assert large.result() == small.result()
    cpu, peak = usage(cube, large)
    assert cpu >= 0.5 and 200 * MIB < peak < 200 * MIB + PYTHON
    cpu, peak = usage(cube, small)
    assert 0.05 <= cpu < 0.3 and 20 * MIB < peak < 20 * MIB + PYTHON
    assert usage(cube, idle)[0] < 0.05


def test_cpu_time_is_that_of_all_ranks_and_memory_that_of_the_largest(cube):
    job = cube.options(ranks=2).submit(lambda: work(100 * world().rank, 0.3))
    cpu, peak = usage(cube, job)
    assert cpu >= 0.6 and 100 * MIB < peak < 100 * MIB + PYTHON


@pytest.mark.parametrize("kind", ["command", "script", "function"])
def test_children_count_together_even_as_orphans(cube, tmp_path, kind):
    child = tmp_path / "child.py"
    child.write_text(
        "import os, time\nheld = b'x' * (80 << 20)\nwhile time.process_time() < 0.3: pass\n"
        "while not os.path.exists('go'): time.sleep(0.01)"
    )
    line = f"({sys.executable} {child} &); {sys.executable} {child}"
    here = cube.options(cwd=tmp_path)
    if kind == "function":
        job = here.submit(os.system, line)
    else:
        job = here.run(
            ["sh", "-c", line] if kind == "command" else ["python", "-c", f"import os; os.system({line!r})"]
        )
    until(lambda: (found := record(cube, job))["cpu_seconds"] and found["cpu_seconds"] > 0.55)
    until(lambda: record(cube, job)["peak_memory"] > 160 * MIB)
    (tmp_path / "go").touch()
    cpu, peak = usage(cube, job)
    assert cpu > 0.55 and peak < 180 * MIB + PYTHON


def test_a_small_program_is_not_charged_with_the_memory_of_the_agent(cube):
    assert usage(cube, cube.run(["sleep", "0.3"]))[1] < 5 * MIB


def test_jobs_that_fail_or_run_out_of_time_are_measured_too(cube, tmp_path):
    failed = cube.submit(lambda: work(60) / 0)
    late = cube.options(timeout=1.5).submit(work, 60, path=tmp_path / "never")
    crashed = cube.run(["python", "-c", HOG.format(60, 0) + "; import os; os.abort()"])
    for job in (failed, late, crashed):
        assert 60 * MIB < usage(cube, job)[1] < 60 * MIB + PYTHON


def test_the_figures_are_listed_and_exported(cube, directory):
    job = cube.options(name="sized").submit(work, 100)
    cpu, peak = usage(cube, job)

    def printed(verb):
        return subprocess.check_output([BIN / "hcrt", verb, "--name", "sized", "--dir", directory], text=True)

    (row,) = csv.DictReader(io.StringIO(printed("export")))
    assert (float(row["cpu_seconds"]), int(row["peak_memory"])) == (cpu, peak)
    assert f" {round(peak / MIB)}M" in printed("jobs")


def test_a_job_waits_for_memory_and_smaller_ones_pass(cube, tmp_path):
    first, second = (cube.options(memory="600M").submit(work, 1, path=tmp_path / "go") for _ in range(2))
    until(first.running)
    assert cube.options(memory="300M").submit(pow, 2, 3).result() == 8
    assert record(cube, second)["reason"] == "waiting its turn for 1 node and 600 MiB of memory"
    (tmp_path / "go").touch()
    assert first.result() and second.result()
    with pytest.raises(hcrt.Refused, match=r"600 MiB of memory for each of 2 ranks, but .* have 1 GiB"):
        cube.options(memory="600M", ranks=2)


@pytest.mark.parametrize("kind", ["children", "script", "function"])
def test_a_job_that_takes_more_than_its_limit_fails_with_both_figures(cube, tmp_path, kind):
    limited = cube.options(memory="120M")
    if kind == "function":
        assert limited.submit(work, 10).result()
        job = limited.submit(work, 200, path=tmp_path / "never")
    elif kind == "script":
        job = limited.run(["python", "-c", HOG.format(200, 60)])
    else:
        job = limited.run(["sh", "-c", f'for i in 1 2 3; do python -c "{HOG.format(60, 60)}" & done; wait'])
    with pytest.raises(hcrt.JobFailed, match=r"rank 0 took \d+ MiB of memory, over its limit of 120 MiB"):
        job.result()
    assert usage(cube, job)[1] > 120 * MIB
    assert limited.submit(work, 10).result()


def test_shared_pages_and_mapped_files_do_not_count_against_a_limit(cube, tmp_path):
    def share():
        with open(tmp_path / "data", "w+b") as file:
            file.truncate(300 * MIB)
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        held = b"x" * (100 * MIB) + mapped[:: mmap.PAGESIZE][:0]
        for _ in range(3):
            if not os.fork():
                time.sleep(0.5)
                os._exit(0)
        for _ in range(100):
            subprocess.run(["true"], check=True)
        for _ in range(3):
            os.wait()
        return len(held)

    job = cube.options(memory="180M").submit(share)
    assert job.result() == 100 * MIB


def test_a_large_result_does_not_count_twice(cube):
    def make():
        import numpy

        return numpy.ones(200 * MIB, "u1")

    assert cube.options(memory="280M").submit(make).result().size == 200 * MIB


def test_what_one_job_leaves_does_not_fail_the_next(cube):
    def leak():
        vars(sys).setdefault("leaked", []).append(b"x" * (100 * MIB))
        time.sleep(0.1)

    limited = cube.options(memory="180M", on="11")
    assert [job.result() for job in [limited.submit(leak) for _ in range(3)]] == [None] * 3


def test_workers_are_killed_for_memory_before_the_processes_of_hcrt(cube):
    def score(pid="self"):
        with open(f"/proc/{pid}/oom_score_adj") as file:
            return int(file.read())

    assert cube.run(["cat", "/proc/self/oom_score_adj"]).result().stdout == "1000\n"
    assert cube.submit(score).result() == 1000
    assert {score(ranks_of(cube)[0].pid), *(score(node["pid"]) for node in cube.nodes())} == {score()}
