"""hcrt works as users install it: from a wheel, in a new environment, outside the checkout."""

import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT

JOBS = """
[[job]]
ranks = 2
command = "python -m mpi4py.bench helloworld"
"""


@pytest.mark.timeout(400)
def test_the_wheel_runs_a_job_and_writes_its_report(tmp_path):
    def run(*argv, **how):
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=300, **how)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(
        *pip,
        "--python",
        "env/bin/python",
        "install",
        "--no-compile",
        f"{next(tmp_path.glob('hcrt-*.whl'))}[mpich]",
    )
    (tmp_path / "jobs.toml").write_text(JOBS)
    bare = {"PATH": "/usr/bin:/bin"}

    run("env/bin/hcrt", "run", "jobs.toml", "-n", "2", env=bare)

    assert "process 1 of 2" in run("env/bin/hcrt", "logs", "1", env=bare)
    run("env/bin/hcrt", "report", "-o", "report.html", env=bare)
    assert "<canvas" in (tmp_path / "report.html").read_text()
