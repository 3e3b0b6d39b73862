import socket

from hcrt.node.batches import Batches
from hcrt.wire.blob import Blob
from hcrt.wire.control import Outcome, spool, unspool
from hcrt.wire.loop import Loop
from hcrt.wire.page import private_page


def test_outcomes_come_whole_however_much_the_kernel_holds():
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    outcomes = [Outcome(job, 0, 0, bytes(3001)) for job in range(40)]
    assert sum(theirs.send(spool(outcome)) for outcome in outcomes) > 1 << 16
    batches = Batches(Loop(), 1, 0, private_page(0), [Blob(end.detach(), 0) for end in (ours, theirs)], None)
    assert list(unspool(batches.take_outcomes())) == outcomes
    batches.close()
