"""`hcrt ping`, `fault` and `heal`, at the nodes."""

from typing import TYPE_CHECKING, Any

from hcrt.errors import Refused, Unreachable
from hcrt.fabric.fabric import Coverage, Receipt
from hcrt.fabric.outside import TICK_SECONDS
from hcrt.wire.channel import encode
from hcrt.wire.control import Inject, Probe, Probed

if TYPE_CHECKING:
    from hcrt.node.node import Node

_HEALING_LOOK, _MOST_HEALING_LOOKS = 0.05, 100


def probe(node: "Node", order: Probe) -> None:
    def answer(**findings: Any) -> None:
        node.tell(Probed(order.serial, findings))

    def sent(receipt: Receipt | Unreachable) -> None:
        if isinstance(receipt, Unreachable):
            answer(delivered=False, seconds=None, paths=[], reason=str(receipt))
        else:
            paths = [list(map(node.network.name, path)) for path in receipt.paths]
            answer(delivered=True, seconds=receipt.seconds, paths=paths)

    def covered(coverage: Coverage) -> None:
        answer(reached=len(coverage.reached), steps=coverage.steps, seconds=coverage.seconds)

    header, body = encode(order), bytes(order.size)
    try:
        if order.target is None:
            node.fabric.broadcast(node.network.nodes, header, body, tree=order.tree, done=covered)
        else:
            node.fabric.send(
                order.target, header, body, mode=order.mode, route=order.route, all_copies=True, done=sent
            )
    except Refused as error:
        node.tell(Probed(order.serial, error=str(error)))


def inject(node: "Node", order: Inject) -> None:
    if order.ends:
        node.fabric.inject(order.ends, order.corrupt)
        node.tell(Probed(order.serial))
        return

    def answer_when_whole(looks: int) -> None:
        """The fabric has to discover the healing too. Real faults may outlast it, hence the limit."""
        if node.fabric.is_whole or not looks:
            node.tell(Probed(order.serial))
        else:
            node.loop.after(_HEALING_LOOK, lambda: answer_when_whole(looks - 1))

    # Until the next heartbeats have crossed its links, a neighbour may yet come to suspect this node.
    delay = TICK_SECONDS + _HEALING_LOOK if node.fabric.heal() else 0
    node.loop.after(delay, lambda: answer_when_whole(_MOST_HEALING_LOOKS))
