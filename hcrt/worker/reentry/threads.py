"""Notices work that goes on beside a job's loop, and so is at no safe point."""

import queue
import sys
import threading
import time
import traceback
from types import FrameType

from hcrt.wire.installed import is_installed
from hcrt.worker.reentry import Declined

_POOLS = ("concurrent.futures", "multiprocessing", "joblib")
_TASK_TIMEOUT = 2.0  # Well within the time that the host allows for a pause.


def await_tasks() -> None:
    """Give pools a moment to finish what the last step has handed them, such as saving a frame."""
    deadline = time.monotonic() + _TASK_TIMEOUT
    while _has_tasks() and time.monotonic() < deadline:
        pass


def check() -> None:
    awaited = {thread.ident: thread.name for thread in threading.enumerate() if not thread.daemon}
    for number, stack in _stacks().items():
        for frame in stack:
            if not is_installed(frame.f_code.co_filename):
                raise Declined(f"has another thread that is running `{frame.f_code.co_name}`")
        is_of_pool = any(str(frame.f_globals.get("__name__")).startswith(_POOLS) for frame in stack)
        if number in awaited and not is_of_pool:
            raise Declined(f"has another thread that is running `{awaited[number]}`")
    if _has_tasks():
        raise Declined("has a pool with unfinished tasks")


def _stacks() -> dict[int, list[FrameType]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would also make a cycle that keeps the state alive.
    return {number: [frame for frame, _ in traceback.walk_stack(last)] for number, last in frames.items()}


def _has_tasks() -> bool:
    if threading.active_count() == 1:
        return False
    are_waiting = any(map(_has_queued_tasks, threading.enumerate()))
    time.sleep(0.001)  # A thread that has just taken one from its queue gets to begin it.
    frames = (frame for stack in _stacks().values() for frame in stack)
    return are_waiting or any(frame.f_code.co_qualname == "_WorkItem.run" for frame in frames)


def _has_queued_tasks(thread: threading.Thread) -> bool:
    """The thread may serve an executor, a `multiprocessing` pool or a `logging` queue."""
    parts = vars(thread)
    served = getattr(getattr(parts.get("_target"), "__self__", None), "queue", None)
    if parts.get("pending_work_items") or (isinstance(served, queue.Queue) and served.unfinished_tasks):
        return True
    return any(
        part.qsize() if isinstance(part, queue.SimpleQueue) else type(part).__name__ == "_PoolCache" and part
        for part in parts.get("_args", ())
    )
