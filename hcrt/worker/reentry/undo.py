"""A job's undo log: how to put its files back as they were at a safe point.

All ranks and attempts of a job share one log in the run directory, and each writes to it before it changes a
file. Going back takes the changes in reverse order.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from hcrt.worker.reentry import changes
from hcrt.worker.reentry.changes import FIRST_TIME, REPEATING, Change, status_of

_LOG_LOCK, _SUCCESSOR_LOCK = 0, 1  # Bytes of the file.
_SUCCESSOR_TIMEOUT = 30.0
_WRITES = frozenset({"grown", "created", "replaced"})


class UndoLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fd: int | None = None
        self._cuts = path.with_suffix(".cut")
        self._depth = 0  # Of `locked` blocks.
        # What has been read of the log so far:
        self._size = 0
        self._records: list[Change] = []
        self._pending: dict[int, Change] = {}  # The changes that have not been undone, by their number.
        self._first_times: dict[str, list[int]] = {}
        self._moves: dict[str, int] = {}  # By path, if its last change was to be renamed.
        self._repeated: dict[str, str] = {}  # The kind of the first change of repeated code, by path.

    def add(self, change: Change) -> None:
        with self.locked():
            # The line break comes first, so that a record which a crash has cut short spoils no other.
            os.write(self._open(), b"\n" + json.dumps(change._replace(time=time.time())).encode())

    def repeated_change(self, path: str) -> str:
        """Return how the repeated code of any rank has first changed a path, other than by appending."""
        with self.locked():
            self._read_on()
            return self._repeated.get(path, "")

    def go_back(self, point: int, by: str) -> set[str]:
        """Undo all since a checkpoint, unless another rank has done so `by` the same name.

        Return the files that are left as they are, because other jobs write to them too.
        """
        with self.locked():
            if self._has("undone", by):
                return self._shared(self._records)
            due = self._since(point)
            shared = self._shared(due.values())
            changes.check(due.values(), shared)
            since = (record for record in self._records if record.point >= point)
            self._revert(due, shared, (), {it.path for it in since if it.kind in ("replaced", "moved")})
            self.add(Change("undone", point, by=by))
            return shared

    def undo_repeats(self, by: str, *, keep: bool = False) -> None:
        """Undo what repeated code has done. With `keep`, the files that are marked as kept stay."""
        with self.locked():
            if not self._has("undone", by):
                due = self._since(REPEATING)
                kept = {change.path for change in due.values() if keep and change.kind == "kept"}
                self._revert(due, self._shared(it for it in due.values() if it.kind == "grown"), kept)
                self.add(Change("undone", REPEATING, by=by))

    def start_over(self, by: str, ranks: int) -> set[str]:
        """Take back appends, unless the last attempt did all its work. Return what else loops have written.

        Those other files stay, as when any job runs again, for the job may keep a restart file of its own.
        """
        with self.locked():
            if not self._has("undone", by):
                since = itertools.takewhile(lambda record: record.kind != "undone", reversed(self._records))
                endings = [record.by for record in since if record.kind == "ended"]
                if "exception" in endings or len(endings) < ranks:
                    due = {
                        number: change
                        for number, change in self._pending.items()
                        if change.kind == "grown" or change.point == REPEATING
                    }
                    self._revert(due, self._shared(it for it in due.values() if it.kind == "grown"), ())
                self.add(Change("undone", by=by))
            paths = {kind: {it.path for it in self._records if it.kind == kind} for kind in _WRITES}
            return (paths["created"] | paths["replaced"]) - paths["grown"]

    def put_back_cuts(self, by: str, but: Collection[str]) -> None:
        """Give the files what starting over `by` this name has cut from them, before what has come since."""
        with self.locked():
            if self._has("given up", by):
                return
            self.add(Change("given up", by=by))
            before = itertools.dropwhile(lambda it: (it.kind, it.by) != ("undone", by), self._records[::-1])
            ours = itertools.takewhile(lambda it: it.kind in ("cut", "reverted"), list(before)[1:])
            cuts = [cut for cut in ours if cut.status and cut.point != REPEATING and cut.path not in but]
            for cut in cuts:
                assert cut.status
                size, start, count = cut.status
                with open(cut.path, "a+b") as file, self._cuts.open("rb") as source:
                    file.seek(size)
                    later = file.read()
                    file.truncate(size)
                    for at in range(start, start + count, 1 << 20):
                        file.write(os.pread(source.fileno(), min(1 << 20, start + count - at), at))
                    file.write(later)

    def become_successor(self, crew: str) -> bool:
        """Make a move's old processes wait for this one's death, and return whether the move is still on."""
        self._lock(fcntl.LOCK_SH, _SUCCESSOR_LOCK)
        with self.locked():
            return not self._has("given up", crew)

    def take_over(self) -> None:
        self._lock(fcntl.LOCK_UN, _SUCCESSOR_LOCK)

    def outlast_successors(self, crew: str) -> None:
        """Wait until the new processes of a move that was given up are dead, and undo what they did."""
        self.add(Change("given up", by=crew))
        deadline = time.monotonic() + _SUCCESSOR_TIMEOUT
        while not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, _SUCCESSOR_LOCK) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._lock(fcntl.LOCK_UN, _SUCCESSOR_LOCK)
        self.undo_repeats(f"after {crew}")

    def close(self, returned: bool) -> None:
        if self.fd is not None or self.path.exists():  # Another rank may have begun it.
            with contextlib.suppress(OSError):
                self.add(Change("ended", by="return" if returned else "exception"))
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self._depth:
            self._lock(fcntl.LOCK_EX, _LOG_LOCK)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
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

    def _read_on(self) -> None:
        content = os.pread(self._open(), os.fstat(self._open()).st_size - self._size, self._size)
        self._size += len(content)
        for record in _parse(content):
            self._take_in(len(self._records), record)
            self._records.append(record)

    def _take_in(self, number: int, record: Change) -> None:
        pending = self._pending
        if record.kind == "undone":
            self._pending = {at: change for at, change in pending.items() if change.point < record.point}
            self._repeated.clear()
        elif record.kind == "reverted":
            while pending and next(reversed(pending)) >= record.point:
                pending.popitem()
        elif record.kind == "passed":
            for at in pending.keys() & self._first_times.pop(record.path, ()):
                pending[at] = pending[at]._replace(by="")
        elif record.kind not in ("cut", "given up", "ended"):
            if record.kind == "replaced" and record.backup:
                record = record._replace(backup=str(self.path.parent / record.backup))
            pending[number] = record
            self._merge_moves(number, record)
            if record.by == FIRST_TIME:
                self._first_times.setdefault(record.path, []).append(number)
            if record.point == REPEATING and record.kind in ("renamed", "new", "created"):
                self._repeated.setdefault(record.path, record.kind)
            if record.kind == "renamed" and record.backup in self._repeated:  # What is there now is real.
                inside = record.backup + os.sep
                self._repeated = {
                    path: kind
                    for path, kind in self._repeated.items()
                    if not (path + os.sep).startswith(inside)
                }

    def _merge_moves(self, number: int, record: Change) -> None:
        """Several ranks may log that they are about to rename one file, but only one can do it."""
        last = self._moves.pop(record.path, -1) if record.kind != "read" else -1
        if record.kind == "moved":
            if record.status and last in self._pending and self._pending[last][:5] == record[:5]:
                del self._pending[last]
            self._moves.pop(record.backup, None)
            self._moves[record.path] = number

    def _has(self, kind: str, by: str) -> bool:
        self._read_on()
        return any(record.kind == kind and record.by == by for record in self._records)

    def _since(self, point: int) -> dict[int, Change]:
        return {number: change for number, change in self._pending.items() if change.point >= point}

    def _shared(self, due: Iterable[Change]) -> set[str]:
        since = {change.path: change.time for change in list(due)[::-1] if change.kind in _WRITES}
        earliest, shared = min(since.values(), default=0), set[str]()
        # Closing any descriptor of this job's own log would give up its lock.
        for other in set(self.path.parent.glob("*.undo")) - {self.path} if since else ():
            content = other.read_bytes()
            last = _parse(content.rpartition(b"\n")[2])
            end = last[0].time if last and last[0].kind == "ended" else float("inf")
            if end > earliest:
                writes = (record.path for record in _parse(content) if record.kind in _WRITES)
                shared.update(path for path in writes if end > since.get(path, end))
        return shared

    def _revert(
        self, due: dict[int, Change], shared: set[str], kept: Collection[str], restored: Collection[str] = ()
    ) -> None:
        for number, change in reversed(due.items()):
            if change.kind in ("read", "new", "kept") or (change.kind in _WRITES and change.path in shared):
                continue
            # If this process dies, no change may be taken back again at a path that now means another file.
            self.add(Change("reverted", number + 1))
            if change.kind == "grown":
                self._cut(change, is_restored=change.path in restored)
            else:
                changes.revert(change, kept)

    def _cut(self, change: Change, is_restored: bool) -> None:
        """Cut a file back, unless another has taken its place."""
        if not (now := status_of(change.path)) or not stat.S_ISREG(os.lstat(change.path).st_mode):
            return
        size, inode, changed = change.status or (0, now[1], 0)
        if now[1] != inode and not is_restored:
            return
        if now[0] <= size and (change.status or change.by == FIRST_TIME):
            return
        # A program that hcrt cannot see may have appended to it as well.
        if change.point != REPEATING and now[0] > size:
            with open(change.path, "rb") as file, self._cuts.open("ab") as cuts:
                start = cuts.tell()
                file.seek(size)
                shutil.copyfileobj(file, cuts)
                place = size, start, cuts.tell() - start
            self.add(Change("cut", change.point, change.path, status=place))
        if change.status:
            os.truncate(change.path, size)
            with contextlib.suppress(PermissionError):
                os.utime(change.path, ns=(changed, changed))
        else:
            os.unlink(change.path)


def _parse(content: bytes) -> list[Change]:
    records = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            records.append(Change(*json.loads(line)))
    return records
