"""Submitting jobs with one set of options."""

import concurrent.futures
import itertools
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

from hcrt.client.client import Client
from hcrt.client.job import Job
from hcrt.client.options import as_words, make_options
from hcrt.client.pickling import pickle_call
from hcrt.errors import Refused
from hcrt.schedule.records import Call, Command, Options
from hcrt.schedule.state import job_ids
from hcrt.schedule.tasks import check_task
from hcrt.wire.calls import run_chunk
from hcrt.wire.requests import Check, NewJob

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Submits to a cube. `Cube.options` returns one; shutting it down leaves the cube running."""

    def __init__(self, client: Client, options: Options, size: int, cube: "Executor | None") -> None:
        self._client = client
        self._options = options
        self._size = size
        self._parent = cube
        self._closed = False
        self._checked: set[tuple[object, ...]] = set()
        self._max_workers = max(size // (options.ranks * options.threads), 1)  # Dask asks for this.

    @property
    def _cube(self) -> "Executor":
        return self._parent or self

    def options(self, **given: Any) -> "Executor":
        """Return an executor whose jobs have these options, on top of this one's.

        They are ranks, name, timeout, retries, priority, after, env, cwd, stdin, fresh, split, on, threads,
        gpus, checkpoint_every and launcher. Raises Refused if no such job could ever run on this cube.
        """
        after = given.get("after")
        if after is not None:
            items = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
            given["after"] = [self._id_of(item) for item in items]
        options = make_options(self._options, **given)
        shape = options.ranks, options.threads, options.gpus, options.split, options.on
        if shape not in self._cube._checked or after is not None:
            self._client.ask(Check(options))
            self._cube._checked.add(shape)
        return Executor(self._client, options, self._size, self._cube)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Call `fn` on every rank of a job. It and its arguments are pickled now."""
        self._check_open()
        client, options = self._client, self._options
        task = Call(str(getattr(fn, "__name__", None) or type(fn).__name__))
        if options.launcher or not callable(fn):
            check_task(task, options)
            raise TypeError(f"{fn!r} is not callable; to run a command, use run()")
        job: Job[T] = Job(client, self)
        while True:
            call, pickler = pickle_call(client, options.ranks > 1, fn, args, kwargs)
            new, needs = NewJob(task, options), pickler.jobs if pickler else ()
            if needs:
                new.needs = tuple({need.id for need in needs})
                new.options = make_options(options, after=[*job_ids(options.after), *new.needs])
            if pickler and pickler.shares:
                new.shares, job.keeps = tuple({share.id for share in pickler.shares}), pickler.shares
            if client.submit(job, new, call, needs):
                return job

    def run(self, command: str | Sequence[str | os.PathLike[str]]) -> Job[subprocess.CompletedProcess[str]]:
        """Start a program on every rank of a job, with no shell. Its future raises unless all exit with 0."""
        self._check_open()
        task = Command(as_words(command))
        check_task(task, self._options)
        job: Job[subprocess.CompletedProcess[str]] = Job(self._client, self)
        job.argv, job.ranks = task.argv, self._options.ranks
        self._client.submit(job, NewJob(task, self._options), b"", ())
        return job

    def map(  # type: ignore[override,unused-ignore]
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Like the built-in `map`, with a job for each `chunksize` items."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = zip(*iterables, strict=False)
        if chunksize == 1:
            return self._results(self._submit_each(fn, calls), deadline)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        jobs = self._submit_each(run_chunk, ((fn, chunk) for chunk in chunks))
        return (value for values in self._results(jobs, deadline) for value in values)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed = True
        jobs = [job for job in self._client.unfinished() if self in (job.executor, self._cube)]
        if cancel_futures and jobs:
            self._client.cancel(jobs, running=False)
        if wait:
            concurrent.futures.wait(jobs)

    def _submit_each(self, fn: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[Job[T]]:
        jobs: list[Job[T]] = []
        try:
            for args in calls:
                jobs.append(self.submit(fn, *args))
        except BaseException as error:
            self._abandon(jobs, error)
            raise
        return jobs

    def _results(self, jobs: list[Job[T]], deadline: float | None) -> Iterator[T]:
        jobs.reverse()
        try:
            while jobs:
                value = jobs[-1].result(None if deadline is None else deadline - time.monotonic())
                del jobs[-1]
                yield value
        except BaseException as error:
            self._abandon(jobs, error)
            raise

    def _abandon(self, jobs: list[Job[T]], why: BaseException) -> None:
        """Cancel the rest of a `map`. Ctrl-C ends its running jobs too, for nobody has their futures."""
        if left := [job for job in jobs if not job.done()]:
            # This may run in a finaliser, where the host cannot be waited for.
            self._client.soon(partial(self._client.cancel, left, isinstance(why, KeyboardInterrupt)))

    def _id_of(self, item: Any) -> Any:
        if isinstance(item, Job) and item.client is not self._client:
            raise Refused("that job belongs to another cube")
        return item.id if isinstance(item, Job) else item

    def _check_open(self) -> None:
        if self._closed or self._cube._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
