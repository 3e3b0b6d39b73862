"""Lets a rank finish its business after MPI has failed in it.

When a machine is lost, MPI may raise an error, but may as well abort, exit, crash or hang. It does so inside
a call from the poller, where the rank's own state is whole. So the rank goes on from there, on top of the
broken call, and never returns to it. The agent sends SIGABRT to one that hangs.
"""

import ctypes
import logging
import os
import signal
import threading

from hcrt.wire.loop import Callback, Loop

log = logging.getLogger(__name__)

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_handlers: list[object] = []  # C code holds no reference.


def outlive_mpi(loop: Loop, break_off: Callback, finish: Callback) -> None:
    """When MPI fails, call `break_off`. If the loop cannot go on after that, call `finish` in its place."""
    from mpi4py import MPI

    def poll() -> float | None:
        try:
            return poll_mpi()
        except MPI.Exception as error:
            log.info("MPI has failed: %s", str(error).splitlines()[0])
            break_off()
            return 0

    def on_crash(_: int) -> None:
        if threading.current_thread() is not threading.main_thread():  # One of MPI's own.
            os.eventfd_write(bell, 1)
            threading.Event().wait()
        try:
            log.info("MPI has crashed, as it may when a rank is lost")
            break_off()
            finish()
            os._exit(0)
        finally:
            os._exit(1)

    poll_mpi, loop.poller = loop.poller, poll
    bell = os.eventfd(0, os.EFD_CLOEXEC)
    loop.watch(bell, lambda: (os.eventfd_read(bell), break_off()))
    libc = ctypes.CDLL(None)
    _handlers.append(handler := _Handler(on_crash))
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        libc.signal(number, handler)
    libc["__cxa_atexit"](handler, None, None)
