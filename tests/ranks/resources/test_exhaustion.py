"""A cube in a small cgroup of its own, which stands for a machine."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.helpers.program import BIN

LIMIT = 500 << 20
TASKS = pytest.mark.parametrize(
    "task",
    ['function = "hog:take"', "command = \"python -c 'import hog; hog.take()'\""],
    ids=["function", "command"],
)


@pytest.fixture
def run_in_cgroup(tmp_path):
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    _, version_1, own = next((line for line in lines if line[1] == "memory"), lines[-1])
    group = Path("/sys/fs/cgroup", version_1, own.lstrip("/"), f"hcrt-test-{os.getpid()}")

    def run(jobs):
        (tmp_path / "jobs.toml").write_text(jobs)
        script = 'echo $$ >"$0/cgroup.procs" && exec "$1" run jobs.toml -n 4 --dir run'
        subprocess.run(["sh", "-c", script, group, BIN / "hcrt"], cwd=tmp_path, check=False)
        return json.loads(
            subprocess.check_output([BIN / "hcrt", "jobs", "--json", "--dir", tmp_path / "run"])
        )

    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(LIMIT))
        for name, swap in (("memory.memsw.limit_in_bytes", LIMIT), ("memory.swap.max", 0)):
            if (group / name).exists():
                (group / name).write_text(str(swap))
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"no cgroup with a limit on memory can be made: {error}")
    yield run
    group.rmdir()


@TASKS
def test_jobs_that_declare_three_times_the_memory_all_finish(run_in_cgroup, tmp_path, task):
    (tmp_path / "hog.py").write_text(
        "import time\ndef take():\n    held = b'x' * (110 << 20)\n    time.sleep(0.2)"
    )
    jobs = run_in_cgroup(f'[[job]]\n{task}\nmemory = "150M"\nsweep.case = {list(range(10))}')
    assert [(job["state"], job["attempts"]) for job in jobs] == [("done", 1)] * 10


@TASKS
def test_when_memory_runs_out_a_job_dies_for_that_reason_and_the_run_goes_on(run_in_cgroup, tmp_path, task):
    (tmp_path / "hog.py").write_text("def take():\n    held = b'x' * (600 << 20)")
    killed, later, shot = run_in_cgroup(f"""
        [[job]]
        name = "hog"
        {task}
        [[job]]
        command = "true"
        after_any = ["hog"]
        [[job]]
        command = ["sh", "-c", "sleep 0.2; kill -9 $$"]
        after_any = ["hog"]
    """)
    assert "ran out of memory" in killed["reason"]
    assert later["state"] == "done"
    assert "SIGKILL" in shot["reason"]
