"""Moves jobs within their machines while they run on: all of them, or none.

1. Each source node detaches its module, and sends the module's record over the fabric to the target node.
2. Once every record has arrived, the move is decided, and the targets attach to the workers.

Until then each source keeps a copy of its record, and attaches again if the move is given up. A worker runs
on throughout. Only what it asks of its node waits, for as long as it is detached.
"""

from collections.abc import Sequence

from hcrt.host.lifecycle.core import Core, MoveEnded, Send
from hcrt.host.lifecycle.crews import Crews
from hcrt.host.lifecycle.run import Run
from hcrt.schedule.commands import Move, worker_nodes
from hcrt.schedule.mover import Reports
from hcrt.wire.blob import Blob
from hcrt.wire.control import Attach, Detach, Detached, Forget, Gone, ModuleMessage, Reattached


class Handover:
    def __init__(self, core: Core, crews: Crews, move: Move, runs: Sequence[Run]) -> None:
        self._core = core
        self._crews = crews
        self._move = move
        self._transfers = dict(zip(runs, move.transfers, strict=True))
        self._options = {run: core.jobs[transfer.job].options for run, transfer in self._transfers.items()}
        self._targets = {run: worker_nodes(self._options[run], self._transfers[run].target) for run in runs}
        self._records: dict[Run, dict[int, Detached]] = {run: {} for run in runs}  # By rank.
        self._awaited = {(run, rank) for run in runs for rank in run.crew.present.values()}
        self._is_decided = False
        for run in runs:
            run.detour, run.crew.is_detached = self, True
            run.enter("detaching")
            for node, rank in run.crew.present.items():
                core.commands.append(Send([node], Detach(run.crew.id, move.id, self._targets[run][rank])))

    def handle(self, run: Run, rank: int, message: ModuleMessage, blobs: Sequence[Blob]) -> None:
        match message:
            case Detached(move=self._move.id) if message.error:
                return self.abort(f"rank {rank} {message.error}")
            case Detached(move=self._move.id):
                self._records[run][rank] = message
            case Reattached(move=self._move.id) | Gone():
                pass
            case _:
                return
        self._awaited.discard((run, rank))
        if not self._awaited:
            self._end("") if self._is_decided else self._decide()

    def expire(self, run: Run) -> None:
        self.abort(f"its modules did not reach their new nodes in {run.allowed:.0f} s")

    def abort(self, why: str) -> None:
        if self._is_decided:  # The targets carry out any later command once they have attached.
            return self._end("")
        for run, transfer in self._transfers.items():
            crew, targets = run.crew, self._targets[run]
            for rank, node in enumerate(crew.nodes):
                if targets[rank] != node:
                    self._core.commands.append(Send([targets[rank]], Forget(crew.id, self._move.id, rank)))
            self._attach(run, transfer.source)
        self._core.scheduler.move_failed(self._core.now, self._move.id, why)
        self._end(why)

    def _decide(self) -> None:
        self._is_decided = True
        reports: Reports = {}
        for run, transfer in self._transfers.items():
            records, crew = self._records[run], run.crew
            paths = [records[rank].path if rank in records else () for rank in range(len(crew.nodes))]
            reports[transfer.job] = paths, sum(record.size for record in records.values()), 0.0
            crew.relocate(self._move.id, self._targets[run])
            self._attach(run, transfer.target)
            self._awaited.update((run, rank) for rank in crew.present.values())
            run.enter("attaching")
        self._core.scheduler.moved(self._core.now, self._move.id, reports)

    def _attach(self, run: Run, granted: tuple[int, ...]) -> None:
        crew, each = run.crew, len(granted) // len(run.crew.nodes)
        nodes = granted[:: self._options[run].threads]
        for node, rank in crew.present.items():
            own = granted[rank * each : (rank + 1) * each]
            self._core.commands.append(Send([node], Attach(crew.id, self._move.id, rank, own, nodes)))
        crew.is_detached = False
        self._crews.pass_barrier(crew)

    def _end(self, why: str) -> None:
        for run in self._transfers:
            run.detour = None
            run.enter("running")
        self._core.commands.append(MoveEnded(self._move.id, why))
