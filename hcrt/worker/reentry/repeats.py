"""Keeps a job's files safe from the code before its loop, while that runs for the second time.

What that code is about to change is first renamed, and it works on a stand-in. The old processes of a move
still have the real file open, unharmed.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from hcrt.worker.reentry.audit import is_folder, opens_to_write
from hcrt.worker.reentry.changes import REPEATING, Change, status_of
from hcrt.worker.reentry.undo import UndoLog


class StandIns:
    def __init__(
        self,
        log: UndoLog,
        prepared: dict[str, bool],
        exclusive: set[str],
        precious: set[str],
        own_folder: str,
    ) -> None:
        """The arguments tell what the job did the first time.

        That code wrote the `prepared` paths, which map to whether they still exist, and the `exclusive` ones
        in a way that fails if they do. In `own_folder`, if one is given, it wrote nothing else. Steps have
        written the `precious` ones.
        """
        self.precious = precious
        self._log = log
        self._prepared = prepared
        self._exclusive = exclusive
        self._own_folder = own_folder
        self._sized: set[str] = set()

    def close(self) -> None:
        self._exclusive.clear()

    def opening(self, path: str, flags: int) -> None:
        with self._log.locked():  # Another rank may be half-way through setting it aside.
            if flags & os.O_EXCL:
                self.creating(path)
            elif not opens_to_write(path, flags):
                return
            elif flags & os.O_TRUNC:
                self.set_aside(path, "empty")
            elif flags & os.O_APPEND:
                self.appending(path)
            else:
                self.set_aside(path, "copy")

    def appending(self, path: str) -> None:
        if not os.path.lexists(path):
            self.set_aside(path, "none")
        elif path not in self._sized:
            self._sized.add(path)
            self._log.add(Change("grown", REPEATING, path, status=status_of(path)))

    def creating(self, path: str) -> None:
        if not os.path.lexists(path) or (path in self._exclusive and not is_folder(path)):
            self.set_aside(path, "none")

    def set_aside(self, path: str, stand_in: Literal["empty", "copy", "none"]) -> None:
        """Keep a file or a folder safe from what is about to be done to its path, once for all ranks."""
        with self._log.locked():
            if self._log.repeated_change(path):
                return
            if not os.path.lexists(path):
                self._log.add(Change("new" if self._may_stay(path) else "created", REPEATING, path))
                return
            backup = os.path.join(os.path.dirname(path), f".hcrt-{os.urandom(6).hex()}")
            if stand_in == "copy":  # Beforehand, so that a rank which reads the file never gets a part.
                self._log.add(Change("created", REPEATING, f"{backup}-copy"))
                shutil.copy2(path, f"{backup}-copy")
            self._log.add(Change("renamed", REPEATING, path, backup))
            os.rename(path, backup)
            if stand_in == "copy":
                os.rename(f"{backup}-copy", path)
            elif stand_in == "empty":
                os.mkdir(path) if is_folder(backup) else Path(path).touch()

    def renaming(self, source: str, target: str) -> None:
        self.set_aside(target, "none")
        with self._log.locked():
            # What is in a folder has been logged under its old name, and goes with it unless it may stay.
            has_members = is_folder(source) and self._log.repeated_change(target) != "new"
            if has_members or not self._log.repeated_change(source):
                self._log.add(Change("renamed", REPEATING, source, target))
                self._sized.clear()

    def make_folder(self, mkdir: Callable[..., None], path: Any, *arguments: Any, **options: Any) -> None:
        """Let the job make its folder again. Other jobs may use it by now, so it cannot be set aside."""
        is_own = (real := os.path.realpath(os.fsdecode(path))) in self._exclusive
        self._exclusive.discard(real)
        try:
            mkdir(path, *arguments, **options)
        except FileExistsError:
            if not (is_own and is_folder(real)):
                raise

    def _may_stay(self, path: str) -> bool:
        """A prepared file that is missing on this machine is needed. One that a step has used up is not.

        Nor is one whose name has come out differently, as one with the time does.
        """
        return self._prepared.get(path, not (self._own_folder and path.startswith(self._own_folder + os.sep)))
