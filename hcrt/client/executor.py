"""Submitting jobs with one set of options."""

import concurrent.futures
import itertools
import operator
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

from hcrt.client.backlog import Backlog
from hcrt.client.client import Client
from hcrt.client.initializer import Initializer
from hcrt.client.job import Job
from hcrt.client.job_index import JobIndex
from hcrt.client.mapping import Mapping
from hcrt.client.options import as_words, make_options
from hcrt.client.pickling import pickle_call, pickle_initialized_call
from hcrt.errors import Refused
from hcrt.schedule.checks import shape_of
from hcrt.schedule.records import Call, Command, Options
from hcrt.schedule.state import job_ids
from hcrt.schedule.tasks import check_task
from hcrt.wire.calls import identity, run_chunk
from hcrt.wire.requests import Check, NewJob

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Submits to a cube. `Cube.options` returns one; shutting it down leaves the cube running."""

    def __init__(
        self,
        client: Client,
        job_index: JobIndex,
        initializer: Initializer | None,
        options: Options,
        size: int,
        cube: "Executor | None",
    ) -> None:
        self._job_index = job_index
        self._initializer = initializer
        self._pickle = partial(pickle_initialized_call, initializer) if initializer else pickle_call
        self._keeps_results = bool(options.name) and not job_index.temporary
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

        They are a job file's, and `cache`. Raises Refused if no such job could ever run on this cube.
        """
        waits = {key: given[key] for key in ("after", "after_any") if given.get(key) is not None}
        for key, jobs in waits.items():
            items = jobs if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
            given[key] = [self._id_of(item) for item in items]
        options = make_options(self._options, **given)
        shape = shape_of(options)
        if shape not in self._cube._checked or waits:
            self._client.ask(Check(options))
            self._cube._checked.add(shape)
        return Executor(self._client, self._job_index, self._initializer, options, self._size, self._cube)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Call `fn` on every rank of a job. It and its arguments are pickled now.

        This waits while the large arguments of queued jobs fill their share of memory.
        """
        return self._submit(fn, None, args, kwargs)

    def _submit(self, fn: Callable[..., T], backlog: Backlog | None, args: Any, kwargs: Any) -> Job[T]:
        self._check_open()
        options = self._options
        task = Call(str(getattr(fn, "__name__", None) or type(fn).__name__), self._keeps_results)
        if options.launcher or not callable(fn):
            check_task(task, options)
            raise TypeError(f"{fn!r} is not callable; to run a command, use run()")
        return (self._call_cached if options.cache else self._call)(task, fn, args, kwargs, backlog)

    def _call(
        self, task: Call, fn: Callable[..., T], args: Any, kwargs: Any, backlog: Backlog | None = None
    ) -> Job[T]:
        client, options = self._client, self._options
        job: Job[T] = Job(client, self)
        while True:
            call, pickler = self._pickle(client, options.ranks > 1, fn, args, kwargs)
            new, needs = NewJob(task, options), pickler.jobs if pickler else ()
            if backlog:
                job.backlog, new.stream = backlog, backlog.id
            if needs:
                new.needs = tuple({need.id for need in needs})
                new.options = make_options(options, after=[*job_ids(options.after), *new.needs])
            if pickler and pickler.shares:
                new.shares, job.keeps = tuple({share.id for share in pickler.shares}), pickler.shares
            if client.submit(job, new, call, needs):
                return job

    def _call_cached(
        self, task: Call, fn: Callable[..., T], args: Any, kwargs: Any, backlog: Backlog | None
    ) -> Job[T]:
        from hcrt.client.cache import CallKey

        job_index, name = self._job_index, self._options.name
        setup = self._initializer and self._initializer.share
        key = CallKey(task.label, (fn, args, kwargs, setup), self._options)
        if not key.text:
            return self._call(task, fn, args, kwargs, backlog)
        if job := job_index.cached(key.text, key.cwd, self):
            alias = f"{key.text} {name}"
            if name and name != job_index.name_of(job) and not job_index.cached(alias, key.cwd, self):
                # The run must hold the result under its new name too.
                namer = Executor(self._client, job_index, None, Options(name=name), self._size, self._cube)
                namer._call(Call(task.label, True, alias), identity, (job,), {})
            return job
        job = self._call(Call(task.label, True, key.text), fn, args, kwargs, backlog)
        job.is_cached = True
        job.add_done_callback(lambda _: None if key.holds() else job_index.distrust(job.number))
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
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in `map`, with a job for each `chunksize` items.

        With `buffersize`, only so many jobs are submitted ahead of the results that have been taken.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        if buffersize is not None and operator.index(buffersize) < 1:
            raise ValueError("buffersize must be None or at least 1")
        # Items may be taken after this has returned, when a list may have changed.
        calls = zip(*(items[:] if type(items) is list else items for items in iterables), strict=False)
        if chunksize == 1:
            return self._map(fn, calls, buffersize, timeout)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        results = self._map(run_chunk, ((fn, chunk) for chunk in chunks), buffersize, timeout)
        return (value for values in results for value in values)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._client.finish_maps(self._parent and self, submit_rest=not cancel_futures)
        self._closed = True
        jobs = [job for job in self._client.unfinished() if self in (job.executor, self._cube)]
        if cancel_futures and jobs:
            self._client.cancel(jobs, running=False)
        if wait:
            concurrent.futures.wait(jobs)

    def _map(
        self, fn: Callable[..., T], calls: Iterator[tuple[Any, ...]], ahead: int | None, timeout: float | None
    ) -> Iterator[T]:
        submit = partial(self._submit, fn, kwargs={})
        return Mapping(self._client, self, submit, self._is_open, calls, ahead, timeout).start()

    def _is_open(self) -> bool:
        return not (self._closed or self._cube._closed)

    def _id_of(self, item: Any) -> Any:
        if isinstance(item, Job) and item.client is not self._client:
            raise Refused("that job belongs to another cube")
        return item.id if isinstance(item, Job) else item

    def _check_open(self) -> None:
        if self._closed or self._cube._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
