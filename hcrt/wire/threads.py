"""Slow work beside a loop. A node that stops beating while it waits for memory or a disk seems dead."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from hcrt.wire.loop import Loop

T = TypeVar("T")


def in_thread(loop: Loop, work: Callable[[], T], then: Callable[[T | None], object]) -> None:
    """Call `then` from the loop with the result of `work`, or with None if that has raised OSError."""
    result: T | None = None

    def run() -> None:
        nonlocal result
        try:
            result = work()
        except OSError:
            result = None
        os.eventfd_write(signal, 1)

    def hand_over() -> None:
        loop.unwatch(signal)
        os.close(signal)
        then(result)

    try:
        signal = os.eventfd(0, os.EFD_CLOEXEC)
    except OSError:
        loop.after(0, lambda: then(None))
        return
    loop.watch(signal, hand_over)
    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # The user is at `ulimit -u`.
        run()
