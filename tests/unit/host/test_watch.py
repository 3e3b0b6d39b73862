"""The host's verdicts on nodes that never say a word."""

from types import SimpleNamespace

from hcrt.host import watch
from hcrt.wire.loop import Loop

STARVED, STOPPED, REMOTE = ranks = 1, 2, 3


def test_silence_alone_condemns_only_a_node_on_another_machine():
    loop, down, same = Loop(), [], {rank: rank for rank in ranks}
    roster = SimpleNamespace(nodes=same, ranks=same, nearby=lambda rank: rank != REMOTE)
    links = SimpleNamespace(heard=lambda rank: 0.0)
    told = []
    verdicts = watch.Watch(
        loop,
        0.001,
        roster,
        links,
        None,
        lambda node, *_: down.append(node),
        None,
        lambda *news: told.append(news),
    )
    for _ in range(2):  # The agent repeats it for as long as the node is stopped.
        verdicts.rank_down(STOPPED, dead=False)
    loop.run(until=lambda: REMOTE in down)
    assert down == [STOPPED, REMOTE] and told == [(REMOTE, False)]
