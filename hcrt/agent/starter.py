"""Makes a worker's process, with its descriptors and with all that it inherits."""

import errno
import os
import select
import socket
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from hcrt.agent import gpus, openmpi
from hcrt.agent.programs import OwnPython, Program, Programs, has_crlf_shebang, why_missing
from hcrt.agent.singletons import calls_mpi_init
from hcrt.agent.spawner import Spawner
from hcrt.agent.template import Template
from hcrt.agent.world import World, choose_protocol
from hcrt.errors import Refused
from hcrt.wire import descendants, system
from hcrt.wire import page as slots
from hcrt.wire.agent import WORKER_FDS, Fork, ProcessTraits, Setup
from hcrt.wire.blob import Blob
from hcrt.wire.channel import Channel
from hcrt.wire.control import NEVER, Plan, Spawn
from hcrt.wire.environment import GPU_VARIABLES, OPEN_MPIRUN_UNBOUND, with_job_defaults
from hcrt.wire.requests import Settings
from hcrt.wire.roster import HOST, Roster

_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_WRAPPED = os.path.join(os.path.dirname(__file__), "wrapped")


class Shortage(Exception):
    """The machine has no process, memory or descriptor to spare just now."""


class Process(NamedTuple):
    pid: int  # 0 while the template has yet to fork it.
    ends: list[Blob]  # The descriptors for its node, as `Attached` lists them.
    lifeline: Blob
    mpi_program: str = ""  # Its path, if it calls MPI_Init itself.


