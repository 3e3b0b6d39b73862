import gzip
import json

import pytest
from click.testing import CliRunner

from hcrt.cli.verbs import cli

REST = "-1 1 1 1 -1 -1 -1 -1 -1"
LOG = f"""\
; Computer: made up, in Göteborg
; MaxJobs: 2

 1  0    -1 10.5  2 -1 -1 -1 -1 {REST}
 2  4.5  -1  6   -1 -1 -1  2 60 {REST}
 3  5    -1  0    1 -1 -1 -1 -1 {REST}
 4  5    -1 -1    1 -1 -1 -1 -1 {REST}
 5  6    -1  9   64 -1 -1 -1 -1 {REST}
"""


def run(tmp_path, data, *words, name="log.swf"):
    (tmp_path / name).write_bytes(data)
    return CliRunner().invoke(cli, ["simulate", str(tmp_path / name), *words])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("log.swf", LOG.encode()),
        ("log.swf.gz", gzip.compress(LOG.encode())),
        ("windows.txt", LOG.replace("\n", "\r\n").encode("utf-8-sig")),
        ("latin.swf", LOG.replace(" ", "\t").encode("latin-1")),
    ],
)
def test_a_log_gives_the_same_figures_however_it_was_saved(tmp_path, name, data):
    assert json.loads(run(tmp_path, data, "-n", "2", "--json", name=name).stdout) == {
        "jobs": 2,
        "left_out": 1,
        "unknown": 2,
        "utilisation": 1.0,
        "mean_wait": 3.0,
        "makespan": 16.5,
        "whole_share": 1.0,
        "migrations": 0,
        "modules_moved": 0,
        "move_cost": 1.0,
    }


def test_the_table_says_what_was_left_out_and_what_a_move_costs(tmp_path):
    output = run(tmp_path, LOG.encode(), "--topology", "tree-cube:2", "--move-cost", "2.5").stdout
    assert "1 that do not fit, 2 without a size or a time" in output
    assert "at 2.5 s for each between machines" in output


def test_the_journal_of_a_simulation_reads_like_any_other(tmp_path):
    folder = ["--dir", str(tmp_path / "run")]
    assert run(tmp_path, LOG.encode(), "-n", "2", *folder).exit_code == 0
    jobs = json.loads(CliRunner().invoke(cli, ["jobs", "--json", *folder]).stdout)
    assert [(job["name"], job["state"], job["started"]) for job in jobs] == [
        ("1", "done", 0),
        ("2", "done", 10.5),
    ]
    assert "already holds a run" in run(tmp_path, LOG.encode(), "-n", "2", *folder).stderr


@pytest.mark.parametrize(
    ("name", "data", "words", "message"),
    [
        ("log.swf", b"; nothing\n", "-n 2", "no job with a run time"),
        ("log.swf", LOG.encode()[:-12], "-n 2", "line 8: a job has 18 fields"),
        ("log.swf", LOG.replace("10.5", "10,5").encode(), "-n 2", "line 4: field 4 (run time) is '10,5'"),
        ("log.swf", LOG.replace("10.5", "nan").encode(), "-n 2", "field 4"),
        ("log.swf", LOG.replace(" 64 ", " 1.5 ").encode(), "-n 2", "no whole number"),
        ("log.swf", b"1" * 100_000, "-n 2", "line 1"),
        ("log.swf", gzip.compress(LOG.encode(), mtime=0), "-n 2", "NAME.gz"),
        ("log.gz", gzip.compress(LOG.encode())[:-20], "-n 2", "not a whole gzip file"),
        ("log.swf", LOG.encode(), "", "needs a size"),
        ("log.swf", LOG.encode(), "-n 1", "no job of the log can run"),
        ("log.swf", LOG.encode(), "-n 1000000", "too many"),
        ("log.swf", LOG.encode(), "-n 2 --allocator best", "unknown allocator"),
        ("log.swf", LOG.encode(), "-n 2 --arrival-scale nan", "nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(tmp_path, name, data, words, message):
    result = run(tmp_path, data, *words.split(), name=name)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_size_defaults_to_the_logs_maxprocs(tmp_path):
    stated = run(tmp_path, b"; MaxProcs: 2\n" + LOG.encode(), "--json").stdout
    assert stated == run(tmp_path, LOG.encode(), "-n", "2", "--json").stdout
    assert stated != run(tmp_path, b"; MaxProcs: 2\n" + LOG.encode(), "-n", "64", "--json").stdout
