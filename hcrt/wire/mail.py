"""What workers, nodes and the host tell each other in order to deliver the messages of `hcrt.net`.

A message stays with its sender's node until the receiving worker has taken it. If that worker has moved or
not begun, its node bounces the message, and the sender's node asks the host for the address and tries again.
The receiver's count of what it has had from each sender moves with it, drops repeats and restores the order.
So whenever a message may have been lost, it is safe to send it again.
"""

from msgspec import Struct

from hcrt.wire.requests import Message, Payload

Party = tuple[int, int]  # A job and a rank of it.
Address = tuple[int, int]  # A node and a crew.


class MessageHeader(Struct, array_like=True, gc=False):
    """All of a message but its body. Checkpoints hold these, so the fields keep their order."""

    sender: Party
    attempt: int
    to: Party
    number: int  # Counts from 1 for each sender and receiver. Number 0 is empty, and only tells `taken`.
    previous: int  # The one that comes before it, leaving out those whose sending failed.
    taken: int  # The sender knows that all up to this one were taken.
    collective: bool


class Post(Message):
    """From a worker: one body, for one receiver or for several in a broadcast."""

    messages: list[MessageHeader]
    body: Payload
    mode: str
    again: bool  # It has been sent before. It gets no answer, and is never given up.


class Posted(Message):
    """To that worker: the messages have reached their nodes, or wait for a job that has not begun."""

    error: str = ""
    unreachable: bool = False


class Envelope(Struct, array_like=True, gc=False):
    """A message with the address that it is being sent to."""

    message: MessageHeader
    serial: int  # At the sender's node.
    node: int
    crew: int


class Envelopes(Message):
    """The header of a body on the fabric. Each node that gets it picks out its own."""

    envelopes: list[Envelope]
    is_blob: bool


class Incoming(Message):
    """To the receiving worker: a message that has reached its node."""

    envelope: Envelope
    origin: int
    body: Payload


class Taken(Message):
    """From the receiving worker, by way of its node, to the node that keeps these messages."""

    origin: int
    serials: list[int]
    bounced: bool = False


class Cleared(Message):
    """To the sending worker: these messages need keeping no longer."""

    messages: list[MessageHeader]


class ForHost(Message):
    pass


class ForNode(Message):
    pass


class Locate(ForHost):
    to: Party


class Located(ForNode):
    """The host's answer: an address, an error, or neither if the job has not begun."""

    to: Party
    address: Address | None = None
    error: str = ""


class Undelivered(ForHost, ForNode, tag="Bequest"):  # Run directories hold it, and `Post`, under these tags.
    """What a rank that has ended sent to a rank of another job, and that one has not taken.

    The host keeps a copy, and hands it to another node if the first goes down or the receiver starts again.
    """

    to: Party
    posts: list[Post]


class Question(ForHost):
    """From a worker, which may get an `Answer`."""

    crew: int
    serial: int
    asker: Party


class Lookup(Question):
    name: str


class Stalled(Question):
    """Can this wait still end? It is asked again and again, and answered only if not."""

    seconds: float
    peer: Party | None  # The one rank that can end it, if not just any can.
    writers: list[int]  # The jobs that the asker has had messages from.


class Answer(ForNode):
    crew: int
    serial: int
    job: int = 0
    error: str = ""
    may_come: bool = False  # There is no such job, but one may yet be submitted.


ForWorker = Incoming | Posted | Cleared | Answer
MailCommand = Located | Undelivered | ForWorker
MailEvent = Locate | Post | Taken | Undelivered | Lookup | Stalled
