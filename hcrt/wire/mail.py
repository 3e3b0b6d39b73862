"""The messages behind `hcrt.net`.

A letter stays with its sender's node until the receiving worker has taken it. If that worker has moved or not
begun, its node bounces the letter, and the sender's node asks the host for the address and tries again. The
receiver's count of what it has had from each sender moves with it, drops repeats and restores the order.
"""

from msgspec import Struct

from hcrt.wire.requests import Message, Payload

Addressee = tuple[int | str, int]  # A job, by id or by name, and a rank of it.


class Letter(Struct, array_like=True, gc=False):
    sender: tuple[int, int]  # Job and rank.
    attempt: int
    to: Addressee
    number: int  # Counts from 1 for each sender and addressee.
    previous: int  # The one that comes before it, leaving out those whose sending failed.
    taken: int  # The sender knows that all up to this one were taken.
    collective: bool


class Post(Message):
    """From a worker: one body, for one addressee or for several in a broadcast."""

    letters: list[Letter]
    body: Payload
    mode: str
    again: bool  # It was sent before the job was saved. It gets no answer, and is never given up.


class Posted(Message):
    """To that worker: the letters have reached their nodes, or wait for a job that has not begun."""

    error: str = ""
    unreachable: bool = False


class Parcel(Struct, array_like=True, gc=False):
    letter: Letter
    serial: int  # At the sender's node.
    node: int
    crew: int
    job: int


class Parcels(Message):
    """The header of a body on the fabric. Each node that gets it picks out its own."""

    parcels: list[Parcel]
    is_blob: bool


class Mail(Message):
    """To the receiving worker."""

    parcel: Parcel
    origin: int
    body: Payload


class Taken(Message):
    """From the receiving worker, by way of both nodes, which are named so that each knows what to do."""

    origin: int
    serial: int
    bounced: bool = False


class Cleared(Message):
    """To the sending worker: this letter needs keeping no longer."""

    job: int
    to: Addressee
    number: int


class ForHost(Message):
    pass


class ForNode(Message):
    pass


class Locate(ForHost):
    to: Addressee


class Located(ForNode):
    """The host's answer: an address, an error, or neither if the job has not begun."""

    to: Addressee
    address: tuple[int, int, int] | None = None  # Node, crew and job.
    error: str = ""
    may_come: bool = False  # There is no such job, but one may yet be submitted.


ForWorker = Mail | Posted | Cleared
MailOrder = Located | ForWorker
MailTidings = Locate | Post | Taken
