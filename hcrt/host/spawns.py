"""What the nodes are told in order to start a crew."""

import os
from collections.abc import Iterator

from hcrt.host.lifecycle.core import StartCrew
from hcrt.schedule.records import Command, Context
from hcrt.schedule.state import JobEntry, attempt_of
from hcrt.wire.channel import encode
from hcrt.wire.control import Plan, Spawn, pack_plan
from hcrt.wire.environment import THREAD_VARIABLES
from hcrt.wire.pmi import new_world_name
from hcrt.wire.roster import Roster


def spawn_commands(roster: Roster, start: StartCrew, context: Context) -> Iterator[tuple[int, Spawn]]:
    """Yield each node that is to hold a worker of the crew, with its command."""
    job, granted, gpus = start.job, start.granted, start.gpus
    options, memory = job.options, job.options.memory
    nodes = granted[:: options.threads]
    names = [roster.member(node).machine for node in nodes]
    argv = job.task.argv if isinstance(job.task, Command) else ()
    env = {
        **(dict.fromkeys(THREAD_VARIABLES, str(options.threads)) if options.threads > 1 else {}),
        **dict(options.env),
        "HCRT_JOB": str(job.id),
        "HCRT_SIZE": str(len(nodes)),
        "HCRT_ATTEMPT": str(attempt_of(job)),
        "HCRT_RESUMED": str(int(start.resumes)),
    }
    if options.launcher:  # It starts all the ranks, so it gets all that they were granted.
        fill = {"{ranks}": str(len(nodes)), "{machines}": ",".join(names)}
        env["HCRT_NODES"] = ",".join(map(roster.network.name, nodes))  # The plan will have only the first.
        argv = (*(_fill(word, fill) for word in options.launcher), *argv)
        local = (gpu for own, name in zip(gpus, names, strict=False) if name == names[0] for gpu in own)
        gpus, memory = gpus and (tuple(dict.fromkeys(local)),), memory * names.count(names[0])
        nodes, names = nodes[:1], names[:1]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    machines = [numbers[name] for name in names]
    world = "" if options.launcher else new_world_name()
    cwd, cores = folder_of(job, context), len(granted) // len(nodes)
    plan = Plan(
        world, nodes, machines, argv, job.id if argv else 0, cwd, options.stdin, context, env,
        start.reusable, memory, options.gpus, start.after,
    )  # fmt: skip
    unsent = dict.fromkeys(numbers, pack_plan(plan))
    work = encode(start.work) if start.work else b""
    for rank, node in enumerate(nodes):
        own = granted[rank * cores : (rank + 1) * cores]
        cpus, seen = roster.cpus(own) if cores > 1 else [], gpus[rank] if gpus else None
        yield node, Spawn(start.crew, rank, cpus, seen, unsent.pop(names[rank], b""), own, start.run, work)


def folder_of(job: JobEntry, context: Context) -> str:
    return os.path.join(context.cwd, job.options.cwd) if job.options.cwd else context.cwd


def _fill(word: str, values: dict[str, str]) -> str:
    for placeholder, value in values.items():
        word = word.replace(placeholder, value)
    return word
