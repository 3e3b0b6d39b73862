"""The handles that a cube gives out: a job's future, and a shared object."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from hcrt.client.backlog import Backlog

T = TypeVar("T")


class JobOwner(Protocol):
    """What a future needs of the client that submitted its job."""

    def catch_up(self) -> None: ...

    def cancel(self, jobs: Sequence["Job[Any]"], running: bool) -> None: ...

    def call_back(self, callback: Callable[["Job[Any]"], object], job: Any) -> None: ...


class Job(Future[T]):
    """A submitted job. As an argument of another job it is a dependency, and arrives as its result."""

    argv: tuple[str, ...] = ()  # Of a command.
    ranks = 1
    number = 0  # Its id, once the host has it in the journal.
    has_started = False
    is_cached = False  # Its id stays the same when its driver is run again.
    kept_in = ""  # For a future of `Cube.job`, the run directory: the host does not hand its result on.
    backlog: Backlog | None = None  # Of its `map`.
    keeps: object = None  # What must stay alive until the job has ended.
    submission: Any = None  # What another host would need of it, until then.
    for_dependents: list[Any] | None = None  # Gets its pickled result, which they may have to send again.
    echoed: dict[tuple[int, int], int] | None = None  # By worker, the serial of its latest output.
    _values: list[T]

    def __init__(self, client: JobOwner, executor: object) -> None:
        super().__init__()
        self.client = client
        self.executor = executor

    @property
    def id(self) -> int:
        """The number by which the command line and the run directory know the job."""
        if not self.number:
            self.client.catch_up()
        return self.number

    def rank_results(self, timeout: float | None = None) -> list[T]:
        """Like `result`, but return every rank's value."""
        self.result(timeout)
        return list(self._values)

    def succeeded(self) -> bool:
        return self.done() and not self.cancelled() and self.exception() is None

    def running(self) -> bool:
        return self.has_started and not self.done()

    def cancel(self) -> bool:
        """Cancel the job unless it has started, and return whether it is cancelled."""
        if not self.done() and not self.has_started:
            self.client.cancel([self], running=False)
        return self.cancelled()

    def kill(self) -> bool:
        """Cancel the job even if it is running, and return whether it is cancelled."""
        if not self.done():
            self.client.cancel([self], running=True)
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(lambda job: self.client.call_back(fn, job))

    def succeed(self, by_rank: list[T], result: T) -> None:
        self._values = by_rank
        self.set_result(result)

    def mark_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # Wakes `wait` and `as_completed`.

    def __repr__(self) -> str:
        state = "running" if self.running() else "cancelled" if self.cancelled() else "queued"
        if self.done() and not self.cancelled():
            state = "done" if self.succeeded() else "failed"
        return f"<hcrt.Job {self.number or '?'} {state}>"


class Shared:
    """An object that every machine has a copy of, until this handle is dropped. A job receives the object."""

    def __init__(self, client: object, id: int, blob: Any = None) -> None:
        self.client = client
        self.id = id
        self.blob = blob  # The pickled object, if a cached call may need a key for it.
        self.key: object = None

    def __reduce__(self) -> Any:
        raise TypeError("a shared object's handle can only be an argument of a job")
