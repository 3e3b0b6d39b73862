"""What a node and its fork server say to each other, and what a new worker is given."""

import signal
from typing import NamedTuple

from hcrt.wire.control import Spawn
from hcrt.wire.requests import Message

SERVER_FD = 100
# Makes a fork server kill its workers, and start none until `Unfence`: the host has given their work away.
FENCE = signal.SIGUSR1


class Preload(Message):
    modules: tuple[str, ...]
    path: tuple[str, ...]


class Preloaded(Message):
    """The answer to a `Preload` that names modules."""

    error: str


class Descriptors(NamedTuple):
    """The worker's ends of all that joins it to its node."""

    stdout: int
    stderr: int
    pmi: int
    channel: int
    page: int
    spool: int  # Outcomes wait in this pipe until the node has a reason to look.
    tickets: int  # Rank 0 takes a byte for each further job of a batch; the node takes back the rest.
    unread_stdout: int  # The node's ends, to see whether it has read everything.
    unread_stderr: int


# Where a worker finds them: above the numbers that shell scripts use.
WORKER_FDS = Descriptors(1, 2, *range(SERVER_FD + 1, SERVER_FD + 8))


class Fork(Message):
    """Sent with the `Descriptors`."""

    hire: Spawn
    env: dict[str, str]


class Signal(Message):
    crew: int
    number: int


class Unfence(Message):
    """The node is past the orders that it was sent before the host gave it up."""


class Exited(Message):
    crew: int
    code: int  # Minus the signal's number, if one ended it.
