"""Follows what a job's code does to files: before its first loop, from then on, and when it is repeated."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from hcrt.worker.reentry import Declined, audit
from hcrt.worker.reentry.changes import REPEATING, Change, Status, status_of
from hcrt.worker.reentry.repeats import StandIns
from hcrt.worker.reentry.steps import StepLogger
from hcrt.worker.reentry.undo import UndoLog


class FileActivity:
    """An `audit.Observer`, which passes each act on to the `stand_ins` or the `steps` and remembers it."""

    def __init__(self, log: UndoLog, copies: Path, decline: Callable[[str], NoReturn]) -> None:
        """`decline` gives up entering the job again, from within code that is running for the second time."""
        self.steps = StepLogger(log, copies)
        self.stand_ins: StandIns | None = None  # While code is being repeated.
        self.in_loop = False
        self.has_news = False  # Something is to be done when the step ends.
        self.obstacle = ""
        # What the code outside the loops has done:
        self.prepared: set[str] = set()
        self.exclusive: set[str] = set()  # Made in a way that fails if they exist.
        self.program = ""
        self._emptied: set[str] = set()
        self._first_status: dict[str, Status | None] = {}  # Of files appended to before the first loop.
        self._databases: dict[str, Status | None] = {}
        # What steps have:
        self.appended: set[str] = set()
        self.written: set[str] = set()
        self.read: set[str] = set()
        self.temporary: list[str] = []
        self._left: dict[str, Status | None] = {}  # What earlier attempts' loops wrote, if this starts over.
        self._wrapped: dict[str, Callable[..., None]] = {}  # Functions of `os`, while code is repeated.
        self._attempt = ""
        self._log = log
        self._decline = decline
        self._lock = threading.RLock()
        self._busy = self._is_child = False
        self._pid = os.getpid()
        audit.listen(self.notice)

    def start_over(self, attempt: int, ranks: int) -> None:
        self._attempt = f"attempt {attempt}"
        with self.unobserved(), contextlib.suppress(OSError):  # The job will meet that error for itself.
            self._left = {path: status_of(path) for path in self._log.start_over(self._attempt, ranks)}

    def enter_loop(self, appended: list[str]) -> None:
        """A loop begins for the first time, with these files open for appending."""
        with self._following():
            self.steps.enter_loop()
            self.has_news = True
            for path in appended:
                self.appending(path)
            for path, status in self._databases.items():
                if status_of(path) != status:
                    self._obstruct(f"changes the database {path} before its loop, which would be done twice")

    def end_step(self) -> None:
        with self._following():
            self.has_news = False
            self._left.clear()
            self.steps.end_step()

    def begin_repeats(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self._wrap("mkdir", stand_ins.make_folder)
        self._wrap("rename", self._rename)
        self._wrap("replace", self._rename)

    def end_repeats(self) -> None:
        if self.stand_ins:
            self.stand_ins.close()
        self.stand_ins = None
        while self._wrapped:
            setattr(os, *self._wrapped.popitem())

    def unobserved(self) -> contextlib.ExitStack:
        """Return a context in which what this thread does to files is hcrt's own doing."""
        stack = contextlib.ExitStack()
        stack.enter_context(self._lock)
        stack.callback(setattr, self, "_busy", self._busy)
        self._busy = True
        return stack

    def opening(self, path: str, flags: int) -> None:
        if self.stand_ins:
            return self.stand_ins.opening(path, flags)
        if flags & os.O_EXCL and os.path.lexists(path):
            return
        empties, writes = flags & os.O_TRUNC, audit.opens_to_write(path, flags)
        appends = writes and flags & os.O_APPEND and not empties
        if flags & os.O_ACCMODE != os.O_WRONLY and not empties:
            self._reading(path)
        if appends:
            self.appending(path)
        elif writes and self.steps.point:
            self.steps.changing(path)
        if writes and self.in_loop:
            self.written.add(path)
            self.appended.add(path) if appends else self.appended.discard(path)
        elif writes:
            self._prepare(path, bool(flags & os.O_EXCL))
            if empties:
                self._emptied.add(path)

    def appending(self, path: str) -> None:
        if not self.steps.point:
            self._first_status.setdefault(path, status_of(path))
            return
        if path in self._first_status:
            self._log.add(Change("grown", 0, path, status=self._first_status.pop(path)))
        self.steps.appending(path)

    def creating(self, path: str) -> None:
        if self.stand_ins:
            return self.stand_ins.creating(path)
        if self.steps.point:
            self.steps.creating(path)
        if not self.in_loop:
            self._prepare(path, not os.path.lexists(path))

    def removing(self, path: str, whole_tree: bool) -> None:
        if self.stand_ins:
            self.stand_ins.set_aside(path, "empty")
        elif self.steps.point and not whole_tree:  # Each of a tree's entries is reported too.
            self.steps.changing(path, removes=True)
            self._forget(path)

    def renaming(self, source: str, target: str) -> None:
        if (
            audit.is_folder(target)
            and os.listdir(target)
            and not (self.stand_ins and target in self.prepared)
        ):
            return  # It is going to fail.
        if self.stand_ins:
            return self.stand_ins.renaming(source, target)
        if self.steps.point:
            self.steps.renaming(source, target)
        if not self.in_loop:
            self._prepare(target, False)
        elif source in self.written:
            self.written.add(target)
        self._forget(source)

    def making_temporary_folder(self, path: str) -> None:
        self.temporary = [*filter(os.path.isdir, self.temporary), path]
        if self.stand_ins and not os.path.lexists(path):
            self._log.add(Change("temporary", REPEATING, path))

    def locking(self) -> None:
        self.steps.takes_locks = True

    def connecting(self, database: str) -> None:
        if self.in_loop:
            self._obstruct(f"opens the database {database} in its loop, whose changes cannot be undone")
        elif not self.stand_ins:
            path = os.path.abspath(database.removeprefix("file:").partition("?")[0])
            self._databases.setdefault(path, status_of(path))

    def running(self, program: str) -> None:
        if self.in_loop:
            self._obstruct(f"runs `{program}` in its loop, whose files hcrt cannot follow")
        elif self.stand_ins and (paths := self.stand_ins.precious):
            self._obstruct(f"runs `{program}` before its loop, which might change {min(paths)}")
        self.program = program

    def notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        with self._own_lock():
            if self._busy:
                return
            if self._is_child and self.steps.follow_parent():
                self.end_repeats()
                self.in_loop = True
            self._busy = self.has_news = True
            try:
                audit.report(event, arguments, self)
            except OSError as error:
                self._lose_track(error)
            finally:
                self._busy = False

    def _own_lock(self) -> contextlib.AbstractContextManager[bool]:
        if os.getpid() != self._pid:  # A forked child, as of a pool, writes the job's files too.
            self._pid, self._lock, self._busy, self._is_child = os.getpid(), threading.RLock(), False, True
        return self._lock

    def _wrap(self, name: str, wrapper: Callable[..., None]) -> None:
        self._wrapped[name] = function = getattr(os, name)
        setattr(os, name, functools.wraps(function)(functools.partial(wrapper, function)))

    def _rename(self, rename: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Let no other rank act between the hook and the renaming, which may be of a real file."""
        with self._own_lock(), self._log.locked() if self.stand_ins else contextlib.nullcontext():
            rename(*arguments, **options)

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        with self.unobserved():
            try:
                yield
            except OSError as error:
                self._lose_track(error)

    def _lose_track(self, error: OSError) -> None:
        self._obstruct(f"cannot keep track of {error.filename or self._log.path}: {error.strerror}")

    def _reading(self, path: str) -> None:
        if (status := self._left.get(path)) and status == status_of(path):
            # The job goes on from a restart file of its own, and will not write those lines again.
            self._log.put_back_cuts(self._attempt, self._emptied)
        if self.in_loop:
            self.read.add(path)
        self.steps.reading(path)

    def _prepare(self, path: str, is_exclusive: bool) -> None:
        self.prepared.add(path)
        if is_exclusive:
            self.exclusive.add(path)

    def _forget(self, path: str) -> None:
        for known in (self.appended, self.written, self.read):
            known.discard(path)

    def _obstruct(self, reason: str) -> None:
        is_news, self.obstacle = not self.obstacle, self.obstacle or reason
        if self.stand_ins and not self._is_child:
            self._decline(str(Declined(reason)))
        elif is_news and self.steps.checkpoints:  # Going back to one would repeat what cannot be undone.
            with contextlib.suppress(OSError):
                self.steps.add_obstacle(reason)
