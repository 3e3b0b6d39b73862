"""From a launcher's process to an agent: it learns what the launch is to be, and leaves the launcher."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import msgspec

from hcrt.agent.agenda import Agenda, by_machine
from hcrt.agent.agent import Agent
from hcrt.agent.ownership import Ownership
from hcrt.agent.rendezvous import Rendezvous
from hcrt.errors import Refused
from hcrt.ranks.meeting import Meeting
from hcrt.store.rundir import RunDirectory
from hcrt.wire.agent import HOST_LOST, Generation, Verdict
from hcrt.wire.channel import Channel, encode
from hcrt.wire.environment import GPU_VARIABLES, own_environment
from hcrt.wire.pmi import new_world_name
from hcrt.wire.requests import Settings, Stop

log = logging.getLogger(__name__)

_UNKNOWN_LAUNCHER = (
    "the launcher has started separate processes, and told them nothing of each other: "
    "name the mpiexec of MPICH or of Open MPI in HCRT_MPIEXEC, or leave that unset"
)
_NO_OWNER = (
    "hcrt: the launcher's first process is on {}, and finds no client there: "
    "name the client's machine first, or start hcrt on the first machine of the allocation, as sbatch does"
)


def run(meeting: Meeting, address: str) -> None:
    """`address` leads to the launch's owner or, for agents that join a live launch, to its rendezvous."""
    joins = os.path.isdir(address)
    owner = _reach_owner(address) if meeting.rank == 0 and not joins else None
    agenda = convene(meeting, _agenda_in(Path(address), meeting) if joins else _agenda_from(owner, meeting))
    verdict, is_users_launch = "", meeting.has_launcher and address.isdecimal()
    if agenda:
        os.environb.update(agenda.env)
        _start_logging(agenda.settings, is_first=owner is not None)
        try:
            if not (meeting.has_launcher or address.isdecimal()):
                raise Refused(_UNKNOWN_LAUNCHER)
            rundir, machine = RunDirectory(agenda.settings.dir), agenda.seats[meeting.rank].machine
            rendezvous, is_alone = Rendezvous(rundir.agents, machine), len(by_machine(agenda.seats)) == 1
            with _take_run(meeting, rundir, owner) as ownership:
                if joins or not is_alone:
                    meeting = _leave_launcher(meeting, rendezvous, agenda, ownership, joins)
                elif rundir.agents.exists():  # An earlier launch may have left agents on other machines.
                    rendezvous.open()
                agenda.generation.can_end = rendezvous.is_open or is_alone
                verdict = Agent(Meeting() if is_alone else meeting, rendezvous, agenda, ownership).run()
        except Refused as error:
            verdict = str(error)
        except Exception:
            log.exception("the agent has failed")
            verdict = HOST_LOST
    if owner:
        try:
            owner.send(Verdict(verdict))
            is_read = verdict == HOST_LOST  # The owner quotes the log, and then deletes the run itself.
        except OSError:
            is_read = False
        if agenda and agenda.settings.temporary and not is_read:
            shutil.rmtree(agenda.settings.dir, ignore_errors=True)
        with contextlib.suppress(EOFError):
            while is_users_launch:  # The launcher may end the owner as soon as this process has ended.
                owner.receive()
    meeting.close(in_order=verdict != HOST_LOST)


def convene(meeting: Meeting, agenda: Agenda | None) -> Agenda | None:
    """Give every machine's agent the first one's agenda, which is None if the launch is given up."""
    if meeting.rank == 0:
        seats = agenda.seats if agenda else []
        firsts = {seat.machine: rank for rank, seat in reversed(list(enumerate(seats)))}
        meeting.appoint(sorted(firsts.values()) or [0])
    return msgspec.msgpack.decode(meeting.allgather(encode(agenda))[0], type=Agenda | None)


def _reach_owner(address: str) -> Channel | None:
    if address.isdecimal():
        return Channel(socket.socket(fileno=int(address)), Settings | Stop)
    sock = socket.socket(socket.AF_UNIX)
    try:
        with RunDirectory(os.path.dirname(address)).socket_address(os.path.basename(address)) as short:
            sock.connect(short)
    except OSError:
        logging.error(_NO_OWNER.format(socket.gethostname()))
        return None
    return Channel(sock, Settings | Stop)


