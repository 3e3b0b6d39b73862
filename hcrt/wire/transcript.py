"""What a node keeps of its modules' work, so that a new host can take over where the last one stopped."""

from typing import Any

import msgspec
from msgspec import Struct

from hcrt.schedule.commands import Gpus
from hcrt.wire.control import Batch, HoldAt, NodeEvent, Output, Spawn, Usage
from hcrt.wire.roster import Place

# Blobs stay as they are while a transcript is in use, and leave their process as bytes.
encode_with_blobs = msgspec.msgpack.Encoder(enc_hook=lambda blob: blob.view).encode


class Work(Struct, array_like=True, gc=False):
    """What a crew has been given to do. Nodes keep it unread."""

    turn: int  # It counts up, and so orders the crews of a job that has moved.
    jobs: list[int]
    attempts: list[int]
    size: int  # Of the crew.
    resumes: bool
    gpus: Gpus


class Transcript(Struct, array_like=True, gc=False):
    """One module's part in one run: what it has told the host, which may not have been recorded."""

    crew: int
    rank: int
    own: list[Place]  # The nodes that are its rank's, the one that holds it first.
    serial: int = 0  # Of the module's last `Output`.
    order: Spawn | Batch | None = None  # None if it has no work that is unsettled.
    events: list[tuple[NodeEvent, list[Any]]] = []  # With their blobs.
    usage: Usage | None = None
    outputs: list[Output] = []
    logged: tuple[int, int] = (0, 0)  # A job, and the rank's lines in its log that come before `outputs`.
    terminated_at: int | None = None  # How many of the events came before a `Terminate`.
    hold: HoldAt | None = None  # The latest.
    was_let_go: bool = False  # From a safe point, at some time.
    move: int = 0  # If its worker waits to be attached, the move in which it was detached.


# By node. One that is new, or whose predecessor died, has None.
Transcripts = dict[int, list[Transcript] | None]
