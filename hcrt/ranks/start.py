"""A rank's way from MPI_Init to its loop."""

import contextlib
import gc
import os
import resource
import shutil
import signal
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from hcrt.errors import Refused
from hcrt.fabric.environment import mpi_environment
from hcrt.node.forks import ForkServer
from hcrt.ranks.keeper import ENDED_WELL, JOINED, READY, STOP_SIGNALS, STOPPED, WRONG_LAUNCHER, Owner
from hcrt.ranks.launchers import local_place
from hcrt.ranks.tidy import hardware_file_kept, launch_memory_removed
from hcrt.topology.network import parse_network
from hcrt.wire import system
from hcrt.wire.environment import with_network
from hcrt.wire.loop import Callback, Loop
from hcrt.wire.requests import Settings
from hcrt.wire.roster import HOST, Member, Roster

if TYPE_CHECKING:
    from hcrt.fabric.links import Links

_NO_CLIENT = (
    "hcrt: rank 0 is on {}, and finds no client there: name the client's machine first, "
    "or start hcrt on the first machine of the allocation, as sbatch does"
)


def live(owner: Owner, keeper: int) -> NoReturn:
    """Be the host or a node until the launch ends."""
    try:
        _Rank(owner, keeper).live()
        os.write(keeper, ENDED_WELL)
    except SystemExit as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)


class _Rank:
    def __init__(self, owner: Owner, keeper: int) -> None:
        self._owner = owner
        self._keeper = keeper
        self._loop = Loop()
        is_host = os.environ.get("PMI_RANK", "0") == "0"
        self._forks = None if is_host else ForkServer()
        if self._forks and local_place().rank < len(os.sched_getaffinity(0)):
            self._forks.preload((), ())  # Where cores are short, the others wait for their first job.
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def live(self) -> None:
        try:
            self._take_part()
        except Refused as error:
            if self._forks is None:
                self._tell_owner(str(error))
        finally:
            if self._forks:
                self._forks.close()

    def _take_part(self) -> None:
        with launch_memory_removed(), hardware_file_kept() as hardware:
            comm = _initialise_mpi()
        os.write(self._keeper, JOINED)
        # Each step below is collective, so that a refusal anywhere ends every rank together.
        settings, token = comm.bcast(
            (self._read_settings(), os.urandom(8).hex()) if comm.rank == HOST else None
        )
        if settings is None:  # The owner gave up before it needed the launch.
            return
        error = ""
        if self._forks and settings.preload:
            try:
                self._forks.preload(settings.preload, settings.path)
            except Refused as refusal:
                error = str(refusal)
        members, errors = zip(*comm.allgather((self._describe(comm.rank), error)), strict=True)
        if any(errors):
            raise Refused(max(errors))
        roster = Roster(parse_network(settings.topology, comm.size - 1), members, comm.rank)
        from hcrt.fabric.links import Links

        links = Links(self._loop, comm, [member.machine for member in members], token)
        if self._forks:
            from hcrt.node.lease import Lease
            from hcrt.node.node import Node

            node = Node(self._loop, links, roster, self._forks, hardware)
            if not roster.nearby(HOST):
                Lease(node, links)
            gc.freeze()
            node.run()
        else:
            self._be_host(links, roster, settings)
            self._tell_owner(STOPPED)

    def _be_host(self, links: "Links", roster: Roster, settings: Settings) -> None:
        from hcrt.host.host import Host, cannot_go_on, dismiss_nodes
        from hcrt.host.recorder import Recorder
        from hcrt.store.rundir import RunDirectory

        loop, rundir = self._loop, RunDirectory(settings.dir)
        try:
            with contextlib.closing(Recorder(loop, rundir, not settings.temporary)) as recorder:
                host = Host(loop, links, roster, settings, recorder)
                loop.watch(
                    self._signals, lambda: host.stop(signal.Signals(os.read(self._signals, 1)[0]).name)
                )
                self._watch_owner(lambda: host.stop("its client has gone"))
                gc.freeze()
                gc.set_threshold(20_000)  # Nearly all that the host allocates is freed by counting.
                self._tell_owner(READY)
                host.run()
        except OSError as error:
            raise Refused(cannot_go_on(error)) from None
        finally:
            dismiss_nodes(loop, links, roster)
            if settings.temporary:
                shutil.rmtree(rundir.path, ignore_errors=True)

    def _watch_owner(self, on_death: Callback) -> None:
        def died() -> None:
            self._loop.unwatch(pidfd)
            on_death()

        try:
            pidfd = system.process_handle(self._owner.pid)
        except ProcessLookupError:
            on_death()
        else:
            self._loop.watch(pidfd, died)

    def _read_settings(self) -> Settings | None:
        try:
            with open(self._owner.path(self._owner.settings), "rb") as pipe:
                return msgspec.json.decode(pipe.readline(), type=Settings | None)
        except (OSError, msgspec.DecodeError):
            print(_NO_CLIENT.format(socket.gethostname()), file=sys.stderr)
            return None

    def _tell_owner(self, verdict: str) -> None:
        with (
            contextlib.suppress(OSError),
            open(self._owner.path(self._owner.verdicts), "wb") as pipe,
        ):
            pipe.write(msgspec.json.encode(verdict) + b"\n")

    def _describe(self, rank: int) -> Member:
        machine = socket.gethostname()
        if os.environ.get("MPIR_CVAR_NOLOCAL", "0") != "0":  # MPICH then takes each rank for a machine.
            machine += f"-{rank}"
        server = self._forks.pid if self._forks else 0
        return Member(machine, os.getpid(), server, sorted(os.sched_getaffinity(0)), system.gpus())


def _initialise_mpi() -> Any:
    system.check_mpi_library()
    if "PMI_RANK" not in os.environ:
        raise Refused(WRONG_LAUNCHER)
    env, neighbours = os.environ, local_place().size
    env.update(with_network(env, neighbours == int(env["PMI_SIZE"]), system.has_loopback_network()))
    for name, value in mpi_environment(neighbours).items():
        env.setdefault(name, value)
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != int(env["PMI_SIZE"]):
        raise Refused(WRONG_LAUNCHER)
    MPI.COMM_WORLD.Barrier()  # Every rank has mapped the launch's memory from here on.
    return MPI.COMM_WORLD
