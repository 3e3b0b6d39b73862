"""The records of an undo log, and how each is taken back."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from hcrt.wire.control import NEVER
from hcrt.worker.reentry import Declined
from hcrt.worker.reentry.audit import is_folder

REPEATING = NEVER  # The point of what code does as it runs for the second time. It is the first to be undone.
FIRST_TIME = "a line that ran for the first time"
NOT_KEPT = "whose earlier content could not be kept"

Status = tuple[int, int, int]  # A file's size, inode and time of change.

Kind = Literal[
    "grown",  # A file that is appended to had `status`.
    "created",  # There was nothing at the path.
    "replaced",  # A file or a link was overwritten or removed. `backup` has its content, if that is kept.
    "removed",  # An empty folder was.
    "moved",  # It had `status`, and was renamed to `backup`.
    "read",
    "obstacle",  # The job did what cannot be undone, which `by` describes.
    # Of repeated code:
    "renamed",  # The real thing is at `backup`, and what is at the path is a stand-in.
    "new",  # There was nothing at the path, and what is made there may stay.
    "temporary",  # A temporary folder, which goes with all that is in it.
    "kept",  # What is at the path is to stay if the job goes on.
    # About other records:
    "passed",  # The step that changed the path has ended.
    "cut",  # The bytes that were cut from a file: its size without them, and their place and number.
    "reverted",  # The changes from the record with the number `point` on have been taken back.
    "undone",  # Those from the safe point `point` on have.
    "given up",
    "ended",
]


class Change(NamedTuple):
    kind: Kind
    point: int = 0
    path: str = ""
    backup: str = ""
    status: Status | None = None  # None if there was no file.
    by: str = ""  # The attempt, the crew or the code that a record is about.
    time: float = 0.0


def status_of(path: str) -> Status | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


def check(changes: Iterable[Change], shared: Collection[str]) -> None:
    """Decline unless the steps that made these changes would find, once they are undone, what they found."""
    read: set[str] = set()
    for change in changes:
        if change.kind == "obstacle":
            raise Declined(change.by)
        if change.kind == "read":
            read.add(change.path)
        elif change.kind == "moved" and change.path in read:
            read.add(change.backup)
        elif change.kind == "replaced" and change.path in read:
            if change.path in shared:
                raise Declined(f"updates {change.path}, which another job changes too")
            if not os.path.lexists(change.backup):
                raise Declined(f"updates {change.path}, {NOT_KEPT}")


def revert(change: Change, kept: Collection[str]) -> None:
    """Take back a change other than an append. Doing so twice in a row does no harm."""
    path = change.path
    match change.kind:
        case "created" if change.by != FIRST_TIME and path not in kept:
            _remove(path)
        case "replaced" if change.by != FIRST_TIME:
            _restore(change)
        case "removed" if not is_folder(path):
            _remove(path)
            os.mkdir(path)
        case "moved" if os.path.lexists(change.backup):
            os.replace(change.backup, path)
        case "renamed" if os.path.lexists(change.backup):
            _put_back(change, kept)
        case "temporary":
            shutil.rmtree(path, ignore_errors=True)


def _remove(path: str) -> None:
    try:
        os.rmdir(path) if is_folder(path) else os.unlink(path)
    except OSError as error:
        # The creation has failed, or someone else has put files in the folder.
        if os.path.lexists(path) and error.errno != errno.ENOTEMPTY:
            raise


def _restore(change: Change) -> None:
    path, now = change.path, status_of(change.path)
    if not os.path.lexists(change.backup):  # No step has read it, so they only need something to replace.
        if not os.path.lexists(path):
            os.close(os.open(path, os.O_CREAT, 0o666))
        return
    is_same_file = now and change.status and now[1] == change.status[1]
    if not is_same_file or os.path.islink(path) or os.path.islink(change.backup):
        _remove(path)  # Writing to it could change a file that it is a link to.
    shutil.copyfile(change.backup, path, follow_symlinks=False)
    with contextlib.suppress(PermissionError):  # It is another user's.
        shutil.copystat(change.backup, path, follow_symlinks=False)


def _put_back(change: Change, kept: Collection[str]) -> None:
    path, backup = change.path, change.backup
    for mapped in kept:
        if mapped == path or mapped.startswith(path + os.sep):
            os.replace(mapped, backup + mapped.removeprefix(path))
    if is_folder(path):
        shutil.rmtree(path)
    elif is_folder(backup):
        _remove(path)
    os.replace(backup, path)
