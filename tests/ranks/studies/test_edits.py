"""Job files that are edited between runs, and during them."""

import json
import random
import shutil
import signal
from collections import Counter
from contextlib import ExitStack

import pytest

from hcrt.store.journal import load
from hcrt.store.results import results
from hcrt.store.rundir import RunDirectory
from tests.helpers.program import Shell, all_ended, family, finish, signal_all, until

RUN = ("run", "jobs.toml", "-n", "2", "--dir", "d")
MODEL = """
import os, time
from pathlib import Path

def note(name):
    if log := os.getenv("RAN"):
        with open(log, "a") as file:
            print(name, file=file)

def mesh(cells):
    note("mesh")
    Path("mesh.txt").write_text(str(cells))
    return cells

def total(cases):
    note("total")
    return {case: Path(f"runs/{case}/out").read_text() for case in cases}
"""
JOBS = """
[defaults]
timeout = {timeout}

[[job]]
name = "mesh"
function = "model:mesh"
kwargs = {{ cells = {cells} }}
outputs = "mesh.txt"

[[job]]
name = "solve"
sweep = "cases.csv"
cwd = "runs/{{case}}"
templates = "in"
command = "sh solve.sh {{case}}"
inputs = "solve.sh"
outputs = "out"
after = "mesh"

[[job]]
name = "total"
function = "model:total"
kwargs = {{ cases = {cases} }}
after = "solve"
"""


def write_study(shell, study):
    shell.write("model.py", MODEL)
    shell.write("jobs.toml", JOBS.format(**study, cases=json.dumps(sorted(study["rows"]))))
    shell.write("cases.csv", "case,x\n" + "".join(f"{case},{x}\n" for case, x in study["rows"].items()))
    shell.write("in", f"x = {{x}} * {study['factor']}\n")
    shell.write(
        "solve.sh", f'echo $1 >> "${{RAN:-/dev/null}}"; cat in ../../mesh.txt > out # {study["script"]}'
    )


def edit(shell, study, draws, step):
    """Make one edit, and return the jobs that it must run."""
    rows = study["rows"]
    case = draws.choice(list(rows))
    match draws.choice(["add", "remove", "value", "shuffle", "factor", "script", "cells", "timeout", "lose"]):
        case "add":
            study["rows"] = {f"new{step}": step} | rows
            return {f"new{step}", "total"}
        case "remove" if len(rows) > 2:
            del rows[case]
            return {"total"}
        case "value":
            rows[case] += 1
            return {case, "total"}
        case "shuffle":
            study["rows"] = dict(draws.sample(list(rows.items()), len(rows)))
        case "lose":
            shutil.rmtree(shell.path / "runs" / case)
            return {case, "total"}
        case "factor" | "script" | "cells" | "timeout" as key:
            study[key] += 1
            return set() if key == "timeout" else {*rows, "total", *["mesh"] * (key == "cells")}
    return set()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_edits_and_interruptions_end_as_one_clean_run_and_repeat_nothing(tmp_path, seed):
    (tmp_path / "edited").mkdir()
    (tmp_path / "clean").mkdir()
    shell, clean, draws = Shell(tmp_path / "edited"), Shell(tmp_path / "clean"), random.Random(seed)
    study = {"rows": {"a": 1, "b": 2, "c": 3}, "factor": 1, "script": 1, "cells": 1, "timeout": 100}
    log, rundir = tmp_path / "ran", RunDirectory(shell.path / "d")
    due = {"mesh", "total", *study["rows"]}
    for step in range(8):
        due |= edit(shell, study, draws, step) if step else set()
        due &= {"mesh", "total", *study["rows"]}
        write_study(shell, study)
        log.write_text("")
        if due and 0 < step < 7 and draws.random() < 0.4:
            with shell.begin(*RUN, env={"RAN": str(log)}) as process:
                until(log.read_text)
                processes = family(process)
                signal_all([process, *processes], signal.SIGKILL)
            assert all_ended(processes)
            until(lambda: not rundir.is_active())
            assert set(log.read_text().split()) <= due
            unfinished = [job for job in load(rundir).jobs.values() if job.ended is None]
            due = {job.parameters["case"] if job.parameters else job.name for job in unfinished}
        else:
            shell.hcrt(*RUN, env={"RAN": str(log)})
            assert Counter(log.read_text().split()) == Counter(due)
            due = set()
    write_study(clean, study)
    clean.hcrt(*RUN)
    assert results(shell.path / "d") == results(clean.path / "d")
    for path in clean.path.glob("runs/*/*"):
        assert (shell.path / path.relative_to(clean.path)).read_bytes() == path.read_bytes()

    def rows(shell):
        return {row["name"]: (row["parameters"], row["result"]) for row in shell.json("export", "--dir", "d")}

    assert rows(shell) == rows(clean)


