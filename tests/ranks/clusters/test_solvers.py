"""Debian's own builds of two solvers give the same figures under hcrt as under their own mpirun."""

import re
import shutil
import subprocess

import pytest

from tests.helpers.open_mpi import mpirun
from tests.helpers.program import ENV, Shell

MELT = """
lattice fcc 0.8442
region box block 0 4 0 4 0 4
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create {temperature} 87287
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
thermo 20
thermo_modify format float %.17g
run 100
"""
ALUMINIUM = """
tasks\n0\n
avec\n1 1 0\n1 0 1\n0 1 1\n
scale\n{scale}\n
sppath\n'/usr/share/elk-lapw/species/'\n
atoms\n1\n'Al.in'\n1\n0 0 0\n
ngridk\n3 3 3\n
rgkmax\n5\n
gmaxvr\n8\n
maxscl\n2
"""


def lammps_figures(folder):
    log = (folder / "log.lammps").read_text()
    return re.search(r"(?s)\nStep .*?\nLoop time", log)[0], re.search(r"on (\d+) procs", log)[1]


def elk_figures(folder):
    ranks = re.search(r"MPI processes : +(\d+)", (folder / "out").read_text())[1]
    return (folder / "TOTENERGY.OUT").read_text(), ranks


@pytest.mark.parametrize(
    ("command", "name", "template", "column", "values", "figures"),
    [
        ("lmp -in in.melt", "in.melt", MELT, "temperature", [1.0, 1.5, 2.0, 2.5], lammps_figures),
        ("elk-lapw", "elk.in", ALUMINIUM, "scale", [3.7, 3.8, 3.9, 4.0], elk_figures),
    ],
    ids=["LAMMPS", "Elk"],
)
def test_a_sweep_on_one_to_four_ranks(tmp_path, command, name, template, column, values, figures):
    if not shutil.which(command.split()[0]):
        pytest.skip("it needs Debian's lammps and elk-lapw")
    shell, cases = Shell(tmp_path), list(enumerate(values, 1))
    shell.write(name, template)
    shell.write("cases.csv", f"ranks,{column}\n" + "".join(f"{ranks},{value}\n" for ranks, value in cases))
    shell.write(
        "jobs.toml",
        f'[[job]]\nsweep = "cases.csv"\nranks = "{{ranks}}"\ncommand = "sh -c \'{command} >>out\'"\n'
        f'cwd = "hcrt/{{ranks}}"\ntemplates = ["{name}"]\n',
    )
    shell.hcrt("run", "jobs.toml", "-n", "4")
    for ranks, value in cases:
        (folder := tmp_path / f"mpirun-{ranks}").mkdir()
        (folder / name).write_text(template.format(**{column: value}))
        argv = *mpirun("4"), str(ranks), *command.split()
        with open(folder / "out", "w") as out:
            subprocess.run(argv, cwd=folder, env=ENV | {"OMP_NUM_THREADS": "1"}, stdout=out, check=True)
        assert figures(tmp_path / f"hcrt/{ranks}") == figures(folder)
        assert figures(folder)[1] == str(ranks)
