"""Messages within and between jobs, sent from node to node over the fabric."""

import math
import numbers
import operator
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from hcrt.errors import Refused
from hcrt.topology import embedding
from hcrt.topology.network import parse_network
from hcrt.topology.permutation import benes_rounds
from hcrt.wire import page as slots
from hcrt.worker import link
from hcrt.worker.here import here
from hcrt.worker.mailbox import Mailbox

__all__ = ["Embedded", "broadcast", "embed", "permute", "recv", "send"]

T = TypeVar("T")


def send(obj: object, rank: int, job: str | int | None = None, mode: str = "single") -> None:
    """Send an object to a rank of this job, or of the job with this name or id.

    It arrives once, intact, and after all that this rank has sent there before. This returns when it has
    reached that rank's node, or is kept for a job that has not begun.

    Raises:
        Unreachable: Faults have left no path.
        Refused: There is no such job or rank, or the job has ended.
    """
    if mode not in ("single", "redundant"):
        raise Refused(f"unknown mode {mode!r}; write single or redundant")
    mailbox = _mailbox()
    if job is None:
        job = mailbox.job
    elif not isinstance(job, str):
        job = _number(job, "the job must be a name or an id")
    elif job != job.encode(errors="replace").decode():
        raise Refused(f"the job's name {job!r} is not UTF-8")
    mailbox.send(obj, job, [_number(rank, "the rank must be a number")], mode, collective=False)


def recv(timeout: float | None = None) -> Any:
    """Return the next object that anyone has sent to this rank.

    Raises:
        TimeoutError: Nothing came in `timeout` seconds.
        Unreachable: Messages were lost with an earlier attempt of this job; or there is no timeout, and
            nobody is left who could send.
    """
    if timeout is not None and (not isinstance(timeout, numbers.Real) or math.isnan(timeout)):
        raise Refused(f"the timeout must be a number of seconds, not {timeout!r}")
    return _mailbox().receive(None, timeout)


def broadcast(obj: T, root: int = 0) -> T:
    """Return the root's object on every rank of this job. All must call it."""
    mailbox, place = _mailbox(), here()
    if root not in range(place.size):
        raise Refused(f"the root must be a rank from 0 to {place.size - 1}, not {root!r}")
    if place.rank != root:
        received: T = mailbox.receive(int(root), None)
        return received
    others = [rank for rank in range(place.size) if rank != root]
    mailbox.send(obj, mailbox.job, others, "single", collective=True)
    return obj


def permute(obj: T, to: int | Sequence[int]) -> T:
    """Send each rank's object to the rank `to`, and return the one that comes here. All must call it.

    The job must have 2^D ranks. Neighbours swap objects in at most 2D - 1 rounds. Given every rank's
    destination as a list, the ranks need not first gather them over MPI.
    """
    mailbox, place = _mailbox(), here()
    if hasattr(to, "__len__"):
        targets = list(map(operator.index, to))  # type: ignore[arg-type]
    else:
        from mpi4py import MPI

        targets = MPI.COMM_WORLD.allgather(operator.index(to))
    if len(targets) != place.size:
        raise Refused(f"`to` lists {len(targets)} ranks, and the job has {place.size}")
    for bit, swapping in benes_rounds(targets):
        if place.rank in swapping:
            partner = place.rank ^ 1 << bit
            mailbox.send(obj, mailbox.job, [partner], "single", collective=True)
            obj = mailbox.receive(partner, None)
    return obj


class Embedded(NamedTuple):
    place: tuple[int, ...] | None  # Coordinates, or a hex corner's level and index. None for a spare rank.
    neighbours: list[int]  # Ranks of the job. On a ring or torus: before and after, on each axis.
    comm: Any  # A Cartesian or graph communicator of the ranks that have a place; COMM_NULL for the others.
    cells: list[tuple[int, ...]]  # The ranks at the corners of each hex-cell.
    dilation: int  # The most hops between two neighbours, on the job's present nodes.
    congestion: int  # The most pairs of neighbours that share a link.
    expansion: float  # The job's ranks for each that has a place.


def embed(guest: str) -> Embedded:
    """Lay "ring", "torus:AxB", "torus:AxBxC" or "hex" on this job's ranks. All must call it."""
    from mpi4py import MPI

    _mailbox()
    assert link.current
    link.current.page[slots.EMBEDDED] = link.current.page[slots.JOB]  # Moves then keep its pieces together.
    network, me = parse_network(*link.current.setup.network), here()
    laid = embedding.embed(network, [network.parse_node(name) for name in me.nodes], guest)
    place, neighbours = laid.places[me.rank], laid.neighbours[me.rank]
    order = sorted(filter(None, laid.places))
    key = order.index(place) if place and laid.dims else me.rank
    placed: Any = MPI.COMM_WORLD.Split(0 if place else MPI.UNDEFINED, key)
    comm = placed
    if place:
        if laid.dims:
            comm = placed.Create_cart(laid.dims, periods=[True] * len(laid.dims))
        else:
            comm = placed.Create_dist_graph_adjacent(neighbours, neighbours)
        placed.Free()
    return Embedded(place, neighbours, comm, laid.cells, laid.dilation, laid.congestion, laid.expansion)


def _mailbox() -> Mailbox:
    if not (link.current and link.current.progress):
        raise Refused("hcrt.net works only in a job: a function, or a script run by hcrt's own Python")
    if threading.current_thread() is not threading.main_thread():
        raise Refused("hcrt.net works only in a job's main thread")
    mailbox: Mailbox = link.current.progress.open_mailbox()
    return mailbox


def _number(value: Any, rule: str) -> int:
    """Nodes cannot decode anything else."""
    if not hasattr(value, "__index__") or abs(operator.index(value)) >= 2**63:
        raise Refused(f"{rule}, not {value!r}")
    return int(value)