def waiter(name, word):
    script = f"echo {name}-{word} >> began; until test -e go; do sleep 0.02; done; echo {word} > {name}"
    return f'[[job]]\nname = "{name}"\ncommand = ["sh", "-c", "{script}"]\n'


def test_a_live_run_follows_an_edit_and_leaves_other_jobs_running(tmp_path):
    shell, run = Shell(tmp_path), ("run", "jobs.toml", "-n", "3", "--dir", "d")
    shell.write("began", "")
    shell.write("jobs.toml", waiter("kept", 1) + waiter("changed", 1) + waiter("removed", 1))
    with shell.begin(*run) as first:
        until(lambda: len(shell.read("began").split()) == 3)
        shell.write("jobs.toml", waiter("added", 1) + waiter("kept", 1) + waiter("changed", 2))
        with shell.begin(*run) as second:
            until(lambda: len(shell.read("began").split()) == 5)
            shell.write("go", "")
            assert "To run: changed: its command changed" in finish(second, 0).stdout
        assert "3 done in" in finish(first, 0).stdout
    assert sorted(shell.read("began").split()) == ["added-1", "changed-1", "changed-2", "kept-1", "removed-1"]
    assert (shell.read("changed"), (tmp_path / "removed").exists()) == ("2\n", False)
    assert shell.states("--dir", "d")["removed"] == "cancelled"


def test_live_edits_amid_batches_of_short_jobs_leave_no_stale_result(tmp_path):
    shell = Shell(tmp_path)
    shell.write("slow.py", "import time\ndef f(n, k):\n    time.sleep(0.002)\n    return n * k")

    def write(k):
        sweep = f'function = "slow:f"\nsweep.n = {list(range(300 + k))}\nkwargs.n = "{{n}}"\nkwargs.k = {k}'
        shell.write("jobs.toml", f'{waiter("gate", 1)}[[job]]\nname = "f-{{n}}"\n{sweep}')

    def has_begun(k):
        return (job := load(rundir).jobs[3]).task.kwargs["k"] == k and job.state == "done"

    rundir = RunDirectory(tmp_path / "d")
    with ExitStack() as stack:
        runs = []
        for k in (1, 3, 2):
            write(k)
            runs.append(stack.enter_context(shell.begin(*RUN)))
            until(lambda k=k: rundir.exists() and has_begun(k))
        shell.write("go", "")
        assert all("303 done" in finish(run, 0).stdout for run in runs)
    assert results(rundir.path) == {f"f-{n}": 2 * n for n in range(302)}


def test_resume_and_a_new_run_point_to_run_with_dir(tmp_path):
    shell = Shell(tmp_path)
    shell.write("jobs.toml", '[[job]]\nname = "a"\ncommand = "false"\ncwd = "case"')
    shell.hcrt(*RUN, code=1)
    shell.write("jobs.toml", shell.read("jobs.toml").replace("false", "true"))
    hint = "hcrt run jobs.toml --dir d\n"
    assert shell.hcrt("resume", "--dir", "d", code=1).stderr.endswith(f"To follow the file: {hint}")
    assert shell.hcrt("run", "jobs.toml", "--dry-run").stderr.endswith(hint)
    journal = shell.read("d/journal.jsonl")
    assert "true  # its command changed" in shell.hcrt(*RUN, "--dry-run").stdout
    assert shell.read("d/journal.jsonl") == journal


def test_max_failures_stops_starting_jobs_and_the_rest_can_be_resumed(tmp_path):
    shell = Shell(tmp_path)
    sweep = '[[job]]\nname = "t"\ncommand = "test -e mended"\nsweep = { n = [1, 2, 3, 4, 5] }\n'
    shell.write(
        "jobs.toml", sweep + '[[job]]\nname = "z"\nfunction = "work:mark"\nkwargs.name = "z"\nafter_any = "t"'
    )
    output = shell.hcrt("run", "jobs.toml", "-n", "1", "--dir", "d", "--max-failures", "2", code=1).stdout
    assert "4 queued, 2 failed" in output
    shell.write("mended", "")
    assert "4 done, 2 failed" in shell.hcrt("resume", "--dir", "d", code=1).stdout
    assert "6 done" in shell.hcrt("resume", "--failed", "--dir", "d").stdout
    assert shell.read("marks") == "z\nz\n"
