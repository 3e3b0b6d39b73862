"""Three ranks on a triangle. One is killed with a long message announced, and the other two carry on."""

import os
import signal
import sys

# Hydra ends the launch unless each rank has a parent that ignores this signal and exits normally.
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
if child := os.fork():
    os.waitpid(child, 0)
    sys.exit()

import psutil  # noqa: E402

from tests.helpers.fabric_ranks import Node, Rank  # noqa: E402
from tests.helpers.program import all_ended  # noqa: E402

rank = Rank()
node = Node(rank, "tree-cube:1")
survivor, victim, other = node.network.nodes
if node.address == survivor:  # MPICH removes its shared memory only in MPI_Finalize.
    for mapping in psutil.Process().memory_maps():
        if "mpich_shm" in mapping.path:
            os.unlink(mapping.path)
    doomed = psutil.Process(rank.pids[node.ranks[victim]])
rank.comm.Barrier()

if node.address == victim:
    node.send(survivor, b"", bytes(500_000))
    os.kill(os.getpid(), signal.SIGKILL)
elif node.address == survivor:
    all_ended([doomed])
    node.send(victim, b"")
    node.send(other, b"", bytes(3 << 20))
    rank.loop.run(lambda: node.outcomes and node.received)
    node.fabric.node_down(victim, for_good=True)
    node.send(victim, b"")
    node.broadcast(node.network.nodes, b"", b"")
    rank.loop.run(lambda: len(node.outcomes) == 4)
    print(sorted(node.received), *node.outcomes[1:3], sorted(node.outcomes[3].reached), sep="\n", flush=True)
else:
    rank.loop.run(lambda: node.received)
    node.send(survivor, b"", bytes(3 << 20))
    rank.loop.run(lambda: len(node.received[survivor]) == 2 and node.outcomes and rank.links.flushed)
os._exit(0)
