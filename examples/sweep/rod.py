"""Heat spreads round a ring-shaped rod. An ordinary mpi4py solver: it reads a file and writes `rod.out`."""

import math
import sys
import tomllib
from pathlib import Path

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
case = tomllib.loads(Path(sys.argv[1]).read_text())
cells, spread = case["cells"], case["alpha"] * case["duration"]
steps = math.ceil(4 * spread * cells**2)  # Twice as many as stability asks for.
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

wave = np.cos(2 * np.pi * np.array_split(np.arange(cells), comm.size)[comm.rank] / cells)
for _ in range(steps):
    before, after = comm.sendrecv(wave[-1], right, source=left), comm.sendrecv(wave[0], left, source=right)
    wave += spread * cells**2 / steps * np.diff(wave, 2, prepend=before, append=after)

if comm.rank == 0:
    exact = math.exp(-4 * math.pi**2 * spread)
    # `hcrt report` makes a column of each NAME=VALUE in the last line.
    print(f"error={abs(wave[0] / exact - 1):.2e} height={wave[0]:.5f} steps={steps}")
    Path("rod.out").write_text(f"{wave[0]}\n")
    if not math.isclose(wave[0], exact, rel_tol=1e-3):
        sys.exit("wrong: they differ by more than 0.1%")
