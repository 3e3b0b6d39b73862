"""The loop that makes a job movable and checkpointed."""

import itertools
import operator
import sys
from collections.abc import Callable
from typing import TypeVar

State = TypeVar("State")


def iterate(
    step: Callable[[State, int], State],
    initial: Callable[[], State] | State,
    steps: int | None = None,
    until: Callable[[State], object] | None = None,
) -> State:
    """Apply `state = step(state, i)` for i = 0, 1, ..., and return the last state.

    The loop ends after `steps` steps, or as soon as `until(state)` holds, which is asked before each step.
    Between steps hcrt may save the job, or move it: the code before the loop then runs again, the job's
    variables and files are put back as they were, and the loop goes on from that step without calling
    `initial`. A job for which that would not give the same answer stays where it is, or starts over.

    >>> iterate(lambda total, i: total + i, lambda: 0, steps=5)
    10
    """
    if steps is None and until is None:
        raise TypeError("iterate needs `steps`, `until` or both, to know when to end")
    limit = None if steps is None else max(operator.index(steps), 0)
    first = [initial]  # No variable may keep the first state alive once the loop has replaced it.
    del initial
    link = sys.modules.get("hcrt.worker.link")  # Outside a worker nothing more is imported.
    progress = link and link.current and link.current.progress
    if progress and progress.can_enter():
        return progress.loop((step, until, limit), first, sys._getframe(1))  # type: ignore[no-any-return]
    state: State = first.pop()() if callable(first[0]) else first.pop()  # type: ignore[operator,assignment]
    for i in itertools.count() if limit is None else range(limit):
        if until and until(state):
            break
        state = step(state, i)
    return state
