"""What an edit of a job file makes a run do, with the jobs' ends written into its journal by hand."""

import os
import re
import time
from contextlib import closing

import pytest

from hcrt.cli.revising import IdleRun
from hcrt.client.jobfile import JobFile
from hcrt.client.revision import Revision
from hcrt.errors import Refused
from hcrt.schedule.records import Checkpointed, Ended, Started
from hcrt.store.journal import Journal, load
from hcrt.store.rundir import RunDirectory

JOBS = """
[[job]]
name = "mesh"
function = "meshing:build"
kwargs = { cells = 1 }

[[job]]
name = "heat"
sweep = "cases.csv"
command = "python heat.py {alpha}"
cwd = "runs/{case}"
templates = "heat.in"
inputs = "data"
outputs = "out"
after = "mesh"

[[job]]
name = "plot"
command = "sh -c 'cd . && sh plot.sh > plot.py'"
after_any = "heat"
"""
FILES = {
    "jobs.toml": JOBS,
    "cases.csv": "case,alpha,beta,note\na,1,5,x\nb,2,6,y\n",
    "meshing.py": "def build(cells):\n    from grids import fine\n",
    "grids/__init__.py": "",
    "grids/fine.py": "from . import base",
    "grids/base.py": "SIZE = 1",
    "grids/unused.py": "SIZE = 1",
    "heat.py": "import physics",
    "physics.py": "K = 1",
    "heat.in": "beta = {beta}",
    "data/table": "1",
    "plot.sh": "true",
}
HEATS = ["heat-1", "heat-2", "plot"]


class Study:
    def __init__(self, folder):
        self.folder = folder
        for name, text in FILES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        job_file, now = JobFile(folder / "jobs.toml"), time.time()
        job_file.stage(job_file.jobs, now)
        self.rundir = RunDirectory.create(folder / "d", job_file.records(now))

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def append(self, *records):
        with closing(Journal(self.rundir)) as journal:
            journal.append(records)

    def finish(self, **states):
        for job in load(self.rundir).jobs.values():
            if job.ended is None:
                self.append(Started(time.time(), job.id, (0,)))
                self.append(Ended(time.time(), job.id, states.get(job.name, "done")))
                for name in job.options.outputs:
                    (self.folder / job.options.cwd / name).touch()

    def revision(self):
        return Revision(JobFile(self.folder / "jobs.toml"), load(self.rundir))

    def revise(self):
        """Follow the file, and return why each job runs, by name."""
        revision = self.revision()
        IdleRun(self.rundir).revise(revision)
        assert not self.revision().is_edit
        return {revision.jobs[id].options.name: reason for id, reason in revision.reasons.items()}


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.mark.parametrize(
    ("edit", "names", "reason"),
    [
        (
            ("jobs.toml", "cells = 1", "cells = 1.0"),
            ["mesh", *HEATS],
            "its function or its arguments changed",
        ),
        (("grids/base.py", "1", "2"), ["mesh", *HEATS], "grids/base.py changed"),
        (("physics.py", "1", "2"), HEATS, "physics.py changed"),
        (("heat.in", "beta =", "b ="), HEATS, "heat.in changed"),
        (("data/table", "1", "2"), HEATS, "data changed"),
        (("plot.sh", "true", "false"), ["plot"], "plot.sh changed"),
        (("jobs.toml", 'after = "mesh"', 'after = "mesh"\nranks = 2'), HEATS, "its ranks changed"),
        (("jobs.toml", "after_any", 'env = { A = "1" }\nafter_any'), ["plot"], "its environment changed"),
        (("cases.csv", "b,2", "b,3"), ["heat-2", "plot"], "its command changed"),
        (("cases.csv", "2,6", "2,7"), ["heat-2", "plot"], "heat.in changed"),
        (("cases.csv", "note\n", "note\nc,3,7,z\n"), ["heat-1", "plot"], "it is new"),
        (("cases.csv", "a,1,5,x\n", ""), ["plot"], "the jobs that it waits for have changed"),
    ],
)
def test_an_edit_runs_what_it_changes_and_what_depends_on_that(study, edit, names, reason):
    study.finish()
    study.edit(*edit)
    reasons = study.revise()
    assert sorted(reasons) == sorted(names)
    assert reasons[names[0]] == reason
    assert sorted(job.name for job in load(study.rundir).jobs.values() if job.ended is None) == sorted(names)