class Starter:
    def __init__(
        self,
        roster: Roster,
        settings: Settings,
        env: Mapping[str, str],
        template: Template,
        spawner: Spawner,
        places: str,
    ) -> None:
        self._roster = roster
        self._settings = settings
        self._env = env
        self._template = template
        self._names = lru_cache(16)(lambda nodes: ",".join(map(roster.network.name, nodes)))
        self._programs = Programs()
        self._places = places
        self._spawner = spawner
        nodes = [roster.members[rank] for rank in roster.nodes if roster.nearby(rank)]
        self._is_oversubscribed = len(nodes) > len({cpu for node in nodes for cpu in node.cpus})
        self._has_amd_gpus = gpus.are_amd(env)
        # In a Slurm allocation, a submitter's variables name the GPUs of the first machine only.
        self._has_own_gpus = "SLURM_GPUS_ON_NODE" in env and "SLURM_JOB_ID" in env and not roster.nearby(HOST)

    def start(
        self, plan: Plan, spawn: Spawn, tag: int, given: dict[int, Blob], world: World | None
    ) -> Process | None:
        """Start a worker, or return None if its input is a named pipe that has yet to be written to.

        `given` has descriptors for it, by number, and keeps the input for the next try. Raises Shortage, or
        Refused with the reason why this worker can never start.
        """
        try:
            return self._start(plan, spawn, tag, given, world)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise Shortage(error.strerror) from None
            raise Refused(f"{error.filename}: {error.strerror}") from None

    def _start(
        self, plan: Plan, spawn: Spawn, tag: int, given: dict[int, Blob], world: World | None
    ) -> Process | None:
        context, settings = plan.context, self._settings
        umask = settings.umask if context.umask is None else context.umask
        cpus = spawn.cpus or self._roster.member(plan.nodes[spawn.rank]).cpus
        wanted = ProcessTraits(plan.cwd, umask, context.limits or settings.limits, cpus, tag)
        if not os.path.isdir(plan.cwd):
            _make_folder(plan.cwd, umask)
        env = self._environment(plan, spawn)
        program = self._programs.choose(plan, env)
        if plan.stdin and spawn.rank == 0 and not _open_input(os.path.join(plan.cwd, plan.stdin), given):
            return None
        stdout, stderr, lifeline = _pipe(), _pipe(), _pipe()
        theirs = {
            WORKER_FDS.stdin: Blob(os.open(os.devnull, os.O_RDONLY), 0),
            WORKER_FDS.stdout: stdout[1],
            WORKER_FDS.stderr: stderr[1],
            WORKER_FDS.lifeline: lifeline[0],
        } | given
        ends = [stdout[0], stderr[0]]
        mpi_program = program.path if isinstance(program, Program) and program.path else ""
        mpi_program = mpi_program if mpi_program and calls_mpi_init(mpi_program) else ""
        # hcrt's own worker sets what other libraries read only while it initialises MPI.
        uses_mpi = isinstance(program, Program) and bool(world or mpi_program)
        self._add_mpi_variables(env, plan, spawn.rank, world, uses_mpi)
        if isinstance(program, OwnPython):
            ends += self._link(plan, spawn, theirs)
            raw = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
            self._template.fork(Fork(wanted, raw, list(theirs), *program), list(theirs.values()))
            return Process(0, ends, lifeline[1])
        if world:
            env["PYTHONPATH"] = ":".join(filter(None, (_WRAPPED, env.get("PYTHONPATH"))))
        pid = self._spawn(program, env, theirs, wanted)
        descendants.tie(lifeline[0].fd, pid)
        return Process(pid, ends, lifeline[1], mpi_program)

    def _spawn(
        self, program: Program, env: dict[str, str], fds: dict[int, Blob], wanted: ProcessTraits
    ) -> int:
        path, argv = program
        if path is None or has_crlf_shebang(path):  # `env` would start, and only then miss its program.
            raise Refused(why_missing(argv[0], path))
        try:
            return self._spawner.spawn(path, argv, env, {place: end.fd for place, end in fds.items()}, wanted)
        except FileNotFoundError:
            raise Refused(why_missing(argv[0], path)) from None

    def _environment(self, plan: Plan, spawn: Spawn) -> dict[str, str]:
        context = plan.context
        raw = (os.fsdecode(entry).partition("=")[::2] for entry in context.raw_env)
        env = {**(self._env if context.env is None else context.env), **dict(raw)}
        if self._has_own_gpus and env.get("SLURM_JOB_ID") == self._env["SLURM_JOB_ID"]:
            env = {name: value for name, value in env.items() if name not in GPU_VARIABLES}
            env |= {name: self._env[name] for name in GPU_VARIABLES if name in self._env}
        own = {
            "HCRT_RANK": str(spawn.rank),
            "HCRT_CUBE": self._settings.dir,
            "HCRT_PLACES": self._places,
            "PWD": plan.cwd,
        }
        if plan.world:
            own["HCRT_NODES"] = self._names(plan.nodes)
        env |= plan.env
        if spawn.gpus is not None:
            gpus.show_only(env, spawn.gpus, self._has_amd_gpus)
        return with_job_defaults(env) | own

    def _add_mpi_variables(
        self, env: dict[str, str], plan: Plan, rank: int, world: World | None, uses_mpi: bool
    ) -> None:
        if not plan.world:
            env |= OPEN_MPIRUN_UNBOUND | env
            return
        machines = plan.machines
        env |= openmpi.tuning(env, not any(machines), self._is_oversubscribed, uses_mpi)
        env |= {
            "PMI_RANK": str(rank),
            "PMI_SIZE": str(len(machines)),
            "MPI_LOCALNRANKS": str(machines.count(machines[rank])),
            "MPI_LOCALRANKID": str(machines[:rank].count(machines[rank])),
        }
        if not world:
            env |= openmpi.singleton_variables(plan.world) | env
            return
        choose_protocol(env)
        env |= {"PMI_FD": str(WORKER_FDS.pmi), **world.variables(rank, env)}

    def _link(self, plan: Plan, spawn: Spawn, theirs: dict[int, Blob]) -> list[Blob]:
        """Add what joins a worker of hcrt's own to its node, and return the node's ends."""
        page = theirs[WORKER_FDS.page] = Blob(system.memory_file("hcrt-page"), 0)
        os.ftruncate(page.fd, slots.SIZE)
        with slots.map_page(page.fd) as numbers:
            numbers[slots.HOLD_AT], numbers[slots.JOB] = NEVER, plan.job
        channel, batch = (
            socket.socketpair(),
            socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK),
        )
        roster = self._roster
        seen = roster.member(plan.nodes[spawn.rank]).gpus if spawn.gpus is None else spawn.gpus
        Channel(channel[0], None).send(
            Setup(
                spawn.crew,
                spawn.rank,
                len(plan.machines),
                not any(plan.machines),
                plan.world,
                plan.argv,
                plan.job,
                plan.context.path,
                roster.homes.get(roster.ranks[plan.nodes[spawn.rank]]),
                plan.reusable,
                (roster.network.spec, roster.network.size),
                self._settings.dir,
                plan.memory,
                plan.gpus if seen else None,
            )
        )
        ours, theirs[WORKER_FDS.channel], spool, theirs[WORKER_FDS.batch] = (
            Blob(end.detach(), 0) for end in (*channel, *batch)
        )
        return [ours, page, spool, theirs[WORKER_FDS.batch]]


def _pipe() -> list[Blob]:
    return [Blob(fd, 0) for fd in os.pipe()]


def _open_input(path: str, given: dict[int, Blob]) -> bool:
    """Return whether it is ready. A named pipe that has had no writer would read as empty."""
    if WORKER_FDS.stdin not in given:
        given[WORKER_FDS.stdin] = Blob(os.open(path, os.O_RDONLY | os.O_NONBLOCK), 0)
        os.set_blocking(given[WORKER_FDS.stdin].fd, True)
    poll = select.poll()
    poll.register(given[WORKER_FDS.stdin].fd, select.POLLIN)
    return bool(poll.poll(0))


def _make_folder(path: str, umask: int) -> None:
    own = os.umask(umask)
    try:
        os.makedirs(path, exist_ok=True)
    finally:
        os.umask(own)
