"""Logs how to undo what a job does to files from its first loop on.

A path's earlier state is logged once between two safe points, before its first change. The content of a file
that is overwritten or removed is copied to the folder of the job's checkpoints, within a bound.
"""

import contextlib
import mmap
import os
import shutil
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args

from hcrt.worker.reentry.audit import is_folder
from hcrt.worker.reentry.changes import FIRST_TIME, NOT_KEPT, Change, Kind, Status, status_of
from hcrt.worker.reentry.undo import UndoLog

_MOST_COPIED, _LEAST_COST = 256 << 20, 16 << 10  # Bytes between two safe points, and for each file.
_SHARE_OF_DISK = 10
_KEPT_PERIODS = 3  # The next checkpoint may fail, and two are kept.
_LARGEST_SIGN = 256
_BEFORE_ALL = 1  # The point of the first loop's beginning, which is less than any safe point.
_POINT, _ROOM = range(2)

_Fact = Literal["whole", "size", "read"]  # What the log has of a path's state at the last point.


class StepLogger:
    def __init__(self, log: UndoLog, copies: Path) -> None:
        self.point = 0  # Changes are logged as made after this one. It is 0 before the first loop.
        self.checkpoints: list[int] = []  # The points of the last few.
        self.lines: set[int] = set()  # Those that have created or removed a file.
        self.warning = ""  # Why the last checkpoint is of no use.
        self.is_first_step = True
        self.takes_locks = False  # So others may update its files, and no content is put back.
        self._log = log
        self._copies = copies
        self._known: defaultdict[str, set[tuple[_Fact, str]]] = defaultdict(set)  # By folder.
        self._unpassed: list[str] = []  # What lines have changed for the first time, in this step.
        self._has_copies = False
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("q")  # With the job's forked children.

    def enter_loop(self) -> None:
        self.end_step()
        self.is_first_step = True
        if not self.point:
            self.pass_point(_BEFORE_ALL)

    def pass_point(self, point: int) -> None:
        self.point = self._shared[_POINT] = point
        self._shared[_ROOM], self.warning = _MOST_COPIED, ""
        self._known.clear()

    def follow_parent(self) -> bool:
        """In a forked child, which sees no step end: go to the job's point, and return whether it is new."""
        self.is_first_step = True
        if is_new := self.point != self._shared[_POINT]:
            self.point = self._shared[_POINT]
            self.checkpoints = [] if self.point == _BEFORE_ALL else [self.point]
            self._known.clear()
        return is_new

    def add_checkpoint(self, point: int) -> None:
        """Let go of the copies that only older checkpoints need."""
        self.checkpoints = sorted({*self.checkpoints, point})[-_KEPT_PERIODS:]
        with contextlib.suppress(OSError):  # The host reports that it cannot write there.
            self._copies.mkdir(parents=True, exist_ok=True)
            for copy in self._copies.glob("*.old") if self._has_copies else ():
                if int(copy.name.partition("-")[0]) < self.checkpoints[0]:
                    copy.unlink(missing_ok=True)

    def end_step(self) -> None:
        self.is_first_step = False
        while self._unpassed:
            self._log.add(Change("passed", path=self._unpassed.pop()))

    def reading(self, path: str) -> None:
        if self.checkpoints and not self._knows("whole", path) and self._learns("read", path):
            self._add("read", path)

    def appending(self, path: str) -> None:
        if self._learns("size", path):
            status = status_of(path)
            self._add("grown", path, status=status, by="" if status else self._author(path))

    def changing(self, path: str, *, removes: bool = False) -> None:
        """The path is about to be created, overwritten or removed."""
        if "/.cache/" in path.removeprefix(os.getcwd()):  # Libraries share those between jobs.
            return
        if is_folder(path):
            self._add("removed", path)
            self._known.pop(path, None)
            self._forget(path)
        elif not self._learns("whole", path):
            return
        elif os.path.lexists(path):
            size = os.lstat(path).st_size
            may_be_sign = removes and size <= _LARGEST_SIGN and not self._knows("read", path)
            by = self._author(path) if may_be_sign else ""
            with self._log.locked():  # No other rank begins to change it meanwhile.
                self._add("replaced", path, copy := self._copy(path, size), status_of(path), by)
            if not copy and self._knows("read", path):
                self.warning = f"updates {path}, {NOT_KEPT}"
        else:
            self._add("created", path, by=self._author(path))

    def creating(self, path: str) -> None:
        """A folder or a link. A step that is taken again would fail if it were still there."""
        if not os.path.lexists(path):
            self._add("created", path)
            self._forget(path)

    def renaming(self, source: str, target: str) -> None:
        status = status_of(source)
        if not os.path.lexists(source):  # Another rank has been quicker.
            return
        if os.path.lexists(target):
            self.changing(target)
        elif self._learns("whole", target):
            self._add("created", target)
        if is_folder(source) or not self._knows("whole", source):
            self._add("moved", source, target, status)
            self._forget(source)
            self._forget(target)
        for folder in list(self._known) if is_folder(source) else ():
            if (folder + os.sep).startswith((source + os.sep, target + os.sep)):
                del self._known[folder]

    def add_obstacle(self, reason: str) -> None:
        self._add("obstacle", "", by=reason)

    def _knows(self, fact: _Fact, path: str) -> bool:
        return (fact, path) in self._known[os.path.dirname(path)]

    def _learns(self, fact: _Fact, path: str) -> bool:
        """Return whether the log has yet to be told this of a path."""
        is_new = not self._knows(fact, path)
        self._known[os.path.dirname(path)].add((fact, path))
        return is_new

    def _forget(self, path: str) -> None:
        self._known[os.path.dirname(path)].difference_update((fact, path) for fact in get_args(_Fact))

    def _add(
        self, kind: Kind, path: str, backup: str = "", status: Status | None = None, by: str = ""
    ) -> None:
        self._log.add(Change(kind, self.point, path, backup, status, by))

    def _author(self, path: str) -> str:
        """Tell a step's usual output from a sign such as a crash dump, or a file that says "tried already".

        If the step in which a line first runs is the one that fails, what that line has made or removed stays
        so. Without its sign, the job might fail in the same way for ever.
        """
        line = hash(tuple(number for _, number in traceback.walk_stack(sys._getframe())))
        is_new = line not in self.lines and not self.is_first_step
        self.lines.add(line)
        if is_new:
            self._unpassed.append(path)
        return FIRST_TIME if is_new else ""

    def _copy(self, path: str, size: int) -> str:
        """Return where a file's content is kept, if anywhere."""
        if not self.checkpoints or self.takes_locks or max(size, _LEAST_COST) > self._shared[_ROOM]:
            return ""
        copy = self._copies / f"{self.point}-{os.urandom(6).hex()}.old"
        try:
            if size > shutil.disk_usage(self._copies).free / _SHARE_OF_DISK:
                return ""
            shutil.copy2(path, copy, follow_symlinks=False)
        except OSError:
            copy.unlink(missing_ok=True)
            return ""
        self._shared[_ROOM] -= max(size, _LEAST_COST)
        self._has_copies = True
        return os.path.relpath(copy, self._log.path.parent)  # A run directory can be moved.
