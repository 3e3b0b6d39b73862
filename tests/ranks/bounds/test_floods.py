"""Much output, or a run directory that stands still, costs no memory and harms no other job."""

import os
import pickle
import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest

import hcrt
from hcrt.store import logs
from hcrt.store.rundir import RunDirectory
from tests.helpers.cubes import by_value, running, until
from tests.helpers.faults import host_of, small_disk
from tests.helpers.jobs import await_file

by_value(__name__)

LINE = b"x" * 99 + b"\n"


def flood(megabytes, then=int):
    for _ in range(megabytes):
        os.write(1, LINE * 10_000)
    return then()


def run_script(script, folder, **env):
    argv = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(argv, cwd=folder, env=os.environ | env, check=True, stdout=subprocess.DEVNULL)


def test_the_client_stays_small_and_results_outlast_the_run_directory(tmp_path):
    script = """
        import os, shutil, hcrt

        def shout():
            for _ in range(60):
                os.write(1, b"123456789\\n" * 100_000)
            raise SystemExit(3)

        with hcrt.Cube(2, dir="run") as cube:
            failed = cube.submit(shout)
            jobs = [cube.run(f"head -c {size} /dev/zero") for size in [50_000_000, *[4_000_000] * 30]]
        shutil.rmtree("run")
        peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
        assert peak < 110_000, peak
        assert [len(job.result().stdout) for job in jobs] == [50_000_000, *[4_000_000] * 30]
        assert failed.exception().stdout == "123456789\\n" * 6_000_000
    """
    run_script(script, tmp_path)


def test_output_that_is_read_on_demand_can_be_pickled_and_shown(cube):
    done = cube.run(["echo", "hello"]).result()
    assert vars(pickle.loads(pickle.dumps(done))) == vars(
        subprocess.run(done.args, capture_output=True, text=True)
    )
    assert (
        repr(done) == "CompletedProcess(args=['echo', 'hello'], returncode=0, stdout='hello\\n', stderr='')"
    )
    error = pickle.loads(pickle.dumps(cube.run(["sh", "-c", "echo why >&2; exit 4"]).exception()))
    assert (error.returncode, error.stdout, error.stderr) == (4, "", "why\n")


def test_echoed_output_does_not_fill_a_small_temporary_folder(tmp_path):
    script = """
        import hcrt

        with hcrt.Cube(2) as cube:
            cube.submit(print, "x" * 5_000_000).result()
            jobs = [job for _ in range(30) if (job := cube.run(["seq", "5000"])).result()]
            failed = cube.submit(exec, "print('last'); exit(1)")
        assert {job.result().stdout[-5:] for job in jobs} == {"5000\\n"}
        assert failed.exception().stdout == "last\\n"
    """
    with small_disk(tmp_path / "disk"):
        run_script(script, tmp_path, TMPDIR=str(tmp_path / "disk"))


def test_a_runaway_job_fails_and_leaves_room_for_the_others(tmp_path):
    with small_disk(tmp_path / "disk", "16m"), hcrt.Cube(2, dir=tmp_path / "disk/run") as cube:
        neighbour = cube.submit(lambda: flood(1, lambda: await_file(tmp_path / "go", "fine")))
        try:
            with pytest.raises(hcrt.JobFailed, match=r"its output passed .* half of the room on the disk"):
                cube.run(["yes"]).result()
            assert shutil.disk_usage(cube.dir).free > 4 << 20
            with pytest.raises(hcrt.JobFailed, match="its output passed"):
                cube.submit(flood, 5).result()  # It may return before it can be stopped.
        finally:
            (tmp_path / "go").touch()
        assert neighbour.result() == "fine"


def test_jobs_go_on_while_the_run_directory_stands_still(tmp_path):
    with hcrt.Cube(2, dir=tmp_path / "run") as cube:
        chatty = cube.submit(lambda: await_file(tmp_path / "go") or flood(100))
        other = cube.submit(await_file, tmp_path / "stalled")
        later = [cube.options(after=other).submit((tmp_path / f"mark{n}").touch) for n in range(20)]
        running(cube, chatty)
        host = psutil.Process(host_of(cube).pid)
        before = host.memory_info().rss
        (log := RunDirectory(cube.dir).log(chatty.id)).parent.mkdir()
        os.mkfifo(log)  # Opening it blocks, as on a server that does not answer.
        (tmp_path / "go").touch()
        until(lambda: host.memory_info().rss > before + (6 << 20))
        (tmp_path / "stalled").touch()
        until(lambda: len(list(tmp_path.glob("mark*"))) == 20)
        assert not other.done(), "nothing is announced before it is in the journal"
        assert host.memory_info().rss < before + (50 << 20)
        with log.open("rb") as pipe:
            log.unlink()
            head = pipe.read()
        assert [job.result() for job in (chatty, *later)] == [0] + [None] * 20
        assert b"".join(run.text for run in logs.runs(head + log.read_bytes())) == LINE * 1_000_000
