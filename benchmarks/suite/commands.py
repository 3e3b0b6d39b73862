"""Job files and the command line. Each measurement yields (label, figure, unit)."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from suite.trial import check, scaled, serve, timed
from suite.with_hcrt import cli, job_file_rate

ECHO = 'function = "suite.jobs:echo"\nkwargs = { value = "{case}" }'


def job_files():
    """Sweeps through `hcrt run`, from its start to its end."""
    Path("case.in").write_text("case = {case}\n")
    Path("empty.py").touch()
    for label, count, keys in [
        ("functions", 50_000, ECHO),
        ("4-rank functions", 10_000, ECHO.replace("echo", "total") + "\nranks = 4"),
        ("programs that print", 2000, 'command = "echo {case}"'),
        (
            "the same, with a folder and a template",
            2000,
            'command = "cat case.in"\ncwd = "runs/{case}"\ntemplates = ["case.in"]',
        ),
        ("Python scripts", 1000, 'command = "python empty.py"'),
    ]:
        yield f"{label} ({scaled(count):,})", job_file_rate(8, scaled(count), keys), "jobs/s"


def verbs():
    """The time to answer. The target for the first three is 150 ms, or 5 bare Pythons if that is more."""
    commands = {
        "python -c pass": lambda: subprocess.run([sys.executable, "-c", "pass"], check=True),
        **{
            f"hcrt {words}": lambda words=words: cli(*words.split())
            for words in ("--help", "jobs", "submit -- true", "submit --wait -- true", "nodes", "logs 1")
        },
    }
    cli("start", "-n", "8")
    try:
        check(cli("submit", "--wait", "--", "echo", "hello"), "hello\n")
        rounds = [{label: timed(run) for label, run in commands.items()} for _ in range(scaled(20))]
    finally:
        cli("stop")
    for label in commands:
        yield label, median(times[label] for times in rounds) * 1e3, "ms"


def journal():
    """A run of 100,000 jobs, which is read and then resumed. The target for resuming is under 5 s."""
    count = scaled(100_000)
    Path("jobs.toml").write_text(
        f'[[job]]\nname = "case"\nsweep = {{ case = {list(range(count))} }}\n{ECHO}\n'
        '[[job]]\nname = "last"\ncommand = "cat mended"\nafter = ["case"]\n'
    )
    yield f"checking the file of {count:,} jobs", timed(cli, "run", "jobs.toml", "--dry-run"), "s"
    started = time.perf_counter()
    cli("run", "jobs.toml", "-n", "8", code=1)  # The last job fails, which leaves something to resume.
    yield "running it", time.perf_counter() - started, "s"
    for words in ("jobs", "jobs --json", "export", "report -o report.html"):
        yield f"hcrt {words}", timed(cli, *words.split()), "s"
    Path("mended").touch()
    yield "hcrt resume --failed, from its start to its end", timed(cli, "resume", "--failed"), "s"
    check([job["state"] for job in json.loads(cli("jobs", "--json"))], ["done"] * (count + 1))


MEASUREMENTS = [job_files, verbs, journal]

if __name__ == "__main__":
    serve(globals())
