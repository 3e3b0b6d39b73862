import os
from pathlib import Path

import pytest

from hcrt.client.jobfile import JobFile
from hcrt.errors import Refused
from hcrt.schedule.records import Context, Function

NOW = 1_700_000_000.5
ECHO = '[[job]]\nname = "a"\ncommand = "echo"\n'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "meshing.py").write_text("def build(**kwargs): ...\nraise SystemExit('imported')\n")
    (tmp_path / "heat.py").write_text("")
    (tmp_path / "heat.in").write_bytes(b"alpha = {alpha} \xb5m\r\n{other} ${alpha} {{alpha}}\r\n")

    def read(text, table=None):
        (tmp_path / "jobs.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        if table is not None:
            (tmp_path / "cases.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        return JobFile(tmp_path / "jobs.toml")

    return read


EXAMPLE = """
[defaults]
timeout = "10m"
env = { A = "1", B = "1" }

[[job]]
name = "mesh"
function = "meshing:build"
kwargs = { cells = 1024 }

[[job]]
name = "heat-{alpha}-{ranks}"
sweep = { alpha = [0.1, 0.2], ranks = [2, 4] }
ranks = "{ranks}"
cwd = "runs/{alpha}-{ranks}"
inputs = ["heat.py"]
templates = ["heat.in"]
stdin = "heat.in"
env = { B = "{alpha}" }
command = "cat heat.py --alpha {alpha}"
after = ["mesh"]
"""


def test_the_example_becomes_records(read, tmp_path):
    _, context, mesh, *heats = read(EXAMPLE).records(NOW)
    assert context == Context(NOW, mesh.context, str(tmp_path), (str(tmp_path),), None)
    assert (mesh.id, mesh.task, mesh.options.timeout) == (1, Function("meshing:build", {"cells": 1024}), 600)
    assert [job.options.name for job in heats] == ["heat-0.1-2", "heat-0.1-4", "heat-0.2-2", "heat-0.2-4"]
    last = heats[-1]
    assert (last.id, last.parameters) == (5, {"alpha": 0.2, "ranks": 4})
    assert last.task.argv == ("cat", "heat.py", "--alpha", "0.2")
    options = last.options
    assert (options.ranks, options.after, options.env) == (4, ((1, 1),), (("A", "1"), ("B", "0.2")))
    assert (options.cwd, options.stdin) == (str(tmp_path / "runs/0.2-4"), "heat.in")
    assert not (tmp_path / "runs").exists()


def stage(job_file):
    job_file.stage(job_file.jobs, NOW)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[job]\n", "not valid TOML.*line 1"),
        (b'[[job]]\nname = "caf\xe9"', "line 2 .*not UTF-8"),
        ("", "describes no job"),
        ('[job]\ncommand = "echo"', "double brackets"),
        ('[[jobs]]\ncommand = "echo"', 'did you mean "job"'),
        ("[defaults]\ntimout = 1\n" + ECHO, r'\[defaults\]: unknown key "timout"'),
        (ECHO + "rank = 2", 'job "a": unknown key "rank"; did you mean "ranks"'),
        (ECHO + "ranks = 0", 'job "a": ranks: must be at least 1'),
        (ECHO + 'function = "meshing:build"', 'job "a": .*not both'),
        (ECHO + "kwargs = {}", 'job "a": kwargs: '),
        (ECHO + ECHO, 'job "a": name: an earlier job'),
        ('[[job]]\ncommand = ""', "job 1: command: it is empty"),
        ('[[job]]\ncommand = "echo \'x"', "job 1: command: cannot split"),
        ('[[job]]\ncommand = "no-such-program"', 'job 1: command: no program "no-such-program"'),
        ('[[job]]\ncommand = "mpiexec -n 2 true"', "job 1: command: .*ranks"),
        ('[[job]]\ncommand = "./absent"', "job 1: command: ./absent does not exist"),
        ('[[job]]\ncommand = "./heat.py"', "job 1: command: .*chmod"),
        ('[[job]]\ncommand = "python3 absent.py"', "job 1: command: absent.py does not exist"),
        ('[[job]]\nfunction = "meshing.build"', "job 1: function: .*module:name"),
        ('[[job]]\nfunction = "absent:build"', 'job 1: function: no module "absent"'),
        ('[[job]]\nfunction = "meshing:biuld"', 'job 1: function: .*defines no "biuld"'),
        ('[[job]]\nfunction = "meshing:build"\nkwargs = { x = nan }', "job 1: kwargs: nan"),
        (ECHO + 'stdin = "absent"', 'job "a": stdin: absent does not exist'),
        (ECHO + 'inputs = ["absent"]', 'job "a": inputs: .*absent is missing'),
        (ECHO + 'inputs = ["."]\ncwd = "x"', 'job "a": inputs: .*holds the job\'s cwd'),
        (ECHO + 'templates = ["heat.in"]', 'job "a": templates: .*would overwrite it'),
        (ECHO + 'templates = ["heat.in"]\ncwd = "x"\nsweep = { alpha = [1, 2] }', "two different files"),
        (ECHO + 'after = ["b"]', 'job "a": after: no job is called "b"'),
        (ECHO + 'after = "a"', 'job "a": after: .*cycle: a -> a'),
        (ECHO + 'after = "b"\n[[job]]\nname = "b"\ncommand = "echo"\nafter = "a"', "cycle: a -> b -> a"),
        (ECHO + "sweep = { x = 1 }", 'job "a": sweep: x must be a list'),
        (ECHO + 'sweep = "absent.csv"', 'job "a": sweep: cannot read'),
        (ECHO + 'sweep = { alpha = [1] }\ncwd = "{alhpa}"', 'cwd: {alhpa} is no key.*did you mean "alpha"'),
        (ECHO + 'sweep = { x = [1] }\ncwd = "{x:03}"', "cwd: {x:03} is no key"),
        (ECHO + 'sweep = { x = [""] }\ncwd = "{x}/out"', "cwd: an empty value"),
        (ECHO + 'sweep = { x = [1, "two"] }\nranks = "{x}"', r'job "a" \(x=two\): ranks: expected a whole'),
    ],
)
def test_a_refusal_names_the_file_the_job_and_the_key(read, text, message):
    with pytest.raises(Refused, match=f"jobs.toml: .*{message}"):
        read(text)


