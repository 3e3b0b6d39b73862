"""What a client or a launcher starts. Its argument is the owner's socket: a descriptor's number, or a path.
For agents that are to join a live launch, it is the folder of their rendezvous.

Of a launcher's processes on one machine, the first becomes the agent. The others import next to nothing.
"""

import os
import signal
import sys

from hcrt.ranks.arrival import open_meeting

signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Hydra's notice that a process has failed.
# Held back until the host can act on them: they must stop a launch in good order.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
meeting = open_meeting(keep=[int(sys.argv[1])] if sys.argv[1].isdecimal() else [])
if meeting.rank == 0 or meeting.await_role():
    from hcrt.agent.startup import run

    run(meeting, sys.argv[1])
os._exit(0)
