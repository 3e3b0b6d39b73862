"""A job's undo log: how to put its files back as they were at a safe point.

All ranks and attempts of a job share one log in the run directory, and each writes to it before it changes a
file. Appending is undone by cutting the file to its earlier size. The code before a loop may do worse when it
runs again, so there the file is first renamed, and that code works on a stand-in. The old processes of a move
still have the real file open, unharmed.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from hcrt.wire.control import NEVER

REPEATING = (
    NEVER  # The point of what is done while code runs for the second time. It is the first to be undone.
)

_LOG_LOCK, _SUCCESSOR_LOCK = 0, 1  # Bytes of the file.
_SUCCESSOR_TIMEOUT = 30.0


class Change(NamedTuple):
    kind: Literal["grown", "renamed", "new", "temporary", "kept", "undone", "given up", "ended"]
    point: int = 0
    path: str = ""
    backup: str = ""
    status: tuple[int, int, int] | None = None  # Size, inode and time of change; None if there was no file.
    by: str = ""  # The attempt or the crew that a record is about.
    time: float = 0.0


def status_of(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


class UndoLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fd: int | None = None

    def add(self, change: Change) -> None:
        with self.locked():
            self._append(change)

    def set_aside(self, path: str, stand_in: Literal["empty", "copy", "none"]) -> None:
        """Keep a file or a folder safe from what is about to be done to its path, once for all ranks."""
        with self.locked():
            if self._is_stand_in(path):
                return
            if not os.path.lexists(path):
                self._append(Change("new", REPEATING, path))
                return
            backup = os.path.join(os.path.dirname(path), f".hcrt-{os.urandom(6).hex()}")
            self._append(Change("renamed", REPEATING, path, backup))
            os.rename(path, backup)
            if stand_in == "copy":
                shutil.copy2(backup, path)
            elif stand_in == "empty":
                os.mkdir(path) if os.path.isdir(backup) else Path(path).touch()

    def renaming(self, source: str, target: str) -> None:
        if not os.path.isdir(target):
            self.set_aside(target, "none")
        with self.locked():
            if os.path.lexists(source) and not self._is_stand_in(source):
                self._append(Change("renamed", REPEATING, source, target))

    def is_new(self, path: str) -> bool:
        with self.locked():
            return any(change.kind == "new" and change.path == path for change in self._pending(REPEATING))

    def undo(self, point: int, by: str, *, keep: bool = False) -> set[str]:
        """Undo all since a point, unless another rank has done so `by` the same name.

        With `keep`, stand-ins that are marked as kept replace their files. Return the files that are left as
        they are, because other jobs append to them too.
        """
        with self.locked():
            records = _read(self._content())
            changes = _pending(records, point)
            if any(record.kind == "undone" and record.by == by for record in records):
                return self._shared([record for record in records if record.kind == "grown"])
            kept = {change.path for change in changes if keep and change.kind == "kept"}
            shared = self._shared([change for change in changes if change.kind == "grown"])
            for change in reversed(changes):
                if change.kind == "renamed":
                    _put_back(change, kept)
                elif change.kind == "temporary":
                    shutil.rmtree(change.path, ignore_errors=True)
                elif change.kind == "grown" and change.path not in shared:
                    self._cut(change)
            self._append(Change("undone", point, by=by))
            return shared

    def settle(self, ranks: int) -> None:
        """Forget all changes if every rank has returned since the last undoing, for they are then results."""
        with self.locked():
            since = itertools.takewhile(
                lambda record: record.kind != "undone", reversed(_read(self._content()))
            )
            endings = [record.by for record in since if record.kind == "ended"]
            if endings and "exception" not in endings and len(endings) >= ranks:
                self._append(Change("undone"))

    def become_successor(self, crew: str) -> bool:
        """Make a move's old processes wait for this one's death, and return whether the move is still on."""
        self._lock(fcntl.LOCK_SH, _SUCCESSOR_LOCK)
        with self.locked():
            return not any(
                record.kind == "given up" and record.by == crew for record in _read(self._content())
            )

    def take_over(self) -> None:
        self._lock(fcntl.LOCK_UN, _SUCCESSOR_LOCK)

    def outlast_successors(self, crew: str) -> None:
        """Wait until the new processes of a move that was given up are dead, and undo what they did."""
        self.add(Change("given up", by=crew))
        deadline = time.monotonic() + _SUCCESSOR_TIMEOUT
        while not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, _SUCCESSOR_LOCK) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._lock(fcntl.LOCK_UN, _SUCCESSOR_LOCK)
        self.undo(REPEATING, f"after {crew}")

    def close(self, returned: bool) -> None:
        if self.fd is not None or self.path.exists():  # Another rank may have begun it.
            with contextlib.suppress(OSError):
                self.add(Change("ended", by="return" if returned else "exception"))
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._lock(fcntl.LOCK_EX, _LOG_LOCK)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, _LOG_LOCK)

    def _open(self) -> int:
        if self.fd is None:
            self.path.parent.mkdir(exist_ok=True)
            self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        return self.fd

    def _lock(self, how: int, byte: int) -> bool:
        fd = self._open()
        try:
            fcntl.lockf(fd, how, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _append(self, change: Change) -> None:
        # The line break comes first, so that a record which a crash has cut short spoils no other.
        os.write(self._open(), b"\n" + json.dumps(change._replace(time=time.time())).encode())

    def _content(self) -> bytes:
        return os.pread(self._open(), os.fstat(self._open()).st_size, 0)

    def _pending(self, point: int) -> list[Change]:
        return _pending(_read(self._content()), point)

    def _is_stand_in(self, path: str) -> bool:
        return any(it.path == path and it.kind in ("renamed", "new") for it in self._pending(REPEATING))

    def _shared(self, changes: list[Change]) -> set[str]:
        since = {change.path: change.time for change in reversed(changes)}
        shared: set[str] = set()
        for other in self.path.parent.glob("*.undo") if since else ():
            if other != self.path and (records := _read(other.read_bytes())):
                end = records[-1].time if records[-1].kind == "ended" else float("inf")
                shared.update(
                    it.path for it in records if it.kind == "grown" and end > since.get(it.path, end)
                )
        return shared

    def _cut(self, change: Change) -> None:
        now = status_of(change.path)
        size, inode, changed = change.status or (0, now and now[1], 0)
        if not now or now[0] <= size or now[1] != inode:
            return
        if change.point != REPEATING:  # A program that hcrt cannot see may have appended to it as well.
            with open(change.path, "rb") as file, self.path.with_suffix(".cut").open("ab") as cut:
                file.seek(size)
                shutil.copyfileobj(file, cut)
        if change.status:
            os.truncate(change.path, size)
            with contextlib.suppress(PermissionError):
                os.utime(change.path, ns=(changed, changed))
        else:
            os.unlink(change.path)


def _read(content: bytes) -> list[Change]:
    records = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            records.append(Change(*json.loads(line)))
    return records


def _pending(records: list[Change], point: int) -> list[Change]:
    changes: list[Change] = []
    for record in records:
        if record.kind == "undone":
            changes = [change for change in changes if change.point < record.point]
        elif record.path:
            changes.append(record)
    return [change for change in changes if change.point >= point]


def _put_back(change: Change, kept: set[str]) -> None:
    path, backup = change.path, change.backup
    if not os.path.lexists(backup):
        return
    for mapped in kept:
        if mapped == path or mapped.startswith(path + os.sep):
            os.replace(mapped, backup + mapped.removeprefix(path))
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    os.replace(backup, path)
