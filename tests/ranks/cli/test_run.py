"""`hcrt run` on real ranks."""

import csv
import io
import os
import pty
from contextlib import suppress

import pytest

from hcrt.store.results import results
from tests.helpers.program import BIN, Shell

MPIRUN = (BIN / "mpirun", "-n", "9")
SWEEP = """
[[job]]
name = "total-{ranks}"
function = "work:total"
sweep = { ranks = [1, 3, 4] }
ranks = "{ranks}"
kwargs = { x = 10 }

[[job]]
name = "solve-{case}"
sweep = "cases.csv"
cwd = "runs/{case}"
inputs = ["solve.py"]
templates = ["solve.in"]
stdin = "solve.in"
command = "python solve.py {case}"
after = ["total-{ranks}"]
"""
CASES = ["007", "é $(touch x) 'a'", "../up", "=1+1", "<script>\x1b[2J"]


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "my déjà work").mkdir()
    shell = Shell(tmp_path / "my déjà work")
    shell.write("jobs.toml", SWEEP)
    shell.write("cases.csv", "\ufeffcase;note\r\n" + "".join(f"{case};\r\n" for case in CASES))
    shell.write("solve.in", "case = {case}\n")
    shell.write("solve.py", "import sys; open('out', 'w').write(sys.argv[1] + '|' + input())")
    return shell


def check_sweep(shell, directory):
    assert results(directory) == {f"total-{ranks}": {"sum": 10 * ranks} for ranks in (1, 3, 4)}
    written = {out.read_text() for out in shell.path.glob("runs/*/out")}
    assert written == {f"{case}|case = {case}" for case in CASES}


def test_a_sweep_from_start_to_export_in_a_very_long_directory(shell):
    directory = shell.path.joinpath(*["long name " * 20] * 4)
    output = shell.hcrt("run", "jobs.toml", "-n", "4", "--dir", directory).stdout
    assert "job 3 (total-4) started on **" in output
    assert "8 done in" in output
    assert "\x1b" not in output
    check_sweep(shell, directory)
    rows = list(csv.DictReader(io.StringIO(shell.hcrt("export", env={"HCRT_DIR": str(directory)}).stdout)))
    assert [row["result.sum"] for row in rows[:3]] == ["10", "30", "40"]
    assert min(row["started"] for row in rows[3:]) >= max(row["ended"] for row in rows[:3])

    assert "Nothing is left" in shell.hcrt("run", "jobs.toml", "-n", "4", "--dir", directory).stdout
    shell.write("jobs.toml", SWEEP.replace("10", "11"))
    assert "Resuming" in shell.hcrt("run", "jobs.toml", "-n", "4", "--dir", directory).stdout
    assert results(directory)["total-4"] == {"sum": 44}


def test_under_mpirun(shell):
    output = shell.hcrt("run", "jobs.toml", before=MPIRUN).stdout
    assert output.count("launched 8 nodes") == 1
    (directory,) = (shell.path / "hcrt-runs").iterdir()
    check_sweep(shell, directory)


@pytest.mark.parametrize("before", [(), MPIRUN], ids=["alone", "mpirun"])
def test_a_bad_job_file_is_refused_once_before_anything_starts(shell, before):
    shell.write("jobs.toml", SWEEP.replace("kwargs", "kwarg"))
    stderr = shell.hcrt("run", "jobs.toml", before=before, code=2).stderr
    assert stderr == 'hcrt: jobs.toml: job "total-{ranks}": unknown key "kwarg"; did you mean "kwargs"?\n'
    assert not (shell.path / "hcrt-runs").exists()


def test_a_bad_option_under_mpirun_is_told_once(shell):
    assert shell.hcrt("run", "--bogus", before=MPIRUN, code=2).stderr.count("No such option") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n 2", "(ranks=4): ranks: "),
        ("-n 4 --walltime soon", "--walltime"),
        ("-n 4 --allocator best", "best"),
        ("-n 4 --topology tree-cube:2", "has 7 nodes"),
    ],
)
def test_bad_settings_leave_nothing_behind(shell, words, message):
    before = sorted(shell.path.iterdir())
    assert message in shell.hcrt("run", "jobs.toml", *words.split(), code=2).stderr
    assert sorted(shell.path.iterdir()) == before


def test_a_dry_run_lists_the_jobs_and_writes_nothing(shell):
    before = sorted(shell.path.iterdir())
    lines = shell.hcrt("run", "jobs.toml", "--dry-run").stdout.splitlines()
    assert lines[3] == "4  solve-007  (1 rank, in runs/007, after 1-3)  python solve.py 007"
    assert sorted(shell.path.iterdir()) == before


def test_failures_are_explained_and_can_be_run_again(shell):
    shell.write("solve.py", "import sys; print('last words'); sys.exit(7 if sys.argv[1] == '007' else 0)")
    shell.write("jobs.toml", SWEEP + '[[job]]\nname = "plot"\ncommand = "true"\nafter = "solve-*"')
    summary = shell.hcrt("run", "jobs.toml", "-n", "4", "--dir", "d", code=1).stdout
    assert "job 4 (solve-007) failed: " in summary
    assert "  | last words\n  All its output: hcrt logs 4 --dir d\n" in summary
    assert "7 done, 1 failed, 1 skipped" in summary

    shell.write("solve.py", "print(input())")
    shell.write("runs/007/solve.in", "edited in the case's folder")
    assert "9 done" in shell.hcrt("resume", "--failed", "--dir", "d").stdout
    assert "edited in the case's folder" in shell.hcrt("logs", "4", "--dir", "d").stdout
    assert [job["attempts"] for job in shell.json("jobs", "--dir", "d")] == [1, 1, 1, 2, 1, 1, 1, 1, 1]


def test_a_terminal_shows_the_running_jobs_and_a_bar(shell):
    shell.write("jobs.toml", '[[job]]\nname = "[red]steps"\nfunction = "work:count"\nranks = 1')
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with (
        shell.begin("run", "jobs.toml", "-n", "2", stdout=theirs, env=env) as process,
        open(ours, "rb", 0) as tty,
    ):
        os.close(theirs)
        screen = b""
        while b"  [red]steps" not in screen:
            screen += tty.read(4096)
        shell.write("go", "")
        with suppress(OSError):  # How a terminal tells that its other end has closed.
            while True:
                screen += tty.read(4096)
        assert process.wait() == 0
    assert b"0/1 ended" in screen
    assert b"1 done in" in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # The cursor is back.
