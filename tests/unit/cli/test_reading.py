"""The verbs that need only a run directory, on journals made here."""

import csv
import io
import json
import os
import subprocess
import sys
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

from hcrt.cli.progress import Progress
from hcrt.cli.verbs import cli
from hcrt.schedule.records import (
    FORMAT,
    Command,
    Created,
    Ended,
    Function,
    Launched,
    Options,
    Site,
    Started,
    Stopped,
    Submitted,
)
from hcrt.store.journal import Journal
from hcrt.store.logs import frame
from hcrt.store.rundir import RunDirectory
from tests.helpers.program import Shell, finish

HOSTILE = "=1+1 <script>'\"$(x) ../\x1b[2J\x9b\u202e\r\n"
CRASH = b'  File "/lib/hcrt/worker/main.py", line 14 in work\n' * 9 + b"Extension modules: numpy\n"
BEGINNING = [Created(1.0, FORMAT), Launched(1.0, "hypercube", "auto", "fcfs", [Site(0, "m"), Site(1, "m")])]


def hcrt(*words, code=0):
    result = CliRunner(env={"HCRT_DIR": None}).invoke(cli, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def queued(path, *names):
    jobs = [Submitted(1.0, n, Command(("true",)), Options(name=name)) for n, name in enumerate(names, 1)]
    return RunDirectory.create(path, BEGINNING + jobs)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rundir():
    rundir = RunDirectory.create(
        "hcrt-runs/a",
        [
            *BEGINNING,
            Submitted(1.0, 1, Function("m:f"), Options(2, "good"), parameters={"ranks": 2, "x": "-1.5"}),
            Submitted(1.0, 2, Command(("x",)), Options(1, HOSTILE), parameters={"x": "@SUM(A1)"}),
            Started(2.0, 1, (0, 1)),
            Ended(3.5, 1, "done", result={"sum": 4, "note": "-2+3"}),
            Started(4.0, 2, (1,)),
            Ended(5.0, 2, "failed", HOSTILE, 3),
            Stopped(6.0, "done"),
        ],
    )
    rundir.log(1).parent.mkdir()
    rundir.log(1).write_bytes(frame(0, "o", b"caf\xe9 \x1b[2J\n") + frame(1, "e", b"10%\r100%"))
    printed = frame(0, "o", b"early\n=pe") + frame(1, "o", b"noise\n" * 20000) + frame(0, "o", b"ak\xff\n \n")
    rundir.log(2).write_bytes(printed + frame(0, "e", b"last \x1b[31mwords\n" + CRASH))
    return rundir


@pytest.mark.parametrize("verb", cli.list_commands(None))
def test_every_verb_has_an_example(verb):
    assert f"hcrt {verb}" in hcrt(verb, "--help").stdout.split("\n", 1)[1]
    assert f"  {verb} " in hcrt("--help").stdout


@pytest.mark.parametrize("words", [["--help"], ["jobs", "--help"], ["submit", "--help"]])
def test_the_quick_verbs_import_nothing_heavy(words):
    argv = [sys.executable, "-X", "importtime", "-m", "hcrt", *words]
    lines = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "rich", "networkx", "mpi4py", "cloudpickle", "concurrent.futures"})


def test_shell_completion(tmp_path):
    env = {"_HCRT_COMPLETE": "bash_complete", "COMP_WORDS": "hcrt jobs --state fa", "COMP_CWORD": "3"}
    assert Shell(tmp_path).hcrt(env=env).stdout == "plain,failed\n"


def test_jobs_are_listed_and_filtered(rundir):
    assert hcrt("jobs").stdout.splitlines()[1].split() == ["1", "good", "done", "*", "2", "1.5s", "-", "-"]
    assert [job["name"] for job in json.loads(hcrt("jobs", "--json").stdout)] == ["good", HOSTILE]
    assert [job["id"] for job in json.loads(hcrt("jobs", "--json", "--state", "failed").stdout)] == [2]
    assert [job["id"] for job in json.loads(hcrt("jobs", "--json", "--name", "g*").stdout)] == [1]
    assert [node["state"] for node in json.loads(hcrt("nodes", "--json").stdout)] == ["free", "free"]