@pytest.mark.parametrize(
    "edit",
    [
        (
            "jobs.toml",
            '[[job]]\nname = "mesh"',
            '[defaults]\ntimeout = 9\nmemory = "1G"\n[[job]]\nname = "mesh"',
        ),
        ("jobs.toml", "after_any", "priority = 1\nafter_any"),
        ("jobs.toml", "\n", "  # A remark\r\n"),
        ("jobs.toml", '"heat"', '"solve-{case}"'),
        ("cases.csv", "a,1,5,x\nb,2,6,y", "b,2,6,y\na,1,5,x"),
        ("cases.csv", "\n", ",more\n"),
        ("cases.csv", "case,alpha", "Case,ALPHA"),
        ("cases.csv", ",y", ",a better note"),
        ("grids/unused.py", "1", "2"),
    ],
)
def test_an_edit_that_changes_no_result_runs_nothing(study, edit):
    study.finish()
    (study.folder / "plot.py").write_text("made by the job")
    study.edit(*edit)
    assert study.revise() == {}
    assert [job.state for job in load(study.rundir).jobs.values() if not job.removed] == ["done"] * 4


def test_a_case_is_known_by_its_folder_when_its_values_and_its_place_change(study):
    study.finish()
    study.edit("cases.csv", "a,1,5,x\nb,2", "c,0,0,z\na,1,5,x\nb,9")
    assert study.revise() | {"plot": ""} == {
        "heat-1": "it is new",
        "heat-3": "its command changed",
        "plot": "",
    }


def test_a_lost_output_is_made_again_and_a_stale_one_is_deleted(study):
    study.finish()
    (study.folder / "runs/a/out").unlink()
    assert study.revise()["heat-1"] == "its output out is missing"
    assert (study.folder / "runs/b/out").exists()
    study.edit("cases.csv", "2,6", "2,7")
    study.revise()
    assert not (study.folder / "runs/b/out").exists()
    assert (study.folder / "runs/b/heat.in").read_text() == "beta = 7"


def test_a_removed_case_keeps_its_record_and_its_result_when_it_returns(study):
    study.finish()
    study.edit("cases.csv", "b,2,6,y\n", "")
    study.revise()
    study.finish()
    run_state = load(study.rundir)
    assert (run_state.jobs[3].state, run_state.counts) == ("done", {"done": 3})
    assert run_state.reason(run_state.jobs[3]) == "removed from the job file"
    study.edit("cases.csv", "x\n", "x\nb,2,6,y\n")
    assert list(study.revise()) == ["plot"]


def test_a_case_that_returns_runs_again_if_its_prerequisite_has(study):
    study.finish()
    study.edit("cases.csv", "b,2,6,y\n", "")
    study.edit("jobs.toml", "cells = 1", "cells = 2")
    study.revise()
    study.finish()
    study.edit("cases.csv", "x\n", "x\nb,2,6,y\n")
    assert sorted(study.revise()) == ["heat-2", "plot"]


def test_a_new_limit_gives_a_failed_job_another_try_from_its_checkpoint(study):
    study.append(Checkpointed(1.0, 1, 13))
    study.finish(mesh="timeout")
    assert study.revise() == {}
    study.edit("jobs.toml", "kwargs", "timeout = 99\nkwargs")
    assert study.revise()["mesh"] == "it had failed, and its timeout changed"
    assert load(study.rundir).jobs[1].checkpoint == 13
    study.edit("jobs.toml", "cells = 1", "cells = 2")
    study.revise()
    assert load(study.rundir).jobs[1].checkpoint is None


def test_a_revision_that_is_cut_short_anywhere_is_finished_by_the_next(study):
    study.finish()
    before = study.rundir.journal.read_bytes()
    study.edit("cases.csv", "a,1,5,x\n", "c,3,7,z\n")
    study.edit("heat.in", "beta =", "b =")
    study.revise()
    lines = study.rundir.journal.read_bytes()[len(before) :].splitlines(keepends=True)

    def standing():
        return [(job.name, job.state, bool(job.removed)) for job in load(study.rundir).jobs.values()]

    whole = standing()
    for count in range(len(lines)):
        study.rundir.journal.write_bytes(before + b"".join(lines[:count]))
        study.revise()
        assert standing() == whole


def test_a_job_file_in_another_folder_is_refused(study, tmp_path):
    (tmp_path / "other").mkdir()
    with pytest.raises(Refused, match="a run of other jobs"):
        Revision(JobFile(Study(tmp_path / "other").folder / "jobs.toml"), load(study.rundir))


@pytest.mark.parametrize(
    ("edit", "names"),
    [
        (("heat.in", "beta", "beta"), []),
        (("cases.csv", "2,6", "2,7"), ["heat-2", "plot"]),
        (("physics.py", "1", "2"), HEATS),
    ],
)
def test_a_run_of_format_1_is_compared_by_its_copies_and_by_dates(study, edit, names):
    study.finish()
    journal = re.sub(r',"files":\{.*?\}', "", study.rundir.journal.read_text())
    study.rundir.journal.write_text(journal.replace('"format":2', '"format":1'))
    study.edit(*edit)
    os.utime(study.folder / edit[0], (time.time() + 1,) * 2)
    assert sorted(study.revise()) == names
    assert all(job.files for job in load(study.rundir).jobs.values())