def _agenda_from(owner: Channel | None, meeting: Meeting) -> Agenda | None:
    with contextlib.suppress(EOFError):
        if owner:
            settings = owner.receive()[0]
            seats = meeting.seats(settings.size + 1)
            seats += [
                seat for seat, ranks in zip(seats, settings.ranks, strict=False) for _ in range(ranks - 1)
            ]
            generation = Generation(new_world_name(), 0, time.time(), False, False)
            return Agenda(settings, seats, generation, _unforwarded_environment())
    return None


def _agenda_in(folder: Path, meeting: Meeting) -> Agenda | None:
    """Return the live launch's agenda, with the seats of the launcher that has started this process."""
    with contextlib.suppress(OSError):
        if meeting.rank == 0:
            (rendezvous := Rendezvous(folder, "")).poll()
            agenda = rendezvous.get("agenda", rendezvous.latest("agenda"), "", Agenda)
            agenda.seats, agenda.env = meeting.seats(1), _unforwarded_environment() or agenda.env
            return agenda
    return None


def _unforwarded_environment() -> dict[bytes, bytes]:
    """Unlike other launchers, Open MPI's starts processes on other machines without the user's variables."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return {}
    env = own_environment().items()
    return {os.fsencode(name): os.fsencode(value) for name, value in env if name not in GPU_VARIABLES}


def _start_logging(settings: Settings, is_first: bool) -> None:
    """The other machines may not see the run directory, so their lines go to stderr."""
    logging.basicConfig(
        filename=RunDirectory(settings.dir).launch_log if is_first else None,
        level=settings.log_level,
        format=f"%(asctime)s {socket.gethostname()} %(process)d %(levelname)s %(name)s: %(message)s",
        errors="backslashreplace",
    )
    logging.raiseExceptions = False  # A full disk is reported once, by the host.


def _take_run(
    meeting: Meeting, rundir: RunDirectory, owner: Channel | None
) -> contextlib.AbstractContextManager[Ownership | None]:
    """Take the run for this launch, or have all its agents refuse."""
    ownership, error = None, ""
    try:
        ownership = Ownership(rundir, owner) if owner else None
    except Refused as refusal:
        error = str(refusal)
    if error := meeting.allgather(error.encode(errors="replace"))[0].decode():
        raise Refused(error)
    return contextlib.closing(ownership) if ownership else contextlib.nullcontext()


def _leave_launcher(
    meeting: Meeting, rendezvous: Rendezvous, agenda: Agenda, ownership: Ownership | None, joins: bool
) -> Meeting:
    """If all machines see the run directory, go on in a process that the launcher will not end with the rest.

    Return the meeting that is left to that process.
    """
    if ownership:
        rendezvous.folder.mkdir(exist_ok=True)
        rendezvous.open()
    first = meeting.allgather(rendezvous.own.encode())[0].decode()
    with contextlib.suppress(OSError):
        if not ownership and (joins or f"alive.0.{first}" in os.listdir(rendezvous.folder)):
            rendezvous.open()
            rendezvous.put("new", 0)
    if not all(meeting.allgather(b"1" * rendezvous.is_open)):
        if joins:
            raise Refused("a machine does not see the run directory")
        if ownership:
            rendezvous.close()
        rendezvous.is_open = False
        return meeting
    if joins and meeting.rank == 0:
        rendezvous.put("layout", 0, agenda.seats, signed=False)
    if pid := os.fork():
        rendezvous.let_go()
        if ownership:
            ownership.let_go()
        _stand_in(meeting, pid, is_first=ownership is not None)
    os.setsid()
    meeting.disown()
    with RunDirectory(agenda.settings.dir).launch_log.open("ab") as file:
        for fd in (1, 2):
            os.dup2(file.fileno(), fd)
    return Meeting()


def _stand_in(meeting: Meeting, agent: int, is_first: bool) -> None:
    """Be the launcher's process for as long as the agent lives, and pass its signals on."""
    meeting.close(in_order=True)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: os.kill(agent, number))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if os.WIFSIGNALED(os.waitpid(agent, 0)[1]) and is_first:
        os.kill(os.getpid(), signal.SIGKILL)  # So that the launcher ends, and the owner can start another.
    os._exit(0)
