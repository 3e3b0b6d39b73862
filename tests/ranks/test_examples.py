"""Every example runs as examples/README.md says. Each checks its own answer."""

import math
import shutil
import subprocess
import sys

import pytest

import hcrt
from tests.helpers.paths import ROOT
from tests.helpers.program import ENV, Shell

EXAMPLES = ROOT / "examples"
PROGRAMS = sorted([*EXAMPLES.glob("*.py"), *EXAMPLES.glob("papers/*.py")])
FOLDERS = sorted(path.parent for path in EXAMPLES.glob("*/jobs.toml"))
RESULTS = {
    "mixed_jobs": {"primes": {"primes": 9592}},
    "sweep": {
        "summary": pytest.approx(
            {
                f"00{case}": math.exp(-0.04 * math.pi**2 * alpha)
                for case, alpha in enumerate([0.1, 0.5, 0.1, 0.5, 0.25, 0.25], 1)
            },
            rel=1e-3,
        )
    },
}


def name(path):
    return str(path.relative_to(EXAMPLES))


@pytest.mark.parametrize("program", PROGRAMS, ids=name)
def test_program_finds_its_answer_right(program, tmp_path):
    done = subprocess.run(
        [sys.executable, program], cwd=tmp_path, env=ENV, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout


@pytest.mark.parametrize("folder", FOLDERS, ids=name)
def test_job_file_runs_to_its_end(folder, tmp_path):
    if any(folder.glob("*.c")) and not shutil.which("gcc"):
        pytest.skip("needs a C compiler")
    shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("build", "runs"))
    shell = Shell(tmp_path)
    shell.hcrt("run", f"{folder.name}/jobs.toml", "-n", "4", "--dir", "run")
    assert set(shell.states("--dir", "run").values()) == {"done"}
    assert hcrt.results(tmp_path / "run") == RESULTS[folder.name]


def test_the_readme_names_every_example():
    readme = (EXAMPLES / "README.md").read_text()
    assert [name(path) for path in PROGRAMS + FOLDERS if path.stem not in readme] == []