def test_a_long_list_is_cut_down_to_what_matters():
    rundir = queued("hcrt-runs/a", *map(str, range(5000)))
    with closing(Journal(rundir)) as journal:
        journal.append([Started(2.0, 4000, (0,)), Ended(2.0, 3000, "failed", "broke")])
        lines = hcrt("jobs").stdout.splitlines()
    assert len(lines) < 60
    assert [line.split()[0] for line in lines[-4:-2]] == ["3000", "4000"]
    assert "1 running, 4,998 queued, 1 failed" in lines[-2]
    assert len(hcrt("jobs", "--all").stdout.splitlines()) == 5001


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("jobs", 0),
        ("jobs --json", 0),
        ("export", 0),
        ("logs 1", 0),
        ("wait", 1),
        ("top", 0),
        ("logs \x1b[2J", 2),
    ],
)
def test_users_text_never_drives_the_terminal(rundir, words, code):
    output = hcrt(*words.split(), code=code).output_bytes.decode()
    assert output.replace("\n", "").isprintable()


def test_logs(rundir):
    assert hcrt("logs", "good").stdout == "[0] caf\\xe9 \\x1b[2J\n[1] 10%\n[1] 100%\n"
    assert hcrt("logs", "1", "--rank", "1", "-f").stdout == "10%\n100%\n"
    raw = hcrt("logs", "1", "--raw")
    assert (raw.stdout_bytes, raw.stderr_bytes) == (b"caf\xe9 \x1b[2J\n", b"10%\r100%")
    assert "no rank 2" in hcrt("logs", "1", "--rank", "2", code=2).stderr


def test_export_has_parameters_and_results_and_no_formulas(rundir):
    good, bad = csv.DictReader(io.StringIO(hcrt("export").stdout))
    assert (good["sweep.ranks"], good["x"], good["seconds"], good["nodes"]) == ("2", "-1.5", "1.5", "0 1")
    assert (good["result.sum"], good["result.note"]) == ("4", "'-2+3")
    assert (bad["name"][:5], bad["x"], bad["exit_code"]) == ("'=1+1", "'@SUM(A1)", "3")
    assert (good["output"], bad["output"]) == ("", "'=peak\\xff")
    hcrt("export", "-o", "out.json", "--state", "done")
    with open("out.json") as file:
        (record,) = json.load(file)
    assert (record["parameters"]["ranks"], record["result"]["note"]) == (2, "-2+3")


def test_wait_on_a_run_that_is_not_live_answers_from_the_journal(rundir):
    hcrt("wait", "good")
    summary = hcrt("wait", code=1).stdout
    assert "last \\x1b[31mwords" in summary
    assert "main.py" not in summary
    assert "hcrt logs 2 --dir hcrt-runs/a" in summary
    queued("left off", "x")
    assert "hcrt resume --dir 'left off'" in hcrt("wait", "--dir", "left off", code=3).stdout
    assert "stopped before job 1" in hcrt("logs", "-f", "x", "--dir", "left off", code=3).stderr


def test_the_time_left_allows_for_the_larger_jobs_that_remain(monkeypatch):
    jobs = [Submitted(1.0, n, Command(("true",)), Options(ranks)) for n, ranks in enumerate((1, 2, 2), 1)]
    rundir = RunDirectory.create("run", [*BEGINNING, *jobs, Started(2.0, 1, (0,))])
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    progress = Progress(rundir)
    progress.update()
    with closing(Journal(rundir)) as journal:
        journal.append([Ended(12.0, 1, "done")])
    monkeypatch.setattr(time, "monotonic", lambda: 10.0)
    progress.update()
    assert progress.status() == "1/3 ended, 6.0 jobs/min, 40.0s left"


def test_the_newest_run_is_taken_unless_several_are_live():
    assert "no run under hcrt-runs/" in hcrt("jobs", code=2).stderr
    old, new = queued("hcrt-runs/z", "older"), queued("hcrt-runs/a", "newer")
    os.utime(old.journal, (1, 1))
    assert "newer" in hcrt("jobs").stdout
    assert "not live" in hcrt("submit", "true", code=2).stderr
    with closing(Journal(old)), closing(Journal(new)):
        assert "--dir hcrt-runs/z" in hcrt("jobs", code=2).stderr
        assert "older" in hcrt("jobs", "--dir", "hcrt-runs/z").stdout
    assert "holds no run" in hcrt("jobs", "--dir", ".", code=2).stderr


def test_a_name_that_several_jobs_have_is_not_guessed_at():
    queued("hcrt-runs/a", "twin", "twin")
    assert "names 2 jobs" in hcrt("logs", "twin", code=2).stderr


def test_a_closed_pipe_is_quiet(rundir, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with Shell(tmp_path).begin("jobs", stdout=writing) as process:
        os.close(writing)
        assert finish(process, 141).stderr == ""
