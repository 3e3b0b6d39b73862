"""`hcrt simulate`: replay a job log through the scheduler."""

from math import isfinite
from pathlib import Path

import click
import msgspec

from hcrt.cli.common import json_option, print_json
from hcrt.errors import Refused
from hcrt.schedule import simulator
from hcrt.schedule.checks import QUEUES
from hcrt.schedule.records import FORMAT, Created, Record
from hcrt.store.rundir import RunDirectory
from hcrt.store.trace import read_trace
from hcrt.topology.network import parse_network

MAX_NODES = 1 << 18


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-n", "--size", type=click.IntRange(1), help="Nodes (default: the log's MaxProcs).")
@click.option("--topology", metavar="SPEC", default="hypercube", help="Or torus-cube:LxMxN, tree-cube:D.")
@click.option("--allocator", metavar="A", default="auto", help="Or gray[:H], buddy[:H], complete, flat.")
@click.option("--queue", type=click.Choice(QUEUES), default="backfill")
@click.option(
    "--movable",
    metavar="SHARE",
    type=click.FloatRange(0, 1),
    default=0.0,
    help="The share of jobs that use hcrt.iterate, and so can move between machines.",
)
@click.option(
    "--machine-size", metavar="NODES", type=click.IntRange(1), help="Nodes on each machine; by default, all."
)
@click.option("--moves/--no-moves", default=True, help="Whether jobs are moved to make room for others.")
@click.option(
    "--arrival-scale",
    metavar="X",
    type=click.FloatRange(0, 1e6),
    default=1.0,
    help="Multiplies the time between submissions; 0 submits all at once.",
)
@click.option(
    "--move-cost",
    metavar="SECONDS",
    type=click.FloatRange(0, 1e6),
    default=1.0,
    help="How long a move between machines stops a job.",
)
@click.option(
    "--dir",
    "directory",
    metavar="D",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="Write the run's journal to this new folder, for `hcrt report` and `hcrt jobs`.",
)
@json_option
def simulate(
    trace: Path,
    size: int | None,
    topology: str,
    allocator: str,
    queue: str,
    movable: float,
    machine_size: int | None,
    moves: bool,
    arrival_scale: float,
    move_cost: float,
    directory: Path | None,
    as_json: bool,
) -> None:
    """Replay a job log through the scheduler. Nothing is launched.

    TRACE is in the Standard Workload Format of the Parallel Workloads Archive, plain or as NAME.gz.

    \b
    Examples:
      hcrt simulate NASA-iPSC-1993-3.1-cln.swf.gz -n 128 --machine-size 32
      hcrt simulate log.swf -n 128 --allocator buddy --queue fcfs --arrival-scale 0 --json
    """
    if not isfinite(movable + arrival_scale + move_cost):
        raise Refused("--movable, --arrival-scale and --move-cost take numbers, and nan is none")
    log = read_trace(trace)
    if topology == "hypercube" and not (size := size or log.size):
        raise Refused(f"{trace} has no MaxProcs in its header, and a hypercube needs a size: give -n")
    network = parse_network(topology, size)
    if network.size > MAX_NODES:
        raise Refused(f"{network.size:,} nodes are too many to simulate; choose at most {MAX_NODES:,}")
    scenario = simulator.Scenario(
        allocator, queue, movable, arrival_scale, move_cost, machine_size=machine_size, moves=moves
    )
    if directory is None:
        outcome = simulator.simulate(log.jobs, network, scenario)
    else:
        records: list[Record] = [Created(0.0, FORMAT)]
        outcome = simulator.simulate(log.jobs, network, scenario, records.extend)
        RunDirectory.create(directory, records)

    if as_json:
        print_json(msgspec.structs.asdict(outcome) | {"unknown": log.unknown, "move_cost": move_cost})
        return
    rows = {
        "jobs": f"{outcome.jobs:,}",
        "left out": f"{outcome.left_out:,} that do not fit, {log.unknown:,} without a size or a time",
        "utilisation": f"{outcome.utilisation:.3f}",
        "mean wait": f"{outcome.mean_wait:,.0f} s",
        "makespan": f"{outcome.makespan:,.0f} s",
        "whole share": f"{outcome.whole_share:.3f}",
        "migrations": f"{outcome.migrations:,}, at {move_cost:g} s for each between machines",
        "modules moved": f"{outcome.modules_moved:,}",
    }
    for label, value in rows.items():
        click.echo(f"{label:15}{value}")
