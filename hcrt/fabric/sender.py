"""The source's half of delivery: it sends each flow in order, and goes back to the first piece that is lost.

Silence never makes it send data again, since a slow path looks the same as a broken one. It sends a probe,
which queues behind the data. Only an answer that shows a gap makes it go back.

A broadcast is one message in the flow to each member. While all goes well, one packet down a tree serves
them all. A flow that loses a piece leaves the tree, and gets the rest like any other message.
"""

from dataclasses import dataclass

from hcrt.errors import Unreachable
from hcrt.fabric.flow import Done, Flow, Transmission, Tree
from hcrt.fabric.frames import Ack, Branch, Bytes, Packet, Piece, Sequencing
from hcrt.fabric.health import LinkHealth
from hcrt.fabric.outside import TICK_SECONDS, Outside, Receipt
from hcrt.fabric.router import SILENT_TICKS, Router
from hcrt.topology.broadcast import broadcast_tree
from hcrt.topology.kini import start_walk
from hcrt.topology.network import Network
from hcrt.wire.blob import Blob

CUT_OFF_TICKS = 20  # Far longer than a busy machine keeps a process waiting.
STALLED_TICKS = 240  # For faults that let the beats through.


@dataclass
class _Lingering:
    """An acknowledged message that waits for the stamps of its other copies."""

    message: Transmission
    receipt: Receipt
    ticks: int = 0


