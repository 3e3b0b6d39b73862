"""The trials of open_mpi.py. Each takes a contender's name, checks its answers, and returns its rate."""

import os
import subprocess
import sys
from pathlib import Path

from hcrt.wire.environment import OPEN_MPI_SHORTCUTS, OPEN_MPI_TRANSPORTS
from suite import jobs
from suite.trial import BIN, check, scaled, serve, timed

TUNING = OPEN_MPI_TRANSPORTS | OPEN_MPI_SHORTCUTS
CORES = len(os.sched_getaffinity(0))
MELT = """
lattice fcc 0.8442
region box block 0 ${cells} 0 ${cells} 0 ${cells}
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 ${seed} loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
run ${steps}
print "$(step) $(atoms)" file result-${seed}
"""
LAMMPS = "lmp -in in.melt -log none -var cells {cells} -var steps {steps} -var seed {seed}"
TOTAL = "import sys; from suite.jobs import total; assert total(int(sys.argv[1])) == 4 * int(sys.argv[1])"


def mpirun(contender, ranks, words, launcher="mpirun.openmpi"):
    tuning = TUNING if contender == "tuned mpirun" else {}
    argv = [launcher, "--allow-run-as-root", "--oversubscribe", "-n", str(ranks), *words]
    subprocess.run(argv, env=os.environ | tuning, check=True, stdout=subprocess.DEVNULL)


def lammps(contender, sizes, cells, steps):
    """Return the seconds for a case of each size, from the first command's start to the last one's end."""
    Path("in.melt").write_text(MELT)
    cases = list(enumerate(sizes, 1))
    Path("cases.csv").write_text("seed,ranks\n" + "".join(f"{seed},{ranks}\n" for seed, ranks in cases))
    command = LAMMPS.format(cells=cells, steps=steps, seed="{seed}")
    Path("jobs.toml").write_text(
        f'[[job]]\nsweep = "cases.csv"\nranks = "{{ranks}}"\ncommand = "{command}"\n'
    )

    def run():
        if contender == "hcrt":
            size = str(max(*sizes, CORES))
            subprocess.run([BIN / "hcrt", "run", "jobs.toml", "-n", size], check=True)
        else:
            for seed, ranks in cases:
                mpirun(contender, ranks, command.format(seed=seed).split())

    seconds = timed(run)
    check({Path(f"result-{seed}").read_text() for seed, _ in cases}, {f"{steps} {4 * cells**3}\n"})
    return seconds


def sweep(contender):
    sizes = [1, 2, 3, 4] * scaled(
        {"hcrt": 25, "tuned mpirun": 8}.get(contender, 3)
    )  # A loop has no start to spread.
    return len(sizes) / lammps(contender, sizes, cells=4, steps=50)


def long(contender):
    return 60 / lammps(contender, [min(CORES, 4)], cells=12, steps=scaled(4000))


def functions(contender):
    """The time to start a cube or a pool is left out."""
    library = os.environ.setdefault("MPI4PY_LIBMPI", "libmpi.so.40")
    folder = Path(library).parent.parent / "bin" if "/" in library else Path("/usr/bin")
    numbers = range(scaled(10 if contender == "tuned mpirun" else 2000))
    if contender == "tuned mpirun":
        launcher = folder / ("mpirun" if "/" in library else "mpirun.openmpi")
        words = [[sys.executable, "-c", TOTAL, str(number)] for number in numbers]
        return len(numbers) / timed(lambda: [mpirun(contender, 4, each, launcher) for each in words])
    if contender == "hcrt":
        import hcrt

        pool = hcrt.Cube(max(4, CORES))
        submit, first = pool.options(ranks=4).submit, lambda value: value
    else:
        from suite.with_executorlib import open_pool

        os.environ.update(TUNING, PATH=f"{folder}:{os.environ['PATH']}")
        os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
        os.environ.update(OMPI_MCA_rmaps_base_oversubscribe="1")
        os.environ.update(PRTE_MCA_rmaps_default_mapping_policy="slot:oversubscribe")
        pool = open_pool(max(CORES // 4, 1), 4)
        submit, first = pool.submit, lambda values: values[0]

    def run(numbers):
        futures = [submit(jobs.total, number) for number in numbers]
        check([first(future.result()) for future in futures], [4 * number for number in numbers])

    with pool:
        run(range(4))
        return len(numbers) / timed(run, numbers)


if __name__ == "__main__":
    serve(globals())