def test_a_sweep_past_the_limit_is_refused_before_it_is_expanded(read):
    lists = ", ".join(f"{key} = {list(range(1000))}" for key in "abcd")
    with pytest.raises(Refused, match="1,000,000,000,000 jobs; the limit is 1,000,000"):
        read(ECHO + f"sweep = {{ {lists} }}")


@pytest.mark.parametrize("value", ["a b", "$(touch x)", "'\"", "{x}", "{0}", "../up", "\x1b[2J", "*", ""])
def test_a_value_stays_one_word_of_text(read, tmp_path, value):
    table = 'the value,n\n"' + value.replace('"', '""') + '",1'
    text = '[[job]]\nsweep = "cases.csv"\ncommand = "echo {the value} -{the value}"\ncwd = "runs/{the value}"'
    (job,) = read(text, table).jobs
    assert job.task.argv == ("echo", value, f"-{value}")
    assert Path(job.cwd).resolve().is_relative_to(tmp_path / "runs")


def test_braces(read):
    words = ["{{x}}", "${x}", "{{{x}}}", "{}", "{print $1}", '{"a": {"b": {x}}}']
    text = f"[[job]]\ncommand = {['echo', *words]}\nlauncher = 'env {{ranks}} {{machines}}'\n"
    assert read(text).jobs[0].task.argv[1:] == tuple(words)
    (job,) = read(text + "sweep = { x = [7] }").jobs
    assert job.task.argv[1:] == ("{x}", "${x}", "{7}", "{}", "{print $1}", '{"a": {"b": 7}}')
    assert job.options.launcher == ("env", "{ranks}", "{machines}")


