"""Chen and Shin's Fig. 7: four tasks fragment a 4-cube, and migration frees a 3-cube. On 16 nodes."""

import json
import time
from pathlib import Path

import hcrt

PAPER = json.loads((Path(__file__).parents[2] / "tests/data/vectors/chen_shin_1990.json").read_text())
TASKS = PAPER["fig7_migration"]["tasks"]


def task():
    """Loop until this module has been moved."""

    def step(first_node, _):
        time.sleep(0.02)
        return first_node

    hcrt.iterate(step, lambda: hcrt.here().node, until=lambda first_node: first_node != hcrt.here().node)


def journal(cube, kind):
    cube.jobs()  # Brings the journal up to date.
    records = map(json.loads, (cube.dir / "journal.jsonl").read_text().splitlines())
    return {record["id"]: record for record in records if record["event"] == kind}


with hcrt.Cube(16, allocator="gray") as cube:
    jobs = [cube.options(ranks=len(each["paths"]), on=each["source"]).submit(task) for each in TASKS]
    while not all(job.running() or job.done() for job in jobs):
        time.sleep(0.02)
    cube.compact()
    moves = journal(cube, "moved")
    for job, each in zip(jobs, TASKS, strict=True):
        paths = [[f"{node:04b}" for node in path] for path in moves[job.id]["paths"]]
        print(f"{each['source']} to {each['destination']}")
        for theirs, ours in zip(each["paths"], paths, strict=True):
            print(f"  paper: {' '.join(theirs):19}   hcrt: {' '.join(ours)}")
        assert paths == each["paths"]
