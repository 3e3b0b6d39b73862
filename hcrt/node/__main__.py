"""A node's fork server, whose argument is its socket. Its imports wait for a request, to speed the launch."""

import os
import select
import sys

channel = int(sys.argv[1])
os.closerange(3, channel)  # The launcher's, which workers must not keep open.
if os.getsid(0) != os.getpid():
    os.setsid()  # A launcher that kills the node's process group leaves this to clean up.
listener = select.poll()
listener.register(channel, select.POLLIN)
# One that has started anew has its memory as a further argument, and workers to look after.
if sys.argv[2:] or not listener.poll()[0][1] & select.POLLHUP:
    from hcrt.node.forkserver import serve

    # A worker runs from here, with nothing of the server on its stack, and exits as Python always does.
    serve(*sys.argv[2:])()