def test_jobs_that_would_share_a_name_are_numbered(read):
    jobs = read(ECHO + 'sweep = { x = [1, 2] }\n[[job]]\ncommand = "true"\n[[job]]\ncommand = "true"').jobs
    assert [job.options.name for job in jobs] == ["a-1", "a-2", "true-1", "true-2"]


def test_after_names_a_job_a_case_a_sweep_or_a_pattern(read):
    text = """
    [defaults]
    command = "echo"
    [[job]]
    name = "last"
    after = ["post-*", "pre-1"]
    [[job]]
    name = "pre-{x}"
    sweep = { x = [1, 2] }
    [[job]]
    name = "post-{x}"
    sweep = { x = [1, 2] }
    after = "pre-{x}"
    [[job]]
    name = "all"
    sweep = { y = [1] }
    after = "pre-{x}"
    """
    jobs = read(text).jobs
    names = [job.options.name for job in jobs]
    awaited = {job.options.name: {n for a, b in job.options.after for n in names[a - 1 : b]} for job in jobs}
    assert awaited == {
        "pre-1": set(),
        "pre-2": set(),
        "post-1": {"pre-1"},
        "post-2": {"pre-2"},
        "last": {"post-1", "post-2", "pre-1"},
        "all": {"pre-1", "pre-2"},
    }
    assert all(last < number for number, job in enumerate(jobs, 1) for _, last in job.options.after)


def test_a_long_chain_written_backwards(read):
    table = "n,before\n" + "".join(f"{n},{f's{n - 1}' if n else ''}\n" for n in reversed(range(5000)))
    jobs = read(
        '[[job]]\nname = "s{n}"\ncommand = "echo"\nsweep = "cases.csv"\nafter = "{before}"', table
    ).jobs
    assert [job.options.after for job in jobs] == [(), *(((n, n),) for n in range(1, 5000))]


def test_files_are_found_beside_the_job_file_or_left_to_an_earlier_job(read, tmp_path):
    (tmp_path / "heat.py").chmod(0o755)
    text = '[[job]]\ncwd = "x"\nafter = "a"\nstdin = "heat.in"\ncommand = "./heat.py"\n'
    _, beside, later = read(ECHO + text + text.replace("heat", "made")).jobs
    assert (beside.task.argv, beside.options.stdin) == (
        (str(tmp_path / "heat.py"),),
        str(tmp_path / "heat.in"),
    )
    assert (later.task.argv, later.options.stdin) == (("./made.py",), "made.in")


