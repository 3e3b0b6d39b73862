"""Messages between nodes: exactly once, in order for each sender and receiver, and only along links.

No callback runs inside the call that causes it, except those of the sends that `node_down` fails.
A body must not change until its `done`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from hcrt.errors import Refused, Unreachable
from hcrt.fabric.links import Links
from hcrt.fabric.outside import Coverage, Delivery, Receipt
from hcrt.fabric.wiring import Wiring
from hcrt.topology.faults import Faults
from hcrt.topology.network import Network
from hcrt.wire.blob import LARGE, Blob
from hcrt.wire.loop import Loop

__all__ = ["Coverage", "Delivery", "Fabric", "Receipt"]

_WAYS = {("single", "sdf"): "single", ("redundant", "sdf"): "redundant", ("single", "kini"): "kini"}
_TREES = ("binomial", "yoon")  # The default first.
_DEAD = "that node is dead"


def _ignore(outcome: object) -> None:
    pass


class Fabric:
    def __init__(
        self,
        loop: Loop,
        links: Links,
        network: Network,
        node: int,
        ranks: Mapping[int, int],
        deliver: Callable[[Delivery], object],
        on_faults: Callable[[Faults], object],
    ) -> None:
        self._loop = loop
        self._links = links
        self._network = network
        self._node = node
        self._wiring = Wiring(loop, links, network, node, ranks, deliver, on_faults)
        self._endpoint = self._wiring.endpoint
        self.allocate = self._wiring.allocate
        self.dead: set[int] = set()

    def send(
        self,
        target: int,
        header: bytes,
        body: bytes | Blob = b"",
        *,
        mode: str = "single",
        route: str = "sdf",
        all_copies: bool = False,
        done: Callable[[Receipt | Unreachable], object] | None = None,
    ) -> None:
        """Send a message, and call `done` once it is acknowledged or given up.

        A message that is given up has arrived once or not at all. With `all_copies`, the receipt of a
        redundant message waits up to 2 s for the path of every copy.
        """
        if (mode, route) not in _WAYS:
            raise Refused(
                f"cannot send in mode {mode!r} by route {route!r}; "
                "choose mode single with route sdf or kini, or mode redundant with route sdf"
            )
        self._check(target)
        tell, sender = done or _ignore, self._endpoint.sender
        if target == self._node:
            self._deliver_here(header, body)
            self._loop.after(0, lambda: tell(Receipt([[target]], 0.0)))
        elif target in self.dead:
            self._loop.after(0, lambda: tell(sender.unreachable(target, _DEAD)))
        else:
            sender.send(target, header, body, _WAYS[mode, route], lambda _, result: tell(result), all_copies)

    def broadcast(
        self,
        members: Iterable[int],
        header: bytes,
        body: bytes | Blob,
        *,
        tree: str | None = None,
        done: Callable[[Coverage], object] | None = None,
    ) -> None:
        """Send to each member, and call `done` once every one has acknowledged or is given up."""
        if tree is not None and tree not in _TREES:
            raise Refused(f"unknown broadcast tree {tree!r}; choose yoon or binomial")
        waiting = set(members) - self.dead
        self._check(*waiting)
        receipts: dict[int, Receipt] = {}

        def finish() -> None:
            steps = max((len(receipt.paths[0]) - 1 for receipt in receipts.values()), default=0)
            seconds = max((receipt.seconds for receipt in receipts.values()), default=0.0)
            (done or _ignore)(Coverage(frozenset(receipts), steps, seconds))

        def note(member: int, result: Receipt | Unreachable) -> None:
            waiting.remove(member)
            if isinstance(result, Receipt):
                receipts[member] = result
            if not waiting:
                finish()

        if self._node in waiting:
            self._deliver_here(header, body)
            self._loop.after(0, lambda: note(self._node, Receipt([[self._node]], 0.0)))
        elif not waiting:
            self._loop.after(0, finish)
        self._endpoint.sender.broadcast(sorted(waiting - {self._node}), header, body, tree or _TREES[0], note)

    def _check(self, *nodes: int) -> None:
        for node in nodes:
            if node not in self._network:
                raise Refused(f"{node} is no node of this {self._network.spec} of {self._network.size} nodes")

    def _deliver_here(self, header: bytes, body: bytes | Blob) -> None:
        if isinstance(body, Blob):
            body = body if len(body) >= LARGE else bytes(body.view)
        elif len(body) >= LARGE:
            data, body = body, Blob.allocate(len(body))
            body.view[:] = data
        self._loop.after(0, lambda: self._wiring.deliver(Delivery(self._node, header, body, [self._node])))

    def inject(self, ends: Sequence[int], corrupt: bool) -> None:
        """Break this node, or the link between it and the other end, without telling anyone."""
        for neighbour in self._wiring.ranks:
            if self._node in ends and (len(ends) == 1 or neighbour in ends):
                self._wiring.injected[neighbour] = corrupt

    def heal(self) -> bool:
        """Undo the injected faults, and return whether there were any."""
        injected, self._wiring.injected = self._wiring.injected, {}
        return bool(injected)

    @property
    def is_whole(self) -> bool:
        """Whether this node knows of no fault, beyond the nodes that the host has declared down."""
        health = self._endpoint.health
        return not health.faults.links and health.faults.nodes <= health.declared_down

    def node_down(self, node: int, for_good: bool) -> None:
        """Avoid a node from now on. If it is dead for good, messages to it fail at once."""
        self._endpoint.health.declare(node, down=True)
        if for_good:
            self.dead.add(node)
            if node in self._wiring.ranks:
                self._links.forget(self._wiring.ranks[node])
            self._endpoint.receiver.abandon(node)
            self._endpoint.sender.give_up(node, _DEAD)

    def node_up(self, node: int) -> None:
        self._endpoint.health.declare(node, down=False)

    def take_traffic(self) -> dict[int, int]:
        """Return the bytes sent to each neighbour since the last call, heartbeats aside."""
        traffic = dict(self._wiring.traffic)
        self._wiring.traffic.clear()
        return traffic
