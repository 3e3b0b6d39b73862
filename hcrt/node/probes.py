"""`hcrt ping`, `fault` and `heal`, at the nodes."""

from typing import Any

from hcrt.errors import Refused, Unreachable
from hcrt.fabric.fabric import Coverage, Receipt
from hcrt.fabric.outside import TICK_SECONDS
from hcrt.node.uplink import Uplink
from hcrt.wire.channel import encode
from hcrt.wire.control import Inject, Probe, Probed

_HEALING_LOOK, _MOST_HEALING_LOOKS = 0.05, 100


def probe(uplink: Uplink, command: Probe) -> None:
    def answer(**findings: Any) -> None:
        uplink.tell(Probed(command.serial, findings))

    def sent(receipt: Receipt | Unreachable) -> None:
        if isinstance(receipt, Unreachable):
            answer(delivered=False, seconds=None, paths=[], reason=str(receipt))
        else:
            paths = [list(map(uplink.network.name, path)) for path in receipt.paths]
            answer(delivered=True, seconds=receipt.seconds, paths=paths)

    def covered(coverage: Coverage) -> None:
        answer(reached=len(coverage.reached), steps=coverage.steps, seconds=coverage.seconds)

    header, body = encode(command), bytes(command.size)
    try:
        if command.target is None:
            uplink.fabric.broadcast(uplink.network.nodes, header, body, tree=command.tree, done=covered)
        else:
            uplink.fabric.send(
                command.target,
                header,
                body,
                mode=command.mode,
                route=command.route,
                all_copies=True,
                done=sent,
            )
    except Refused as error:
        uplink.tell(Probed(command.serial, error=str(error)))


def inject(uplink: Uplink, command: Inject) -> None:
    if command.ends:
        uplink.fabric.inject(command.ends, command.corrupt)
        uplink.tell(Probed(command.serial))
        return

    def answer_when_whole(looks: int) -> None:
        """The fabric has to discover the healing too. Real faults may outlast it, hence the limit."""
        if uplink.fabric.is_whole or not looks:
            uplink.tell(Probed(command.serial))
        else:
            uplink.loop.after(_HEALING_LOOK, lambda: answer_when_whole(looks - 1))

    # Until the next heartbeats have crossed its links, a neighbour may yet come to suspect this node.
    delay = TICK_SECONDS + _HEALING_LOOK if uplink.fabric.heal() else 0
    uplink.loop.after(delay, lambda: answer_when_whole(_MOST_HEALING_LOOKS))