TABLE_JOB = """
[[job]]
function = "meshing:build"
sweep = "cases.csv"
ranks = "{ranks}"
kwargs = { id = "{id}", rate = ["{rate}"], place = "{lieu né}", label = "r{rate}" }
"""
TABLE = 'id,rate,lieu né,ranks\n007,0.50,"Nîmes, Gard",2\n12,1e-3,Köln,4\n'


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        "\n" + TABLE.replace("\n", ",,\n,,,,,\n\n"),
        "id;rate;lieu né;ranks\n007;0.50;Nîmes, Gard;2\n12;1e-3;Köln;4.0",
        "sep=|\nid|rate|lieu né|ranks\n007|0.50|Nîmes, Gard|2\n12|1e-3|Köln|4",
        "id\trate\tlieu né\tranks\n007\t0.50\tNîmes, Gard\t2\n12\t1e-3\tKöln\t4",
        'id , rate, "lieu né", ranks\n007, 0.50 , "Nîmes, Gard", 2\n12, 1e-3, Köln, 4\n',
    ],
)
def test_tables_as_people_save_them_read_alike(read, table):
    assert [(job.options.ranks, job.task.kwargs) for job in read(TABLE_JOB, table).jobs] == [
        (2, {"id": "007", "rate": [0.5], "place": "Nîmes, Gard", "label": "r0.50"}),
        (4, {"id": "12", "rate": [0.001], "place": "Köln", "label": "r1e-3"}),
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.encode("cp1252"), "save the file as CSV UTF-8"),
        (TABLE.encode("utf-16"), "save the file as CSV UTF-8"),
        ("My cases\n" + TABLE, "line 2 .*no title above it"),
        ("My cases,,,\n" + TABLE, "line 2 .*no title above it"),
        ("id,rate\n1,2\n2,3\nTotal,5", 'its last row, "Total", looks like a sum'),
        ("id;rate\n1;0,5", 'line 2: "0,5" may be a number with a decimal comma'),
        ("id,rate\n1", 'line 2 has no cell for "rate"'),
        ('id,rate\n1,"2\n3,4', "check its quotes"),
        ("id,rate\n1,2\0", "line 2 holds a NUL"),
        ("id,id\n1,2", 'two columns are named "id"'),
        ("id,rate\n", "no cases"),
        ("", "no cases"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(read, table, message):
    with pytest.raises(Refused, match=f"sweep: .*{message}"):
        read(TABLE_JOB, table)


def test_staging_copies_inputs_and_fills_templates(read, tmp_path):
    (tmp_path / "heat.py").chmod(0o750)
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/grid").write_text("grid")
    stage(read(EXAMPLE.replace('["heat.py"]', '["heat.py", "data/"]')))
    case = tmp_path / "runs/0.1-4"
    assert (case / "heat.in").read_bytes() == b"alpha = 0.1 \xb5m\r\n{other} ${alpha} {0.1}\r\n"
    assert (case / "data/deep/grid").read_text() == "grid"
    assert os.access(case / "heat.py", os.X_OK)


def test_a_new_run_replaces_old_copies_without_following_links(read, tmp_path):
    (tmp_path / "precious").write_text("precious")
    (tmp_path / "runs/0.1-2").mkdir(parents=True)
    (tmp_path / "runs/0.1-2/heat.in").symlink_to(tmp_path / "precious")
    stage(read(EXAMPLE))
    assert (tmp_path / "runs/0.1-2/heat.in").read_bytes().startswith(b"alpha = 0.1")
    assert (tmp_path / "precious").read_text() == "precious"


def test_refreshing_spares_changed_files_and_other_jobs(read, tmp_path):
    stage(read(EXAMPLE))
    (tmp_path / "runs/0.1-2/heat.in").write_text("restart from step 9")
    (tmp_path / "heat.py").write_text("mended")
    job_file = read(EXAMPLE)
    job_file.stage(job_file.jobs[1:2], NOW, again=True)
    assert (tmp_path / "runs/0.1-2/heat.in").read_text() == "restart from step 9"
    assert (tmp_path / "runs/0.1-2/heat.py").read_text() == "mended"
    assert (tmp_path / "runs/0.1-4/heat.py").read_text() == ""


def test_a_header_matches_in_any_letter_case_unless_that_is_ambiguous(read, tmp_path):
    text = '[[job]]\nsweep = "cases.csv"\ncommand = "echo {case} {n}"\ncwd = "{CASE}"\ntemplates = "t"'
    (tmp_path / "t").write_text("{case} {N} {n}")
    stage(job_file := read(text, "Case,N\na,1\n"))
    assert job_file.jobs[0].task.argv == ("echo", "a", "1")
    assert (tmp_path / "a/t").read_text() == "a 1 {n}"
    with pytest.raises(Refused, match=r'\{case} could be the column "Case" or "CASE"'):
        read(text, "Case,CASE,n\na,b,1\n")


def test_two_jobs_cannot_share_a_stdout_file(read):
    with pytest.raises(Refused, match="stdout: another job writes"):
        read(ECHO + 'sweep = { n = [1, 2] }\nstdout = "out"')
