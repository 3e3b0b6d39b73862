"""Tables 1 and 2 of Kini and others, by real messages on the 32 nodes of torus-cube:2x2x8.

Nobody tells the nodes of the faults, so each row with a new one waits until its neighbours have noticed.
"""

import json
from pathlib import Path

import hcrt

PAPER = json.loads((Path(__file__).parents[2] / "tests/data/vectors/kini_torus_hypercube.json").read_text())

# Rows whose faults add to those of the row before need no healing in between.
rows = sorted(PAPER["table1"] + PAPER["table2"], key=lambda row: "00100" in row["faulty"])
agreed, broken = 0, set()
with hcrt.Cube(topology="torus-cube:2x2x8") as cube:
    for row in rows:
        if not broken <= set(row["faulty"]):
            cube.heal()
        broken = set(row["faulty"])
        for node in broken:
            cube.fault(node)
        ping = cube.ping(row["source"], row["destination"], route="kini")
        path = ping["paths"][0] if ping["delivered"] else None
        print(f"{row['source']} to {row['destination']}, faulty: {' '.join(row['faulty']) or 'none'}")
        print("  paper:", " ".join(row["path"] or ["no path"]))
        print("  hcrt: ", " ".join(path or [ping["reason"]]), flush=True)
        agreed += path == row["path"]

print(f"{agreed} of {len(rows)} rows agree")
assert agreed == len(rows) == 16
