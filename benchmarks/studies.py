"""Studies that change and outlive their driver. Run `python benchmarks/studies.py [NAME]...`.

Each figure is the median of the repeats, in which hcrt and its peer take turns on the same 8 slots.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from suite.harness import figure, options, spread

BIN = Path(sys.executable).parent
ENV = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
RUN = "hcrt run jobs.toml -n 8 --dir run"

FUNCTIONS = '[[job]]\nname = "f-{case}"\nsweep = "cases.csv"\nfunction = "model:f"\nkwargs = { x = "{case}" }'
COMMANDS = """[[job]]
name = "solve-{case}"
sweep = "cases.csv"
command = ["sh", "-c", "echo {case} > out/{case}"]
outputs = "out/{case}"
"""
SNAKEFILE = """
rule all:
    input: expand("out/{case}", case=open("cases.csv").read().split()[1:])

rule solve:
    output: "out/{case}"
    shell: "echo {wildcards.case} > {output}"
"""
DRIVER = """
import sys, time

def square(x):
    open(f"ran-{x}", "x")  # A call that is repeated fails.
    return x * x

if __name__ == "__main__":
    calls = int(sys.argv[2])
    if sys.argv[1] == "hcrt":
        import hcrt
        pool = hcrt.Cube(8, dir="run")
        submit = pool.options(cache=True).submit
    else:
        from executorlib import SingleNodeExecutor
        fastest = dict(block_allocation=True, disable_dependencies=True, hostname_localhost=True)
        pool = SingleNodeExecutor(8, cache_directory="cache", **fastest)
        submit = pool.submit
    with pool:
        for x in range(-8, 0):  # Its workers have started when the clock does.
            submit(square, x).result()
        began = time.perf_counter()
        values = [job.result() for job in [submit(square, x) for x in range(calls)]]
        print(calls / (time.perf_counter() - began))
    assert values == [x * x for x in range(calls)]
"""


def shell(folder, command):
    """Return the seconds that a command takes, and what it prints."""
    began = time.perf_counter()
    ended = subprocess.run(command.split(), cwd=folder, env=ENV, capture_output=True, text=True)
    assert not ended.returncode, ended.stdout[-2000:] + ended.stderr[-2000:]
    return time.perf_counter() - began, ended.stdout


def make(folder, cases, **files):
    (folder / "out").mkdir(parents=True, exist_ok=True)
    (folder / "cases.csv").write_text("case\n" + "".join(f"{case}\n" for case in range(cases)))
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


def unchanged(root, repeats, scale):
    """Finding that nothing has changed in 100,000 finished jobs. The goal is under 3 s."""
    make(root, round(100_000 * scale), jobs_toml=FUNCTIONS, model_py="def f(x):\n    return x\n")
    shell(root, RUN)
    runs = [shell(root, RUN) for _ in range(repeats)]
    assert all("Nothing is left" in output for _, output in runs)
    return {"hcrt": [seconds for seconds, _ in runs]}, "s"


def grow(root, repeats, scale):
    """Adding 10 cases to 2,000 finished ones. The goal is 5x faster than Snakemake."""
    commands = {"hcrt": RUN, "Snakemake": "snakemake --cores 8 --quiet all"}
    cases, seconds = round(2000 * scale), {name: [] for name in commands}
    for added in range(0, 10 * repeats + 1, 10):
        for name, command in commands.items():
            folder = make(root / name, cases + added, jobs_toml=COMMANDS, Snakefile=SNAKEFILE)
            taken, _ = shell(folder, command)
            seconds[name] += [taken] if added else []
            assert all((folder / f"out/{n}").read_text() == f"{n}\n" for n in range(cases + added))
    return seconds, "s"


def cached(root, repeats, scale):
    """2,000 calls that an earlier driver has finished. The goal is 5x the rate of executorlib's cache."""
    rates = {"hcrt": [], "executorlib": []}
    for repeat in range(repeats + 1):
        for name in rates:
            folder = make(root / name, 0, driver_py=DRIVER)
            _, output = shell(folder, f"python driver.py {name} {round(2000 * scale)}")
            rates[name] += [float(output)] if repeat else []
    return rates, "calls/s"


MEASUREMENTS = {function.__name__: function for function in (unchanged, grow, cached)}


@options(MEASUREMENTS, repeats=3)
def main(names, repeats, scale):
    """Time reruns of studies, beside Snakemake and executorlib."""
    for name in names:
        print(f"\n{name}: {MEASUREMENTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as root:
            figures, unit = MEASUREMENTS[name](Path(root), repeats, scale)
        for contender, values in figures.items():
            print(f"  {contender:14}{figure(statistics.median(values)):>9} {unit:9}{spread(values)}".rstrip())
    return True


if __name__ == "__main__":
    main()