class Sender:
    def __init__(
        self, network: Network, node: int, health: LinkHealth, router: Router, outside: Outside
    ) -> None:
        self._network = network
        self._node = node
        self._health = health
        self._router = router
        self._now = outside.now
        self._flows: dict[int, Flow] = {}
        self._lingering: dict[tuple[int, int, int | None], _Lingering] = {}

    def send(
        self, target: int, header: bytes, body: bytes | Blob, way: str, done: Done, all_copies: bool = False
    ) -> None:
        """Send to another node. `way` is "single", "redundant" or "kini"."""
        message = Transmission(header, body, way, done, self._now())
        message.all_copies = all_copies
        flow = self._flow(target)
        flow.add(message)
        self._pump([flow])

    def broadcast(self, targets: list[int], header: bytes, body: bytes | Blob, kind: str, done: Done) -> None:
        """Send to other nodes, and call `done` once for each."""
        flows = [self._flow(target) for target in targets]
        message = Transmission(header, body, Tree(kind, flows), done, self._now())
        for flow in flows:
            flow.add(message)
        self._pump(flows)

    def _flow(self, target: int) -> Flow:
        if target not in self._flows:
            self._flows[target] = Flow(target)
        return self._flows[target]

    def _pump(self, flows: list[Flow]) -> None:
        while flows:
            flow = flows.pop()
            while flow.may_send():
                message, index = flow.pending[0]
                tree = message.way
                if isinstance(tree, Tree) and flow in tree.flows:
                    tree.ready[flow] = None
                    if len(tree.ready) == len(tree.flows):
                        flows.extend(tree.flows)
                        self._multicast(tree, message, index)
                    break
                piece, body = message.cut(index)
                self._unicast(flow, message, flow.seq(index), piece, body)
                flow.sent(piece.cost)

    def _unicast(
        self, flow: Flow, message: Transmission, seq: Sequencing, piece: Piece | None, body: Bytes | None
    ) -> None:
        node, target, launch = self._node, flow.target, self._router.launch
        if message.way == "redundant":
            routes = self._health.disjoint_routes(target)
            message.copies = len(routes)
            for copy in routes:
                launch(Packet([node], target, seq, piece, copy, redundant=True), body)
        elif message.way == "kini":
            launch(Packet([node], target, seq, piece, walk=start_walk(node)), body)
        elif not self._health.faults:
            launch(Packet([node], target, seq, piece), body)
        elif route := self._health.route(target):
            launch(Packet([node], target, seq, piece, route), body)

    def _multicast(self, tree: Tree, message: Transmission, index: int) -> None:
        if tree.branches is None:
            tree.branches = self._lay_out(tree)
        piece, body = message.cut(index)
        self._router.launch(Packet([self._node], self._node, None, piece, branches=tree.branches), body)
        tree.ready.clear()
        for flow in tree.flows:
            flow.sent(piece.cost)

    def _lay_out(self, tree: Tree) -> list[Branch]:
        seqs = {flow.target: flow.seq() for flow in tree.flows}
        children = broadcast_tree(self._network, self._node, seqs, self._health.faults, tree.kind)
        tree.flows = {flow: None for flow in tree.flows if flow.target in children}
        tree.parents = {child: node for node, below in children.items() for child in below}
        branches = {node: Branch(node, seqs.get(node), []) for node in children}
        for node, below in children.items():
            branches[node].branches.extend(branches[child] for child in below)
        return branches[self._node].branches

    def _leave_trees(self, flow: Flow, messages: list[Transmission]) -> None:
        """Serve a flow by itself, so that the other members of these broadcasts need not wait for it."""
        waiting: list[Flow] = []
        for tree in (message.way for message in messages):
            if isinstance(tree, Tree) and flow in tree.flows:
                del tree.flows[flow]
                tree.ready.pop(flow, None)
                if len(tree.ready) == len(tree.flows):
                    waiting.extend(tree.ready)
        self._pump(waiting)

    def acknowledged(self, ack: Ack) -> None:
        target = ack.path[-1]
        flow = self._flows[target]
        if ack.epoch != flow.epoch:
            return
        complete = flow.acknowledge(ack.expected)
        if ack.verdict == "gap" and ack.attempt == flow.attempt and flow.flying:
            self._leave_trees(flow, [flow.flying[0][0]])
            flow.go_back()
        self._pump([flow])
        for number, message in complete:
            receipt = Receipt([ack.last_path], self._now() - message.started)
            if message.all_copies:
                self._lingering[target, ack.epoch, number] = _Lingering(message, receipt)
            else:
                message.done(target, receipt)
        if self._lingering:
            self._note_copy(ack)
        if ack.verdict == "refused":
            self.give_up(target, "it has no room for the message")

    def _note_copy(self, ack: Ack) -> None:
        key = (ack.path[-1], ack.epoch, ack.answers)
        if lingering := self._lingering.get(key):
            paths = lingering.receipt.paths
            if ack.path not in paths:
                paths.append(ack.path)
            if len(paths) >= lingering.message.copies:
                self._lingering.pop(key).message.done(ack.path[-1], lingering.receipt)

    def give_up(self, target: int, reason: str) -> None:
        """Fail all that is on its way to a node. Later messages start afresh."""
        flow = self._flow(target)
        self._flows[target] = Flow(target, flow.epoch + 1)
        messages = flow.messages()
        self._leave_trees(flow, messages)
        for message in messages:
            message.done(target, self.unreachable(target, reason))

    def unreachable(self, target: int, reason: str) -> Unreachable:
        name = self._network.name
        return Unreachable(f"node {name(self._node)} cannot send to node {name(target)}: {reason}")

    def is_obsolete(self, packet: Packet) -> bool:
        """Tell whether a packet that has not left yet, such as the copy on a slow path, need not."""
        if packet.seq is None or packet.piece is None or packet.branches is not None:
            return False
        flow, seq = self._flows[packet.target], packet.seq
        is_current = (seq.epoch, seq.attempt) == (flow.epoch, flow.attempt)
        return not is_current or seq.first + packet.piece.index < flow.acknowledged

    def tick(self) -> None:
        for flow in [flow for flow in self._flows.values() if flow.flying]:
            flow.stalled += 1
            if flow.stalled > 1:
                self._look_into(flow)
        for key, lingering in list(self._lingering.items()):
            lingering.ticks += 1
            if lingering.ticks >= SILENT_TICKS:
                self._lingering.pop(key).message.done(key[0], lingering.receipt)

    def _look_into(self, flow: Flow) -> None:
        flow.cut_off = 0 if self._health.route(flow.target) else flow.cut_off + 1
        # An old fault needs no second wait, beyond the time to notice that it has just healed.
        if flow.cut_off >= (SILENT_TICKS if self._health.age >= CUT_OFF_TICKS else CUT_OFF_TICKS):
            self.give_up(flow.target, "faults cut every path")
        elif flow.stalled >= STALLED_TICKS:
            self.give_up(flow.target, f"nothing has got through for {STALLED_TICKS * TICK_SECONDS:.0f} s")
        elif flow.cut_off:
            self._leave_trees(flow, flow.messages())
            self._pump([flow])
        else:
            self._probe(flow)

    def _probe(self, flow: Flow) -> None:
        message = flow.flying[0][0]
        tree = message.way
        if isinstance(tree, Tree) and flow in tree.flows:
            path = tree.path_to(flow.target)
            if self._health.faults.spare(path):
                self._router.launch(Packet([self._node], flow.target, flow.seq(), None, path), None)
                return
        self._unicast(flow, message, flow.seq(), None, None)
